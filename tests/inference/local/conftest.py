import pytest

from pharia_host.config.limits import Limits
from pharia_host.config.settings import EngineSettings
from pharia_host.engine.client import Engine
from pharia_host.engine.jobs import ModelSpec
from pharia_host.inference.local import ChatModel
from tests.support.checkpoints import hub_folder
from tests.support.families import FAMILIES


@pytest.fixture(scope="module")
async def engine():
    engine = Engine(EngineSettings())
    await engine.start()
    yield engine
    await engine.close()


@pytest.fixture(scope="module")
def load(engine, tmp_path_factory):
    """Gives the backend of `smol`, or of a family's model with random weights."""
    backends = {}

    async def load(name):
        if name not in backends:
            family = FAMILIES.get(name)
            folder = (
                family.write_checkpoint(tmp_path_factory.mktemp(name)) if family else hub_folder()
            )
            spec = ModelSpec(name, folder)
            backends[name] = ChatModel(engine, spec, await engine.load(spec), Limits())
        return backends[name]

    return load


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    """Each family's tokenizer and template, without weights."""
    root = tmp_path_factory.mktemp("families")
    return {name: family.write_tokenizer(root / name) for name, family in FAMILIES.items()}
