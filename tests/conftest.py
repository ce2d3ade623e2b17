import pytest

from tests.support.hosts import SMOLLM, running_host


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def host(tmp_path_factory):
    """The shared host. A test adds a skill by putting its file into `host.skills`."""
    config = '[namespaces.local]\nnative-tools = ["add", "subtract", "saboteur"]\n'
    folder = tmp_path_factory.mktemp("host")
    with running_host(folder, "--model", f"default={SMOLLM}", config=config) as running:
        yield running
