"""CSI results and events as OpenAI's choices."""

import math
from collections.abc import Sequence
from itertools import accumulate

from pharia_skill.csi.inference import (
    Assessment,
    ChatEvent,
    ChatResponse,
    Completion,
    CompletionAppend,
    CompletionEvent,
    Distribution,
    FinishReason,
    Logprob,
    MessageAppend,
    MessageBegin,
    Reasoning,
    TokenUsage,
    ToolCallChunk,
    ToolCallEvent,
)
from pharia_skill.csi.wire import dumps

from .bodies import Table

# OpenAI's stand-in for minus infinity, which JSON lacks.
_IMPOSSIBLE = -9999.0


def usage(tokens: TokenUsage) -> Table:
    return {
        "prompt_tokens": tokens.prompt,
        "completion_tokens": tokens.completion,
        "total_tokens": tokens.prompt + tokens.completion,
    }


def chat_choice(response: ChatResponse, *, assessed: bool) -> Table:
    given = response.message
    message: Table = {"role": "assistant", "content": given.content, "refusal": None}
    if given.reasoning_content:
        message["reasoning_content"] = given.reasoning_content
    if given.tool_calls:
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": dumps(call.arguments)},
            }
            for call in given.tool_calls
        ]
    return {
        "message": message,
        "logprobs": _chat_logprobs(response.logprobs),
        "finish_reason": response.finish_reason,
        **({"confidence": response.confidence, "closed": response.closed} if assessed else {}),
    }


def chat_delta(event: ChatEvent) -> Table:
    choice: Table = {"delta": {}, "logprobs": None, "finish_reason": None}
    match event:
        case MessageAppend(content, logprobs):
            choice.update(delta={"content": content}, logprobs=_chat_logprobs(logprobs))
        case Reasoning(content):
            choice["delta"] = {"reasoning_content": content}
        case ToolCallEvent(chunks):
            choice["delta"] = {"tool_calls": [_call_delta(chunk) for chunk in chunks]}
        case MessageBegin(role):
            choice["delta"] = {"role": role, "content": ""}
        case Assessment(confidence, closed):
            choice.update(confidence=confidence, closed=closed)
        case FinishReason():
            choice["finish_reason"] = event
    return choice


def _call_delta(chunk: ToolCallChunk) -> Table:
    name = {"name": chunk.name} if chunk.name else {}
    opening = {"id": chunk.id, "type": "function"} if chunk.id else {}
    function = {**name, "arguments": chunk.arguments or ""}
    return {"index": chunk.index, **opening, "function": function}


def completion_choice(completion: Completion) -> Table:
    return {
        "text": completion.text,
        "logprobs": _completion_logprobs(completion.logprobs, 0),
        "finish_reason": completion.finish_reason,
    }


class CompletionDeltas:
    """The choices of one stream. Their text offsets run on from chunk to chunk."""

    def __init__(self) -> None:
        self._offset = 0

    def __call__(self, event: CompletionEvent) -> Table:
        if not isinstance(event, CompletionAppend):
            return {"text": "", "logprobs": None, "finish_reason": event}
        logprobs = _completion_logprobs(event.logprobs, self._offset)
        self._offset += len(event.text)
        return {"text": event.text, "logprobs": logprobs, "finish_reason": None}


def token_logprobs(entries: Sequence[Distribution]) -> list[Table]:
    def token(entry: Logprob) -> Table:
        return {"token": _spelling(entry), "logprob": _number(entry), "bytes": list(entry.token)}

    return [{**token(e.sampled), "top_logprobs": list(map(token, e.top))} for e in entries]


def _chat_logprobs(entries: Sequence[Distribution]) -> Table | None:
    return {"content": token_logprobs(entries), "refusal": None} if entries else None


def _completion_logprobs(entries: Sequence[Distribution], offset: int) -> Table | None:
    if not entries:
        return None
    # A character counts for the token that holds its first byte.
    lengths = (sum(byte & 0xC0 != 0x80 for byte in e.sampled.token) for e in entries[:-1])
    return {
        "tokens": [_spelling(entry.sampled) for entry in entries],
        "token_logprobs": [_number(entry.sampled) for entry in entries],
        "top_logprobs": [{_spelling(t): _number(t) for t in e.top} or None for e in entries],
        "text_offset": list(accumulate(lengths, initial=offset)),
    }


def _spelling(entry: Logprob) -> str:
    text = entry.try_as_utf8()
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.token) if text is None else text


def _number(entry: Logprob) -> float | None:
    return None if math.isnan(entry.logprob) else max(entry.logprob, _IMPOSSIBLE)
