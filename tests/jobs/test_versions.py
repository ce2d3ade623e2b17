"""A job's version, after another has taken its place and the host has started again."""

import asyncio
import json
import shutil
import tomllib
from pathlib import Path

import pytest
from starlette.testclient import TestClient

from pharia_host.app import create_app
from pharia_host.calls.skill import Target
from pharia_host.config.settings import Settings
from pharia_host.errors import HostError, Unavailable
from pharia_host.tuning.format import Tuning
from pharia_skill.tuning import Estimate, Scorecard
from tests.sandbox.guests import Caller
from tests.support.catalogs import save, serving
from tests.support.hosts import NO_MODEL
from tests.support.registries import Contents, Server
from tests.support.small_skills import answering

pytestmark = pytest.mark.anyio

WORK = Path(__file__).with_name("skills") / "work.py"
BROKEN = f"{WORK.read_text()}\nraise ValueError"
SCORECARD = Scorecard(cases=1, calls=[], after=Estimate(value=1, low=0, high=1, cases=1))


async def accept(served, name):
    """Gives a function that asks a later catalog for the version that is served now."""
    skill = await served.catalog.get("team", name)
    code = await served.catalog.copy(Target("team", name, skill))

    async def again(later):
        found = await later.catalog.version(
            "team", name, skill.digest, lambda: asyncio.sleep(0, code)
        )
        assert found.digest == skill.digest
        return found

    return again


async def test_a_published_version_is_pulled_again_by_its_digest(tmp_path):
    contents = Contents()
    contents.add("acme/it", "latest", answering(1))
    with Server(contents) as registry:
        team = {"skills": [{"name": "it"}], "registry": registry.host, "base-repository": "acme"}
        async with serving(tmp_path, {"team": team}) as served:
            again = await accept(served, "it")
        contents.add("acme/it", "latest", answering(2))
        async with serving(tmp_path, {"team": team}) as served:
            assert json.loads(await asyncio.to_thread(Caller().run, await again(served))) == 1
            assert await served.ask("team/it") == 2
    async with serving(tmp_path, {"team": team}) as served:
        with pytest.raises(Unavailable, match="has been replaced, and cannot be loaded"):
            await again(served)


async def test_a_draft_keeps_its_tuning_and_runs_only_where_drafts_may(tmp_path):
    (tuning := tmp_path / "team" / "work.tuning").mkdir(parents=True)
    shutil.copy(WORK, tuning.parent)
    for name, content in Tuning([], frozenset(["a call"]), SCORECARD).files().items():
        (tuning / name).write_bytes(content)
    team = {"team": {"directory": tuning.parent}}
    async with serving(tmp_path, team) as served:
        again = await accept(served, "work")
        shutil.rmtree(tuning)
        (tuning.parent / "work.py").write_text(BROKEN)
        assert (await again(served)).tuning.others == {"a call"}
    (tuning.parent / "work.wasm").write_bytes(answering(1))
    async with serving(tmp_path, team, drafts=False) as served:
        with pytest.raises(HostError, match="no longer takes"):
            await again(served)
        (tuning.parent / "work.wasm").unlink()
        with pytest.raises(Unavailable, match="no skill 'work'"):
            await again(served)


def test_a_key_works_with_a_last_good_version_whose_file_is_gone(tmp_path):
    (file := tmp_path / "it.wasm").write_bytes(answering(1))
    given = {"data-dir": tmp_path / "data", "namespaces": {"team": {"directory": tmp_path}}}
    more = {"drafts": False, "metrics-address": None}
    settings = Settings.model_validate(tomllib.loads(NO_MODEL) | given | more)
    with TestClient(create_app(settings), "http://localhost") as http:

        def run(**headers):
            return http.post("/v1/skills/team/it/run", json={}, headers=headers)

        assert run().json() == 1
        save(file, "no component")
        first, again = (run(**{"Idempotency-Key": "a"}) for _ in range(2))
        assert (first.text, again.text, again.headers["Idempotent-Replayed"]) == ("1", "1", "true")
        # A job that waits needs a copy, so it is not accepted.
        refused = run(Prefer="respond-async")
        assert (refused.status_code, "could not keep" in refused.text) == (503, True)
