"""HTTP to one server: its events, its failures in our words, and bounded retries.

Asking a model changes nothing on its server, so every request here is safe to repeat.
"""

import asyncio
import itertools
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, TypeVar

import httpx2

from pharia_skill.csi.numerals import numeral
from pharia_skill.http_clients import LONGEST_PAUSE, async_client, explain, pause_before_retry

from ...config.credentials import Redactor
from ...config.models import RemoteServer
from ...errors import (
    HostError,
    InvalidRequest,
    NotFound,
    Overloaded,
    PromptTooLong,
    Unavailable,
    Unsatisfied,
)
from ...tasks import Once, Tasks, run_all
from ..attempts import note_remote
from .profiles import BY_OWNER, OLLAMA, OLLAMA_GREETING, STANDARD, Profile, Refused

Json = Any
Item = TypeVar("Item")

_CONNECTIONS = 256
_CONNECT_SECONDS = 10
_LOOK_UPS, _LOOK_UPS_AT_ONCE, _COUNTS_KEPT = 256, 16, 16_384
_LONGEST_EVENT = 64 << 20
# What reading JSON of an unexpected shape can raise.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Unfinished(Exception):
    """The server gave a reply up. The argument is its finish reason."""


class _Transient(Exception):
    """A failure that may be gone at the next try. `error` is for the caller if it is not."""

    def __init__(self, error: HostError, retry_after: float | None = None) -> None:
        self.error, self.retry_after = error, retry_after


class _Down(_Transient):
    """It cannot be reached, or is still starting."""


class Connection:
    def __init__(self, server: RemoteServer) -> None:
        self._server = server
        self._tasks = Tasks()
        self._recognition = Once[None](self._tasks)
        self._profile = STANDARD
        self._tokenizes = True
        self._counts: dict[tuple[str, str], int] = {}
        self.context_lengths: dict[str, int | None] = {}
        token = server.token.get_secret_value() if server.token else ""
        self._redactor = Redactor([token])
        # The pool's own queue takes quadratic time when a large batch waits in it.
        self._slots = asyncio.Semaphore(_CONNECTIONS)
        self._client = async_client(
            _CONNECTIONS,
            idle=_CONNECTIONS,
            base_url=server.url,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=httpx2.Timeout(server.timeout, connect=min(server.timeout, _CONNECT_SECONDS)),
        )

    async def close(self) -> None:
        await self._tasks.close()
        await self._client.aclose()

    async def profile(self) -> Profile:
        """It waits for a server that is down, which would else be asked in the wrong way."""
        for tries in itertools.count():
            try:
                await self._recognition.get("profile", self._recognise)
                break
            except _Down as failure:
                await self._pause(failure, tries)
            except (HostError, _Transient):
                break  # A gateway may serve chats and no list. The next request looks again.
        return self._profile

    async def _recognise(self) -> None:
        """Most servers call themselves the owner of their models. Ollama greets at its root."""
        with suppress(InvalidRequest, NotFound):
            async with self._open("models", None) as response:
                models = json.loads(await response.aread())["data"] or ()
                owners = {str(model.get("owned_by")) for model in models}
                self.context_lengths = {m.get("id"): m.get("max_model_len") for m in models}
            self._profile = next((one for one in BY_OWNER if owners & {*one.owners}), STANDARD)
            if self._profile is STANDARD:
                # Whatever another server answers there is no failure.
                with suppress(HostError, _Transient):
                    async with self._open("../", None) as response:
                        if await anext(response.aiter_text(), "") == OLLAMA_GREETING:
                            self._profile = OLLAMA

    async def count_tokens(self, model: str, text: str, *, framed: bool) -> int | None:
        """`framed` counts a BOS token and the like too. `None` if the server does not tell."""
        profile = self._profile
        if profile.tokenize_route and self._tokenizes:
            body = {"model": model, profile.tokenize_key: text, "add_special_tokens": framed}
            try:
                return await self.ask(profile.tokenize_route, body, lambda r: len(r["tokens"]))
            except NotFound:
                self._tokenizes = False  # A gateway lets only some routes through.
            except (InvalidRequest, Unavailable):
                pass  # The request itself will say what is wrong.
        return None

    async def single_tokens(self, model: str, spellings: Collection[str]) -> frozenset[str]:
        """Those that the model reads as one token. Any beyond what we ask about count as such."""
        if not (self._profile.tokenize_route and self._tokenizes):
            return frozenset()
        if len(self._counts) > _COUNTS_KEPT:
            self._counts = {}
        counts = self._counts

        async def look_up(spelling: str) -> None:
            if (count := await self.count_tokens(model, spelling, framed=False)) is not None:
                counts[model, spelling] = count

        unknown = [spelling for spelling in spellings if (model, spelling) not in counts]
        await run_all(map(look_up, unknown[:_LOOK_UPS]), _LOOK_UPS_AT_ONCE)
        single = (spelling for spelling in spellings if counts.get((model, spelling)) == 1)
        return frozenset([*single, *unknown[_LOOK_UPS:]])

    async def ask(self, path: str, body: Json, read: Callable[[Json], Item]) -> Item:
        """What `read` makes of one JSON reply. Without a body, it is a GET."""
        tries = itertools.count()
        while True:
            try:
                async with self._open(path, body) as response:
                    return read(json.loads(await response.aread()))
            except _Transient as failure:
                await self._pause(failure, next(tries))

    async def stream(
        self,
        path: str,
        body: Json,
        read: Callable[[AsyncIterator[Json]], AsyncGenerator[Item, None]],
        *,
        lines: bool = False,
    ) -> AsyncGenerator[Item, None]:
        """What `read` makes of the server's events, or of its `lines` of JSON.

        Once it has yielded, nothing is retried.
        """
        started, noted = False, note_remote(body)
        for tries in itertools.count():
            try:
                async with (
                    self._open(path, body) as response,
                    aclosing(self._lines(response) if lines else self._events(response)) as events,
                    aclosing(read(events)) as items,
                ):
                    async for item in items:
                        started = True
                        if noted is not None:
                            noted.append(item)
                        yield item
                return
            except _Transient as failure:
                await self._pause(failure, self._server.retries if started else tries)

    async def _pause(self, failure: _Transient, tries: int) -> None:
        """Wait before the next try, or raise the failure if there is to be none."""
        pause = pause_before_retry(tries, failure.retry_after)
        if tries >= self._server.retries or pause > LONGEST_PAUSE:
            raise failure.error from None
        await asyncio.sleep(pause)

    @asynccontextmanager
    async def _open(self, path: str, body: Json) -> AsyncIterator[httpx2.Response]:
        method = "GET" if body is None else "POST"
        try:
            async with self._slots, self._client.stream(method, path, json=body) as response:
                if not response.is_success:
                    wait = response.headers.get("retry-after", "")
                    text = await anext(response.aiter_text(), "")
                    seconds = float(wait) if wait.isdecimal() else None
                    raise self._failure(response.status_code, text, seconds)
                yield response
        except (httpx2.ReadTimeout, httpx2.WriteTimeout):
            silence = f"sent nothing for {self._server.timeout:g} s (the model's `timeout`)."
            raise Unavailable(self._says(silence)) from None
        except httpx2.HTTPError as error:
            cause = f"cannot be reached: {explain(error)}."
            raise _Down(Unavailable(self._says(cause))) from None
        except Unfinished as error:
            raise self._gave_up(str(error)) from None
        except _MALFORMED as error:
            cause = (
                f"sent a reply that is not in OpenAI's format ({type(error).__name__}: {error})."
            )
            raise Unavailable(self._says(cause)) from error

    async def _events(self, response: httpx2.Response) -> AsyncGenerator[Json, None]:
        try:
            async for sent in httpx2.EventSource(response, _LONGEST_EVENT):
                if (data := sent.data.strip()) == "[DONE]":
                    return
                if data:
                    event = json.loads(data)
                    if event.get("error") or "error" in (sent.event, event.get("object")):
                        raise self._failure(_status(event), data, None)
                    yield event
        except httpx2.SSEError as error:
            # Asking again would not help, as it may for the library's other errors.
            raise ValueError(error) from None

    async def _lines(self, response: httpx2.Response) -> AsyncGenerator[Json, None]:
        # `aiter_lines` would also cut at U+0085, which JSON may hold as it is.
        rest = b""
        async for received in response.aiter_bytes():
            *lines, rest = (rest + received).split(b"\n")
            for line in lines:
                if (event := json.loads(line, parse_float=numeral)).get("error"):
                    raise self._failure(_status(event), line.decode(), None)
                yield event

    def _gave_up(self, reason: str) -> Exception:
        if reason == "repetition":
            cause = "ended the reply because the model kept repeating itself ('repetition')."
            return Unsatisfied(self._says(f"{cause} Raise the temperature, or reword the prompt."))
        what = "aborted the reply" if reason == "abort" else "gave up the reply"
        return _Transient(Unavailable(self._says(f"{what} ('{reason}'). Its log has the cause.")))

    def _failure(self, status: int, body: str, retry_after: float | None) -> Exception:
        if status in (401, 403):
            return Unavailable(self._says(f"refused our token ({status}). Check `token`."))
        message = self._says(f"answered {status}: {_message(body)}")
        # These come first, since llama-server gives them as faults of its own.
        if any(sign in body for sign in self._profile.no_vision):
            return InvalidRequest(f"The model cannot see images. {message}")
        signs = ("context_length_exceeded", *self._profile.too_long)
        if status == 413 or (status != 429 and any(sign in body for sign in signs)):
            error = PromptTooLong(f"The input is too long for the model's context. {message}")
            error.public = False  # The server may have quoted it.
            return error
        if status == 429:
            return _Transient(Overloaded(message), retry_after)
        if status == 408 or (status >= 500 and status != 501):
            return (_Down if status == 503 else _Transient)(Unavailable(message), retry_after)
        if status == 400:
            return Refused(message, _parameter(body))
        return {404: NotFound, 422: Unsatisfied}.get(status, Unavailable)(message)

    def _says(self, what: str) -> str:
        return f"The server at {self._server.url} {self._redactor.text(what)}"[:1000]


def _status(event: Json) -> int:
    """The HTTP status that an error inside a stream stands for."""
    match event.get("error", event):
        case {"code": int(status)}:
            return status
        case {"type": "invalid_request_error"}:
            return 400
    return 500


def _parameter(body: str) -> str | None:
    with suppress(ValueError):
        match json.loads(body):
            case {"error": {"param": str(name)}} | {"param": str(name)}:
                return name or None
    return None


def _message(body: str) -> str:
    try:
        parsed = json.loads(body)
    except ValueError:
        return body.strip() or "(no reason given)"
    match parsed:
        case {"error": {"message": text}} | {"error": text} | {"message": text} | {"detail": text}:
            return str(text)
    return body
