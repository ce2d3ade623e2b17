import asyncio

import httpx2
import pytest

from pharia_host.datasets.callee import CalleeLost, RemoteCallee, SkillIdentity
from pharia_host.errors import Overloaded


@pytest.mark.parametrize(
    ("status", "headers", "acts", "outcome"),
    [
        (503, {}, True, CalleeLost),
        (503, {}, False, Overloaded),
        (429, {}, True, Overloaded),
        (503, {"X-Error-Kind": "transient"}, True, Overloaded),
    ],
)
def test_a_gateways_advice_to_retry_is_taken_only_if_the_call_cannot_have_acted(
    status, headers, acts, outcome
):
    def gateway(request):
        return httpx2.Response(status, headers={"Retry-After": "1", **headers})

    http = httpx2.AsyncClient(base_url="http://host.test", transport=httpx2.MockTransport(gateway))
    callee = RemoteCallee(http, "local/pay", None, SkillIdentity("", {}), acts)
    with pytest.raises(outcome):
        asyncio.run(callee.call(b"{}", lambda: asyncio.sleep(0)))
