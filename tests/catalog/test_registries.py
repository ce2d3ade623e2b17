import asyncio
import json
import logging

import pytest

from pharia_host.errors import Unavailable
from tests.support.catalogs import save, serving, until
from tests.support.registries import BASIC, PASSWORD, USER, Contents, Server, behind, sha256
from tests.support.small_skills import answering, unlinkable

pytestmark = pytest.mark.anyio

NO_POLL = {"namespace_update_interval": 3600}


@pytest.fixture
def contents():
    contents = Contents()
    contents.add("acme/it", "latest", answering(1))
    return contents


@pytest.fixture
def registry(contents, caplog):
    caplog.set_level(logging.INFO, "pharia_host")
    with Server(behind(BASIC, "Basic", contents)) as server:
        yield server


@pytest.fixture
def serve(registry, tmp_path):
    def start(*skills, **more):
        team = {
            "skills": list(skills) or [{"name": "it"}],
            "registry": registry.host,
            "base-repository": "/acme/",
            "registry-user": USER,
            "registry-password": PASSWORD,
        }
        return serving(tmp_path, {"team": team}, **more)

    return start


def hang_up(request):
    return None


def stored(tmp_path):
    return {path.read_bytes() for path in (tmp_path / "skills/components").glob("*.wasm")}


async def polls(registry):
    """Let a few polls go by, and return their requests."""
    start = len(registry.seen)
    await until(lambda: len(registry.seen) > start + 6)
    return registry.seen[start:]


async def test_a_moved_tag_is_swapped_in_with_no_failed_call(serve, contents):
    async with serve() as served:
        assert served.catalog.cached() == ["team/it"]
        served.sandbox.gate.clear()
        contents.add("acme/it", "latest", answering(2))
        await until(lambda: served.sandbox.loads == 2)
        assert await served.ask("team/it") == 1
        callers = asyncio.gather(*(served.comes_to_answer("team/it", 2) for _ in range(8)))
        served.sandbox.gate.set()
        await callers


async def test_an_unmoved_tag_costs_one_head_request_a_poll(serve, registry):
    async with serve() as served:
        assert {seen.method for seen in await polls(registry)} == {"HEAD"}
        assert served.sandbox.loads == 1


async def test_a_digest_stays_put_while_its_tag_moves(serve, contents):
    pinned = contents.add("acme/pinned", "latest", answering(1))
    async with serve({"name": "it"}, {"name": "pinned", "digest": pinned}) as served:
        contents.add("acme/pinned", "latest", answering(2))
        contents.add("acme/it", "latest", answering(2))
        await served.comes_to_answer("team/it", 2)
        assert await served.ask("team/pinned") == 1


async def test_a_bad_version_leaves_the_last_good_one_even_over_a_restart(
    serve, contents, registry, caplog
):
    async with serve() as served:
        contents.add("acme/it", "latest", unlinkable())
        await until(lambda: "Still serving its last good version" in caplog.text)
        await polls(registry)
        assert await served.catalog.evict("team", "it") is True
        assert await served.ask("team/it") == 1
        assert caplog.text.count("acme:gpu/shaders") == 1
    async with serve() as served:
        assert await served.ask("team/it") == 1
        contents.add("acme/it", "latest", answering(2))
        await served.comes_to_answer("team/it", 2)


async def test_a_damaged_download_is_not_served_and_is_tried_again(serve, contents, caplog):
    async with serve() as served:
        contents.add("acme/it", "latest", answering(2))
        contents.blobs[sha256(answering(2))] = answering(3)
        await until(lambda: "does not match its digest" in caplog.text)
        assert await served.ask("team/it") == 1
        contents.add("acme/it", "latest", answering(2))
        await served.comes_to_answer("team/it", 2)


async def test_a_host_restarted_without_its_registry_serves_what_it_pulled(
    serve, registry, contents, caplog
):
    async with serve():
        working, registry.answer = registry.answer, hang_up
    caplog.clear()
    async with serve() as served:
        assert served.catalog.cached() == ["team/it"]
        await polls(registry)
        assert await served.ask("team/it") == 1
        assert caplog.text.count("Still serving its last good version") == 1
        contents.add("acme/it", "latest", answering(2))
        registry.answer = working
        await served.comes_to_answer("team/it", 2)
        assert "can be fetched again" in caplog.text


async def test_a_copy_damaged_on_disk_is_never_run(serve, registry, tmp_path):
    async with serve():
        working, registry.answer = registry.answer, hang_up
    [copy] = (tmp_path / "skills/components").iterdir()
    copy.write_bytes(answering(2))
    async with serve(**NO_POLL) as served:
        with pytest.raises(Unavailable, match="Cannot reach"):
            await served.ask("team/it")
        registry.answer = working
        assert await served.ask("team/it") == 1


async def test_a_record_of_another_format_is_named_and_not_trusted(
    serve, registry, tmp_path, caplog
):
    async with serve():
        registry.answer = hang_up
    [record] = (tmp_path / "skills/records").iterdir()
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 2}))
    async with serve() as served:
        assert served.catalog.cached() == []
    assert "it has format 2, and this version reads format 1" in caplog.text


async def test_a_skill_published_late_answers_the_next_request(serve, contents):
    async with serve(
        {"name": "late", "tag": "v1"}, {"name": "Odd"}, {"name": "it"}, **NO_POLL
    ) as served:
        with pytest.raises(Unavailable, match="acme/late:v1 does not exist"):
            await served.ask("team/late")
        with pytest.raises(Unavailable, match="lower-case"):
            await served.ask("team/Odd")
        contents.add("acme/late", "v1", answering(2))
        assert [await served.ask("team/late"), await served.ask("team/it")] == [2, 1]


async def test_after_an_eviction_the_next_call_gets_the_newest_version(serve, contents):
    async with serve(**NO_POLL) as served:
        contents.add("acme/it", "latest", answering(2))
        assert await served.ask("team/it") == 1
        await served.catalog.evict("team", "it")
        assert await served.ask("team/it") == 2


async def test_skills_out_of_memory_come_back_without_the_registry(serve, registry, contents):
    contents.add("acme/other", "latest", answering(2))
    async with serve({"name": "it"}, {"name": "other"}, skill_cache={"memory": 1}) as served:
        registry.answer = hang_up
        for _ in range(2):
            assert [await served.ask("team/it"), await served.ask("team/other")] == [1, 2]
            assert served.catalog.cached() == ["team/other"]


@pytest.mark.parametrize(("budget", "kept"), [(2 * len(answering(1)), [2, 3]), (1, [3])])
async def test_old_versions_leave_the_disk_but_the_served_one_stays(
    serve, contents, registry, tmp_path, budget, kept
):
    async with serve(skill_cache={"disk": budget}) as served:
        for number in (2, 3):
            contents.add("acme/it", "latest", answering(number))
            await served.comes_to_answer("team/it", number)
        await polls(registry)
    assert stored(tmp_path) == {answering(number) for number in kept}


async def test_a_component_over_the_limit_is_not_downloaded(serve, registry):
    async with serve(limits={"component-size": 100}) as served:
        with pytest.raises(Unavailable, match=r"limits\.component-size"):
            await served.ask("team/it")
    assert not any("/blobs/" in seen.path for seen in registry.seen)


async def test_a_refused_password_is_reported_and_not_shown(serve, registry, contents, caplog):
    registry.answer = behind("another", "Basic", contents)
    async with serve() as served:
        with pytest.raises(Unavailable, match="does not let the user 'ada' pull acme/it"):
            await served.ask("team/it")
    assert PASSWORD not in caplog.text


async def test_a_folder_stands_in_for_a_registry_and_ignores_tags(tmp_path):
    save(tmp_path / "it.wasm", answering(1))
    save(tmp_path / "unlisted.wasm", answering(1))
    team = {"path": tmp_path, "skills": [{"name": "it", "tag": "v7"}, {"name": "absent"}]}
    async with serving(tmp_path, {"team": team}) as served:
        assert served.catalog.names() == ["team/absent", "team/it"]
        assert await served.ask("team/it") == 1
        with pytest.raises(Unavailable, match=r"no file .*absent\.wasm"):
            await served.ask("team/absent")
        save(tmp_path / "it.wasm", answering(2))
        await served.comes_to_answer("team/it", 2)
