import json
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.hosts import SMOLLM, running_host
from tests.support.mcp_servers import STDIO_TOML
from tests.upstream import peer

FACTS = {
    "whales": ("Whales sing to each other across the ocean.", 2021, "2021-03-01T00:00:00Z"),
    "dolphins": ("Dolphins whistle their own names under water.", 2010, "2010-03-01T00:00:00Z"),
    "bread": ("Bread rises because yeast makes gas.", 1990, "1990-03-01T00:00:00Z"),
}


class Parrot(BaseHTTPRequestHandler):
    """An OpenAI-compatible model that repeats the last message, so a test can dictate a call."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = request["messages"][-1]["content"]
        chunks = [
            *(
                {"choices": [{"index": 0, "delta": {"content": text[at : at + 7]}}]}
                for at in range(0, len(text), 7)
            ),
            {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
            {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1}},
        ]
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for data in [*map(json.dumps, chunks), "[DONE]"]:
            self.wfile.write(f"data: {data}\n\n".encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def parrot():
    with ThreadingHTTPServer(("127.0.0.1", 0), Parrot) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


@pytest.fixture(scope="module")
def host(tmp_path_factory, parrot):
    """A host with upstream's components, a real model, the parrot, tools and a few documents."""
    folder = tmp_path_factory.mktemp("upstream")
    (folder / "skills").mkdir()
    for name in ("capabilities", "streaming"):
        shutil.copy(peer.component(name), folder / "skills")
    config = f"""
        [models.parrot]
        source = "parrot"
        url = "{parrot}"
        [namespaces.local]
        native-tools = ["add", "saboteur"]
        mcp-servers = [{STDIO_TOML}]
    """
    with running_host(folder, "--model", f"default={SMOLLM}", config=config) as running:
        for name, (text, year, written) in FACTS.items():
            body = {"text": text, "metadata": {"year": year, "kind": "fact", "written": written}}
            running.http.put(
                f"/v1/collections/peer/facts/docs/{name}", json=body
            ).raise_for_status()
        yield running


@pytest.fixture(scope="module")
def in_component(host):
    """Runs a task of the skill in upstream's component."""

    def run(task, **arguments):
        response = host.run("capabilities", {"task": task, "arguments": arguments})
        assert response.status_code == 200, response.text
        return response.json()["result"]

    return run


@pytest.fixture(scope="module")
def on_dev_csi(host):
    """Runs a task of the same skill in plain Python, on upstream's `DevCsi`."""
    command = [peer.python(), peer.SKILLS / "capabilities.py", "local"]
    variables = peer.variables() | {
        "PHARIA_KERNEL_ADDRESS": host.url,
        "PHARIA_AI_TOKEN": "unused",
        "NO_PROXY": "127.0.0.1",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=variables, **pipes) as process:

        def run(task, **arguments):
            print(
                json.dumps({"task": task, "arguments": arguments}), file=process.stdin, flush=True
            )
            answer = json.loads(process.stdout.readline())
            assert "error" not in answer, answer["error"]
            return answer["result"]

        yield run


@pytest.fixture(params=["in_component", "on_dev_csi"])
def run(request):
    return request.getfixturevalue(request.param)
