"""Gives a skill its tuning: from the folder beside a draft, or from inside a component."""

import asyncio
from pathlib import Path

from pharia_skill.build import BuildError, discovery
from pharia_skill.tuning import BadTuning, embedded, read_folder
from pharia_skill.wasm import Malformed

from ..calls.skill import NotLoadable, Skill, TunedSkill
from .format import Tuning


async def with_tuning(skill: Skill, path: Path, *, draft: bool) -> Skill:
    """`skill` was loaded from `path`. If its tuning cannot be used, it raises `NotLoadable`."""
    tuning = await asyncio.to_thread(read_tuning, path, draft=draft)
    return TunedSkill(skill, tuning, embedded=not draft) if tuning else skill


def read_tuning(path: Path, *, draft: bool) -> Tuning | None:
    what, advice = "Its tuning", "Tune the skill again, and build it."
    try:
        if draft:
            folder = discovery.at(path.absolute()).tuning
            what, advice = (
                f"The tuning {folder.name}",
                "Tune the skill again, or delete the folder.",
            )
            files = read_folder(folder)
        else:
            files = embedded(path.read_bytes())
        return Tuning.read(files) if files else None
    except (BadTuning, BuildError, Malformed) as error:
        raise NotLoadable(f"{what} cannot be used: {error}. {advice}") from None
    except OSError as error:
        raise NotLoadable(f"{what} cannot be read: {error.strerror}.") from None
