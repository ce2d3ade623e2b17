"""Registries on loopback: Debian's `docker-registry`, and a small one that can misbehave."""

import base64
import hashlib
import ipaddress
import json
import os
import re
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.hosts import eventually

USER, PASSWORD = "ada", "correct-horse"
BASIC = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
_HTPASSWD = "ada:$2y$04$9mMRU8bmTzXh6tcr/51JPO8elsnryIKst7QW3qKTV7dbRrC2xo8a2"


def sha256(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def program(name):
    path = shutil.which(name)
    assert path, f"{name} is not on PATH"
    return path


def only_loopback():
    """Runs the command after it in a network namespace with nothing but loopback."""
    # With a namespace for process ids too, nothing that it starts can outlive the test.
    isolate = [program("unshare"), "--net", "--pid", "--mount-proc", "--kill-child"]
    if os.geteuid() != 0:
        isolate += ["--map-current-user", "--keep-caps"]
    inside = f'{program("ip")} link set lo up && "$@"; exit $?'
    return [*isolate, "sh", "-c", inside, "sh"]


def key_pair(folder, name, password=None, curve=ec.SECP256R1):
    """Writes NAME.key and NAME.pub as OpenSSL would."""
    key, pem = ec.generate_private_key(curve()), serialization.Encoding.PEM
    lock = password and serialization.BestAvailableEncryption(password.encode())
    (folder / f"{name}.key").write_bytes(
        key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, lock or serialization.NoEncryption()
        )
    )
    (folder / f"{name}.pub").write_bytes(
        key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    )


def certificate(folder):
    """The files of a self-signed certificate for 127.0.0.1, and of its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    now, day = datetime.now(UTC), timedelta(days=1)
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / "cert.pem").write_bytes(signed.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    )
    return folder / "cert.pem", folder / "key.pem"


@dataclass
class Seen:
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes


class Server:
    """Answers with `answer(request) -> (status, headers, body)`, and hangs up on `None`."""

    def __init__(self, answer, tls=None):
        self.answer, self.seen = answer, []
        server = self

        class Handler(BaseHTTPRequestHandler):
            def handle_any(self):
                url = urlsplit(self.path)
                query = {key: values[0] for key, values in parse_qs(url.query).items()}
                headers = {key.lower(): value for key, value in self.headers.items()}
                body = self.rfile.read(int(headers.get("content-length", 0)))
                request = Seen(self.command, url.path, query, headers, body)
                server.seen.append(request)
                if (reply := server.answer(request)) is None:
                    return
                status, headers, body = reply
                with suppress(ConnectionError):
                    self.send_response(status)
                    for key, value in {"Content-Length": len(body), **headers}.items():
                        self.send_header(key, value)
                    self.end_headers()
                    self.wfile.write(b"" if self.command == "HEAD" else body)

            do_GET = do_HEAD = do_POST = do_PUT = handle_any

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            self._http.socket = context.wrap_socket(self._http.socket, server_side=True)
        self.host = f"127.0.0.1:{self._http.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.host}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def authorizations(self):
        return {request.headers.get("authorization") for request in self.seen} - {None}


@dataclass
class Contents:
    """The distribution protocol over two tables, with no login."""

    blobs: dict = field(default_factory=dict)
    manifests: dict = field(default_factory=dict)
    lists_referrers: bool = False

    def add(self, repository, tag, component, media_type="application/wasm"):
        """Store a skill as another client would. Returns its manifest's digest."""

        def stored(kind, content):
            self.blobs[sha256(content)] = content
            return {"mediaType": kind, "digest": sha256(content), "size": len(content)}

        config = stored("application/vnd.oci.empty.v1+json", b"{}")
        listing = {"schemaVersion": 2, "config": config, "layers": [stored(media_type, component)]}
        return self._tag(repository, tag, json.dumps(listing).encode())

    def _tag(self, repository, tag, manifest):
        self.manifests[repository, tag] = self.manifests[repository, sha256(manifest)] = manifest
        return sha256(manifest)

    def _referrers(self, digest):
        listed = [
            {"mediaType": parsed["mediaType"], "digest": sha256(content), "size": len(content)}
            for content in set(self.manifests.values())
            if (parsed := json.loads(content)).get("subject", {}).get("digest") == digest
        ]
        return 200, {}, json.dumps({"schemaVersion": 2, "manifests": listed}).encode()

    def __call__(self, request):
        found = re.fullmatch(r"/v2/(.+)/(blobs|manifests|referrers)/(.+)", request.path)
        if not found:
            return 200, {}, b"{}"
        repository, kind, name = found.groups()
        if kind == "referrers":
            return self._referrers(name) if self.lists_referrers else (404, {}, b"")
        if request.method == "POST":
            return 202, {"Location": f"{request.path}1?state=a%2Fb"}, b""
        if request.method == "PUT" and kind == "blobs":
            assert request.query == {"state": "a/b", "digest": sha256(request.body)}
            self.blobs[sha256(request.body)] = request.body
            return 201, {}, b""
        if request.method == "PUT":
            return 201, {"Docker-Content-Digest": self._tag(repository, name, request.body)}, b""
        content = (
            self.blobs.get(name) if kind == "blobs" else self.manifests.get((repository, name))
        )
        if content is None:
            return 404, {}, b""
        return 200, {"Docker-Content-Digest": sha256(content)}, content


def behind(authorization, challenge, answer):
    """`answer`, for requests that carry `authorization`."""

    def guarded(request):
        if request.headers.get("authorization") == authorization:
            return answer(request)
        return 401, {"WWW-Authenticate": challenge}, b""

    return guarded


@contextmanager
def docker_registry(folder, port=None, tls=None, **config):
    """Yields its address. It asks for USER and PASSWORD unless `auth` says otherwise."""
    folder.mkdir(exist_ok=True)
    (folder / "htpasswd").write_text(_HTPASSWD)
    port = port or free_port()
    http = {"addr": f"127.0.0.1:{port}"}
    if tls:
        http["tls"] = {"certificate": str(tls[0]), "key": str(tls[1])}
    defaults = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "storage")}},
        "auth": {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}},
        "http": http,
    }
    (folder / "config.yml").write_text(json.dumps(defaults | config))
    with (folder / "log").open("a") as log:
        command = [program("docker-registry"), "serve", folder / "config.yml"]
        process = subprocess.Popen(command, stdout=log, stderr=log)

    def listens():
        assert process.poll() is None, (folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        eventually(listens, 30)
        yield f"127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()
