from contextlib import closing

import pytest

from pharia_host.app import open_local_services
from pharia_host.calls.access import Grants
from pharia_host.config.settings import Settings
from pharia_host.csi.dependencies import dependencies, version
from pharia_host.documents.service import open_database
from pharia_skill import (
    ChatRequest,
    IndexPath,
    InvokeRequest,
    SearchRequest,
)
from tests.documents.entries import NOTES, entry

pytestmark = pytest.mark.anyio


async def test_a_version_changes_with_what_a_request_uses(tmp_path):
    weights = tmp_path / "model/model.safetensors"
    weights.parent.mkdir()
    weights.write_bytes(b"old")
    settings = Settings(data_dir=tmp_path, models={"default": str(weights.parent)})
    search = SearchRequest(IndexPath("team", "notes", "default"), "a")
    requests = (ChatRequest("default", []), search, InvokeRequest("add", {}))
    names = [name for request in requests for name in dependencies(request)]
    async with open_local_services(settings) as services:

        async def versions(grants):
            return [await version(services, grants, name) for name in names]

        before = await versions(Grants.everything("local"))
        assert before == await versions(Grants.everything("local"))
        weights.write_bytes(b"newer")
        await services.tools.configure("local", [], ["add"])
        with closing(open_database(settings)) as store:
            store.put(NOTES, [entry("a")])
        after = await versions(Grants.everything("local"))
        assert [old != new for old, new in zip(before, after, strict=True)] == [True] * 3
        assert len(set(await versions(Grants("other")))) == 1


async def test_a_version_changes_with_the_built_in_default_model(tmp_path, monkeypatch):
    versions = set()
    for source in ("acme/old", "acme/new"):
        monkeypatch.setattr("pharia_host.inference.service.DEFAULT_MODEL", source)
        async with open_local_services(Settings(data_dir=tmp_path)) as services:
            for name in ("model default", "model missing"):
                versions.add(await version(services, Grants.everything("local"), name))
    assert len(versions) == 3
