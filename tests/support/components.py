"""Real components for tests. They come from the build cache, so each is built only once."""

from pathlib import Path

from pharia_skill.build import collection, discovery
from pharia_skill.build.component import build


def component(path, target="local") -> Path:
    """The component of the skill in this file or package. Copy it rather than change it."""
    return build(collection.collect(discovery.at(Path(path).absolute())), target).path
