"""Reads a skill's tuning: from the folder beside a draft, or from inside a component.

Both functions block, and raise `NotLoadable` for a tuning that cannot be used.
"""

from pathlib import Path

from pharia_skill.tuning import BadTuning, embedded, read_folder
from pharia_skill.wasm import Malformed

from ..calls.skill import NotLoadable
from .format import Tuning


def tuning_in_folder(folder: Path) -> Tuning | None:
    try:
        return Tuning.read(files) if (files := read_folder(folder)) else None
    except BadTuning as error:
        raise NotLoadable(
            f"The tuning {folder.name} cannot be used: {error}. "
            "Tune the skill again, or delete that folder."
        ) from None
    except OSError as error:
        raise NotLoadable(f"The tuning {folder.name} cannot be read: {error.strerror}.") from None


def tuning_in_component(component: bytes) -> Tuning | None:
    try:
        return Tuning.read(files) if (files := embedded(component)) else None
    except BadTuning as error:
        raise NotLoadable(
            f"The component's tuning cannot be used: {error}. Tune and build the skill again."
        ) from None
    except Malformed as error:
        raise NotLoadable(f"The file is no valid component: {error}.") from None
