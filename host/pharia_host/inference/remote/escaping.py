"""Keeps the spelling of a special token from becoming that token on another server.

The server tokenizes the whole prompt, and takes no flag for the parts that are only text. So each
such spelling gets an invisible character, which is taken out of the reply again.
"""

import re
from collections.abc import AsyncGenerator, Collection, Iterable
from contextlib import aclosing
from dataclasses import replace
from functools import lru_cache
from typing import Any

from pharia_skill.csi.inference import ChatEvent, MessageAppend, Reasoning, ToolCallEvent
from pharia_skill.csi.wire import dumps

from ...constraints.lark import prefix_tree

# The word joiner, and the format characters beside it, which ordinary text hardly ever holds.
_MARKS = "\u2060\u2061\u2062\u2063\u2064\u206a\u206b\u206c\u206d\u206e\u206f"
# The shapes that model families give their special tokens. HTML and most XML have none of them.
USUAL_SPELLING = re.compile(
    r"""<[|｜][^\s<>\[]{0,64}> | <[^\s<>\[]{1,64}[|｜]> | ◁/?\w{1,32}▷ | \]~!?b[\[\]] | \[e~\[
    | </?( s | unk | [be]os | [se]op | pad | sep | think | role | TOOLCALL | TOOL_RESPONSE
        | AVAILABLE_TOOLS | (start|begin|beginning|end)_(of_)?(turn|sentence|document|image|audio)
        | (start|end)_function_\w{1,16} | (tool|arg|im)_\w{1,16} | (SPECIAL_|extra_id_|unused)\d+
        | (seed|minimax|mm):\w{1,32} )>
    | \[/?( INST | SYSTEM_PROMPT | AVAILABLE_TOOLS | TOOL_(CALLS|RESULTS|CONTENT) | ARGS | CALL_ID
        | THINK | IMG(_END|_BREAK)? | [gs]?MASK | CLS | SEP | BOS | EOS )\]""",
    re.VERBOSE,
)
# What else could be one. Only the model's tokenizer can tell.
_TAG = re.compile(r"</?[^\W\d][\w:.-]{0,47}>|\[/?[A-Z_]{3,32}\]")
_MOST_SPELLINGS = 8192
# Templates look for these in what the assistant has said, and they end no turn.
_ASSISTANTS_OWN = ("<think>", "</think>", "[THINK]", "[/THINK]", "<tool_call>", "</tool_call>")


def unusual_tags(texts: Iterable[str]) -> set[str]:
    """Those that may be special tokens, though their shape does not show it."""
    tags = {found[0] for text in texts for found in _TAG.finditer(text)}
    return {tag for tag in tags if not USUAL_SPELLING.fullmatch(tag)}


class Escaper:
    """One request's. `special` are the model's own tokens, as far as they are known.

    The mark is a character that the JSON value `prompt` lacks, so that a caller's own survive.
    """

    def __init__(self, special: frozenset[str], prompt: Any = None) -> None:
        self._spellings = [USUAL_SPELLING, *([_any_of(special)] if special else [])]
        self._prompt, self._mark = prompt, ""

    def escape(self, value: Any, keep: Collection[str] = ()) -> Any:
        """A copy of a JSON value, in whose strings and keys no special token is spelled."""
        match value:
            case str():
                for spelling in self._spellings:
                    value = spelling.sub(lambda found: self._broken(found[0], keep), value)
            case list():
                return [self.escape(item, keep) for item in value]
            case dict():
                keep = _ASSISTANTS_OWN if value.get("role") == "assistant" else ()
                return {
                    self.escape(key): self.escape(item, keep if key == "content" else ())
                    for key, item in value.items()
                }
        return value

    def restore(self, events: AsyncGenerator[ChatEvent, None]) -> AsyncGenerator[ChatEvent, None]:
        """What the model copies from the prompt comes back as the caller wrote it."""
        return _restored(events, self._mark) if self._mark else events

    def _broken(self, spelling: str, keep: Collection[str]) -> str:
        if spelling in keep:
            return spelling
        if not self._mark:
            text = dumps(self._prompt)
            self._mark = next((mark for mark in _MARKS if mark not in text), _MARKS[-1])
        return spelling[0] + self._mark + spelling[1:]


@lru_cache(16)
def _any_of(spellings: frozenset[str]) -> re.Pattern[str]:
    if len(spellings) > _MOST_SPELLINGS:
        return _TAG
    return re.compile(prefix_tree(sorted(spellings), re.escape))


async def _restored(
    events: AsyncGenerator[ChatEvent, None], mark: str
) -> AsyncGenerator[ChatEvent, None]:
    async with aclosing(events):
        async for event in events:
            if isinstance(event, MessageAppend | Reasoning):
                event = replace(event, content=event.content.replace(mark, ""))
            elif isinstance(event, ToolCallEvent):
                chunks = [
                    replace(chunk, arguments=(chunk.arguments or "").replace(mark, ""))
                    for chunk in event.tool_calls
                ]
                event = ToolCallEvent(chunks)
            yield event
