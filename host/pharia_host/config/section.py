"""The base of every table in `config.toml`, and the kinds of value that several of them share."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    """Keys are kebab-case in files and snake_case in Python. An unknown key is an error."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=lambda name: name.replace("_", "-"),
        validate_by_name=True,
        validate_default=True,
    )


_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_TERM = r"\s*(\d+(?:\.\d+)?)\s*(ms|sec|s|min|m|h|d)\s*"


def _seconds(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    if re.fullmatch(f"(?:{_TERM})+", given):
        return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_TERM, given))
    try:
        return float(given)
    except ValueError:
        raise ValueError('write seconds, or a duration such as "10s" or "1m 30s"') from None


Duration = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_seconds)]
"""Seconds, or text such as "1m 30s"."""


def split_address(address: str) -> tuple[str, int]:
    """The host and port of `127.0.0.1:9000` or `[::1]:9000`."""
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):(\d{1,5})", address)
    if match is None or int(match[3]) > 65535:
        raise ValueError('write a host and a port, such as "127.0.0.1:9000"')
    return match[1] or match[2], int(match[3])


def _address(address: str) -> str:
    split_address(address)
    return address


Address = Annotated[str, AfterValidator(_address)]
