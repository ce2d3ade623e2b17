"""Requests that skills make to the HTTP services which the operator has named.

Each is sent once: nothing is retried, and no redirect is followed.
"""

import asyncio
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Self
from urllib.parse import quote, unquote, urlencode

import httpx2

from pharia_skill.csi import HttpRequest, HttpResponse
from pharia_skill.http_clients import AsyncClient, async_client, explain

from .calls.operation import HostOperation, needs_no_grant
from .config.credentials import Redactor, expand, variables_in
from .config.layers import ConfigError
from .config.namespaces import HEADER_NAME, HttpService, check_base_url
from .config.settings import Settings
from .errors import Forbidden, InvalidRequest, TooLarge, Unavailable
from .telemetry import quieten_clients

_CONNECTIONS = 64
_SMALL_BODY = 1 << 16
_WITHOUT_EFFECT = ("GET", "HEAD", "OPTIONS")
LONGEST_TARGET = 16_384
# A proxy and the server behind it may each decode a path, so one decoding does not tell.
_DECODINGS = 4
_IN_PATH = "/%!$&'()*+,;=:@"
_ANOTHER_HOST = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://|//")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
# Servers also take `..;x`, `.. ` and `..?` for a step up, and a backslash for a slash.
_DOT_SEGMENT = re.compile(r"(?:^|[/\\])\s*\.[.\s+]*(?:$|[/\\;?#])")
LARGEST_HEADERS = 16_384
# These frame the message, or tell a server to assume another host, path, method or client.
_RESERVED = re.compile(
    r"""host | content-length | transfer-encoding | connection | keep-alive | upgrade | te
    | trailer | expect | accept-encoding | proxy(-.*)? | forwarded | x-host | x-real-ip
    | x-(forwarded|original|rewrite|envoy)(-.*)? | x-(http-)?(method|host|destination).*""",
    re.VERBOSE,
)
# A cookie is a login of the operator's. The others describe the body before it was decoded.
_NOT_SHOWN = ("set-cookie", "content-encoding", "transfer-encoding", "connection", "keep-alive")


@dataclass(frozen=True)
class _Endpoint:
    base: httpx2.URL = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    redactor: Redactor = field(repr=False)

    @classmethod
    def of(cls, namespace: str, name: str, service: HttpService) -> Self:
        """Raises a `ConfigError` that quotes no value."""
        table = f"[namespaces.{namespace}.http.{name}]"
        written = {header: value.get_secret_value() for header, value in service.headers.items()}
        variables = sorted(
            {v for text in (service.url, *written.values()) for v in variables_in(text)}
        )
        if unset := [variable for variable in variables if not os.environ.get(variable)]:
            raise ConfigError(
                f"{table} needs {' and '.join(unset)} in the host's environment, where it is not "
                "set. Export it before the host starts: `.env` holds only settings."
            )
        headers = {header: expand(value).strip() for header, value in written.items()}
        for header, value in headers.items():
            if not _is_header_value(value):
                raise ConfigError(f"In {table}: {header} has a character that HTTP does not allow.")
        try:
            check_base_url(url := expand(service.url).strip())
            base = httpx2.URL(url)
        except (httpx2.InvalidURL, UnicodeError):
            raise ConfigError(f"In {table}: `url` is malformed.") from None
        except ValueError as error:
            raise ConfigError(f"In {table}: {error}.") from None
        return cls(base, headers, Redactor.of(service.url, written))


def check_services(settings: Settings) -> None:
    """Refuse to start a host whose skills would fail at their first request."""
    faults = []
    for namespace, its in settings.namespaces.items():
        for name, service in its.http.items():
            try:
                _Endpoint.of(namespace, name, service)
            except ConfigError as error:
                faults.append(str(error))
    if faults:
        raise ConfigError("\n".join(faults))


class Outbound:
    """Each service of each namespace has its own connections, so a slow one holds up no other."""

    def __init__(self, settings: Settings) -> None:
        self._namespaces, self._limits = settings.namespaces, settings.limits
        self._opened: dict[tuple[str, str], tuple[_Endpoint, AsyncClient]] = {}
        self._replaced: list[AsyncClient] = []
        quieten_clients()

    def update(self, settings: Settings) -> None:
        """Requests that are under way end on the connections that they have."""
        before, self._namespaces = self._namespaces, settings.namespaces
        for namespace, name in list(self._opened):
            now = self._namespaces.get(namespace)
            if now is None or now.http.get(name) != before[namespace].http[name]:
                self._replaced.append(self._opened.pop((namespace, name))[1])

    async def close(self) -> None:
        for client in [*self._replaced, *(client for _, client in self._opened.values())]:
            await client.aclose()

    async def send(self, namespace: str, request: HttpRequest) -> HttpResponse:
        service = self._service(namespace, request)
        endpoint, client = self._open(namespace, request.service, service)
        if len(request.content) > self._limits.http_body:
            raise TooLarge(f"The request's body is over {self._limits.describe('http_body')}.")
        outgoing = httpx2.Request(
            request.method,
            url_below(endpoint.base, request.path, request.params),
            headers=request_headers(request.headers, endpoint.headers),
            content=request.content,
        )
        try:
            async with (
                asyncio.timeout(service.timeout),
                aclosing(await client.send(outgoing, stream=True)) as response,
            ):
                content = await self._read(response, request)
        except TimeoutError:
            cause = f"it did not answer within its `timeout` of {service.timeout:g} s"
            raise Unavailable(_failure(request, cause)) from None
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            # In our words and not chained, since the library's may quote a header.
            sent = not isinstance(error, httpx2.ConnectError)
            raise Unavailable(_failure(request, explain(error), sent)) from None
        headers = {
            name: endpoint.redactor.text(value)
            for name, value in response_headers(response.headers).items()
        }
        redact = endpoint.redactor.content
        content = (
            await asyncio.to_thread(redact, content)
            if len(content) > _SMALL_BODY
            else redact(content)
        )
        return HttpResponse(response.status_code, content, headers)

    def _service(self, namespace: str, request: HttpRequest) -> HttpService:
        services = self._namespaces[namespace].http if namespace in self._namespaces else {}
        table = f"[namespaces.{namespace}.http.{request.service}]"
        if (service := services.get(request.service)) is None:
            raise Forbidden(
                f"The namespace '{namespace}' has no HTTP service '{request.service}' "
                f"(it has: {', '.join(services) or 'none'}). The operator can add {table}."
            )
        if request.method not in service.methods:
            raise Forbidden(
                f"The HTTP service '{request.service}' does not allow {request.method} (it allows: "
                f"{', '.join(service.methods) or 'nothing'}). "
                f"The operator can add it to `methods` in {table}."
            )
        return service

    def _open(
        self, namespace: str, name: str, service: HttpService
    ) -> tuple[_Endpoint, AsyncClient]:
        if (namespace, name) not in self._opened:
            endpoint = _Endpoint.of(namespace, name, service)
            # A cookie from one caller's request must not go out with the next one's.
            no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
            client = async_client(_CONNECTIONS, cookies=no_cookies, timeout=None)
            self._opened[namespace, name] = endpoint, client
        return self._opened[namespace, name]

    async def _read(self, response: httpx2.Response, request: HttpRequest) -> bytes:
        """Counts what the body unpacks to, and not what it declares."""
        content = bytearray()
        async with aclosing(response.aiter_bytes()) as pieces:
            async for piece in pieces:
                content += piece
                if len(content) > self._limits.http_body:
                    limit = self._limits.describe("http_body")
                    raise TooLarge(_failure(request, f"its response is over {limit}"))
        return bytes(content)


def _failure(request: HttpRequest, cause: str, sent: bool = True) -> str:
    message = f"{request.method} on the HTTP service '{request.service}' failed: {cause}."
    if sent and request.method not in _WITHOUT_EFFECT:
        return f"{message} It may have had its effect, and was not repeated."
    return message


OPERATIONS: list[HostOperation[Outbound]] = [
    HostOperation(
        "http",
        lambda outbound, call, r: outbound.send(call.namespace, r),
        "tools",
        needs_no_grant,
        result_size=lambda response: len(response.content),
        acts=lambda request: request.method not in _WITHOUT_EFFECT,
        # A URL that is given in place of a service's name may hold a secret.
        audited=lambda r: {"service": None if "/" in r.service else r.service, "method": r.method},
        audited_result=lambda response: {
            "outcome": "ok" if response.status_code < 400 else "failed",
            "status": response.status_code,
        },
        admin_only=True,
    )
]


def url_below(base: httpx2.URL, path: str, params: Sequence[tuple[str, str]] = ()) -> httpx2.URL:
    """The text is appended and never resolved, so that nothing in it can replace the host."""
    if len(path) + sum(len(name) + len(value) for name, value in params) > LONGEST_TARGET:
        raise _too_long()
    if _ANOTHER_HOST.match(path):
        raise Forbidden("Give a path such as /orders/7, and no URL: the service sets the host.")
    path, _, query = path.partition("?")
    try:
        _check_steps(path)
        target = base.raw_path.decode()
        if path:
            target = f"{target.removesuffix('/')}/{_quoted(path.removeprefix('/'), _IN_PATH)}"
        if query := "&".join(filter(None, [_quoted(query, f"{_IN_PATH}?"), urlencode(params)])):
            target += f"?{query}"
    except UnicodeError:
        raise InvalidRequest("The path or its query is not UTF-8 text.") from None
    if len(target) > LONGEST_TARGET:
        raise _too_long()
    return base.copy_with(raw_path=target.encode())


def _check_steps(path: str) -> None:
    for decodings in range(_DECODINGS):
        if _CONTROL.search(path):
            raise InvalidRequest("The path holds a line break or another control character.")
        if _DOT_SEGMENT.search(path):
            break
        # Strict at first, since some servers read an overlong UTF-8 sequence as a dot.
        decoded = unquote(path, errors="ignore" if decodings else "strict")
        decoded = re.sub(r"%[uU]([0-9a-fA-F]{4})", lambda code: chr(int(code[1], 16)), decoded)
        if (decoded := unicodedata.normalize("NFKC", decoded)) == path:
            return
        path = decoded
    raise Forbidden(
        "The path could lead above the service's base URL. "
        "It may have no segment `.` or `..`, in any encoding."
    )


def _quoted(text: str, safe: str) -> str:
    """Escapes that are there already stay as they are."""
    return quote(re.sub(r"%(?![0-9a-fA-F]{2})", "%25", text), safe)


def _too_long() -> InvalidRequest:
    return InvalidRequest(f"The path and its query have more than {LONGEST_TARGET:,} characters.")


def _is_header_value(value: str) -> bool:
    return value.isascii() and value.isprintable()


def request_headers(skills: Mapping[str, str], operators: Mapping[str, str]) -> dict[str, str]:
    if sum(len(name) + len(value) for name, value in skills.items()) > LARGEST_HEADERS:
        raise InvalidRequest(f"The headers have more than {LARGEST_HEADERS:,} characters.")
    taken = set(map(_as_read, operators))
    headers = {"user-agent": "pharia-host", "accept": "*/*", "accept-encoding": "gzip"}
    for name, value in skills.items():
        if not HEADER_NAME.fullmatch(name) or not _is_header_value(value):
            raise InvalidRequest(f"The header {name!r} holds a character that HTTP does not allow.")
        if _RESERVED.fullmatch(_as_read(name)):
            raise Forbidden(f"A skill may not set the header {name}.")
        # `json=` brings a content type without the author's doing, so that one just gives way.
        if _as_read(name) in taken and name.lower() != "content-type":
            raise Forbidden(f"The operator has set the header {name}, so a skill may not.")
        headers[name.lower()] = value.strip()
    return headers | {name.lower(): value for name, value in operators.items()}


def response_headers(headers: Mapping[str, str]) -> dict[str, str]:
    hidden = {*_NOT_SHOWN, *(["content-length"] if "content-encoding" in headers else [])}
    return {name: value for name, value in headers.items() if name not in hidden}


def _as_read(name: str) -> str:
    """CGI and WSGI give `X_Key` and `X.Key` the same name as `X-Key`."""
    return re.sub(r"[^a-z0-9]", "-", name.lower())
