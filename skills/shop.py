"""A stand-in for the shop that support.py calls. It has one order, and pays nothing."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ORDER = {"number": 7, "item": "teapot", "total": "19.90", "state": "delivered"}


class Shop(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.answer("/orders/7", ORDER)

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.answer("/refunds", {"refunded": True})

    def answer(self, path: str, body: object) -> None:
        found = self.path == path
        self.send_response(200 if found else 404)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body if found else None).encode())


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", 8090), Shop).serve_forever()
