"""`pharia-skill new`, and the skills, tests and projects that it writes."""

import keyword
import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

import click

_LIBRARIES = {"pharia_host", "pharia_skill", "pydantic", "pytest", "tzdata"}


@dataclass(frozen=True)
class _SkillTemplate:
    skill: str
    test: str
    input: str
    others: Mapping[str, str] = field(default_factory=dict)
    """Further files, by name."""


_FUNCTION = _SkillTemplate(
    skill='''\
from pydantic import BaseModel, Field

from pharia_skill import ChatParams, Csi, Message, skill


class Input(BaseModel):
    question: str = Field(examples=["Why is the sky blue?"])


class Output(BaseModel):
    answer: str


@skill
def $function(csi: Csi, input: Input) -> Output:
    """Answer a question."""
    messages = [Message.system("Answer briefly."), Message.user(input.question)]
    response = csi.chat("default", messages, ChatParams(max_tokens=256))
    return Output(answer=response.message.content or "")
''',
    test="""\
from $module import Input, Output, $function

from pharia_skill.testing import ScriptedCsi


def test_the_model_answers_the_question() -> None:
    csi = ScriptedCsi("Air scatters blue light.")

    output = $function(csi, Input(question="Why is the sky blue?"))

    assert output == Output(answer="Air scatters blue light.")
    assert csi.requests[0].messages[-1].content == "Why is the sky blue?"
""",
    input='{"question": "Why is the sky blue?"}',
)

_STREAM = _SkillTemplate(
    skill='''\
from pydantic import BaseModel, Field

from pharia_skill import ChatParams, Csi, FinishReason, Message, MessageWriter, message_stream


class Input(BaseModel):
    question: str = Field(examples=["Why is the sky blue?"])


class Ending(BaseModel):
    finish_reason: FinishReason


@message_stream
def $function(csi: Csi, writer: MessageWriter[Ending], input: Input) -> None:
    """Answer a question, word by word."""
    messages = [Message.system("Answer briefly."), Message.user(input.question)]
    with csi.chat_stream("default", messages, ChatParams(max_tokens=256)) as response:
        writer.forward_response(response, lambda done: Ending(finish_reason=done.finish_reason()))
''',
    test="""\
from $module import Ending, Input, $function

from pharia_skill import FinishReason
from pharia_skill.testing import MessageRecorder, ScriptedCsi


def test_the_answer_is_streamed_as_one_message() -> None:
    csi = ScriptedCsi(["Air scatters ", "blue light."])
    writer = MessageRecorder[Ending]()

    $function(csi, writer, Input(question="Why is the sky blue?"))

    (message,) = writer.messages()
    assert message.content == "Air scatters blue light."
    assert message.payload == Ending(finish_reason=FinishReason.STOP)
""",
    input='{"question": "Why is the sky blue?"}',
)

_AGENT = _SkillTemplate(
    skill='''\
from pharia_skill import AgentInput, ChatParams, Csi, Message, MessageWriter, agent


def multiply_numbers(a: int, b: int) -> int:
    """Multiply two whole numbers."""
    return a * b


@agent
def $function(csi: Csi, writer: MessageWriter[None], input: AgentInput) -> None:
    """Continue a conversation, with a tool at hand."""
    messages = [Message.system("You are a helpful assistant."), *input.as_chat_messages()]
    params = ChatParams(max_tokens=256)
    with csi.chat_stream("default", messages, params, tools=[multiply_numbers]) as response:
        writer.forward_response(response)
''',
    test="""\
from $module import $function

from pharia_skill import AgentInput, AgentMessage, ToolCall
from pharia_skill.testing import MessageRecorder, ScriptedCsi


def test_the_model_gets_the_result_of_the_tool_that_it_calls() -> None:
    csi = ScriptedCsi(ToolCall("1", "multiply_numbers", {"a": 17, "b": 23}), "It is 391.")
    writer = MessageRecorder[None]()
    question = AgentMessage(role="user", content="What is 17 times 23?")

    $function(csi, writer, AgentInput(messages=[question]))

    assert csi.requests[-1].messages[-1].content == "391"
    assert writer.messages()[0].content == "It is 391."
""",
    input='{"messages": [{"role": "user", "content": "What is 17 times 23?"}]}',
)

_PROJECT = _SkillTemplate(
    skill='''\
from typing import Literal

from pydantic import BaseModel, Field

from pharia_skill import Csi, Message, skill

INSTRUCTIONS = (
    "Which team should handle the customer's message? "
    "billing: charges, invoices and refunds. "
    "shipping: parcels and delivery. "
    "technical: errors, crashes and logging in."
)


class Input(BaseModel):
    text: str = Field(examples=["My parcel has not arrived."])


class Output(BaseModel):
    team: Literal["billing", "shipping", "technical"]


@skill
def $function(csi: Csi, input: Input) -> Output:
    """Send a customer's message to a team."""
    messages = [Message.system(INSTRUCTIONS), Message.user(input.text)]
    return csi.extract("default", messages, Output)
''',
    test="""\
from $module import Input, Output, $function

from pharia_skill.testing import ScriptedCsi


def test_the_model_reads_the_message_and_picks_the_team() -> None:
    csi = ScriptedCsi(Output(team="shipping"))

    output = $function(csi, Input(text="My parcel has not arrived."))

    assert output.team == "shipping"
    assert csi.requests[0].messages[-1].content == "My parcel has not arrived."
""",
    input='{"text": "My parcel has not arrived."}',
    others={
        # The cases are model-written and model-labelled.
        "cases.csv": """\
text,expected.team
My card was charged twice this month.,billing
Could you send me the invoice for April?,billing
I cancelled last week and still have no refund.,billing
Why has the price of my plan gone up?,billing
The tracking page has not changed for six days.,shipping
The box arrived crushed and wet.,shipping
Can you deliver to my office instead?,shipping
The courier left my order with a stranger.,shipping
The app closes when I open the settings.,technical
My password is refused since the update.,technical
Every export ends with error 500.,technical
The search page stays blank in my browser.,technical
""",
        "config.toml": """\
# `pharia-host` reads this file when it runs in this folder.

[models]
# What the skill's "default" stands for: a hub id, a folder or a GGUF file.
default = "ibm-granite/granite-4.0-350m"

[namespaces.local]
# `pharia-host run` serves the skills in this folder.
directory = "."
""",
    },
)

_TEMPLATES = {"function": _FUNCTION, "stream": _STREAM, "agent": _AGENT}


@click.command()
@click.argument("name", type=click.Path(path_type=Path, readable=False))
@click.option(
    "--kind",
    type=click.Choice(list(_TEMPLATES)),
    default="function",
    show_default=True,
    help="It answers with a value, streams its answer, or continues a conversation.",
)
@click.option(
    "--project", is_flag=True, help="Make the folder NAME, with labelled cases and a config too."
)
def new(name: Path, kind: str, project: bool) -> None:
    """Write a working skill, NAME.py, and its test.

    NAME may start with a folder, as in skills/summarize.
    """
    if project and kind != "function":
        raise click.UsageError("A project starts with a function. Add other kinds to it later.")
    module = _module_name(name)
    folder = name.parent / name.name.removesuffix(".py") if project else name.parent
    template = _PROJECT if project else _TEMPLATES[kind]
    skill, test = Path(f"{module}.py"), Path(f"test_{module}.py")
    _write(folder, module, template)
    if not project:
        skill, test = folder / skill, folder / test
    commands: dict[str, list[object]] = {
        "Test": ["pytest", test],
        "Try": ["pharia-host", "call", skill, "--input", template.input],
        "Score": ["pharia-host", "eval", skill, "cases.csv"] if project else [],
        "Serve": ["pharia-host", "run", *([] if project else [folder])],
        "Build": ["pharia-skill", "build", skill],
    }
    click.echo(
        f"Wrote the project {folder}. In that folder:\n"
        if project
        else f"Wrote {skill} and {test}.\n"
    )
    for purpose, command in commands.items():
        if command:
            click.echo(f"  {purpose:<6} {shlex.join(map(str, command))}")
    if not shutil.which("pytest"):
        click.echo("\nThe test needs `pip install pytest`.")


def _write(folder: Path, module: str, template: _SkillTemplate) -> None:
    """Writes nothing if one of the files exists."""
    files = {f"{module}.py": template.skill, f"test_{module}.py": template.test, **template.others}
    for name in (*files, f"{module}/__init__.py"):
        if (folder / name).exists():
            raise click.ClickException(f"{folder / name} exists already. Choose another name.")
    is_taken = re.search(rf"\b{module}\b", template.skill + template.test)
    names = {
        # Beside an `__init__.py`, pytest imports the test as a part of that package.
        "module": f".{module}" if (folder / "__init__.py").exists() else module,
        # The function must not hide a name that the template uses.
        "function": "run" if is_taken else module,
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            with (folder / name).open("x", encoding="utf-8") as file:
                file.write(Template(text).substitute(names))
    except OSError as error:
        raise click.ClickException(f"Cannot write {error.filename}: {error.strerror}.") from None


def _module_name(path: Path) -> str:
    from ..build.discovery import is_servable

    name = path.name.removesuffix(".py").replace("-", "_")
    if not name.isidentifier() or keyword.iskeyword(name):
        problem = "is no Python name. Use letters, digits and underscores, and start with a letter"
    elif name in sys.stdlib_module_names or name in _LIBRARIES:
        problem = f"is the name of another module. Try {name}_skill"
    elif not is_servable(name):
        problem = "looks like a test or a private module, and the host skips those"
    else:
        return name
    raise click.BadParameter(f"'{path.name}' {problem}.", param_hint="NAME")
