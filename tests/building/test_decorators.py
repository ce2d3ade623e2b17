import json
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

from pharia_skill.bindings.exports.skill_handler import Error_Internal, Error_InvalidInput
from pharia_skill.bindings.imports import streaming_output as wit
from pharia_skill.bindings.types import Err
from pharia_skill.testing import MessageRecorder, StubCsi

PRELUDE = """
import functools
from typing import TYPE_CHECKING
from pydantic import BaseModel, Field, RootModel, computed_field
from pharia_skill import AgentInput, Csi, MessageWriter, agent, message_stream, skill
class Input(BaseModel):
    topic: str
class Output(BaseModel):
    text: str
"""
ECHO = '''
@skill
def echo(csi: Csi, input: Input) -> Output:
    """Say it again."""
    return Output(text=csi.complete("m", input.topic).text)
'''
SPELL = """
@message_stream
def spell(csi: Csi, writer: MessageWriter[Output], input: Input) -> None:
    writer.begin_message()
    for letter in input.topic:
        writer.append_to_message(letter)
    writer.end_message(Output(text="done"))
"""


def module(source, first_line=""):
    names = {"__name__": "a_skill"}
    exec(first_line + PRELUDE + textwrap.dedent(source), names)
    return SimpleNamespace(**names)


def test_a_skill_is_still_a_function_that_a_test_can_call():
    skill = module(ECHO)
    input = skill.Input(topic="hi")
    assert skill.echo(StubCsi(), input).text == skill.echo(csi=StubCsi(), input=input).text == "hi"
    assert (skill.echo.__name__, skill.echo.__doc__) == ("echo", "Say it again.")


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("@skill\ndef f(input: Input) -> Output: ...", r"exactly 2 .* takes \(input\).*def f\(csi"),
        ("@skill\ndef f(csi, *, input: Input) -> Output: ...", "exactly 2 positional"),
        ("@skill\ndef f(csi, input) -> Output: ...", "input type, and has no annotation"),
        ("@skill\ndef f(csi, input: str) -> Output: ...", r"not str.*RootModel\[str\]"),
        ("@skill\ndef f(csi, input: list[Input]) -> Output: ...", r"not list\[.*Input\]"),
        ("@skill\ndef f(csi, input: BaseModel) -> Output: ...", "Use a subclass of BaseModel"),
        ("@skill\ndef f(csi, input: Input): ...", "return type, and has no annotation"),
        ("@skill\ndef f(csi, input: Input) -> None: ...", "return type .* not None"),
        ("@skill\ndef f(csi, input: 'Later') -> Output: ...", "'Later'.*above the skill"),
        ("@skill\nasync def f(csi, input: Input) -> Output: ...", "cannot be async"),
        ("@skill\nclass F: ...", "must be a function"),
        ("@message_stream\ndef f(csi, input: Input): ...", "exactly 3 .*writer: MessageWriter"),
        ("@message_stream\ndef f(csi, writer, input: Input): yield", "cannot yield"),
        ("@agent\ndef f(csi, writer, input: AgentInput) -> Output: ...", "must return None"),
        (ECHO + ECHO.replace("echo", "other"), "only one skill.*'echo' and 'other'"),
        (SPELL + SPELL.replace("spell", "other").replace("message_stream", "agent"), "only one"),
    ],
)
def test_a_wrong_signature_fails_at_import_and_says_what_to_change(source, advice):
    with pytest.raises(AssertionError, match=advice):
        module(source)


def test_defining_the_same_skill_again_replaces_it():
    skill = module(ECHO + ECHO.replace("Say it again.", "Edited."))
    assert skill.SkillHandler().metadata().description == "Edited."


def test_string_annotations_work_and_only_the_models_must_exist():
    source = """
        def outer():
            class Local(RootModel[int]): ...
            @skill
            def f(csi: OnlyForTypeCheckers, input: "Local") -> Output:
                return Output(text=str(input.root + 1))
        outer()
        @message_stream
        def g(csi: Csi, writer: OnlyForTypeCheckers[None], input: Input) -> None: ...
    """
    skill = module(source, first_line="from __future__ import annotations")
    assert skill.SkillHandler().run(b"1") == b'{"text":"2"}'


def test_a_skill_may_sit_on_another_modules_decorator():
    skill = module(ECHO.replace("@skill", "@skill\n@functools.lru_cache(0)"))
    assert skill.SkillHandler(StubCsi()).run(b'{"topic": "hi"}') == b'{"text":"hi"}'


def test_the_skill_handler_global_speaks_upstreams_bindings():
    skill = module(ECHO)
    assert skill.echo.__globals__["SkillHandler"] is skill.SkillHandler
    metadata = skill.SkillHandler().metadata()
    assert json.loads(metadata.input_schema)["required"] == ["topic"]
    assert json.loads(metadata.output_schema)["required"] == ["text"]
    for input, kind, text in [
        (b"{}", Error_InvalidInput, "Field required"),
        (b"not json", Error_InvalidInput, "Invalid JSON"),
        (b'{"topic": "hi"}', Error_Internal, "no host here"),
    ]:
        with pytest.raises(Err) as caught:
            skill.SkillHandler().run(input)
        assert isinstance(caught.value.value, kind)
        assert caught.value.value.value.startswith("Traceback")
        assert text in caught.value.value.value


def test_a_validation_error_inside_the_skill_is_not_blamed_on_the_input():
    skill = module("@skill\ndef f(csi, input: Input) -> Output: return Output()")
    with pytest.raises(Err) as caught:
        skill.SkillHandler().run(b'{"topic": ""}')
    assert isinstance(caught.value.value, Error_Internal)


def test_the_output_schema_describes_what_is_written():
    source = """
        class Person(BaseModel):
            first_name: str = Field(alias="firstName")
            @computed_field
            def initial(self) -> str: return self.first_name[0]
        @skill
        def f(csi, input: Person) -> Person: return input
    """
    handler = module(source).SkillHandler()
    written = json.loads(handler.run(b'{"firstName": "Al"}'))
    assert json.loads(handler.metadata().output_schema)["required"] == list(written)
    assert json.loads(handler.metadata().input_schema)["required"] == ["firstName"]


def test_the_message_stream_global_writes_upstreams_items():
    items = []
    module(SPELL).MessageStream().run(b'{"topic": "ab"}', SimpleNamespace(write=items.append))
    assert items == [
        wit.MessageItem_MessageBegin(wit.BeginAttributes(None)),
        wit.MessageItem_MessageAppend("a"),
        wit.MessageItem_MessageAppend("b"),
        wit.MessageItem_MessageEnd(b'{"text":"done"}'),
    ]


def test_a_call_opens_a_span_with_its_input_and_output(monkeypatch):
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    skill = module(ECHO + SPELL)
    skill.echo(StubCsi(), skill.Input(topic="hi"))
    skill.spell(StubCsi(), MessageRecorder(), skill.Input(topic="hi"))

    echo, spell = exporter.get_finished_spans()
    assert (echo.name, spell.name) == ("echo", "spell")
    assert dict(echo.attributes) == {"input": '{"topic":"hi"}', "output": '{"text":"hi"}'}
    assert json.loads(spell.attributes["output"])["content"] == "hi"


@pytest.mark.parametrize(
    "first", ["import pharia_skill", "import pharia_skill.message_stream.writer"]
)
def test_message_stream_is_both_the_decorator_and_a_module(first):
    code = f"""{first}
from pharia_skill.message_stream import MessageWriter, agent, message_stream
from pharia_skill.cli import main
assert pharia_skill.message_stream is message_stream and pharia_skill.agent is agent
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_wrong_signature_is_a_type_error(tmp_path):
    wrong = [
        "@skill\ndef a(input: Input) -> Output: raise ValueError",
        "@skill\ndef b(csi: Csi, input: str) -> Output: raise ValueError",
        "@skill\ndef c(csi: Csi, input: Input) -> str: raise ValueError",
        "@skill\ndef d(input: Input, csi: Csi) -> Output: raise ValueError",
        "@skill\nasync def e(csi: Csi, input: Input) -> Output: raise ValueError",
        "@message_stream\ndef f(csi: Csi, input: Input) -> None: pass",
        "@agent\ndef g(csi: Csi, w: MessageWriter[None], i: Input) -> Output: raise ValueError",
        "def h(csi: Csi) -> str: return echo(csi, Input(topic=''))",
        "def i(csi: Csi, w: MessageWriter[None]) -> None: spell(csi, w, Input(topic=''))",
    ]
    lines, expected = (PRELUDE + ECHO + SPELL).splitlines(), set()
    for source in wrong:
        expected.add(len(lines) + 1)
        lines += source.splitlines()
    (tmp_path / "typed.py").write_text("\n".join(lines))
    cache = Path(__file__).parents[2] / ".mypy_cache/as-a-user"
    command = [sys.executable, "-m", "mypy", "--strict", f"--cache-dir={cache}", "typed.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    assert found == expected, report
