"""What a token costs: 256 streams at once, from the request to the socket.

The client only collects bytes until the clock has stopped. Then each stream is checked to be whole.
"""

import asyncio
import json
import statistics
import time
from urllib.parse import urlsplit

import uvloop

from ..engine.workloads import Json
from .served import BATCH_SIZE, Served

ITEM = {
    "type": "object",
    "properties": {
        "title": {"type": "string"},
        "count": {"type": "integer"},
        "state": {"type": "string", "pattern": "^[a-z ]+$"},
        "note": {"type": "string"},
    },
    "required": ["title", "count", "state", "note"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": ITEM, "minItems": 200}
WORKLOADS: dict[str, Json] = {
    "plain text": {},
    "JSON schema": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    },
}


def report(host: Served, tokens: int, rounds: int) -> None:
    print("| workload | tokens a second | µs in the engine | server | client |")
    print("| --- | --- | --- | --- | --- |")
    for name, more in WORKLOADS.items():
        uvloop.run(_ask(host, more, 4, 8))
        with host.profiled(name):
            measured = [_round(host, more, tokens) for _ in range(rounds)]
        medians = (f"{statistics.median(each):,.0f}" for each in zip(*measured, strict=True))
        print(f"| {name} | {' | '.join(medians)} |", flush=True)


def compare(whole: Served, halves: Served, tokens: int, rounds: int) -> None:
    """Of two hosts whose steps take time, only the second may compute its batch in halves."""
    print("| workload | tokens a second in whole steps | with halves | ratio |")
    print("| --- | --- | --- | --- |")
    for name, more in WORKLOADS.items():
        for host in (whole, halves):
            uvloop.run(_ask(host, more, 4, 8))
        rates = [[_round(h, more, tokens)[0] for h in (whole, halves)] for _ in range(rounds)]
        first, second = map(statistics.median, zip(*rates, strict=True))
        print(f"| {name} | {first:,.0f} | {second:,.0f} | {second / first:.2f} |", flush=True)


def _round(host: Served, more: Json, tokens: int) -> list[float]:
    before, began = host.processor_times(), time.perf_counter()
    streams = uvloop.run(_ask(host, more, BATCH_SIZE, tokens))
    seconds = time.perf_counter() - began
    used = [now - then for now, then in zip(host.processor_times(), before, strict=True)]
    for stream in streams:
        if f'"completion_tokens":{tokens},'.encode() not in stream or b"[DONE]" not in stream:
            raise SystemExit(f"A stream is not whole. It ends: {stream[-600:]!r}")
    total = BATCH_SIZE * tokens
    return [total / seconds, *(each / total * 1e6 for each in used)]


async def _ask(host: Served, more: Json, streams: int, tokens: int) -> list[bytes]:
    address = urlsplit(host.url)

    async def one(number: int) -> bytes:
        message = {"role": "user", "content": f"Write list number {number}."}
        request = {"model": "default", "messages": [message], "max_tokens": tokens}
        request |= {"temperature": 1, "stream": True, "stream_options": {"include_usage": True}}
        body = json.dumps(request | more)
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        writer.write(
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        try:
            return await reader.read()
        finally:
            writer.close()

    return await asyncio.gather(*map(one, range(streams)))
