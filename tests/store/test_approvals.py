"""The SDK's ledger against the host's store, with a request of its own for each step."""

import pytest

from pharia_host.calls.access import Grants
from pharia_host.calls.call import Call
from pharia_host.config.settings import Settings
from pharia_host.csi.host import BlockingCsi, HostCsi
from pharia_host.testing.embedded import EmbeddedHost
from pharia_skill import SkillError, ToolCall
from pharia_skill.csi.approval import DECLINED, Approver
from pharia_skill.csi.inference.tool import ToolError

SECOND = Approver(second_person=True)
REFUND = ToolCall("call_0", "refund", {"order": 7})


@pytest.fixture
def request_of(tmp_path):
    with EmbeddedHost.open(Settings(data_dir=tmp_path)) as host:

        def ledger(caller):
            call = Call(Grants.everything("local"), token=caller)
            return BlockingCsi(HostCsi(host.services, call), host.loop)._ledger()

        yield ledger


def test_a_call_that_the_model_repeats_after_a_no_still_needs_a_second_person(request_of):
    ran = []

    def run(call):
        ran.append(call.id)
        return ToolError("Out of money.")

    waiting = request_of("ann").show(REFUND, SECOND, ())
    for approver in ("bob", "cai"):
        ledger = request_of(approver)
        assert ledger.decide(waiting, SECOND, False, run) == DECLINED
        waiting = ledger.show(REFUND, SECOND, ())
    for asker in ("ann", "bob", "cai"):
        with pytest.raises(SkillError, match="second person"):
            request_of(asker).decide(waiting, SECOND, True, run)
    answers = {request_of(who).decide(waiting, SECOND, True, run) for who in ("dan", "ann", "eve")}
    assert (ran, len(answers)) == ([waiting.id], 1)


def test_whoever_asked_first_may_take_a_repeated_call_back(request_of):
    first, bob = request_of("ann").show(REFUND, SECOND, ()), request_of("bob")
    bob.decide(first, SECOND, False, pytest.fail)
    again = bob.show(REFUND, SECOND, ())
    request_of("ann").decide(again, SECOND, False, pytest.fail)
    assert request_of("cai").decide(again, SECOND, True, pytest.fail) == DECLINED
