"""`pharia:skill/skill-handler`."""

from dataclasses import dataclass


@dataclass
class Error_Internal:
    value: str


@dataclass
class Error_InvalidInput:
    value: str


Error = Error_Internal | Error_InvalidInput


@dataclass
class SkillMetadata:
    description: str | None
    input_schema: bytes
    output_schema: bytes
