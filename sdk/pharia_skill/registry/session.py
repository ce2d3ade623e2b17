"""HTTP with one registry: its scheme, its logins and its redirects."""

import asyncio
import json
import re
import ssl
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from urllib.parse import urlencode

import httpx2

from ..http_clients import NO_TLS, AsyncClient, async_client, explain
from ..loopback import is_loopback
from . import RegistryError
from .credentials import DOCKER_HUB, IDENTITY_TOKEN, Credentials, docker_login

_CONNECT_SECONDS = 4
_ANSWER_SECONDS = 8
_MAX_REDIRECTS = 10
# The size of manifest that the distribution specification asks everyone to take.
_MAX_DOCUMENT = 4 << 20


@dataclass(frozen=True)
class Request:
    """`url` may be relative to the registry. A `body` that is a function can be sent again."""

    method: str
    url: str | httpx2.URL
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes | Callable[[], AsyncIterator[bytes]] | None = None
    timeout: float = _ANSWER_SECONDS
    """The seconds for which the other side may stay silent."""


class RegistrySession:
    """Credentials go to the registry and to the token service that it names, and nowhere else."""

    def __init__(self, registry: str, credentials: Credentials | None, plain_http: bool) -> None:
        self.registry = registry
        self._given = credentials
        self._plain_http = plain_http
        self._login: Credentials | None = None
        self._authorizations: dict[str, str] = {}
        self._http: AsyncClient | None = None
        self._base: httpx2.URL | None = None
        self._host = "registry-1.docker.io" if registry in DOCKER_HUB else registry
        self._loopback = is_loopback(re.sub(r":\d+$", "", registry))

    async def close(self) -> None:
        if self._http is not None:
            await self._http.aclose()

    @asynccontextmanager
    async def open(self, request: Request, scope: str) -> AsyncIterator[httpx2.Response]:
        """The unread response, after any login and redirects."""
        with self._explained():
            base = self._base = self._base or await self._find_base()
            request = replace(request, url=base.join(request.url))
            response = await self._follow(request, base, self._authorizations.get(scope))
            # Only the registry itself may ask for a login, not a host that it redirects to.
            if response.status_code == 401 and _origin(response.url) == _origin(base):
                await response.aclose()
                challenge = response.headers.get("www-authenticate", "")
                authorization = await self._answer(challenge, scope)
                self._authorizations[scope] = authorization
                response = await self._follow(request, base, authorization)
            async with aclosing(response):
                if response.status_code in (401, 403):
                    raise await self._refusal(response, base, scope)
                yield response

    async def unexpected(self, response: httpx2.Response, doing: str) -> RegistryError:
        status = f"{response.status_code} {response.reason_phrase}".strip()
        detail = await self._detail(response)
        return RegistryError(f"{self.registry} answered {status} when {doing}{detail}.")

    async def _find_base(self) -> httpx2.URL:
        secure, insecure = (httpx2.URL(f"{scheme}://{self._host}") for scheme in ("https", "http"))
        if self._plain_http or not self._loopback:
            return insecure if self._plain_http else secure
        # A registry on loopback may speak either scheme. A TLS server hangs up, or says 400.
        with suppress(httpx2.ReadError, httpx2.RemoteProtocolError):
            if await self._ping(insecure) != 400:
                return insecure
        # A server that is going down also hangs up, so only an answer settles the matter.
        await self._ping(secure)
        return secure

    async def _ping(self, base: httpx2.URL) -> int:
        response = await self._send(Request("GET", base.join("/v2/")), None)
        await response.aclose()
        return response.status_code

    async def _follow(
        self, request: Request, trusted: httpx2.URL, authorization: str | None
    ) -> httpx2.Response:
        for _ in range(_MAX_REDIRECTS):
            url = httpx2.URL(request.url)
            self._require_tls(url)
            at_home = _origin(url) == _origin(trusted)
            response = await self._send(request, authorization if at_home else None)
            if not response.has_redirect_location:
                return response
            await response.aclose()
            request = replace(request, url=url.join(response.headers["location"]))
        raise RegistryError(f"{self.registry} redirects in a loop.")

    def _require_tls(self, url: httpx2.URL) -> None:
        stays_here = self._loopback and is_loopback(url.host)
        if url.scheme != "https" and not (self._plain_http or stays_here):
            raise RegistryError(f"{self.registry} sends us on to {url.host} without HTTPS.")

    async def _send(self, request: Request, authorization: str | None) -> httpx2.Response:
        headers = {"User-Agent": "pharia-skill", **request.headers}
        if authorization is not None:
            headers["Authorization"] = authorization
        http = self._http = self._http or async_client()
        timeout = httpx2.Timeout(request.timeout, connect=_CONNECT_SECONDS)

        async def attempt() -> httpx2.Response:
            # Built by hand so that it has no cookies, which make Harbor ask for a CSRF token.
            outgoing = httpx2.Request(
                request.method,
                request.url,
                headers=headers,
                content=request.body() if callable(request.body) else request.body,
                extensions={"timeout": timeout.as_dict()},
            )
            return await http.send(outgoing, stream=True)

        if request.method != "POST":
            # A kept connection may have been closed just now, and these are safe to repeat.
            with suppress(httpx2.ReadError, httpx2.RemoteProtocolError):
                return await attempt()
        return await attempt()

    async def _answer(self, challenge: str, scope: str) -> str:
        """The `Authorization` header that meets a `WWW-Authenticate` one."""
        # Looked up each time, since a helper's passwords expire.
        login = self._login = self._given or await asyncio.to_thread(docker_login, self.registry)
        if login is not None and login.user is None:
            return self._bearer(login.secret)
        if bearer := re.search(r"(?i)\bbearer\s(.*)", challenge):
            pairs = re.findall(r'(\w+)\s*=\s*(?:"([^"]*)"|([^\s,]*))', bearer[1])
            told = {key.lower(): quoted or bare for key, quoted, bare in reversed(pairs)}
            return self._bearer(await self._token(told, scope, login))
        if login is None:
            raise self._denied(scope)
        return login.basic

    async def _token(self, told: dict[str, str], scope: str, login: Credentials | None) -> str:
        realm = httpx2.URL(told.get("realm", ""))
        if not realm.host:
            raise RegistryError(f"{self.registry} asks for a token, but names no token service.")
        self._require_tls(realm)
        query = {"scope": scope} | ({"service": told["service"]} if "service" in told else {})
        if login is not None and login.user == IDENTITY_TOKEN:
            query |= {"grant_type": "refresh_token", "client_id": "pharia-skill"}
            form = urlencode(query | {"refresh_token": login.secret}).encode()
            headers = {"Content-Type": "application/x-www-form-urlencoded"}
            # No redirect is followed, as the secret is in the body.
            response = await self._send(Request("POST", realm, headers, form), None)
        else:
            request = Request("GET", realm.copy_merge_params(query))
            response = await self._follow(request, realm, login.basic if login else None)
        async with aclosing(response):
            if response.status_code in (400, 401, 403):
                raise self._denied(scope)
            if not response.is_success:
                raise await self.unexpected(response, "asked for a token")
            match _json(await read_document(response)):
                case {"token": str(token)} | {"access_token": str(token)}:
                    return token
        raise RegistryError(f"The token service of {self.registry} sent no token.")

    def _bearer(self, token: str) -> str:
        # The HTTP library would quote a header that it cannot send.
        if not re.fullmatch(r"[!-~]+", token):
            raise RegistryError(f"The token for {self.registry} has spaces or other stray bytes.")
        return f"Bearer {token}"

    async def _refusal(
        self, response: httpx2.Response, base: httpx2.URL, scope: str
    ) -> RegistryError:
        if _origin(response.url) != _origin(base):
            return RegistryError(
                f"{self.registry} sent us on to {response.url.host}, which refused the request "
                f"({response.status_code}). It is given no credentials."
            )
        detail = await self._detail(response) if response.status_code == 403 else ""
        return self._denied(scope, detail)

    def _denied(self, scope: str, detail: str = "") -> RegistryError:
        _, repository, actions = scope.split(":")
        action = f"{'push to' if 'push' in actions else 'pull'} {repository}{detail}"
        if self._login is None:
            return RegistryError(
                f"{self.registry} wants a login to {action}: give a user and a token, "
                f"or run `docker login {self.registry}`."
            )
        who = f"the user '{self._login.user}'" if self._login.user else "a token without a user"
        source = "" if self._given else " from Docker's config"
        return RegistryError(
            f"{self.registry} does not let {who}{source} {action}: "
            "check the password or token, and its rights."
        )

    async def _detail(self, response: httpx2.Response) -> str:
        """The registry's own reason, if it gave one."""
        match _json(await read_document(response)):
            case {"errors": [{"message": str(message)}, *_]}:
                secrets = [header.partition(" ")[2] for header in self._authorizations.values()]
                for secret in filter(None, [*secrets, self._login.secret if self._login else ""]):
                    message = message.replace(secret, "***")
                return f" ({''.join(c if c.isprintable() else ' ' for c in message[:200])})"
        return ""

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (httpx2.HTTPError, httpx2.InvalidURL, ssl.SSLError) as error:
            cause = explain(error)
            if cause == NO_TLS and not self._loopback:
                cause += "; `--plain-http`, or a namespace's `registry-plain-http`, allows HTTP"
            raise RegistryError(f"Cannot reach {self.registry}: {cause}.") from None


async def read_document(response: httpx2.Response) -> bytes:
    content = b""
    async for piece in response.aiter_bytes():
        content += piece
        if len(content) > _MAX_DOCUMENT:
            raise RegistryError(f"{response.url.host} sent a document of more than 4 MiB.")
    return content


def _origin(url: httpx2.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def _json(content: bytes) -> object:
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return None
