"""A shop's REST API on loopback, which keeps the requests that it gets."""

import gzip
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

KEY = "k3y/of+the-shop"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        seen = SimpleNamespace(
            method=self.command, target=self.path, headers=self.headers, body=body
        )
        self.server.requests.append(seen)
        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        match url.path.removeprefix("/api"):
            case "/orders/7":
                self.send(
                    200,
                    json.dumps({"number": 7, "item": "Teekännchen"}, ensure_ascii=False).encode(),
                )
            case "/orders/9":
                self.send(200, b'{"number": 9, "item": "Tasse"}')
            case "/refunds":
                self.send(201, b'{"refunded": true}')
            case "/gate":
                self.server.gate.wait(120)
                self.send(200, b"Through.")
            case "/mirror":
                self.send(200, body, {"Content-Type": self.headers.get("Content-Type", "")})
            case "/echo":
                quoted = json.dumps(dict(self.headers)).replace("/", "\\/").encode()
                self.send(401, quoted, {"X-Got": self.headers["X-Api-Key"], "Set-Cookie": "a=b"})
            case "/redirect":
                self.send(307, b"", {"Location": query["to"]})
            case "/zeros":
                packed = gzip.compress(bytes(int(query["size"])))
                self.send(200, packed, {"Content-Encoding": "gzip"})
            case "/hang":
                self.rfile.read(1)
                self.server.hung_up.set()
                self.close_connection = True
            case "/drop":
                self.close_connection = True
            case _:
                self.send(404, b"No such thing.")

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        with suppress(OSError):
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@contextmanager
def running_shop():
    """Has `url`, `requests`, and two events: `hung_up` is set when a client leaves `/hang`, and
    `/gate` waits for `gate`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/api"
        server.requests, server.hung_up = [], threading.Event()
        server.gate = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
