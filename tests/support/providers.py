"""A stand-in for an OpenID Connect provider, whose keys and faults a test decides."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
from cryptography.hazmat.primitives.asymmetric import ec

AUDIENCE = "pharia"
DISCOVERY = "/.well-known/openid-configuration"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.fetches += self.path == DISCOVERY
        document = self.server.documents()[self.path] | self.server.changes
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def log_message(self, *_):
        pass


class Provider(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.issuer = f"http://127.0.0.1:{self.server_port}"
        self.keys, self.changes, self.status, self.fetches = {}, {}, 200, 0
        self.add_key("first")

    def add_key(self, id, key=None, algorithm="ES256"):
        self.keys[id] = key or ec.generate_private_key(ec.SECP256R1()), algorithm

    def documents(self):
        keys = [
            jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), True) | {"kid": id}
            for id, (key, algorithm) in self.keys.items()
        ]
        return {
            DISCOVERY: {"issuer": self.issuer, "jwks_uri": f"{self.issuer}/keys"},
            "/keys": {"keys": [{"kty": "unheard-of"}, *keys]},
        }

    def token(self, user, headers=None, **claims):
        """Signed by the newest key. A claim that is `None` is left out."""
        id, (key, algorithm) = list(self.keys.items())[-1]
        claims = {"iss": self.issuer, "aud": AUDIENCE, "exp": time.time() + 3600, **claims}
        claims = {name: v for name, v in {"sub": user, **claims}.items() if v is not None}
        return jwt.encode(claims, key, algorithm, {"kid": id} if headers is None else headers)

    def as_user(self, user, *groups):
        return {"Authorization": f"Bearer {self.token(user, groups=groups)}"}


@contextmanager
def running_provider():
    with Provider() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
