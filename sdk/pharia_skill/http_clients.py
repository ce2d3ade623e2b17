"""Makes every HTTP client of both packages, so that all follow the same rules.

A request goes through the proxy that the environment names, unless it is for this machine.
Certificates are checked against `SSL_CERT_FILE` or `SSL_CERT_DIR`, or else the system's.
No client repeats a request by itself: only its caller knows whether that is safe.
"""

import functools
import os
import random
import socket
import ssl
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import httpx2
from httpx2 import AsyncClient as AsyncClient
from httpx2 import Client as Client

from .loopback import is_loopback

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

AnyClient = TypeVar("AnyClient", Client, AsyncClient)

NO_TLS = "it does not speak HTTPS"
LONGEST_PAUSE = 20.0
_FIRST_PAUSE = 0.25
# Common servers drop an idle connection after 5 s, which could be under a request.
_IDLE_SECONDS = 2
# A server that prints "listening on 0.0.0.0" is often configured under that name.
_OWN_NAMES = ("localhost.", "0.0.0.0", "::", "::ffff:127.0.0.1")
_DIRECT = ["all://*localhost", "all://127.0.0.0/8", "all://[::1]"]
_DIRECT += [f"all://[{name}]" if ":" in name else f"all://{name}" for name in _OWN_NAMES]


class BadEnvironment(httpx2.ConnectError):
    """Nothing was sent, as a variable of the environment cannot be used."""


def async_client(connections: int | None = None, idle: int = 20, **options: Any) -> AsyncClient:
    """Opens at most `connections`, and keeps `idle` of them. `options` are those of httpx2."""
    return _make(AsyncClient, connections, idle, options)


def client(connections: int | None = None, idle: int = 20, **options: Any) -> Client:
    """The blocking form of `async_client`."""
    return _make(Client, connections, idle, options)


def span_exporter(endpoint: str | None = None, timeout: float | None = None) -> "SpanExporter":
    """An OTLP/HTTP exporter. Without an `endpoint`, OpenTelemetry's variables name it."""
    import requests
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    def setting(name: str) -> str | None:
        prefix = "OTEL_EXPORTER_OTLP"
        return os.environ.get(f"{prefix}_TRACES_{name}") or os.environ.get(f"{prefix}_{name}")

    session = None
    if is_this_machine(endpoint or setting("ENDPOINT") or "http://localhost"):
        session = requests.Session()
        session.trust_env = False
    trusted = setting("CERTIFICATE") or next(filter(None, _authorities()), None)
    trusted = trusted or ssl.get_default_verify_paths().cafile
    return OTLPSpanExporter(endpoint, trusted, timeout=timeout, session=session)


def is_this_machine(url: str) -> bool:
    """For the clients that libraries make, which take no rule for each request."""
    host = httpx2.URL(url).host
    return is_loopback(host) or host in _OWN_NAMES or host.endswith(".localhost")


def pause_before_retry(failures: int, retry_after: float | None = None) -> float:
    """Seconds to wait after the first failure (0), the second, and so on.

    What a server has asked for comes first, and may be over `LONGEST_PAUSE`.
    """
    if retry_after is not None:
        return retry_after
    # The jitter keeps callers that failed together from coming back together.
    return min(_FIRST_PAUSE * 2.0 ** min(failures, 16) * random.uniform(1, 1.5), LONGEST_PAUSE)


def explain(error: BaseException) -> str:
    """Why a request failed. The library's own words are often empty, or quote the request."""
    if isinstance(error, BadEnvironment):
        return str(error)
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return (
                f"its certificate is not trusted ({cause.verify_message}); "
                "SSL_CERT_FILE can name your own authority"
            )
        if isinstance(cause, ssl.SSLError) and isinstance(error, httpx2.ConnectError):
            return NO_TLS
        if isinstance(cause, socket.gaierror):
            return "its name does not resolve"
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, httpx2.TimeoutException):
        return "it did not answer in time"
    if isinstance(error, httpx2.ProxyError):
        return "the proxy in the environment refused the request"
    if isinstance(error, httpx2.ConnectError):
        return "nothing accepts the connection"
    if isinstance(error, httpx2.NetworkError | httpx2.RemoteProtocolError):
        return "the connection broke off"
    return type(error).__name__


def _make(
    kind: type[AnyClient], connections: int | None, idle: int, options: dict[str, Any]
) -> AnyClient:
    """A fault of the environment fails the requests that it concerns, and nothing else."""
    options["limits"] = httpx2.Limits(
        max_connections=connections, max_keepalive_connections=idle, keepalive_expiry=_IDLE_SECONDS
    )
    try:
        options["verify"] = _ssl_context(_authorities())
    except OSError:
        refused = _refusing("SSL_CERT_FILE names no readable file of certificates")
        return kind(trust_env=False, mounts=refused, **options)
    direct = dict.fromkeys(_DIRECT)
    try:
        return kind(mounts=direct, **options)
    except (ValueError, ImportError, httpx2.InvalidURL):
        refused = _refusing("the proxy in the environment is no http(s):// proxy")
        return kind(trust_env=False, mounts=refused | direct, **options)


def _refusing(cause: str) -> dict[str, Any]:
    def refuse(request: httpx2.Request) -> NoReturn:
        raise BadEnvironment(cause)

    return {"all://": httpx2.MockTransport(refuse)}


def _authorities() -> tuple[str | None, str | None]:
    return os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")


@functools.lru_cache(1)
def _ssl_context(authorities: object) -> ssl.SSLContext:
    """Reading the certificates takes longer than most requests. httpx2 looks them up itself."""
    return httpx2.create_ssl_context()
