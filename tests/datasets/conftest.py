import asyncio
import json
from dataclasses import dataclass, field

import pytest

from pharia_host.config.limits import Limits
from pharia_host.datasets.callee import CallResult
from pharia_host.datasets.dataset import DataSet
from pharia_host.datasets.rows import RowFormat
from pharia_skill.csi.subschemas import SchemaPlace


def place(model, mode="validation"):
    return SchemaPlace.of(model and model.model_json_schema(mode=mode))


def lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def results_in(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def notes():
    return []


@pytest.fixture
def dataset(tmp_path, notes):
    """Reads `content`, or with `None` what is at `name` already."""

    def read(content, input=None, output=None, name="data.csv", limits=None, **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        places = place(input), place(output, "serialization")
        format = RowFormat(*places, limits or Limits(), notes.append, bool(output), **options)
        return DataSet(tmp_path / name, format)

    return read


@dataclass
class Doubler:
    """Stands in for a skill where the test is about the order of events. Some calls overtake."""

    failures: dict = field(default_factory=dict)
    asked: list = field(default_factory=list)
    acting: frozenset = frozenset()
    running: int = 0
    most_running: int = 0

    def concurrency(self):
        return 4

    async def call(self, input, before_act):
        number = json.loads(input)
        self.asked.append(number)
        if number in self.acting:
            await before_act()
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        for _ in range(number * 7 % 5 * 4 + 1):
            await asyncio.sleep(0)
        self.running -= 1
        if number in self.failures:
            raise self.failures.pop(number)
        return CallResult(2 * number)
