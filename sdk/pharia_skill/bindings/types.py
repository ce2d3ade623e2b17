"""WIT's `result`."""

from dataclasses import dataclass
from typing import Generic, TypeVar

Value = TypeVar("Value")
Error = TypeVar("Error")


@dataclass
class Ok(Generic[Value]):
    value: Value


@dataclass(unsafe_hash=True)
class Err(Generic[Error], Exception):
    value: Error


Result = Ok[Value] | Err[Error]
