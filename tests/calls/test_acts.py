import pytest

from pharia_host.api.transport import error_frame, error_response
from pharia_host.calls.access import Grants
from pharia_host.calls.call import ActRefused, Acts, Call
from pharia_host.calls.skill import SkillRefused
from pharia_host.config.settings import Settings
from pharia_host.csi.host import BlockingCsi, HostCsi
from pharia_host.errors import HostError, Overloaded, ShuttingDown
from pharia_host.testing.embedded import EmbeddedHost
from tests.support.shop import running_shop


@pytest.fixture
def shop():
    with running_shop() as server:
        yield server


@pytest.fixture
def listened(shop, tmp_path):
    """Gives a CSI whose call has this listener, and the call's `Acts`."""
    service = {"url": shop.url, "methods": ["GET", "POST"]}
    local = {"http": {"shop": service}, "native_tools": ["add"]}
    with EmbeddedHost.open(Settings(data_dir=tmp_path, namespaces={"local": local})) as host:

        def open(listener):
            call = Call(Grants.everything("local"), acts=Acts([listener]))
            return BlockingCsi(HostCsi(host.services, call), host.loop), call.acts

        yield open


def test_a_listener_hears_of_each_act_before_it_happens_and_of_nothing_else(listened, shop):
    heard = []

    async def listener(call, operation, request):
        heard.append((operation, len(shop.requests)))

    csi, acts = listened(listener)
    csi.http("shop").get("/orders/7"), csi.store.get("a"), csi.list_tools()
    assert not acts.begun
    csi.http("shop").post("/refunds"), csi.invoke_tool("add", a=1, b=2)
    csi.store.set("a", 1), csi.store.update("a", lambda a: a + 1)
    assert heard == [("http", 1), ("invoke_tool", 2), ("store", 2), ("store", 2)]
    assert acts.begun


def test_an_act_that_a_listener_refuses_does_not_happen(listened, shop):
    async def listener(call, operation, request):
        raise ActRefused("No.")

    csi, acts = listened(listener)
    for act in (lambda: csi.http("shop").post("/refunds"), lambda: csi.store.set("a", 1)):
        with pytest.raises(ActRefused):
            act()
    assert (shop.requests, csi.store.get("a"), acts.begun) == ([], None, False)


@pytest.mark.parametrize("error", [Overloaded("Busy."), ShuttingDown(), HostError("Broken.")])
def test_nothing_in_the_failure_of_a_call_that_has_acted_advises_a_retry(error):
    failure = Acts(begun=True).failure(error)
    response = error_response(failure)
    assert (response.status_code, "Retry-After" in response.headers) == (424, False)
    assert response.headers["X-Error-Kind"] != "transient"
    assert "try again" not in str(failure).lower()
    assert "retry_after" not in error_frame(failure, False)


def test_a_fault_of_the_hosts_own_after_an_act_is_no_500_either():
    with pytest.raises(HostError) as failure, Call(acts=Acts(begun=True)).answering():
        raise KeyError
    assert (failure.value.status, failure.value.acted) == (424, True)


def test_a_skills_own_status_stands_after_it_has_acted():
    response = error_response(Acts(begun=True).failure(SkillRefused(502, "No.")))
    assert (response.status_code, response.headers["X-Acted"]) == (502, "true")
