"""HTTP with so little overhead that thousands of callers leave the cores to the host."""

import asyncio
import json
import time
from dataclasses import dataclass
from typing import Any

GIVE_UP_SECONDS = 60


@dataclass(frozen=True)
class Reply:
    """`status` is 0 if the host closed the connection, and -1 if it never answered."""

    status: int
    body: bytes
    began: float
    ended: float
    error_kind: str = ""

    @property
    def seconds(self) -> float:
        return self.ended - self.began

    def json(self) -> Any:
        return json.loads(self.body) if self.status == 200 else None


@dataclass
class Client:
    """One connection, which is opened when it is needed."""

    port: int
    token: str
    _streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    def head(
        self, path: str, length: int, method: str = "POST", media_type: str = "application/json"
    ) -> bytes:
        return (
            f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {self.token}\r\n"
            f"Content-Type: {media_type}\r\nContent-Length: {length}\r\n\r\n"
        ).encode()

    async def get(self, path: str) -> Reply:
        return await self.exchange(self.head(path, 0, "GET"))

    async def post(self, path: str, body: object, method: str = "POST") -> Reply:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        return await self.exchange(self.head(path, len(data), method), data)

    async def exchange(self, *data: bytes, patience: float = GIVE_UP_SECONDS) -> Reply:
        began = time.monotonic()
        try:
            async with asyncio.timeout(patience):
                self._streams = self._streams or await asyncio.open_connection(
                    "127.0.0.1", self.port
                )
                for part in data:
                    self._streams[1].write(part)
                status, headers, body = await _read(self._streams[0])
        except (OSError, asyncio.IncompleteReadError) as error:
            self.close()
            return Reply(-isinstance(error, TimeoutError), b"", began, time.monotonic())
        return Reply(status, body, began, time.monotonic(), headers.get("x-error-kind", ""))

    def close(self) -> None:
        if self._streams:
            self._streams[1].transport.abort()
        self._streams = None


async def _read(reader: asyncio.StreamReader) -> tuple[int, dict[str, str], bytes]:
    """No request here asks for a stream or for compression, so each reply has a length."""
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().splitlines()
    headers = dict(line.split(": ", 1) for line in lines if line)
    body = await reader.readexactly(int(headers["content-length"]))
    return int(first.split()[1]), headers, body
