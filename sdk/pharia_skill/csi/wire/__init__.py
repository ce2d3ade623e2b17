"""The CSI as JSON: one codec for the `/csi` routes, `DevCsi` and built components.

Components keep the codec that they were built with, so fields and operations may be added but
never renamed or removed.
"""

from .client import JsonCsi
from .events import STREAMS, Stream
from .operations import OPERATIONS, Operation
from .server import serve_call, serve_stream
from .values import Json, WireError, decode, dumps, encode

__all__ = [
    "OPERATIONS",
    "STREAMS",
    "Json",
    "JsonCsi",
    "Operation",
    "Stream",
    "WireError",
    "decode",
    "dumps",
    "encode",
    "serve_call",
    "serve_stream",
]
