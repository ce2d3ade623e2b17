"""The HTTP side of `DevCsi`."""

import json
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import httpx2
from opentelemetry.propagate import inject

from ... import environment, http_clients
from ...csi import CsiError, wire
from ...csi.numerals import numeral

DEFAULT_ADDRESS = "http://127.0.0.1:8081"


class Event(NamedTuple):
    event: str
    data: dict[str, Any]


class CsiClient(Protocol):
    def run(self, function: str, data: Any) -> Any: ...

    def stream(self, function: str, data: Any) -> Generator[Event, None, None]: ...


class Client(CsiClient):
    """Reads `PHARIA_KERNEL_ADDRESS` and `PHARIA_AI_TOKEN` from the environment or from `.env`."""

    def __init__(self) -> None:
        variables = environment.variables()
        address = variables.get("PHARIA_KERNEL_ADDRESS") or DEFAULT_ADDRESS
        self.address = (address if "://" in address else f"http://{address}").rstrip("/")
        token = variables.get("PHARIA_AI_TOKEN")
        self._http = http_clients.client(
            headers={"Authorization": f"Bearer {token}"} if token else {},
            # A reply may take as long as the model needs.
            timeout=httpx2.Timeout(None, connect=10),
            # Nobody closes a `DevCsi`, so it keeps no socket open.
            idle=0,
        )

    def run(self, function: str, data: Any) -> Any:
        with self._post(function, data) as response:
            return json.loads(response.read(), parse_float=numeral)

    def stream(self, function: str, data: Any) -> Generator[Event, None, None]:
        with self._post(function, data) as response:
            for event in httpx2.EventSource(response, max_event_size=None):
                data = json.loads(event.data)
                if event.event == "error":
                    raise StreamError(data["message"])
                yield Event(event.event, data)

    @contextmanager
    def _post(self, function: str, data: Any) -> Iterator[httpx2.Response]:
        headers = {"Content-Type": "application/json"}
        inject(headers)
        url = f"{self.address}/csi/v2/{function}"
        try:
            with self._http.stream("POST", url, content=wire.dumps(data), headers=headers) as reply:
                if reply.status_code >= 300:
                    cause = reply.read().decode(errors="replace")
                    raise CsiError(f"{reply.status_code} {reply.reason_phrase}: {cause}")
                yield reply
        except httpx2.ConnectError as error:
            raise CsiError(
                f"No host answers at {self.address} ({http_clients.explain(error)}). "
                "Start one with `pharia-host run`, or set PHARIA_KERNEL_ADDRESS."
            ) from None
        except httpx2.TransportError as error:
            cause = http_clients.explain(error)
            raise CsiError(f"The connection to {self.address} failed: {cause}.") from None


class StreamError(CsiError, ValueError):
    """Also a `ValueError`, which is what tests written for Pharia's SDK expect."""
