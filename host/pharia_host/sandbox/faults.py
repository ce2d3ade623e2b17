"""What to tell the caller when a guest fails."""

import re

from pharia_skill.csi import SkillError

from ..calls.skill import SkillAborted, SkillRaised
from ..config.limits import Limits
from .wasm_engine import WASM_STACK

MAX_MESSAGE = 10_000
MAX_TRACEBACK = 100_000
_MAX_PARSED = 1_000_000

_OUT_OF_MEMORY = re.compile(r"MemoryError|memory allocation of \d+ bytes failed|out of memory")
_TYPE = re.compile(r"[A-Za-z_][\w.<>]{0,200}", re.ASCII)
# As it ends the traceback of a component that was built for Pharia's interface.
_SKILL_ERROR = f"{SkillError.__module__}.{SkillError.__name__}"
_TRACEBACK = re.compile(r"^Traceback \(most recent call last\):\n(?:[ \t].*\n|\n)*", re.MULTILINE)
_GROUP = re.compile(r"^  \+ Exception Group Traceback .*\n(?:  \|  .*\n)*  \| (.*)", re.MULTILINE)


def root_cause(error: str) -> str:
    """The last of the causes that wasmtime lists, on one line."""
    causes = re.split(r"^ +\d+: ", error.rpartition("Caused by:")[2], flags=re.MULTILINE)
    return " ".join(causes[-1].split())[:300]


def summary(report: str) -> str:
    """The type and message that end a Python traceback. Any other text is its own summary."""
    report = report[:_MAX_PARSED]
    spans = [(found.end(), len(report)) for found in _TRACEBACK.finditer(report)]
    spans += [found.span(1) for found in _GROUP.finditer(report)]
    start, end = max(spans, default=(0, len(report)))
    return report[start:end].strip()


def raised(
    message: str, traceback: str, memory: int, limits: Limits, of_input: bool = False
) -> SkillRaised | SkillAborted:
    """The error for an exception that the skill let through."""
    kind = message.partition(":")[0]
    # What a guest in another language reports is free text, with no type at its start.
    is_type = "(most recent call last):" in traceback and _TYPE.fullmatch(kind)
    traceback = traceback[-MAX_TRACEBACK:]
    # CPython raises SystemError when it has no room left even for the MemoryError's traceback.
    if kind == "MemoryError" or (kind == "SystemError" and _holds_most(memory, limits)):
        return out_of_memory(limits, traceback)
    error = SkillRaised(shortened(message), traceback, "input" if of_input else "skill")
    # An objection to the input can quote only what the caller sent.
    if not of_input and kind != _SKILL_ERROR:
        error.summary = kind if is_type else "The skill failed"
    return error


def shortened(message: str) -> str:
    return message if len(message) <= MAX_MESSAGE else f"{message[:MAX_MESSAGE]}…"


def out_of_memory(limits: Limits, details: str = "") -> SkillAborted:
    limit = limits.describe("skill_memory")
    return SkillAborted(f"The skill needs more memory than {limit}.", details)


def trapped(trap: str, printed: str, memory: int, limits: Limits) -> SkillAborted:
    """The error for a trap. `printed` is the end of the guest's standard error."""
    cause, details = root_cause(trap), f"{printed}\n{trap}".strip()[:MAX_TRACEBACK]
    if "call stack exhausted" in cause:
        limit = f"the limit of {WASM_STACK >> 20} MiB"
        return SkillAborted(f"The skill recursed too deeply: its stack passed {limit}.", details)
    if "fuel" in cause:
        return SkillAborted(
            "The skill handed over more data at once than its interface can carry. In "
            "pharia:skill that is 2.7 MB of JSON; build with --target local for more.",
            details,
        )
    if _OUT_OF_MEMORY.search(printed) or "exceeds memory limits" in cause:
        return out_of_memory(limits, details)
    if "memory count too high" in cause:
        return SkillAborted("It has a memory that it does not export as 'memory'.", details)
    message = f"The skill crashed ({cause})."
    # A guest that is refused memory may abort without a word.
    if _holds_most(memory, limits):
        message += f" It had {memory >> 20} MiB of memory, of {limits.describe('skill_memory')}."
    return SkillAborted(message, details)


def _holds_most(memory: int, limits: Limits) -> bool:
    return memory > limits.skill_memory // 2
