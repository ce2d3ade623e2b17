"""Prometheus text, on a port of its own so that it can be exposed apart from the API."""

import logging
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ..calls.access import authenticate, metrics_are_local
from ..config.section import split_address
from ..config.settings import Settings
from ..errors import Forbidden, HostError
from .middleware import is_own_name

log = logging.getLogger(__name__)


@contextmanager
def serve_metrics(
    settings: Callable[[], Settings], collect: Callable[[], Iterable[Metric]]
) -> Iterator[None]:
    """Each scrape asks for the `settings`, since a reload may have changed the tokens."""
    server = _listen(settings, collect) if settings().metrics_address else None
    if server is None:
        yield
        return
    with server:
        threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def _listen(
    current: Callable[[], Settings], collect: Callable[[], Iterable[Metric]]
) -> ThreadingHTTPServer | None:
    name, port = split_address(address := str(current().metrics_address))

    class Source(Collector):
        def collect(self) -> Iterable[Metric]:
            return collect()

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            settings = current()
            try:
                if not metrics_are_local(settings):
                    authenticate(settings, self.headers["Authorization"])
                elif not is_own_name(self.headers["Host"] or "", settings):
                    raise Forbidden("That Host is not this machine.")
                status, body = 200, generate_latest(Source())
            except HostError as error:
                status, body = error.status, str(error).encode()
            self.send_response(status)
            self.send_header("Content-Type", CONTENT_TYPE_LATEST)
            self.send_header("Content-Length", str(len(body)))
            with suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            """A scrape is not worth a line."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in name else socket.AF_INET

    try:
        return Server((name, port), Handler)
    except OSError as error:
        # A second host on one machine is common, and is worth more than its metrics.
        log.warning(
            "No metrics: cannot listen on %s (%s). Set metrics-address.",
            address,
            error.strerror,
        )
        return None
