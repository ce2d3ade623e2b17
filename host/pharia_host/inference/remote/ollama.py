"""Ollama, through its own API.

Its OpenAI routes wrap a completion's prompt in the chat template, drop `top_k`, and cut a long
prompt short in silence. Neither API has `tool_choice`, regexes or grammars.
"""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import replace

from pharia_skill.csi.files import to_base64
from pharia_skill.csi.inference import (
    ChatEvent,
    ChatParams,
    CompletionParams,
    Embeddings,
    FinishReason,
    JsonSchema,
    Message,
    MessageAppend,
    NamedToolChoice,
    Role,
    TokenUsage,
    Tool,
    ToolCallChunk,
    ToolCallEvent,
)
from pharia_skill.csi.inference.streams import join_chat
from pharia_skill.csi.wire import dumps

from ...errors import InvalidRequest, Unsatisfied
from ..model import top_logprobs
from .connection import Json
from .escaping import Escaper
from .openai import (
    Body,
    OpenAiApi,
    chat_events,
    completion_events,
    function_tool,
    new_call_id,
    unit_vectors,
    without_nulls,
)
from .profiles import Effort, with_system_text
from .schemas import with_plain_patterns


class OllamaApi(OpenAiApi):
    def chat(
        self, messages: list[Message], params: ChatParams, effort: Effort
    ) -> AsyncGenerator[ChatEvent, None]:
        choice = params.tool_choice
        if choice == "required" or isinstance(choice, NamedToolChoice):
            return self._forced_call(messages, params, effort)
        names = {call.id: call.name for message in messages for call in message.tool_calls or ()}
        tools = [] if choice == "none" else params.tools or []
        turns = [_message(message, names) for message in messages]
        functions, shared = list(map(function_tool, tools)), self._shared(params)
        escaper = Escaper(self.special_tokens, [turns, functions, shared["format"]])
        own = {
            "messages": escaper.escape(turns),
            "tools": escaper.escape(functions) or None,
            "think": False if effort.word == "none" else effort.word,
        }
        single, top = params.parallel_tool_calls is False, top_logprobs(params)
        events = self.connection.stream(
            "../api/chat",
            without_nulls(shared | own),
            lambda lines: chat_events(_chunks(lines, single), top, params.confidence),
            lines=True,
        )
        return escaper.restore(events)

    async def require_vision(self, alias: str) -> None:
        """It is asked beforehand, since it gives no clear refusal of an image."""
        card = await self.connection.ask("../api/show", {"model": self.model}, dict)
        if "vision" not in card.get("capabilities", ["vision"]):
            raise InvalidRequest(
                f"Model '{alias}' cannot see images: Ollama lists no vision for '{self.model}'."
            )

    def complete(self, prompt: str, params: CompletionParams) -> AsyncGenerator[ChatEvent, None]:
        if params.max_tokens == 0:
            return _nothing()  # To Ollama, 0 means no limit.
        body = without_nulls(self._shared(params) | {"prompt": prompt, "raw": True})
        top = top_logprobs(params)
        return self.connection.stream(
            "../api/generate",
            body,
            lambda lines: completion_events(_chunks(lines), top),
            lines=True,
        )

    async def embed(self, texts: list[str]) -> Embeddings:
        def read(reply: Json) -> Embeddings:
            rows = [reply["embeddings"][index] for index in range(len(texts))]
            usage = TokenUsage(int(reply.get("prompt_eval_count") or 0), 0)
            return Embeddings(unit_vectors(rows), usage)

        body = {"model": self.model, "input": texts, "truncate": False}
        return await self.connection.ask("../api/embed", body, read)

    async def _forced_call(
        self, messages: list[Message], params: ChatParams, effort: Effort
    ) -> AsyncGenerator[ChatEvent, None]:
        """Ollama enforces only a schema, so it is asked for a tool's name and then its input."""
        spent = TokenUsage(0, 0)

        def ask(instruction: str, schema: Json) -> AsyncGenerator[ChatEvent, None]:
            wanted = JsonSchema("call", schema=schema)
            asked = replace(params, tools=None, tool_choice=None, response_format=wanted)
            return self.chat(with_system_text(messages, instruction), asked, effort)

        tools = {tool.name: tool for tool in params.tools or ()}
        name = next(iter(tools))
        if isinstance(params.tool_choice, NamedToolChoice):
            name = params.tool_choice.name
        elif len(tools) > 1:
            listing = "\n".join(map(_described, tools.values()))
            question = f"Choose one of these functions, and answer with its name:\n{listing}"
            async with aclosing(ask(question, {"enum": list(tools)})) as events:
                reply = join_chat([event async for event in events])
            spent = reply.usage
            if reply.finish_reason != FinishReason.STOP:
                yield reply.finish_reason
                yield spent
                return
            name = _chosen(reply.message.content or "", tools)

        schema = function_tool(tools[name])["function"]["parameters"]
        question = (
            f"Answer with the arguments for this function, in JSON:\n{_described(tools[name])}"
        )
        chunk = ToolCallChunk(0, new_call_id(), name)
        async with aclosing(ask(question, {"type": "object"} | schema)) as events:
            async for event in events:
                if isinstance(event, MessageAppend):
                    yield ToolCallEvent([replace(chunk, arguments=event.content)])
                    chunk = ToolCallChunk(0)
                elif isinstance(event, TokenUsage):
                    yield spent + event
                else:
                    yield FinishReason.TOOL_CALLS if event == FinishReason.STOP else event

    def _shared(self, params: ChatParams | CompletionParams) -> Body:
        newer = params.max_completion_tokens if isinstance(params, ChatParams) else None
        same = ("temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "seed")
        options = {name: getattr(params, name) for name in same}
        options |= {"num_predict": newer or params.max_tokens, "stop": params.stop or None}
        wanted, top = params.response_format, top_logprobs(params)
        schema: Json = "json" if wanted == "json_object" else None
        if isinstance(wanted, JsonSchema):
            schema = with_plain_patterns(wanted.schema) or "json"
        return {
            "model": self.model,
            "options": self._defaults() | without_nulls(options),
            "format": schema,
            "logprobs": top is not None,
            "top_logprobs": top,
            "truncate": False,
            "shift": False,
        }


def _described(tool: Tool) -> str:
    return dumps(function_tool(replace(tool, strict=None))["function"])


def _chosen(answer: str, tools: dict[str, Tool]) -> str:
    try:
        return tools[json.loads(answer)].name
    except (KeyError, TypeError, ValueError):
        raise Unsatisfied(f"The model named no tool, but said {answer[:200]!r}.") from None


def _message(message: Message, names: dict[str, str]) -> Body:
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls or ()
    ]
    return without_nulls(
        {
            "role": Role.System if message.role == Role.Developer else message.role,
            "content": message.content or "",
            "images": [to_base64(image.data) for image in message.images or ()] or None,
            "thinking": message.reasoning_content,
            "tool_calls": calls or None,
            "tool_call_id": message.tool_call_id,
            "tool_name": names.get(message.tool_call_id or ""),
        }
    )


async def _chunks(lines: AsyncIterator[Json], single: bool = False) -> AsyncIterator[Json]:
    """Its lines as OpenAI's chunks. With `single`, the calls after the first are left out."""
    count = 0
    async for line in lines:
        message, calls = line.get("message") or {}, []
        for call in message.get("tool_calls") or ():
            if not (single and count):
                function = call["function"]
                function = function | {"arguments": dumps(function.get("arguments") or {})}
                calls.append({"index": count, "id": call.get("id"), "function": function})
                count += 1
        delta = {"content": message.get("content"), "reasoning": message.get("thinking")}
        choice = {"delta": delta | {"tool_calls": calls}, "text": line.get("response")}
        usage = {
            "prompt_tokens": line.get("prompt_eval_count"),
            "completion_tokens": line.get("eval_count"),
        }
        ending = {
            "logprobs": {"content": line.get("logprobs")},
            "finish_reason": line.get("done_reason"),
        }
        yield {"choices": [choice | ending], "usage": usage}


async def _nothing() -> AsyncGenerator[ChatEvent, None]:
    yield FinishReason.LENGTH
    yield TokenUsage(0, 0)
