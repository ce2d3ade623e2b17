import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.hosts import SMOLLM, running_host

SKILLS = Path(__file__).with_name("skills")
ADMIN, TEAM = "the-admins-secret-token", "the-teams-secret-token"
MORE_TOKENS = {
    "misspelled": 'namespaces = ["taem"]',
    "team-and-gone": 'namespaces = ["team", "gone"]',
    "team-and-beta": 'namespaces = ["team", "test-beta"]',
    "beta": 'namespaces = ["test-beta"]',
    "chat": 'namespaces = ["chat"]',
    "skills": 'namespaces = ["team"], allow = ["skills"]',
    "tools": 'namespaces = ["team"], allow = ["tools"]',
    "models": 'namespaces = ["team"], allow = ["models"]',
    "documents": 'namespaces = ["team"], allow = ["documents"]',
    "indexer": 'admin = true, allow = ["documents"]',
    "scraper": 'namespaces = ["team"], allow = []',
}
SECRETS = {name: f"the-secret-token-of-{name}" for name in MORE_TOKENS}
_MORE = "\n".join(
    f'tokens.{n} = {{ secret = "{s}", {MORE_TOKENS[n]} }}' for n, s in SECRETS.items()
)
EVERY_USE = ["skills", "tools", "models", "documents"]
APP = "https://app.example"

GUARDED = f"""
otel-sampling-ratio = 0

[models]
default = "{SMOLLM}"
secret = "{SMOLLM}"

[access]
cors-origins = ["{APP}"]
tokens.operator = {{ secret = "{ADMIN}", admin = true, allow = {EVERY_USE} }}
tokens.team = {{ secret = "{TEAM}", namespaces = ["team"] }}
{_MORE}

[namespaces.chat]
models = ["default"]
document-namespaces = []

[namespaces.team]
directory = "skills"
models = ["default", "embedding"]
document-namespaces = ["open"]

[limits]
timeout = 6
request-body = "100KiB"
skill-output = "40MiB"
json-nesting = 20
printed = "10KiB"
running-calls = 2
waiting-calls = 1
direct-requests = 2
batch-size = 3
"""


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def add_skills(folder):
    shutil.copytree(SKILLS, folder, dirs_exist_ok=True)


@pytest.fixture(scope="session")
def served(host):
    """The shared host, with `act` and `talk`."""
    add_skills(host.skills)
    return host


@pytest.fixture(scope="session")
def collector():
    """An OTLP endpoint that keeps the `spans` it is sent."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans = spans
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def guarded(tmp_path_factory, collector):
    """A host with tokens, tight limits, metrics and traces. Its client is the admin's."""
    folder = tmp_path_factory.mktemp("guarded")
    add_skills(folder / "skills")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = {
        "METRICS_ADDRESS": address,
        "OTEL_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }

    def metric(name, /, **labels):
        text = httpx2.get(f"http://{address}/any/path", trust_env=False).text
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    with running_host(folder, config=GUARDED, env=env) as running:
        running.http.headers.update(bearer(ADMIN))
        running.metric = metric
        yield running
