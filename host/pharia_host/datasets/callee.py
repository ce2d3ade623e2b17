"""The skill that a data set is run on: in this process, or on a running host."""

import dataclasses
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Protocol
from urllib.parse import quote

import httpx2
from pydantic import TypeAdapter

from pharia_skill import environment
from pharia_skill.csi.numerals import loads
from pharia_skill.csi.subschemas import SchemaPlace
from pharia_skill.csi.wire import Json
from pharia_skill.http_clients import AsyncClient, async_client

from ..calls.call import MAY_ACT, Acts, Call, WouldAct
from ..calls.output import Event
from ..calls.runner import Runner
from ..calls.skill import SkillDescription, Target
from ..config.settings import CPU_BATCH_SIZE
from ..errors import HostError, InvalidRequest, Overloaded
from ..inference.service import Inference

_DIGEST = "X-Skill-Digest"


class CalleeLost(HostError):
    """No further row can be run. Unlike other failures, this is not the row's own."""


@dataclass(frozen=True)
class CallResult:
    """`tokens` has `prompt` and `completion`, if they were counted. `used` names what else the
    output depends on, and `pages` has the page of each quote from a document, by its pointer."""

    output: Json
    tokens: dict[str, int] | None = None
    used: frozenset[str] = frozenset()
    pages: dict[str, int] | None = None


BeforeAct = Callable[[], Awaitable[None]]


@dataclass(frozen=True)
class SkillIdentity:
    """If any of this changes, old results and new ones must not be mixed."""

    digest: str
    models: Mapping[str, Json]


class Callee(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def description(self) -> SkillDescription: ...

    @property
    def identity(self) -> SkillIdentity: ...

    def concurrency(self) -> int:
        """How many calls at once fill the engine's batch. It may change as models load."""

    async def call(self, input: bytes, before_act: BeforeAct) -> CallResult:
        """The call does not act until `before_act` has returned. A failure is a `HostError`."""

    async def version(self, dependency: str) -> str:
        """The present version of something that a call has `used`."""


@dataclass(frozen=True)
class LocalCallee:
    runner: Runner
    target: Target
    description: SkillDescription
    identity: SkillIdentity
    batch_size: Callable[[], int]
    version_of: Callable[[str], Awaitable[str]]
    inference: Inference

    @property
    def name(self) -> str:
        return self.target.name

    def concurrency(self) -> int:
        return self.batch_size()

    async def call(self, input: bytes, before_act: BeforeAct) -> CallResult:
        async def listen(call: Call, operation: str, request: object) -> None:
            if not call.acts.begun:
                await before_act()

        call = Call(admin=True, acts=Acts([listen]))
        async with aclosing(
            self.runner.stream(self.target, input, {"csi", "uses", "pages"}, call)
        ) as events:
            result = await _result_of(events)
        return dataclasses.replace(result, tokens=result.tokens or _no_tokens())

    async def version(self, dependency: str) -> str:
        return await self.version_of(dependency)


async def _result_of(events: AsyncIterator[Event]) -> CallResult:
    """A streaming skill's output is the text of its messages, and its last payload."""
    messages: list[list[str]] = []
    payload, tokens, pages = None, None, None
    outputs, used = [], set()
    async for name, data in events:
        match name, data.get("type"):
            case "result", _:
                outputs.append(data["output"])
            case "message", "begin":
                messages.append([])
            case "message", "append":
                messages[-1].append(data["text"])
            case "message", "end" if data["payload"] is not None:
                payload = data["payload"]
            case "pages", _:
                pages = data
            case "uses", _:
                used.add(data["name"])
            case "csi", _ if usage := data.get("usage"):
                tokens = {kind: n + usage[kind] for kind, n in (tokens or _no_tokens()).items()}
    text = "\n\n".join(filter(None, map("".join, messages)))
    output = outputs[0] if outputs else {"text": text, "payload": payload}
    return CallResult(output, tokens, frozenset(used), pages)


def output_place(description: SkillDescription) -> SchemaPlace:
    """The schema of a `CallResult`'s output."""
    if description.skill_type == "function":
        return SchemaPlace.of(description.output_schema)
    payload: dict[str, Any] = description.output_schema or {}
    fields = {"text": {"type": "string"}, "payload": payload}
    return SchemaPlace.of(
        {"type": "object", "properties": fields, "$defs": payload.get("$defs", {})}
    )


def _no_tokens() -> dict[str, int]:
    return {"prompt": 0, "completion": 0}


@dataclass
class RemoteCallee:
    http: AsyncClient
    name: str
    description: SkillDescription
    identity: SkillIdentity
    acts: bool = False
    """Whether a call has wanted to act. Until then, the host is told to let none."""

    def concurrency(self) -> int:
        return CPU_BATCH_SIZE  # A host does not tell its own.

    async def call(self, input: bytes, before_act: BeforeAct) -> CallResult:
        if not self.acts:
            try:
                return await self._call(input, may_act=False)
            except WouldAct:
                self.acts = True
        await before_act()
        return await self._call(input, may_act=True)

    async def version(self, dependency: str) -> str:
        path = f"v1/versions/{quote(self.name.partition('/')[0])}"
        async with _request(self.http, "GET", path, params={"of": dependency}) as response:
            return str(json.loads(await response.aread()))

    async def _call(self, input: bytes, may_act: bool) -> CallResult:
        path = f"v1/skills/{quote(self.name)}/debug?uses=true"
        headers = {"Content-Type": "application/json", MAY_ACT: json.dumps(may_act)}
        async with _request(self.http, "POST", path, content=input, headers=headers) as response:
            if response.headers.get(_DIGEST, self.identity.digest) != self.identity.digest:
                raise CalleeLost(f"The host now serves another version of '{self.name}'.")
            async with aclosing(_events(response, self.description)) as events:
                return await _result_of(events)


async def _events(
    response: httpx2.Response, skill: SkillDescription
) -> AsyncGenerator[Event, None]:
    is_whole = skill.skill_type != "function"
    async for event in httpx2.EventSource(response, max_event_size=None):
        data = loads(event.data)
        if event.event == "error":
            kind = (
                WouldAct
                if "would_act" in data
                else Overloaded
                if "retry_after" in data
                else HostError
            )
            error = kind(data["message"])
            error.acted = "acted" in data
            raise error
        is_whole |= event.event == "result"
        yield event.event, data
    if not is_whole:
        raise CalleeLost(f"The answer from {response.url} ended before the skill's result.")


@asynccontextmanager
async def open_remote(address: str, name: str) -> AsyncIterator[RemoteCallee]:
    """`name` is `NAMESPACE/NAME`. The token is `PHARIA_AI_TOKEN`, as for `DevCsi`."""
    url = _url(address)
    token = environment.variables().get("PHARIA_AI_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidRequest("PHARIA_AI_TOKEN may hold only printable ASCII characters.")
    async with async_client(
        base_url=url,
        headers={"Authorization": f"Bearer {token}"} if token else {},
        # The host limits a call's time itself.
        timeout=httpx2.Timeout(None, connect=10),
    ) as http:
        async with _request(http, "GET", f"v1/skills/{quote(name)}/metadata") as response:
            description = TypeAdapter(SkillDescription).validate_json(await response.aread())
        identity = SkillIdentity(response.headers.get(_DIGEST, name), {})
        callee = RemoteCallee(http, name, description, identity)
        try:
            await callee.version("")
        except CalleeLost:
            raise CalleeLost(
                f"The host at {url} is too old to say whether a call has acted. Upgrade it."
            ) from None
        yield callee


def _url(address: str) -> httpx2.URL:
    try:
        url = httpx2.URL(address if "://" in address else f"http://{address}")
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo:
        raise InvalidRequest(
            "--url must be an address such as http://localhost:8081. "
            "A token goes into PHARIA_AI_TOKEN."
        )
    return url


@asynccontextmanager
async def _request(
    http: AsyncClient, method: str, path: str, **options: Any
) -> AsyncIterator[httpx2.Response]:
    try:
        async with http.stream(method, path, **options) as response:
            if response.status_code != 200:
                await response.aread()
                raise _failure(response)
            yield response
    except httpx2.RequestError as error:
        cause = str(error) or type(error).__name__
        raise CalleeLost(f"The host at {http.base_url} does not answer ({cause}).") from None
    except ValueError:
        raise CalleeLost(f"What answers at {http.base_url} is no pharia-host.") from None


def _failure(response: httpx2.Response) -> HostError:
    text, kind = response.text[:5000], response.headers.get("X-Error-Kind")
    # A gateway may give up on a call that it has passed on, and still advise a retry.
    may_have_acted = kind is None and response.request.headers.get(MAY_ACT) == "true"
    if "Retry-After" in response.headers and (response.status_code == 429 or not may_have_acted):
        return Overloaded(text)
    if response.status_code in (401, 403):
        return CalleeLost(f"The host refuses the token in PHARIA_AI_TOKEN. {text}")
    if kind is None and response.status_code != 413:
        return CalleeLost(f"{response.url} answers {response.status_code}: {text[:200]}")
    return HostError(text)
