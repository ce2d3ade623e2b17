"""An OpenAI-compatible server on loopback that replies as a test tells it to."""

import json
import threading
from collections import deque
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SILENCE = object()
"""In a stream: say nothing more until the client leaves."""
BREAK_OFF = object()
"""In a stream: close the connection in the middle of the body."""


@dataclass
class Plain:
    """A reply that is not a stream. Any other reply is a list of chunks."""

    status: int
    body: object = ""
    headers: dict = field(default_factory=dict)


def delta(**fields):
    return {"choices": [{"index": 0, "delta": fields}]}


def ending(reason="stop"):
    return [
        {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]},
        {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 2}},
    ]


def says(*pieces, reason="stop"):
    return [delta(role="assistant"), *(delta(content=piece) for piece in pieces), *ending(reason)]


def call(name, arguments, index=0):
    function = {"name": name, "arguments": arguments}
    return delta(tool_calls=[{"index": index, "id": f"id{index}", "function": function}])


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.server.loading:
            self.server.loading -= 1
            self._plain(Plain(503, headers={"Retry-After": "0"}))
            return
        self._plain(
            Plain(200, {"data": [{"id": "big", "owned_by": self.server.owner, **self.server.card}]})
        )

    def do_POST(self):
        server = self.server
        server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        server.authorization = self.headers["Authorization"]
        reply = server.replies.popleft() if len(server.replies) > 1 else server.replies[0]
        reply = reply(server.requests[-1]) if callable(reply) else reply
        with suppress(ConnectionError):
            self._plain(reply) if isinstance(reply, Plain) else self._stream(reply)

    def _plain(self, reply):
        body = json.dumps(reply.body).encode()
        self._start(reply.status, {"Content-Length": len(body), **reply.headers})
        self.wfile.write(body)

    def _stream(self, chunks):
        self._start(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for chunk in [*chunks, "[DONE]"]:
            if chunk is SILENCE:
                self.rfile.read(1)
                self.server.left.set()
            if chunk is SILENCE or chunk is BREAK_OFF:
                return
            text = chunk if isinstance(chunk, str) else json.dumps(chunk, ensure_ascii=False)
            frame = f": ping\r\n\r\ndata: {text}\r\n\r\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(frame), frame))
        self.wfile.write(b"0\r\n\r\n")

    def _start(self, status, headers):
        self.send_response(status)
        for header in {**headers, "Connection": "close"}.items():
            self.send_header(*header)
        self.end_headers()

    def log_message(self, *_):
        pass


class ModelServer(ThreadingHTTPServer):
    owner = "someone"
    card = {}
    loading = 0
    """For so many requests, it has no list of models yet."""

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}/v1"

    def script(self, *replies):
        """The last reply is repeated. A function makes one from the request's body."""
        self.replies, self.requests, self.left = deque(replies), [], threading.Event()


@contextmanager
def model_server():
    with ModelServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
