import asyncio

import pytest

from pharia_host.calls.call import Call
from pharia_host.calls.output import Outbox
from pharia_host.calls.skill import OutputItem, SkillRaised
from pharia_host.config.limits import Limits

pytestmark = pytest.mark.anyio


async def test_every_event_arrives_in_order_and_before_the_failure():
    outbox, call, texts = (
        Outbox(Limits(unread_output=200), None),
        Call(),
        list(map(str, range(2000))),
    )

    def skill():
        for item in [OutputItem("begin"), *(OutputItem("append", text) for text in texts)]:
            outbox.write(item, call)
        raise SkillRaised("Late.")

    read = []
    with pytest.raises(SkillRaised, match="Late"):
        async for _, data in outbox.read(lambda: asyncio.to_thread(skill)):
            read.append(data.get("text"))
    assert read == [None, *texts]


async def test_a_reader_that_leaves_cancels_the_writer():
    outbox, ended = Outbox(Limits(), None), asyncio.Event()

    async def writer():
        outbox.post("tool", {})
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    events = outbox.read(writer)
    assert await anext(events) == ("tool", {})
    await events.aclose()
    await asyncio.wait_for(ended.wait(), 60)
