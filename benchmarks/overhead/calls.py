"""What a call costs: `/health`, a chat under a schema, and the built skill `extract`.

The three take turns, since a processor's speed drifts. Each call has a text of its own.
"""

import asyncio
import itertools
import json
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import uvloop

from pharia_skill.build import collection, discovery
from pharia_skill.build.component import build

from ..engine.workloads import Json
from .served import Served

SKILL = "/v1/skills/local/extract"
CALLERS = 16


@dataclass(frozen=True)
class Workload:
    """A good reply holds `proof`. A cheap call is sent `repeats` times as often."""

    name: str
    path: str
    body: Callable[[str], Json] | None
    proof: bytes
    repeats: int = 1


def built_skill() -> Path:
    source = Path(__file__).parents[2] / "skills" / "extract.py"
    return build(collection.collect(discovery.at(source)), "local").path


def report(host: Served, calls: int, rounds: int) -> None:
    workloads = _workloads(host)
    times = defaultdict[str, list[tuple[float, float]]](list)
    for number in range(rounds):
        for workload in workloads:
            count, before = calls * workload.repeats, host.processor_times()
            with host.profiled(f"{workload.name} {number + 1}"):
                uvloop.run(_ask(host, workload, count))
            after = host.processor_times()
            used = after.server - before.server, after.engine - before.engine
            times[workload.name].append((used[0] / count * 1e3, used[1] / count * 1e3))
    print("| call | ms in the server | in requests to /health | ms in the engine |")
    print("| --- | --- | --- | --- |")
    for name, own in times.items():
        server, engine = map(statistics.median, zip(*own, strict=True))
        ratios = (a[0] / b[0] for a, b in zip(own, times[workloads[0].name], strict=True))
        print(f"| {name} | {server:.2f} | {statistics.median(ratios):.1f} | {engine:.2f} |")


def compare(hosts: dict[int, Served], calls: int, rounds: int) -> None:
    """Skill calls a second, by the number of the host's server processes."""
    rates = defaultdict[int, list[float]](list)
    skills = {processes: _workloads(host)[-1] for processes, host in hosts.items()}
    for _, (processes, host) in itertools.product(range(rounds), hosts.items()):
        began = time.perf_counter()
        uvloop.run(_ask(host, skills[processes], calls))
        rates[processes].append(calls / (time.perf_counter() - began))
    print("| server processes | skill calls a second | against one |")
    print("| --- | --- | --- |")
    for processes, own in rates.items():
        ratio = statistics.median(a / b for a, b in zip(own, rates[1], strict=True))
        print(f"| {processes} | {statistics.median(own):,.0f} | {ratio:.2f} |")


def _workloads(host: Served) -> list[Workload]:
    """Each has been sent once by every caller, so that all is loaded and compiled."""
    url = host.url.removesuffix("/v1") + f"{SKILL}/metadata"
    schema = httpx2.get(url, trust_env=False, timeout=600).raise_for_status().json()
    shape = {"name": "Person", "schema": schema["output_schema"], "strict": True}

    def chat(text: str) -> Json:
        message = {"role": "user", "content": f"Extract the person from this text:\n\n{text}"}
        return {
            "model": "default",
            "messages": [message],
            "max_tokens": 256,
            "response_format": {"type": "json_schema", "json_schema": shape},
        }

    workloads = [
        Workload("health", "/health", None, b"", repeats=10),
        Workload("chat under a schema", "/v1/chat/completions", chat, b'"finish_reason":"stop"', 2),
        Workload("extraction skill", f"{SKILL}/run", lambda text: {"text": text}, b'"city"'),
    ]
    for workload in workloads:
        uvloop.run(_ask(host, workload, 2 * CALLERS))
    return workloads


async def _ask(host: Served, workload: Workload, count: int) -> None:
    address, numbers = urlsplit(host.url), iter(range(count))

    def request(number: int) -> bytes:
        head = f"{workload.path} HTTP/1.1\r\nHost: {address.netloc}\r\n"
        if workload.body is None:
            return f"GET {head}\r\n".encode()
        text = f"Ada Lovelace, 36, is a mathematician who lives in London, at number {number}."
        body = json.dumps(workload.body(text))
        head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
        return f"POST {head}\r\n{body}".encode()

    async def caller() -> None:
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        for number in numbers:
            writer.write(request(number))
            head = await reader.readuntil(b"\r\n\r\n")
            reply = await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
            if not head.startswith(b"HTTP/1.1 200") or workload.proof not in reply:
                raise SystemExit(f"{workload.path} answered {head + reply!r}")
        writer.close()

    await asyncio.gather(*(caller() for _ in range(CALLERS)))
