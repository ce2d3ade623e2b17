"""Parses a reply that was written elsewhere, with no grammar to keep it in shape."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from pharia_skill.csi.inference import Message, Tool

from ..config.limits import Limits
from ..constraints.json.schema import Schema
from ..constraints.recipe import argument_recipes, compile_here
from ..errors import InvalidRequest
from ..text.tokenizer import Tokenizer, read_named_tokens
from .format import CallIds, Format, Thinking
from .named import NAMED, named_format
from .parser import ReplyParser, to_message
from .probe import ON, Probe
from .selection import select_dialect
from .template import ChatTemplate


def parse_reply(
    format: str | os.PathLike[str],
    chunks: Iterable[str],
    tools: Iterable[Tool | Mapping[str, Any]] | None = None,
) -> Message:
    """The assistant's message in what a model wrote after its prompt, special tokens included.

    `format` is the name of a format, or a checkpoint's folder, which needs no weights. How the
    text is cut into `chunks` makes no difference. A call that is cut off is left out, and one
    that is malformed stays in the content. Arguments are not checked against their schema.
    """
    source, chunks = _source(format), list(chunks)
    offered = [t if isinstance(t, Tool) else Tool(**t.get("function", t)) for t in tools or ()]
    parser = ReplyParser(
        source.format,
        {tool.name: _schema(tool) for tool in offered},
        CallIds(source.format.ids),
        source.thinking("".join(chunks)),
        lead=source.format.indent,
        stops=source.format.stop_markers,
    )
    return to_message([piece for chunk in chunks for piece in parser.feed(chunk)] + parser.finish())


@dataclass(frozen=True)
class _Source:
    """A template may open the reasoning in the prompt: by default, or only when it is asked to."""

    format: Format
    opens_by_default: bool = False
    can_open: bool = False

    def thinking(self, text: str) -> Thinking:
        """The prompt is unknown, so the text has to tell how it ended."""
        format, start = self.format, text.lstrip()
        if not self.can_open or start.startswith(format.thinking.open):
            return Thinking.MAYBE
        before, closed, _ = text.partition(format.thinking.close)
        calls = any(trigger in before for trigger in format.triggers)
        if closed:
            under_way = self.opens_by_default or not calls
        else:
            finished = calls or text.rstrip().endswith(format.stop_markers)
            under_way = self.opens_by_default and not finished
        return Thinking.UNDER_WAY if under_way else Thinking.MAYBE


def _source(format: str | os.PathLike[str]) -> _Source:
    if isinstance(format, str) and any(named.name == format for named in NAMED):
        return _Source(named_format(format))
    if not (folder := Path(format).expanduser()).is_dir():
        names = ", ".join(named.name for named in NAMED)
        raise InvalidRequest(
            f"'{format}' is neither a checkpoint's folder nor one of the reply formats: {names}."
        )
    files = [*folder.glob("*.json"), *folder.glob("*.jinja"), *folder.glob("additional_*/*")]
    return _read(folder.resolve(), frozenset((f, f.stat().st_mtime_ns) for f in files))


@lru_cache(maxsize=16)
def _read(folder: Path, _versions: object) -> _Source:
    named = read_named_tokens(folder)
    if (template := ChatTemplate.find(folder, named)) is None:
        raise InvalidRequest(f"{folder} has no chat template, so the format cannot be derived.")
    markers, stops = list(named.values()), [named["eos_token"]] if "eos_token" in named else []
    if (folder / "tokenizer.json").is_file():
        tokenizer = Tokenizer(folder)
        markers, stops = list(tokenizer.markers), tokenizer.stop_markers
    format = select_dialect(str(folder), template, markers, stops).format
    probe = Probe(template)
    default, on = (
        format.thinks and format.thinking.at_end_of(prompt) is Thinking.UNDER_WAY
        for prompt in (probe.prompt(), probe.prompt(**ON))
    )
    return _Source(format, default, default or on)


def _schema(tool: Tool) -> Schema | None:
    """A parser needs it only to type bare values, and can do without."""
    try:
        schema = compile_here(argument_recipes([tool], Limits())[tool.name])
    except InvalidRequest:
        return None
    return schema if isinstance(schema, Schema) else None
