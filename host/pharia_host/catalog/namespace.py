"""What the catalog asks of each kind of namespace."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Literal, Protocol

from ..calls.skill import Skill
from ..config.namespaces import McpServer
from .slot import UnknownSkill

SkillType = Literal["chat", "programmable"]
OnTools = Callable[[str, Sequence[McpServer], Sequence[str]], Awaitable[None]]
"""Told a namespace's name, MCP servers and native tools, at the start and when they change."""


class Namespace(Protocol):
    async def start(self) -> None:
        """Load the skills that are there. A fault is logged, and raised to those who call."""

    async def refresh(self) -> None:
        """Look for changes, and wait until they are swapped in or have failed."""

    async def get(self, name: str) -> Skill: ...

    def listing(self) -> dict[str, SkillType]: ...

    def evict(self, name: str) -> bool: ...

    def faults(self) -> Iterable[str]:
        """What is wrong now. An empty text is no fault."""

    async def close(self) -> None:
        """Unload its skills. Calls that have theirs already go on."""


def unknown_skill(
    namespace: str, name: str, known: Iterable[str], advice: str = ""
) -> UnknownSkill:
    names = sorted(known)
    shown = ", ".join(names[:20]) + (", ..." if names[20:] else "")
    return UnknownSkill(
        f"There is no skill '{name}' in the namespace '{namespace}' "
        f"(it has: {shown or 'none'}). {advice}".rstrip()
    )
