"""Costly inputs and engine faults beside ordinary callers: `python -m benchmarks.load --hostile`.

The inputs come one after another, in rounds, until the ordinary callers have made their calls.
Then the host gets SIGTERM in the middle of more such work. SIGINT ends the rounds early.
"""

import asyncio
import itertools
import json
import re
import signal
import statistics
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import uvloop

from . import bulk, inputs, target
from .client import Reply
from .ordinary import OrdinaryCallers, outcome
from .target import DRAIN_SECONDS, HostUnderLoad
from .watch import Probe, watching

Sender = TypeVar("Sender")
START, END = "40 components at the start", "SIGTERM"


@dataclass(frozen=True)
class Episode:
    name: str
    began: float
    ended: float
    replies: list[Reply]

    def overlaps(self, began: float, seconds: float) -> bool:
        return began < self.ended and began + seconds > self.began


def main(folder: Path, calls: int, only: str, scale: int, cap: float) -> bool:
    print("Building, and starting the host", file=sys.stderr)
    target.prepare(folder)
    target.populate(folder)
    known: dict[str, inputs.Input] = {**inputs.INPUTS, **bulk.inputs(scale), **inputs.ENGINE_FAULTS}
    chosen = _chosen(known, only)
    with target.running(folder) as host:
        callers = OrdinaryCallers(host.port)
        with watching(host.process.pid, host.port, cap) as probes:
            episodes = uvloop.run(_load(host, callers, calls, chosen))
        children = host.process.children(recursive=True)
        end = uvloop.run(_terminate(host))
        survivors = target.survivors(children)
    _print_episodes([*episodes, end], probes, callers)
    met = _print_figures(episodes, end, probes, callers)
    print(f"Children that outlived the host: {survivors}")
    log = (folder / "host.log").read_text().splitlines()
    faults = [line for line in log if "Traceback (most" in line and "local/echo" not in line]
    print(f"Tracebacks in the host's log: {len(faults)}", *faults[:3], sep="\n")
    builders = target.survivors_of_a_kill_during_a_build(folder)
    print(f"Children that outlived a host which was killed during a build: {builders}")
    rebuilt = target.rebuilds_a_truncated_component(folder)
    print(f"A truncated file in the build cache is built again: {rebuilt}")
    return met and rebuilt and not (survivors or faults or builders)


def alone(folder: Path, only: str, scale: int, cap: float) -> bool:
    """Each large file and huge text once, with no other caller, so that its memory shows."""
    chosen = _chosen(bulk.inputs(scale), only)
    target.prepare(folder)
    with target.running(folder) as host:
        while not host.is_ready:
            time.sleep(0.1)
        with watching(host.process.pid, host.port, cap, every=0.1) as probes:
            sizes, episodes = [], []
            for name, each in chosen.items():
                print(f"{time.strftime('%X')} {name}", file=sys.stderr)
                sizes.append(each.make()[1] * each.count)
                time.sleep(1)  # For a probe of the host at rest.
                episodes.append(uvloop.run(_episode(name, each, host, 0)))
        survived = host.process.poll() is None
    # Growth is counted from the idle host, so it includes the workers and what earlier inputs left.
    idle = probes[0].memory
    print("| input | replies | slowest reply | peak memory | growth | of the input's size |")
    print("| --- | --- | --- | --- | --- | --- |")
    for episode, size in zip(episodes, sizes, strict=True):
        seen = [p.memory for p in probes if episode.overlaps(p.began, p.seconds + 0.2)]
        peak = max(seen, default=idle)
        statuses = Counter(str(reply.status or "closed") for reply in episode.replies)
        print(
            f"| {episode.name} | {', '.join(f'{n} × {s}' for s, n in sorted(statuses.items()))} "
            f"| {max(reply.seconds for reply in episode.replies):.1f} s | {peak / 1e6:,.0f} MB "
            f"| {(peak - idle) / 1e6:,.0f} MB | {(peak - idle) / size:.1f} × |"
        )
    faults = [(e.name, r.body[:300]) for e in episodes for r in e.replies if _is_fault(r)]
    print(f"The idle host, without its engine: {idle / 1e6:,.0f} MB")
    print(f"Slowest /health: {max(probe.seconds for probe in probes):.2f} s")
    print(f"It stayed within the cap of {cap / 1e9:g} GB: {survived}")
    print(f"Requests that met a fault: {len(faults)}", *faults[:9], sep="\n")
    return survived and not faults


def _chosen(known: dict[str, Sender], only: str) -> dict[str, Sender]:
    chosen = {name: send for name, send in known.items() if re.search(only, name)}
    return chosen or sys.exit("\n".join([f"No input matches '{only}'. There are:", *known]))


async def _episode(name: str, send: inputs.Input, host: HostUnderLoad, round: int) -> Episode:
    began = time.monotonic()
    try:
        replies = await send(host, round)
    except inputs.WrongAnswer as error:
        replies = [Reply(500, str(error).encode(), began, time.monotonic())]
    return Episode(name, began, time.monotonic(), replies)


async def _load(
    host: HostUnderLoad, callers: OrdinaryCallers, calls: int, chosen: dict[str, inputs.Input]
) -> list[Episode]:
    began = time.monotonic()
    while not host.is_ready:  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    episodes = [Episode(START, began, time.monotonic(), [])]
    await callers.measure_alone()
    interrupted = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, interrupted.set)
    calling = asyncio.create_task(callers.run())
    for round, (name, send) in ((n, each) for n in itertools.count() for each in chosen.items()):
        if interrupted.is_set() or calling.done() or (round and callers.outcomes.total() >= calls):
            break
        print(f"{time.strftime('%X')} {callers.outcomes.total():>6,} {name}", file=sys.stderr)
        episodes.append(await _episode(name, send, host, round))
    callers.stopping = True
    await calling
    return episodes


async def _terminate(host: HostUnderLoad) -> Episode:
    chunking = json.dumps(inputs.chunking(-1)).encode()
    requests = asyncio.gather(
        *(host.post("/csi/v1/chunk", chunking) for _ in range(6)),
        host.post(inputs.CHAT, inputs.ambiguous_grammar(-1)),
        host.post(inputs.ECHO, {"id": 1, "sleep": 500}),
        inputs.send_only(host, host.client().head(inputs.CHAT, 1000)),
    )
    await asyncio.sleep(1)
    host.engine.suspend()
    began = time.monotonic()
    host.process.terminate()
    await asyncio.to_thread(host.process.wait, 120)
    return Episode(END, began, time.monotonic(), await requests)


def _is_fault(reply: Reply) -> bool:
    """`/csi` gives 500 for most failures, so the header tells whose it is."""
    unexplained = reply.status == 500 and reply.error_kind not in ("input", "skill")
    return reply.status < 0 or unexplained or b"panic" in reply.body[:2000].lower()


def _print_episodes(episodes: list[Episode], probes: list[Probe], callers: OrdinaryCallers) -> None:
    print("| input | statuses | slowest reply | slowest /health | slowest chat | memory |")
    print("| --- | --- | --- | --- | --- | --- |")
    refusals: dict[tuple[str, int], bytes] = {}
    for name in dict.fromkeys(episode.name for episode in episodes):
        own = [episode for episode in episodes if episode.name == name]
        replies = [reply for episode in own for reply in episode.replies]
        seen = [p for p in probes if any(e.overlaps(p.began, min(p.seconds, 30)) for e in own)]
        chats = [r for r, _ in callers.chats if any(e.overlaps(r.began, r.seconds) for e in own)]
        statuses = sorted({str(reply.status or "closed") for reply in replies})
        cells = [
            ", ".join(statuses),
            replies and f"{max(reply.seconds for reply in replies):.1f} s",
            seen and f"{max(probe.seconds for probe in seen):.2f} s",
            chats and f"{max(chat.seconds for chat in chats) / callers.alone:.1f} ×",
            seen and f"{max(probe.memory for probe in seen) / 1e6:,.0f} MB",
        ]
        print(f"| {name} | {' | '.join(str(cell or '') for cell in cells)} |")
        refusals |= {(name, r.status): r.body[:200] for r in replies if r.status > 201}
    for (name, status), body in refusals.items():
        print(f"{name}: {status} {body.decode(errors='replace')}")


def _print_figures(
    episodes: list[Episode], end: Episode, probes: list[Probe], callers: OrdinaryCallers
) -> bool:
    outages = [episode for episode in episodes if episode.name in inputs.ENGINE_FAULTS]
    outcomes, ratios = Counter(callers.outcomes), []
    for reply, right in callers.chats:
        if not any(outage.overlaps(reply.began, reply.seconds) for outage in outages):
            ratios.append(reply.seconds / callers.alone)
        elif reply.status == 503:
            outcomes["503 while the engine was down"] += 1
            continue
        outcomes[outcome(reply, right)] += 1
    replies = [reply for episode in episodes for reply in episode.replies]
    # Large files may wait their turn, so only the other inputs must be answered soon.
    others = [
        episode for episode in episodes if episode.name in {**inputs.INPUTS, **inputs.ENGINE_FAULTS}
    ]
    slowest = max((reply.seconds for episode in others for reply in episode.replies), default=0)
    bad = sum(outcomes[kind] for kind in ("wrong or crossed", "refused", "unanswered"))
    figures = [
        ("Slowest reply to a hostile request, large files and texts apart, s", slowest, 10),
        ("Slowest /health, s", max(probe.seconds for probe in probes), 0.5),
        ("Slowest chat while the engine was up, × alone", max(ratios, default=0), 3),
        ("Peak memory of the server and its workers, GB", max(p.memory for p in probes) / 1e9, 1.5),
        ("From the end of the drain to the exit, s", end.ended - end.began - DRAIN_SECONDS, 5),
        ("Ordinary calls wrong, crossed, refused or unanswered", bad, 0),
        ("Hostile requests that met a fault", sum(map(_is_fault, replies + end.replies)), 0),
    ]
    print(f"\n{outcomes.total():,} ordinary calls: {dict(outcomes)}")
    print(f"{len(replies):,} hostile replies, {len(probes):,} probes, {len(outages)} engine faults")
    print(f"Peak sum of the resident set sizes: {max(p.resident for p in probes) / 1e9:.2f} GB")
    if len(ratios) > 1:
        cuts = statistics.quantiles(ratios, n=20, method="inclusive")
        print(
            f"A chat alone takes {callers.alone:.2f} s. Of {len(ratios)} under load, the median "
            f"takes {cuts[9]:.1f} times as long, and the 95th percentile {cuts[18]:.1f} times. "
            f"{sum(ratio > 3 for ratio in ratios)} take more than 3 times as long."
        )
    for name, value, most in figures:
        print(f"{name}: {value:.3g} (at most {most}){'' if value <= most else '  MISSED'}")
    return all(value <= most for _, value, most in figures)
