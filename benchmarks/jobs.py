"""Whether a job is lost or acts twice while its hosts are being killed.

    python -m benchmarks.jobs [--jobs 1000] [--kills 20] [--store-url postgresql://...]

Two hosts share a queue. Each job reads from a server that this script runs, posts its number to
it, and reads again. Clients send each job under an Idempotency-Key until a host acknowledges it.
Meanwhile the hosts take turns to get SIGKILL while they run jobs, and start again.
"""

import argparse
import json
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import httpx2
import psutil

from .hosts import running_host

SKILL = """
from pydantic import RootModel
from pharia_skill import Csi, skill

@skill
def pay(csi: Csi, input: RootModel[int]) -> RootModel[int]:
    bank = csi.http("bank")
    bank.get("/before")
    bank.post(f"/{input.root}")
    bank.get("/after")
    return input
"""
CONFIG = """
metrics-address = ""
data-dir = "../data"
store-url = {store_url}
limits = {{ job-lease-time = {lease}, running-jobs = 8 }}
models.unused = {{ source = "unused", url = "{bank}" }}

[namespaces.local]
directory = "../skills"
http.bank = {{ url = "{bank}", methods = ["GET", "POST"] }}
"""
_PATIENCE_SECONDS = 300


@contextmanager
def running_bank(acts: list[int]) -> Iterator[str]:
    """It notes each payment on arrival. A read is slow, so kills come before and after acts."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            time.sleep(random.uniform(0, 0.2))
            self.answer()

        def do_POST(self) -> None:
            acts.append(int(self.path.removeprefix("/")))
            self.answer()

        def answer(self) -> None:
            with suppress(OSError):
                self.send_response(204)
                self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def measure(
    folder: Path, jobs: int, kills: int, store_url: str = "", lease: float = 5
) -> dict[str, int]:
    acts: list[int] = []
    with ExitStack() as stack:
        bank = stack.enter_context(running_bank(acts))
        http = stack.enter_context(httpx2.Client(timeout=60, trust_env=False))
        (folder / "skills").mkdir()
        (folder / "skills" / "pay.py").write_text(SKILL)

        def start(number: int) -> tuple[str, psutil.Popen]:
            (own := folder / f"host-{number}").mkdir(exist_ok=True)
            config = CONFIG.format(store_url=json.dumps(store_url), lease=lease, bank=bank)
            (own / "config.toml").write_text(config)
            return stack.enter_context(running_host(own))

        def ask(method: str, path: str, **options: Any) -> Any:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while time.monotonic() < deadline:
                with suppress(httpx2.TransportError):
                    reply = http.request(method, random.choice(hosts)[0] + path, **options)
                    if reply.status_code != 503:
                        return reply.raise_for_status().json()
                time.sleep(0.05)
            raise TimeoutError(f"No host answered {method} {path}.")

        def submit(number: int) -> str:
            headers = {"Prefer": "respond-async", "Idempotency-Key": f"{folder.name}-{number}"}
            return str(ask("POST", "/v1/skills/local/pay/run", json=number, headers=headers)["id"])

        hosts = [start(0), start(1)]
        clients = stack.enter_context(ThreadPoolExecutor(4))
        submitted = []
        for turn in range(kills):
            share = range(jobs * turn // kills, jobs * (turn + 1) // kills)
            submitted += [clients.submit(submit, number) for number in share]
            # Each kill comes in the middle of a burst.
            deadline = time.monotonic() + 30
            while sum(number in share for number in acts) < len(share) / 4:
                if time.monotonic() > deadline:
                    break
                time.sleep(0.01)
            hosts[turn % 2][1].kill()
            hosts[turn % 2] = start(turn % 2)
        ids = [future.result() for future in submitted]
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while any(ask("GET", f"/v1/jobs?status={s}")["jobs"] for s in ("running", "queued") * 2):
            if time.monotonic() > deadline:
                break
            time.sleep(0.2)
        ended = [ask("GET", f"/v1/jobs/{id}") for id in ids]
    return _counted(ended, Counter(acts))


def _counted(jobs: list[dict[str, Any]], acts: Counter[int]) -> dict[str, int]:
    """A job is lost unless it succeeded with its own output and act, or says it was interrupted."""
    succeeded = sum(
        job["status"] == "succeeded" and job["output"] == number and number in acts
        for number, job in enumerate(jobs)
    )
    interrupted = [number for number, job in enumerate(jobs) if job["status"] == "interrupted"]
    return {
        "jobs": len(jobs),
        "succeeded": succeeded,
        "ran again": sum(job["attempts"] > 1 for job in jobs),
        "interrupted": len(interrupted),
        "interrupted before the act arrived": sum(number not in acts for number in interrupted),
        "lost": len(jobs) - succeeded - len(interrupted),
        "acted twice": sum(count > 1 for count in acts.values()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--store-url", default="", help="An empty PostgreSQL database.")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        counts = measure(Path(folder), flags.jobs, max(1, flags.kills), flags.store_url)
    for name, count in counts.items():
        print(f"{name:<36}{count:>6,}")
    sys.exit(bool(counts["lost"] or counts["acted twice"]))


if __name__ == "__main__":
    main()
