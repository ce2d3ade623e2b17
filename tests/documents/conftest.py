from contextlib import closing

import pytest

from pharia_host.config.settings import Settings
from pharia_host.documents.service import open_database
from tests.support.postgres import running_postgres


@pytest.fixture(scope="module")
def postgres():
    with running_postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.services)])
def settings(request, tmp_path):
    """For an empty index in each kind of store."""
    if request.param == "sqlite":
        return Settings(data_dir=tmp_path)
    return Settings(data_dir=tmp_path, index_url=request.getfixturevalue("postgres").new_database())


@pytest.fixture
def store(settings):
    with closing(open_database(settings)) as store:
        yield store


@pytest.fixture
def other(settings):
    """The same database, as another process sees it."""
    with closing(open_database(settings)) as store:
        yield store
