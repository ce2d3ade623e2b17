"""The callers who must not notice. Each answer is checked against its own request."""

import asyncio
import itertools
import statistics
import time
from collections import Counter
from contextlib import closing

from .client import Client, Reply
from .inputs import CHAT, ECHO, chat
from .target import ORDINARY

CALLERS, CALLS_A_SECOND = 16, 250
SKILL_EVERY = 10
_TOPICS = ("a lighthouse", "a red fox", "the moon", "an old bridge")


class OrdinaryCallers:
    def __init__(self, port: int) -> None:
        self.outcomes: Counter[str] = Counter()
        self.chats: list[tuple[Reply, bool]] = []
        """Each with whether its text is what the same request gave alone."""
        self.alone = 0.0
        self.stopping = False
        self._port, self._ids = port, itertools.count()
        self._texts: dict[str, str | None] = {}

    async def measure_alone(self) -> None:
        with closing(Client(self._port, ORDINARY)) as client:
            replies = [(topic, await _story(client, topic)) for topic in _TOPICS * 4]
        self._texts = {topic: _text(reply) for topic, reply in replies}
        if not all(self._texts.values()):
            raise RuntimeError(f"A chat fails on an idle host: {replies[-1][1].body!r}")
        # The best of the rounds, since one that was disturbed would flatter every ratio.
        rounds = (replies[at : at + len(_TOPICS)] for at in range(0, len(replies), len(_TOPICS)))
        self.alone = min(statistics.median(reply.seconds for _, reply in own) for own in rounds)

    async def run(self) -> None:
        await asyncio.gather(self._chat(), *map(self._call, range(CALLERS)))

    async def _chat(self) -> None:
        with closing(Client(self._port, ORDINARY)) as client:
            for topic in itertools.cycle(_TOPICS):
                if self.stopping:
                    return
                reply = await _story(client, topic)
                self.chats.append((reply, _text(reply) == self._texts[topic]))
                await asyncio.sleep(0.25)

    async def _call(self, caller: int) -> None:
        await asyncio.sleep(caller / CALLS_A_SECOND)
        with closing(Client(self._port, ORDINARY)) as client:
            while not self.stopping:
                id, expected = next(self._ids), object()
                if id % SKILL_EVERY == 0:
                    reply, expected = await client.post(ECHO, {"id": id}), {"id": id, "value": 0}
                else:
                    reply = await client.post("/csi/v1/invoke_tool", _addition(id))
                    expected = [[{"type": "text", "text": str(id + 1)}]]
                self.outcomes[outcome(reply, reply.json() == expected)] += 1
                await asyncio.sleep(reply.began + CALLERS / CALLS_A_SECOND - time.monotonic())


def outcome(reply: Reply, right: bool) -> str:
    if reply.status == 200:
        return "right" if right else "wrong or crossed"
    return "refused" if reply.status > 0 else "unanswered"


def _addition(id: int) -> object:
    arguments = [{"name": "a", "value": id}, {"name": "b", "value": 1}]
    return {"namespace": "local", "requests": [{"name": "add", "arguments": arguments}]}


async def _story(client: Client, topic: str) -> Reply:
    messages = [{"role": "user", "content": f"Write a long story about {topic}."}]
    return await client.post(CHAT, chat(messages=messages))


def _text(reply: Reply) -> str | None:
    body = reply.json()
    return str(body["choices"][0]["message"]["content"]) if body else None
