"""The routes for chat, responses, completions, embeddings and models."""

import base64
import struct
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import TypeVar

from fastapi import APIRouter, Request, Response

from pharia_skill.csi import CsiError
from pharia_skill.csi.inference import (
    ChatRequest,
    ChatResponse,
    Completion,
    EmbeddingRequest,
    Embeddings,
    MessageBegin,
    TokenUsage,
)

from ...config.limits import Limits
from ...inference.service import UnknownModel
from ..state import AccessDep, CsiDep, HostDep
from ..transport import (
    EventStream,
    for_caller,
    frame,
    json_body,
    json_response,
    read_json,
    result_response,
    until_hang_up,
)
from . import replies
from .bodies import Table
from .errors import BadParameter, OpenAiRoute, error_body
from .requests import ChatBody, CompletionBody, EmbeddingBody, Generation
from .responses import ResponseBody, ResponseWriter

router = APIRouter(prefix="/v1", tags=["openai"], route_class=OpenAiRoute)

Event = TypeVar("Event")
Reply = TypeVar("Reply", ChatResponse, Completion)


def _example(**body: object) -> Table:
    return json_body({"model": "default", **body})


@router.post(
    "/chat/completions", openapi_extra=_example(messages=[{"role": "user", "content": "Hello!"}])
)
async def create_chat_completion(request: Request, host: HostDep, csi: CsiDep) -> Response:
    """Answer a conversation, with tools and response formats enforced."""
    body, requests = await read_json(request, partial(_read_chat, host.settings.limits))
    if body.stream:
        head = _head("chatcmpl", "chat.completion.chunk", body)
        events = csi.stream("chat_stream", requests[0])
        return await _stream_choices(request, body, head, events, replies.chat_delta)
    responses = await until_hang_up(request.receive, csi.batch("chat", requests))
    choice = partial(replies.chat_choice, assessed=bool(body.on_limit or body.confidence))
    head = _head("chatcmpl", "chat.completion", body)
    return await result_response(responses, partial(_whole, body, head, choice))


@router.post("/responses", openapi_extra=_example(input="Hello!"))
async def create_response(request: Request, csi: CsiDep) -> Response:
    """Answer a conversation in the form of the Responses API. Nothing is stored."""
    chat, writer, streams = await read_json(request, _read_response)
    if streams:
        return await _stream(request, csi.stream("chat_stream", chat), writer.frames, writer.fail)
    response = await until_hang_up(request.receive, csi.one("chat", chat))
    return await result_response(response, writer.whole)


@router.post("/completions", openapi_extra=_example(prompt="Once upon a time", max_tokens=32))
async def create_completion(request: Request, csi: CsiDep, host: HostDep) -> Response:
    """Continue a prompt, with no chat template."""
    body = await read_json(request, CompletionBody.read)
    requests = body.requests(host.settings.limits)
    head = _head("cmpl", "text_completion", body)
    if body.stream:
        events = csi.stream("completion_stream", requests[0])
        return await _stream_choices(request, body, head, events, replies.CompletionDeltas())
    completions = await until_hang_up(request.receive, csi.batch("complete", requests))
    write = partial(_whole, body, head, replies.completion_choice)
    return await result_response(completions, write)


@router.post("/embeddings", openapi_extra=_example(model="embedding", input=["Hello!"]))
async def create_embeddings(request: Request, csi: CsiDep) -> Response:
    """A vector of length 1 for each text."""
    body = await read_json(request, EmbeddingBody.read)
    work = csi.one("embed", EmbeddingRequest(body.model, body.input))
    result = await until_hang_up(request.receive, work)
    size = len(result.vectors[0])
    if body.dimensions not in (None, size):
        raise BadParameter("dimensions", f"can only be {size} for model '{body.model}'.")
    return await result_response(result, partial(_embeddings, body))


@router.get("/models")
async def list_models(host: HostDep, access: AccessDep) -> Response:
    """The aliases that the caller may use."""
    return json_response({"object": "list", "data": list(_models(host, access).values())})


@router.get("/models/{name:path}")
async def retrieve_model(name: str, host: HostDep, access: AccessDep) -> Response:
    models = _models(host, access)
    if name not in models:
        raise UnknownModel(name, models)
    return json_response(models[name])


def _read_chat(limits: Limits, given: object) -> tuple[ChatBody, list[ChatRequest]]:
    body = ChatBody.read(given)
    # The requests have the messages, which need not come back from a worker twice.
    return body.model_copy(update={"messages": []}), body.requests(limits)


def _read_response(given: object) -> tuple[ChatRequest, ResponseWriter, bool]:
    body = ResponseBody.read(given)
    return body.request(), ResponseWriter(body.settings(), body.call_names()), body.stream


def _models(host: HostDep, access: AccessDep) -> dict[str, Table]:
    return {
        card.name: {"id": card.name, "object": "model", "created": 0, "owned_by": "pharia-local"}
        for card in host.services.inference.models()
        if card.name in access.grants.models
    }


def _embeddings(body: EmbeddingBody, result: Embeddings) -> Table:
    encode = _base64 if body.encoding_format == "base64" else list
    data = [
        {"object": "embedding", "index": index, "embedding": encode(vector)}
        for index, vector in enumerate(result.vectors)
    ]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), result.usage.prompt)
    return {"object": "list", "data": data, "model": body.model, "usage": usage}


def _base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def _head(prefix: str, kind: str, body: Generation) -> Table:
    identity = f"{prefix}-{uuid.uuid4().hex}"
    return {"id": identity, "object": kind, "created": int(time.time()), "model": body.model}


def _whole(
    body: Generation, head: Table, choice: Callable[[Reply], Table], results: Sequence[Reply]
) -> Table:
    # The `n` choices for one prompt pay for it once.
    prompt = sum(result.usage.prompt for result in results[:: body.n])
    tokens = TokenUsage(prompt, sum(result.usage.completion for result in results))
    choices = [{"index": index, **choice(result)} for index, result in enumerate(results)]
    return {**head, "choices": choices, "usage": replies.usage(tokens)}


async def _stream_choices(
    request: Request,
    body: Generation,
    head: Table,
    events: AsyncGenerator[Event, None],
    choice: Callable[[Event], Table],
) -> Response:
    def chunk(event: Event) -> str:
        if not isinstance(event, TokenUsage):
            return frame({**head, "choices": [{"index": 0, **choice(event)}]})
        wanted = body.stream_options.include_usage
        return frame({**head, "choices": [], "usage": replies.usage(event)}) if wanted else ""

    return await _stream(request, events, chunk, lambda e: frame(error_body(e)), "data: [DONE]\n\n")


async def _stream(
    request: Request,
    events: AsyncGenerator[Event, None],
    write: Callable[[Event], str],
    fail: Callable[[CsiError], str],
    end: str = "",
) -> Response:
    """The status waits for the first token, so that a refusal is an HTTP error."""

    async def opening() -> list[Event]:
        first = await anext(events)
        return [first, await anext(events)] if isinstance(first, MessageBegin) else [first]

    async def frames(first: list[Event]) -> AsyncGenerator[str, None]:
        try:
            async with aclosing(events):
                yield "".join(map(write, first))
                async for event in events:
                    yield write(event)
        except Exception as error:
            yield fail(for_caller(error))
        yield end

    return EventStream(frames(await until_hang_up(request.receive, opening())))
