"""Real Python components in every world: ours, `pharia:skill` 0.4 and 0.5, and upstream's 0.3."""

import asyncio
import dataclasses
import json
import math
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pydantic_core import to_jsonable_python

import pharia_skill as ps
from pharia_host.calls.call import Interrupted
from pharia_host.calls.skill import (
    STACK_SIZE,
    NotLoadable,
    OutputItem,
    SkillAborted,
    SkillDescription,
    SkillRaised,
)
from pharia_host.config.limits import Limits
from pharia_host.errors import NotFound, PromptTooLong, Unsatisfied
from pharia_host.sandbox.drafts import Drafts
from pharia_host.sandbox.loader import Sandbox
from pharia_skill.build.component import build_draft_runner
from pharia_skill.csi.inference import MessageAppend, MessageBegin, Reasoning
from pharia_skill.csi.inference.streams import ChatEvents
from pharia_skill.disk import cache_dir
from pharia_skill.testing import ScriptedCsi, StubCsi
from tests.sandbox.guests import Caller, load
from tests.support.components import component
from tests.support.hosts import eventually
from tests.upstream import peer

PROBE = Path(__file__).parent / "skills/probe.py"
ALL = ["local", "0.3", "0.4", "0.5"]


def worlds(*names):
    return pytest.mark.parametrize("guest", names, indirect=True)


# Upstream's has WASI 0.2.0 and Python 3.12; ours have later ones.
both_runtimes = worlds("local", "0.3")


@dataclasses.dataclass
class Guest:
    skill: object
    threads: ThreadPoolExecutor

    def start(self, code, caller):
        given = {"code": code}
        if self.skill.kind == "function":
            given = {"task": "python", "arguments": given}
        return self.threads.submit(caller.run, self.skill, given)

    def __call__(self, code, csi=None, caller=None):
        """Run `code` in the guest, and give the `result` that it sets."""
        caller = caller or Caller(csi or StubCsi())
        output = self.start(code, caller).result()
        last = output or (caller.items and caller.items[-1].text) or "{}"
        return json.loads(last).get("result")


@pytest.fixture(scope="module")
def sandbox():
    sandbox = Sandbox(Limits(skill_memory="96MiB", skill_output="4MiB"), cache_dir())
    yield sandbox
    sandbox.close()


@pytest.fixture(scope="module")
def guests(sandbox, tmp_path_factory):
    """Each world's guest, made on first use."""

    def make(world):
        if world == "local":
            return asyncio.run(Drafts(sandbox).load(PROBE))
        path = peer.component("capabilities") if world == "0.3" else component(PROBE, "pharia")
        if world == "0.5":
            # No SDK builds for 0.5, which differs from 0.4 in its number alone.
            renamed = path.read_bytes().replace(b"@0.4.0", b"@0.5.0")
            assert b"pharia:skill/inference@0.5.0" in renamed
            path = tmp_path_factory.mktemp("guest") / "probe.wasm"
            path.write_bytes(renamed)
        return load(sandbox, path)

    made, before = {}, threading.stack_size(STACK_SIZE)
    with ThreadPoolExecutor(16) as threads:
        yield lambda world: made.get(world) or made.setdefault(world, Guest(make(world), threads))
    threading.stack_size(before)


@pytest.fixture
def guest(guests, request):
    return guests(request.param)


class Everything(ScriptedCsi):
    """Answers each call with values that use every field, and keeps the requests."""

    LOGPROBS = [ps.Distribution(ps.Logprob(b"\xc3", -0.5), [ps.Logprob(b"\xff\x00", -1.25)])]

    def complete_concurrent(self, requests):
        replies = super().complete_concurrent(requests)
        return [dataclasses.replace(reply, logprobs=self.LOGPROBS) for reply in replies]

    def chat_concurrent(self, requests):
        replies = super().chat_concurrent(requests)
        return [dataclasses.replace(reply, logprobs=self.LOGPROBS) for reply in replies]

    def chunk_concurrent(self, requests):
        self.requests += requests
        return [[ps.Chunk("größer", 0), ps.Chunk("als", 7)] for _ in requests]

    def select_language_concurrent(self, requests):
        self.requests += requests
        return [request.languages[-1] if request.text else None for request in requests]

    def documents(self, paths):
        self.requests += paths
        return [ps.Document(p, [ps.Text("ü"), ps.Image()], {"a": [1, None]}) for p in paths]

    def documents_metadata(self, paths):
        self.requests += paths
        return [None if path.name == "bare" else {"é": 1.5} for path in paths]


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def everything():
    path, cursors = ps.DocumentPath("n", "c", "d"), (ps.Cursor(1, 2), ps.Cursor(3, 4))
    hits = [ps.SearchResult(path, "found", 0.25, *cursors, 7, ["Terms"])]
    return Everything(["Grü", "ße", ps.FinishReason.CONTENT_FILTER], "2", tools=[add], hits=hits)


SAMPLING = "max_tokens=3, temperature=0.5, top_p=0.9, frequency_penalty=0.1, presence_penalty=0.2"
CALLS = {
    "complete": f"""
full = ps.CompletionParams({SAMPLING}, top_k=4, stop=["a", "ß"], return_special_tokens=False,
                           logprobs=ps.TopLogprobs(2), echo=True)
requests = [ps.CompletionRequest("m", "one", full), ps.CompletionRequest("n", "")]
result = [
    [r.text, r.finish_reason, r.usage, [[list(p.token), p.logprob] for d in r.logprobs
                                        for p in [d.sampled, *d.top]]]
    for r in csi.complete_concurrent(requests)
]""",
    "completion_stream": """
with csi.completion_stream("m", "one", ps.CompletionParams(logprobs="sampled")) as reply:
    result = [[event.text for event in reply.stream()], reply.finish_reason(), reply.usage()]""",
    "chat": f"""
said = [ps.Message.system("s"), ps.Message.user("u"), ps.Message.assistant("a"),
        ps.Message.tool("t")]
r = csi.chat("m", said, ps.ChatParams({SAMPLING}, logprobs="sampled"))
result = [r.message.role, r.message.content, r.finish_reason, r.usage, len(r.logprobs)]""",
    "chat_stream": """
with csi.chat_stream("m", [ps.Message.user("u")]) as reply:
    result = [reply.role, [e.content for e in reply.stream()], reply.finish_reason(), reply.usage()]
""",
    "chunk": 'result = csi.chunk("größer als", ps.ChunkParams("m", 5, 1))',
    "select_language": """
both = [ps.Language.English, ps.Language.NorwegianBokmål]
result = [csi.select_language("hei", both), csi.select_language("", both)]""",
    "search": """
import datetime
when = datetime.datetime(2024, 5, 6, 7, 8, tzinfo=datetime.timezone(datetime.timedelta(hours=2)))
numbers = [ps.GreaterThan, ps.GreaterThanOrEqualTo, ps.LessThan, ps.LessThanOrEqualTo]
dates = [ps.After, ps.AtOrAfter, ps.Before, ps.AtOrBefore]
filters = [
    ps.With([ps.MetadataFilter("n", test(1.5)) for test in numbers]),
    ps.WithOneOf([ps.MetadataFilter("a[].b", ps.EqualTo(v)) for v in ("1", -1, True, False)]),
    ps.Without([ps.MetadataFilter("d", c) for c in [*(t(when) for t in dates), ps.IsNull()]]),
]
hits = csi.search(ps.IndexPath("n", "c", "i"), "query", 3, 0.1, filters)
result = [[hit.document_path, hit.content, hit.score, hit.start, hit.end] for hit in hits]""",
    "documents": """
paths = [ps.DocumentPath("n", "c", name) for name in ("bare", "other")]
result = [csi.documents(paths), csi.documents_metadata(paths)]""",
    "tools": """
calls = [ps.InvokeRequest("add", {"a": 1, "b": 2}), ps.InvokeRequest("odd", {"x": [None, "ü"]})]
good, bad = csi.invoke_tool_concurrent(calls)
listed = [[tool.name, tool.description, tool.input_schema] for tool in csi.list_tools()]
result = [good.contents, bad.message, listed]""",
}


def assert_same_as_without_a_sandbox(guest, code, new_csi):
    inside, outside = new_csi(), new_csi()
    scope = {"csi": outside, "ps": ps}
    exec(code, scope)
    assert guest(code, inside) == to_jsonable_python(scope["result"])
    assert inside.requests == outside.requests != []


@worlds(*ALL)
@pytest.mark.parametrize("call", CALLS)
def test_a_call_crosses_the_sandbox_unchanged_both_ways(guest, call):
    assert_same_as_without_a_sandbox(guest, CALLS[call], everything)


@worlds("local")
def test_a_hit_keeps_the_page_and_headings_that_pharias_interface_lacks(guest):
    code = 'result = csi.search(ps.IndexPath("n", "c", "i"), "query")'
    assert_same_as_without_a_sandbox(guest, code, everything)


@worlds("0.3")
def test_the_functions_that_only_older_sdks_call_work_too(guest):
    code = """
from pharia_skill.bindings.imports import chunking, inference
size = chunking.ChunkParams("m", 5, 0)
asked = [chunking.ChunkWithOffsetRequest("größer als", size, wanted) for wanted in (False, True)]
params = inference.CompletionParams(3, *[None] * 3, [], True, None, None, inference.Logprobs_No())
result = [
    chunking.chunk([chunking.ChunkRequest("größer als", size)]),
    [[last.byte_offset, last.character_offset] for _, last in chunking.chunk_with_offsets(asked)],
    inference.complete([inference.CompletionRequest("m", "one", params)])[0].text,
]"""
    csi = everything()
    assert guest(code, csi) == [[["größer", "als"]], [[9, None], [9, 7]], "Grüße"]
    assert csi.requests[-1] == ps.CompletionRequest("m", "one", ps.CompletionParams(max_tokens=3))


THOUGHTFUL = [Reasoning("hm"), "text", ps.ToolCall("id-1", "add", {"a": 1, "b": "ü"})]


@worlds("local", "0.4", "0.5")
@pytest.mark.parametrize(
    "choice",
    [
        'tool_choice="none", response_format="json_object"',
        'tool_choice="required", response_format="text", reasoning_effort="minimal"',
        'tool_choice=ps.NamedToolChoice("t"), parallel_tool_calls=False,'
        'response_format=ps.JsonSchema("s", "d", {"const": "ü"}, True)',
    ],
    ids=["none", "required", "named"],
)
def test_reasoning_tool_calls_and_formats_cross_unchanged(guest, choice):
    code = f"""
said = [ps.Message.developer("d"), ps.Message.assistant(None, [ps.ToolCall("0", "t", {{"a": 1}})],
        "why"), ps.Message.tool("r", "0")]
tools = [ps.Tool("t", "d", {{"type": "object"}}, True), ps.Tool("bare")]
params = ps.ChatParams(max_completion_tokens=9, tools=tools, {choice})
whole = csi.chat("m", said, params)
with csi.chat_stream("m", said, params) as reply:
    result = [whole.message, whole.finish_reason, reply.consume_message(), reply.finish_reason()]
"""
    assert_same_as_without_a_sandbox(guest, code, lambda: ScriptedCsi(THOUGHTFUL, THOUGHTFUL))


@worlds("0.3")
def test_a_release_guest_sees_neither_reasoning_nor_tool_calls(guest):
    code = """
said = [ps.Message.user("u")]
whole, silent = csi.chat("m", said), csi.chat("m", said)
with csi.chat_stream("m", said) as reply:
    result = [whole.message.content, whole.finish_reason, silent.message.content,
              [event.content for event in reply.stream()], reply.finish_reason()]
"""
    csi = ScriptedCsi(THOUGHTFUL, THOUGHTFUL[2], THOUGHTFUL)
    assert guest(code, csi) == ["text", "stop", "", ["text"], "stop"]


@worlds("local", "0.3")
def test_streamed_logprobs_keep_their_bytes_and_nan(guest):
    class Unsure(StubCsi):
        def _chat_stream(self, model, messages, params):
            logprobs = [ps.Distribution(ps.Logprob(b"\xe2\x82", math.nan), [])]
            return ChatEvents([MessageBegin("assistant"), MessageAppend("", logprobs)])

    code = """
sampled = csi.chat_stream("m", []).next().logprobs[0].sampled
result = [list(sampled.token), str(sampled.logprob)]"""
    assert guest(code, Unsure()) == [[0xE2, 0x82], "nan"]


@worlds("local", "0.4", "0.5")
def test_what_a_skill_writes_arrives_in_order(guest):
    caller = Caller()
    code = """
writer.begin_message("assistant")
writer.append_to_reasoning("hm")
writer.append_to_message("Grüße")
writer.end_message(Output(result=1))
writer.begin_message()
writer.end_message()"""
    guest(code, caller=caller)
    assert caller.items == [
        OutputItem("begin", "assistant"),
        OutputItem("reasoning", "hm"),
        OutputItem("append", "Grüße"),
        OutputItem("end", '{"result":1}'),
        OutputItem("begin"),
        OutputItem("end"),
    ]


@worlds("0.4", "0.5")
def test_a_streaming_pharia_component_has_only_its_kind_as_metadata(guest):
    assert guest.skill.metadata(Caller().context) == SkillDescription(
        "message_stream", version="0.4"
    )


CATCHING = """
def attempt(ask):
    try:
        ask("m", [ps.Message.user("u")]).finish_reason()
    except BaseException as error:
        return f"{type(error).__name__}: {error}"
"""


@worlds("local")
def test_a_local_skill_catches_csi_failures_even_mid_stream(guest):
    csi = ScriptedCsi(NotFound("call"), NotFound("open"), ["a", NotFound("next")])
    code = f"{CATCHING}\nresult = list(map(attempt, [csi.chat, csi.chat_stream, csi.chat_stream]))"
    assert guest(code, csi) == ["CsiError: call", "CsiError: open", "CsiError: next"]


@worlds("0.3", "0.4")
@pytest.mark.parametrize("reply", [NotFound("No such model."), ["a", NotFound("No such model.")]])
def test_a_pharia_skill_cannot_catch_a_csi_failure(guest, reply):
    with pytest.raises(SkillAborted, match="No such model"):
        guest(f"{CATCHING}\nattempt(csi.chat_stream)", ScriptedCsi(reply))


@worlds("local", "0.3", "0.4")
def test_an_uncaught_csi_failure_aborts_the_call_in_the_same_words_everywhere(guest):
    with pytest.raises(SkillAborted) as raised:
        guest('csi.complete("m", "")', ScriptedCsi(NotFound("No such model.")))
    assert str(raised.value) == "CsiError: No such model."


@worlds("local", "0.3")
@pytest.mark.parametrize(("cause", "status"), [(PromptTooLong, 400), (Unsatisfied, 422)])
def test_an_input_that_the_model_cannot_serve_invites_no_retry(guest, cause, status):
    with pytest.raises(SkillAborted) as raised:
        guest('csi.complete("m", "")', ScriptedCsi(cause("It does not fit.")))
    assert (raised.value.status, raised.value.kind) == (status, "input")


@worlds("local", "0.3")
def test_no_skill_catches_an_interruption(guest):
    with pytest.raises(Interrupted):
        guest(f"{CATCHING}\nattempt(csi.chat_stream)", ScriptedCsi(["a", Interrupted("Gone.")]))


@worlds("local", "0.3", "0.4")
def test_an_exception_gives_its_type_and_message_and_the_traceback_apart(guest):
    with pytest.raises(SkillRaised) as raised:
        guest("def secret(): raise ValueError('two\\nlines')\nsecret()")
    assert str(raised.value) == "ValueError: two\nlines"
    assert "in secret" in raised.value.traceback


@worlds("local", "0.3", "0.4")
def test_invalid_input_is_refused_without_a_traceback_in_the_message(guest):
    with pytest.raises(SkillRaised, match="Field required") as raised:
        Caller().run(guest.skill, {})
    assert "Traceback" not in str(raised.value)


class Endless(StubCsi):
    """Its chat streams never end. It counts those that are open."""

    open = 0

    def _chat_stream(self, model, messages, params):
        def events():
            self.open += 1
            try:
                yield MessageBegin("assistant")
                while True:
                    yield MessageAppend("x")
            finally:
                self.open -= 1

        # Kept, so that only an explicit close ends it.
        vars(self).setdefault("streams", []).append(ChatEvents(events()))
        return self.streams[-1]


@both_runtimes
def test_too_many_open_streams_end_the_call_and_are_all_closed(guest):
    csi = Endless()
    with pytest.raises(SkillAborted, match=r"limit of 64 \(limits.open-streams\)"):
        guest('kept = [csi.chat_stream("m", []) for _ in range(65)]', csi)
    assert (len(csi.streams), csi.open) == (64, 0)


@both_runtimes
def test_streams_that_are_closed_or_read_to_the_end_do_not_count(guest):
    closed = 'for _ in range(100):\n    with csi.chat_stream("m", []): pass\nresult = 1'
    assert guest(closed, Endless()) == 1
    read = """
kept = [(r := csi.completion_stream("m", "ab"), r.usage()) for _ in range(100)]
result = len(kept)"""
    assert guest(read) == 100


@both_runtimes
def test_cancelling_a_call_closes_its_stream(guest):
    caller = Caller(Endless())
    running = guest.start('for _ in csi.chat_stream("m", []).stream(): pass', caller)
    eventually(lambda: caller.csi.open)
    caller.call.cancelled.set()
    assert isinstance(running.exception(), Interrupted)
    assert caller.csi.open == 0


@both_runtimes
@pytest.mark.parametrize(
    "runaway", ["while True: pass", "time.sleep(10**6)", "while True: print('x' * 999)"]
)
def test_the_deadline_ends_a_skill_that_catches_everything(guest, runaway):
    code = f"while True:\n    try: exec({runaway!r})\n    except BaseException: pass"
    with pytest.raises(Interrupted, match=r"ran past 0\.3 s"):
        guest(code, caller=Caller(seconds=0.3))


@both_runtimes
def test_cancelling_wakes_a_sleeping_skill(guest):
    caller = Caller()
    running = guest.start("print('asleep'); time.sleep(10**6)", caller)
    eventually(lambda: caller.printed)
    caller.call.cancelled.set()
    assert str(running.exception()) == "The call was cancelled."


@both_runtimes
@pytest.mark.parametrize(
    "runaway",
    [
        "x = bytearray(1 << 30)",
        "x = []\nwhile True: x.append(bytearray(1 << 20))",
        "x = []\nwhile True: x.append((len(x), bytes(200)))",
        "result = 'x' * 50_000_000",
        "x = bytearray(40 << 20)\nraise SystemError('error return without exception set')",
    ],
    ids=["at-once", "in-blocks", "in-crumbs", "in-native-code", "with-the-error-lost"],
)
def test_runaway_memory_names_the_limit(guest, sandbox, runaway):
    with pytest.raises(SkillAborted, match=r"96 MiB \(limits.skill-memory\)"):
        guest(runaway)
    assert sandbox.guest_memory == 0


@both_runtimes
def test_a_system_error_with_memory_to_spare_is_the_skills_own(guest):
    with pytest.raises(SkillRaised, match="SystemError: mine"):
        guest("raise SystemError('mine')")


@both_runtimes
@pytest.mark.parametrize(
    "deep",
    [
        "def f(): f()\nf()",
        "sys.setrecursionlimit(10**8)\ndef f(x): return list(map(f, [x]))\nf(1)",
        "json.loads('[' * 10**6)",
        "x = []\nfor _ in range(10**5): x = [x]\nrepr(x)",
    ],
    ids=["python", "through-c", "json", "repr"],
)
def test_deep_recursion_is_named_as_such(guest, deep):
    with pytest.raises((SkillRaised, SkillAborted), match=r"RecursionError|recursed too deeply"):
        guest(deep)


@worlds("local", "0.4")
def test_a_streams_output_is_limited_in_all(guest):
    with pytest.raises(SkillAborted, match=r"4 MiB \(limits.skill-output\)"):
        guest("writer.begin_message()\nwhile True: writer.append_to_message('x' * 10**5)")


@worlds("0.3")
def test_output_beyond_what_a_byte_list_can_carry_is_explained(guest):
    assert len(guest("result = 'x' * 2_700_000")) == 2_700_000
    with pytest.raises(SkillAborted, match=r"2\.7 MB .* --target local"):
        guest("result = 'x' * 2_800_000")


@both_runtimes
def test_a_guest_has_no_files_environment_or_network(guest, tmp_path):
    (tmp_path / "private").write_text("host data")
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"""
def refused(attempt):
    try:
        attempt()
    except OSError:
        return True
result = dict(os.environ).keys() - {{"PYTHONHOME", "PYTHONPATH", "PYTHONUNBUFFERED"}}
result = [list(result), sys.stdin.read(), *map(refused, [
    lambda: open({str(tmp_path / "private")!r}),
    lambda: open({str(tmp_path / "new")!r}, "w"),
    lambda: os.listdir({str(tmp_path)!r}),
    lambda: socket.socket().connect({server.getsockname()!r}),
    lambda: socket.socket(type=socket.SOCK_DGRAM),
    lambda: socket.getaddrinfo(b"localhost", {server.getsockname()[1]}),
])]"""
        assert guest(code) == [[], "", *[True] * 6]
    assert [path.name for path in tmp_path.iterdir()] == ["private"]


@both_runtimes
def test_a_guest_has_the_time_and_fresh_randomness(guest):
    code = """
start = time.monotonic()
time.sleep(0.05)
result = [time.time(), time.monotonic() - start, os.urandom(16).hex(), random.random()]"""
    before = time.time()
    first, second = guest(code), guest(code)
    assert before < first[0] < second[0] < time.time()
    assert first[1] >= 0.05
    assert first[2] != second[2]
    assert first[3] != second[3]


@both_runtimes
def test_both_standard_streams_reach_the_log(guest):
    caller = Caller()
    guest("print('ü' * 5000); print('no newline', end='', file=sys.stderr)", caller=caller)
    assert caller.printed.decode() == "ü" * 5000 + "\nno newline"


@both_runtimes
def test_exiting_ends_only_the_call(guest):
    with pytest.raises(SkillAborted, match="exited instead of returning"):
        guest("os._exit(0)")
    assert guest("result = 1") == 1


@both_runtimes
def test_concurrent_guests_keep_their_own_results_errors_and_prints(guest):
    def code(n):
        ending = ["result = text", "raise KeyError(text)", "csi.complete('m', '')"][n % 3]
        reading = f"csi.chat_stream('m', [ps.Message.user('{n}')]).consume_message()"
        return f"text = {reading}.content\nprint(text)\n{ending}"

    callers = [Caller(ScriptedCsi(list(f"n{n}"), NotFound(f"n{n}"))) for n in range(96)]
    running = [guest.start(code(n), caller) for n, caller in enumerate(callers)]
    for n, (caller, call) in enumerate(zip(callers, running, strict=True)):
        outcome = str(call.exception() or call.result().decode() or caller.items[-1].text)
        assert outcome == [f'{{"result":"n{n}"}}', f"KeyError: 'n{n}'", f"CsiError: n{n}"][n % 3]
        assert caller.printed.decode() == f"n{n}\n"


def test_the_runner_for_drafts_is_not_served_as_a_skill(sandbox):
    with pytest.raises(NotLoadable, match="runner for drafts"):
        load(sandbox, build_draft_runner(cache_dir(), lambda step: None))
