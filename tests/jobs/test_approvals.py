"""A job that uses up an approval cannot be cancelled, so its queue must hear of that first."""

import pytest

from pharia_host.calls.audit import AuditLog
from pharia_host.calls.call import Call
from pharia_host.store import approvals
from pharia_skill.csi.store import StoreRequest, StoreResult


@pytest.mark.anyio
async def test_the_queue_hears_of_an_approval_before_it_is_used_up():
    events, call = [], Call(job="a job")

    async def mark(call, *act):
        events.append(("marked", call.acts.approved))

    async def ask(request):
        if request.action == "get":
            return StoreResult({"call": ["refund", {}]})
        events.append("written")
        return StoreResult(written=True)

    call.acts.listeners.append(mark)
    decision = StoreRequest("commit", f"{approvals.PREFIX}1/c1", {"answer": "approved"})
    await approvals.answer(ask, AuditLog(), call, decision)
    assert events == [("marked", True), "written"]
