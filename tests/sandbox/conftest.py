import itertools

import pytest

from pharia_host.config.limits import Limits
from pharia_host.sandbox.loader import Sandbox
from tests.sandbox import guests


@pytest.fixture
def new_sandbox(tmp_path):
    """Makes sandboxes with the given limits. They share one empty cache."""
    made = []

    def make(cache_dir=tmp_path / "cache", **limits):
        made.append(Sandbox(Limits(**limits), cache_dir))
        return made[-1]

    yield make
    for sandbox in made:
        sandbox.close()


@pytest.fixture
def load_wat(new_sandbox, tmp_path):
    numbers = itertools.count()

    def load(text, sandbox=None, **limits):
        path = guests.write(tmp_path / f"guest{next(numbers)}.wasm", text)
        return guests.load(sandbox or new_sandbox(**limits), path)

    return load
