import asyncio
import dataclasses

import pytest

from pharia_host.app import open_services
from pharia_host.calls.access import Grant, Grants
from pharia_host.calls.call import Call
from pharia_host.config.settings import Settings
from pharia_host.csi.host import HostCsi
from pharia_host.csi.operations import HOST_OPERATIONS
from pharia_host.errors import Forbidden, InvalidRequest
from pharia_skill import Csi, CsiError, EmbeddingRequest
from pharia_skill.csi.wire import OPERATIONS, STREAMS

pytestmark = pytest.mark.anyio


@pytest.fixture
async def csi(tmp_path):
    async with open_services(Settings(data_dir=tmp_path, limits={"batch_size": 200})) as services:
        yield HostCsi(services, Call(Grants("team", Grant(frozenset({"open"})))))


@pytest.fixture
def steps(monkeypatch):
    """Gives `embed` a handler that notes when it begins and ends, and any other changes."""

    def change(**changes):
        noted = []

        async def handler(services, call, request):
            noted.append("begin")
            await asyncio.sleep(0)
            noted.append("end")
            return request.texts[0]

        changed = dataclasses.replace(HOST_OPERATIONS["embed"], handler=handler, **changes)
        monkeypatch.setitem(HOST_OPERATIONS, "embed", changed)
        return noted

    return change


def test_the_host_has_a_row_for_all_that_a_guest_can_ask_and_no_other():
    assert set(HOST_OPERATIONS) == {*OPERATIONS, *STREAMS}


def test_an_operation_that_a_csi_lacks_is_a_catchable_failure():
    class Bare(Csi):
        pass

    with pytest.raises(CsiError, match="Bare does not implement the CSI operation 'embed'"):
        Bare().embed("default", ["a"])


@pytest.mark.parametrize(
    ("in_turn", "expected"),
    [(False, ["begin"] * 200 + ["end"] * 200), (True, ["begin", "end"] * 200)],
)
async def test_a_batch_runs_at_once_or_in_turn_and_keeps_its_order(csi, steps, in_turn, expected):
    noted, texts = steps(in_turn=in_turn), [str(number) for number in range(200)]
    assert await csi.batch("embed", [EmbeddingRequest("open", [text]) for text in texts]) == texts
    assert noted == expected


@pytest.mark.parametrize(
    ("last", "error"),
    [
        (EmbeddingRequest("closed", ["a"]), Forbidden),
        (EmbeddingRequest("open", ["a"] * 200), InvalidRequest),
    ],
)
async def test_nothing_of_a_refused_batch_runs(csi, steps, last, error):
    noted = steps()
    with pytest.raises(error):
        await csi.batch("embed", [EmbeddingRequest("open", ["a"]), last])
    assert noted == []
