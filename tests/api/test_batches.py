import asyncio

import pytest

from pharia_host.api.transport import MOST_UNSENT, send_in_batches

pytestmark = pytest.mark.anyio


async def test_frames_that_are_ready_share_a_write_and_none_waits_for_a_later_one():
    writes, written = [], asyncio.Event()

    async def frames():
        yield "a"
        yield "b"
        await written.wait()
        yield "c"
        raise ValueError("broken")

    async def write(text):
        writes.append(text)
        written.set()

    with pytest.raises(ValueError, match="broken"):
        await send_in_batches(frames(), write)
    assert writes == ["ab", "c"]


async def test_a_reader_that_stalls_stops_the_stream_and_its_leaving_ends_it():
    made, stalled = [], asyncio.Event()

    async def frames():
        while True:
            made.append("x" * 1000)
            yield made[-1]

    async def write(text):
        stalled.set()
        await asyncio.Future()

    stream, before = frames(), asyncio.all_tasks()
    sending = asyncio.create_task(send_in_batches(stream, write))
    await stalled.wait()
    for _ in range(20):
        await asyncio.sleep(0)
    assert len(made) == MOST_UNSENT // 1000 + 1
    sending.cancel()
    await asyncio.wait([sending])
    assert asyncio.all_tasks() == before
    await stream.aclose()
