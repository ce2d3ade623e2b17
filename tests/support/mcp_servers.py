"""Start `mcp_server.py`. Its tools include `weather(city)`, `refuse(reason)`, `nap(seconds)`."""

import json
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

SCRIPT = str(Path(__file__).with_name("mcp_server.py"))
STDIO_TOML = f"{{ command = {json.dumps(sys.executable)}, args = [{json.dumps(SCRIPT)}] }}"
"""An entry for `mcp-servers` in config.toml."""


@dataclass
class HttpMcpServer:
    port: int
    process: subprocess.Popen

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/mcp"


@contextmanager
def http_mcp_server(*flags, port=0):
    command = [sys.executable, SCRIPT, "--port", str(port), *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield HttpMcpServer(int(process.stdout.readline()), process)
        finally:
            process.kill()
