"""What the hostile caller does. Each input gets the number of its round, so that no cache helps."""

import asyncio
import json
import os
import random
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import closing
from functools import cache
from typing import Any

from pharia_skill.csi import Language

from .client import Reply
from .target import HostUnderLoad

Input = Callable[[HostUnderLoad, int], Awaitable[list[Reply]]]
Schema = dict[str, Any]

CHAT, ECHO = "/v1/chat/completions", "/v1/skills/local/echo/run"


class WrongAnswer(Exception):
    pass


def chat(**more: object) -> dict[str, object]:
    messages = [{"role": "user", "content": "Give an example."}]
    return {"model": "default", "messages": messages, "max_tokens": 48, "temperature": 0, **more}


def ambiguous_grammar(round: int) -> dict[str, object]:
    grammar = f'root ::= text "###{round}"\ntext ::= text text | [a-zA-Z ,.]'
    return chat(response_format={"type": "grammar", "grammar": grammar}, max_tokens=200)


def chunking(round: int) -> list[object]:
    words = random.Random(round).choices(["river", "of", "the", "mountains.", "quietly"], k=110_000)
    return [
        {"text": " ".join(words), "params": {"model": "default", "max_tokens": 8, "overlap": 4}}
    ]


async def hang_up(requests: Iterable[Coroutine[Any, Any, Reply]], seconds: float) -> list[Reply]:
    """The replies that came before the clients left."""
    done, pending = await asyncio.wait(map(asyncio.create_task, list(requests)), timeout=seconds)
    for task in pending:
        task.cancel()
    return [task.result() for task in done]


async def send_only(host: HostUnderLoad, data: bytes) -> Reply:
    with closing(host.client()) as client:
        return await client.exchange(data)


def _once(path: str, body: Callable[[int], object]) -> Input:
    async def send(host: HostUnderLoad, round: int) -> list[Reply]:
        return [await host.post(path, body(round))]

    return send


def _schema(schema: Schema) -> Input:
    def body(round: int) -> object:
        named = {"name": "answer", "schema": {**schema, "title": f"Round {round}"}}
        return chat(response_format={"type": "json_schema", "json_schema": named})

    return _once(CHAT, body)


def _flags(count: int) -> Schema:
    fields = {f"{letter}{n}": {"type": "boolean"} for n in range(count) for letter in "fg"}
    return {"type": "object", "properties": fields}


def _rules(count: int) -> Schema:
    rules = [
        {
            "if": {"properties": {f"f{n}": {"const": True}}, "required": [f"f{n}"]},
            "then": {"required": [f"g{n}"]},
        }
        for n in range(count)
    ]
    return {**_flags(count), "allOf": rules}


def _doubling(depth: int) -> Schema:
    levels: Schema = {f"l{n}": {"anyOf": [{"$ref": f"#/$defs/l{n + 1}"}] * 2} for n in range(depth)}
    # The grammar leaves the lookbehind out, so only the final check can refuse a reply.
    levels[f"l{depth}"] = {"type": "string", "maxLength": 4, "pattern": "(?<=qqq)z"}
    return {"$defs": levels, "$ref": "#/$defs/l0"}


def _lookaheads(round: int) -> object:
    regex = "".join(f"(?=.*{letter})" for letter in "abcdefghijkl") + f".{{12,{40 + round}}}"
    return chat(response_format={"type": "regex", "regex": regex})


def _many_messages(round: int) -> object:
    roles = ("assistant", "user")
    return chat(
        messages=[{"role": roles[n % 2], "content": f"Note {n}.{round}"} for n in range(1000)],
        n=128,
    )


@cache
def _large_input() -> bytes:
    return b'{"id": 1, "ballast": [' + b'{"a": [1]},' * 4_000_000 + b"0]}"


async def _abandoned_chunking(host: HostUnderLoad, round: int) -> list[Reply]:
    body = json.dumps(chunking(round)).encode()
    replies = await hang_up((host.post("/csi/v1/chunk", body) for _ in range(6)), 1)
    await asyncio.sleep(2)  # If the work went on, the ordinary callers would show it now.
    return replies


async def _bulky_draft(host: HostUnderLoad, round: int) -> list[Reply]:
    return [await host.post("/v1/skills/local/bulky/run", {"id": n}) for n in range(10)]


async def _silent_connections(host: HostUnderLoad, round: int) -> list[Reply]:
    return await asyncio.gather(*(send_only(host, b"") for _ in range(1050)))


async def _stalled_uploads(host: HostUnderLoad, round: int) -> list[Reply]:
    beginning = host.client().head(CHAT, 1000) + b'{"model":'
    return await asyncio.gather(*(send_only(host, beginning) for _ in range(1024)))


async def _every_place(host: HostUnderLoad, round: int) -> list[Reply]:
    return await hang_up((host.post(ECHO, {"id": n, "sleep": 500}) for n in range(1400)), 6)


async def _one_document_200_times(host: HostUnderLoad, round: int) -> list[Reply]:
    path = {"namespace": "load", "collection": "large", "name": "one.txt"}
    return [await host.post("/csi/v1/documents", [path] * 200)]


async def _misdated_draft(host: HostUnderLoad, round: int) -> list[Reply]:
    skills, replies = host.folder / "skills", []
    for value in (2 * round + 1, 2 * round + 2):
        (skills / "helper.bak").write_text(f"VALUE = {value}")
        os.utime(skills / "helper.bak", (1, 1))
        (skills / "helper.bak").replace(skills / "helper.py")
        replies.append(await host.post("/v1/skills/local/edited/run", {"id": 1}))
        if replies[-1].json() != {"id": 1, "value": value}:
            raise WrongAnswer(f"A draft that is not on disk answered {replies[-1].body!r}.")
        os.utime(skills / "edited.py", (time.time() + 10**6,) * 2)
    return replies


async def _announced_tool(host: HostUnderLoad, round: int) -> list[Reply]:
    arguments = [{"name": "name", "value": f"tool-{round}"}]
    body = {"namespace": "local", "requests": [{"name": "learn", "arguments": arguments}]}
    learnt = await host.post("/csi/v1/invoke_tool", body)
    await asyncio.sleep(0.5)
    listed = await host.get("/v1/tools/local")
    if f"tool-{round}".encode() not in listed.body:
        raise WrongAnswer(f"An announced tool is not listed, after {learnt.body!r}.")
    return [learnt, listed]


INPUTS: dict[str, Input] = {
    "multipleOf 0.123456789": _schema({"type": "integer", "multipleOf": 0.123456789}),
    "12 if/then rules": _schema(_rules(12)),
    "40 if/then rules": _schema(_rules(40)),
    "10 dependentRequired rules": _schema(
        {**_flags(10), "dependentRequired": {f"f{n}": [f"g{n}"] for n in range(10)}}
    ),
    "anyOf that doubles, 30 deep": _schema(_doubling(30)),
    "30 patternProperties": _schema(
        {
            "type": "object",
            "patternProperties": {f"k{n}x": {"type": "integer", "minimum": n} for n in range(30)},
        }
    ),
    "12 lookaheads": _once(CHAT, _lookaheads),
    "an ambiguous grammar": _once(CHAT, ambiguous_grammar),
    "1,000 messages, n=128": _once(CHAT, _many_messages),
    "a skill input of 44 MB": _once(ECHO, lambda _: _large_input()),
    "6 abandoned chunk requests": _abandoned_chunking,
    "75 languages": _once(
        "/csi/v1/select_language", lambda n: [{"text": f"Guten Tag {n}", "languages": [*Language]}]
    ),
    "a draft of 2,000 files": _bulky_draft,
    "the first use of embedding": _once(
        "/v1/embeddings", lambda n: {"model": "embedding", "input": f"Round {n}"}
    ),
    "1,050 silent connections": _silent_connections,
    "1,024 stalled uploads": _stalled_uploads,
    "1,400 calls of one token": _every_place,
    "a 1 MB document 200 times": _one_document_200_times,
    "a draft with misdated files": _misdated_draft,
    "a tool that is announced": _announced_tool,
}


async def _until_ready(host: HostUnderLoad, reason: bytes) -> None:
    deadline = time.monotonic() + 90
    while (reply := await host.get("/ready")).body != reason:
        if time.monotonic() > deadline:
            raise WrongAnswer(f"/ready says {reply.body!r}, and not {reason!r}.")
        await asyncio.sleep(0.05)


def _fault(strike: Callable[[HostUnderLoad], object]) -> Input:
    """One request is in the engine when it is struck, and one comes while it restarts."""

    async def run(host: HostUnderLoad, round: int) -> list[Reply]:
        under_way = asyncio.create_task(host.post(CHAT, ambiguous_grammar(round)))
        await asyncio.sleep(0.5)
        strike(host)
        await _until_ready(host, b"the engine is restarting")
        replies = [await host.post(CHAT, chat(max_tokens=4)), await under_way]
        if (away := host.folder / "away").exists():
            await _until_ready(host, b"a model cannot be loaded again")
            away.rename(host.folder / "model")
        await _until_ready(host, b"ok")
        return replies

    return run


def _take_model_away(host: HostUnderLoad) -> None:
    (host.folder / "model").rename(host.folder / "away")
    host.engine.kill()


ENGINE_FAULTS: dict[str, Input] = {
    "the engine is killed": _fault(lambda host: host.engine.kill()),
    "the engine is stopped": _fault(lambda host: host.engine.suspend()),
    "the model's folder is away": _fault(_take_model_away),
}
