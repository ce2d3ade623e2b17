"""Random numbers that survive the snapshot.

A built skill is imported once, while building. Without help, every call would find its
module-level generators in the same state.
"""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def shorten_seeds() -> None:
    """componentize-py begins every call with `random.seed()`, for which Python would fetch 2.5 KB
    from the host in ten requests. That is much of a short call."""
    real = random.seed

    def seed(a: Any = None, version: int = 2) -> None:
        real(int.from_bytes(os.urandom(32)) if a is None else a, version)

    random.seed = seed


class Generators:
    def __init__(self) -> None:
        self._unseeded: set[random.Random] = set()
        self._shared_state: tuple[Any, ...] | None = None

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Note which generators are made or seeded meanwhile."""
        real, real_shared = random.Random.seed, random.seed
        chosen: list[bool] = []

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            (self._unseeded.add if a is None else self._unseeded.discard)(generator)
            real(generator, a, version)

        def seed_shared(a: Any = None, version: int = 2) -> None:
            chosen.append(a is not None)
            real_shared(a, version)

        random.Random.seed, random.seed = seed, seed_shared  # type: ignore[assignment,method-assign]
        try:
            yield
        finally:
            random.Random.seed, random.seed = real, real_shared  # type: ignore[method-assign]
        if chosen and chosen[-1]:
            self._shared_state = random.getstate()

    def renew(self) -> None:
        """Leave each generator as a fresh import would."""
        for generator in self._unseeded:
            generator.seed()
        # componentize-py reseeds the shared generator, even where the skill chose its seed.
        if self._shared_state:
            random.setstate(self._shared_state)
