"""What the sandbox costs, beside wasmtime as it comes: `python -m benchmarks.sandbox`.

Both sides run the same component. The stock side has wasmtime's default engine and its own WASI,
no limits, and replies that are ready-made, so the comparison favours it.
"""

import asyncio
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import wasmtime
from wasmtime import component as wit

from pharia_host.calls.call import Call
from pharia_host.calls.skill import Context, OutputItem, Skill
from pharia_host.config.limits import Limits
from pharia_host.errors import HostError, Unavailable
from pharia_host.sandbox.loader import Sandbox, link_skill
from pharia_host.sandbox.native.linking import Compiled
from pharia_host.sandbox.runtime import Runtime
from pharia_skill.build import collection, discovery
from pharia_skill.build.component import Target, build
from pharia_skill.csi import ChatParams, ChatStreamResponse, FinishReason, Message, TokenUsage
from pharia_skill.csi.inference import ChatEvent, MessageAppend, MessageBegin
from pharia_skill.csi.inference.streams import ChatEvents
from pharia_skill.disk import cache_dir
from pharia_skill.testing import StubCsi

SKILLS = Path(__file__).absolute().parent / "sandbox_skills"
TOKEN, TOKENS = " token", 2_000
CALLS, WARM_UP = 5_000, 500


class Model(StubCsi):
    def __init__(self, tokens: int, fails: bool = False) -> None:
        self._tokens, self._fails = tokens, fails

    def _chat_stream(
        self, model: str, messages: list[Message], params: ChatParams
    ) -> ChatStreamResponse:
        return ChatEvents(self._events())

    def _events(self) -> Iterator[ChatEvent]:
        yield MessageBegin("assistant")
        for _ in range(self._tokens):
            yield MessageAppend(TOKEN)
        if self._fails:
            raise Unavailable("The model went away.")
        yield FinishReason.STOP
        yield TokenUsage(1, self._tokens)


def sandboxed(skill: Skill, tokens: int = 0, fails: bool = False) -> int:
    """One call. Gives the number of items that it wrote."""
    items: list[OutputItem] = []
    context = Context(Call(), Model(tokens, fails), items.append, lambda text: None)
    skill.run(b"{}", context)
    return len(items)


class Stock:
    """A component on `wasmtime.component` alone."""

    def __init__(self, path: Path, target: Target) -> None:
        self._engine, self._local = wasmtime.Engine(), target == "local"
        self._component = wit.Component.from_file(self._engine, path)
        self._linker = wit.Linker(self._engine)
        self._linker.add_wasip2()
        self._events: Iterator[Any] = iter(())
        self._written = 0
        with self._linker.root() as root:
            for name, item in self._component.type.imports(self._engine).items():
                if name.startswith("pharia") and isinstance(item.ty, wit.ComponentInstanceType):
                    with root.add_instance(name) as interface:
                        self._define(interface, item.ty)
        (handler,) = (n for n in self._component.type.exports(self._engine) if "pharia" in n)
        run = self._component.get_export_index("run", self._component.get_export_index(handler))
        assert run
        self._run = run

    def __call__(self, tokens: int = 0) -> int:
        self._events, self._written = self._reply(tokens), 0
        with wasmtime.Store(self._engine) as store:
            store.set_wasi(wasmtime.WasiConfig())
            run = self._linker.instantiate(store, self._component).get_func(store, self._run)
            assert run
            arguments = ("{}",) if self._local else (b"{}", wit.ResourceHost.own(0, 0))
            assert run(store, *arguments) in (None, "{}")
        return self._written

    def _define(self, interface: wit.LinkerInstance, kind: wit.ComponentInstanceType) -> None:
        for name, item in kind.exports(self._engine).items():
            if isinstance(item.ty, wit.ResourceType):
                interface.add_resource(name, wit.ResourceType.host(0), lambda store, rep: None)
            elif name.endswith("next"):
                interface.add_func(name, self._next)
            elif name.endswith("write"):
                interface.add_func(name, self._write)
            elif isinstance(item.ty, wit.FuncType):  # Of these, only a stream's opener is called.
                interface.add_func(name, lambda *_: wit.ResourceHost.own(0, 0))

    def _next(self, store: wasmtime.StoreContext, stream: wit.ResourceAny) -> Any:
        stream.drop(store)
        return next(self._events, None)

    def _write(self, store: wasmtime.StoreContext, first: object, second: object) -> None:
        if isinstance(first, wit.ResourceAny):
            first.drop(store)
        self._written += 1

    def _reply(self, tokens: int) -> Iterator[Any]:
        events: list[Any]
        if self._local:
            events = [
                _record(name="message_begin", data='{"role":"assistant"}'),
                _record(name="message_append", data=f'{{"content":"{TOKEN}","logprobs":[]}}'),
                _record(name="message_end", data='{"finish_reason":"stop"}'),
                _record(name="usage", data='{"usage":{"prompt":1,"completion":1}}'),
            ]
        else:
            events = [
                wit.Variant("message-begin", "assistant"),
                wit.Variant("message-append", SimpleNamespace(content=TOKEN)),
                wit.Variant("message-end", "stop"),
                wit.Variant("usage", SimpleNamespace(prompt=1, completion=1)),
            ]
        return itertools.chain(events[:1], itertools.repeat(events[1], tokens), events[2:])


def _record(**fields: str) -> wit.Record:
    record = wit.Record()
    vars(record).update(fields)
    return record


def medians(rounds: int, *subjects: Callable[[], object]) -> list[float]:
    """Seconds for each subject. They take turns, so that all meet the same noise."""
    times: list[list[float]] = [[] for _ in subjects]
    for _ in range(rounds):
        for subject, taken in zip(subjects, times, strict=True):
            start = time.perf_counter()
            subject()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) for taken in times]


def fresh_call(skill: Skill, stock: Stock) -> None:
    ours, bare = medians(500, lambda: sandboxed(skill), stock)
    print(
        f"fresh no-op call: {ours * 1e3:.2f} ms, bare wasmtime {bare * 1e3:.2f} ms: "
        f"{ours / bare:.2f} times (goal: at most 1.5)"
    )


def sharing(skill: Skill, path: Path) -> None:
    runtime = Runtime(Limits())
    compiled = Compiled(wit.Component.from_file(runtime.engine, path), {})
    whole = link_skill(runtime, compiled, "")
    ours, plain = medians(500, lambda: sandboxed(skill), lambda: sandboxed(whole))
    print(
        f"fresh no-op call: {ours * 1e3:.2f} ms, compiled whole {plain * 1e3:.2f} ms: "
        f"{ours / plain:.2f} times (goal: 1)"
    )


def streamed_token(skill: Skill, stock: Stock, target: Target) -> None:
    assert sandboxed(skill, TOKENS) == stock(TOKENS) == TOKENS + 2
    long, short, stock_long, stock_short = medians(
        45, lambda: sandboxed(skill, TOKENS), lambda: sandboxed(skill), lambda: stock(TOKENS), stock
    )
    ours, theirs = (long - short) / TOKENS, (stock_long - stock_short) / TOKENS
    print(
        f"streamed token, read and written, --target {target}: {ours * 1e6:.1f} µs, "
        f"stock {theirs * 1e6:.1f} µs: {theirs / ours:.1f} times cheaper (goal: at least 5)"
    )


def memory(noop: Skill, streaming: list[Skill]) -> None:
    """Plain calls, streams, and streams that fail half way."""
    calls = itertools.cycle([(noop, False), *itertools.product(streaming, (False, True))])

    def resident_after(count: int) -> float:
        for skill, fails in itertools.islice(calls, count):
            with suppress(HostError):
                sandboxed(skill, 10, fails)
        return psutil.Process().memory_info().rss / 2**20

    sizes = [resident_after(WARM_UP), *(resident_after(CALLS // 5) for _ in range(5))]
    print(
        f"resident memory every {CALLS // 5:,} calls: {', '.join(f'{s:.1f}' for s in sizes)} MiB: "
        f"{sizes[-1] - sizes[0]:+.1f} MiB over {CALLS:,} (goal: flat)"
    )


def main() -> None:
    sandbox = Sandbox(Limits(), cache_dir())

    def built(name: str, target: Target) -> tuple[Path, Skill]:
        path = build(collection.collect(discovery.at(SKILLS / f"{name}.py")), target).path
        return path, asyncio.run(sandbox.load(path))

    targets: list[Target] = ["local", "pharia"]
    try:
        path, noop = built("noop", "local")
        streaming = {target: built("forward", target) for target in targets}
        memory(noop, [skill for _, skill in streaming.values()])
        fresh_call(noop, Stock(path, "local"))
        sharing(noop, path)
        for target, (path, skill) in streaming.items():
            streamed_token(skill, Stock(path, target), target)
    finally:
        sandbox.close()


if __name__ == "__main__":
    main()
