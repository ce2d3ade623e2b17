import pytest

from pharia_host.catalog.slot import UnknownSkill
from pharia_host.errors import HostError
from tests.support.catalogs import save, serving, until
from tests.support.registries import Contents, Server, behind, free_port
from tests.support.small_skills import answering

pytestmark = pytest.mark.anyio

V1, V2 = (f'skills = [{{ name = "it", tag = "v{number}" }}]\n' for number in (1, 2))


@pytest.fixture
def file(tmp_path):
    save(tmp_path / "our team.toml", V1)
    return tmp_path / "our team.toml"


@pytest.fixture
def serve(file, tmp_path):
    contents = Contents()
    for number in (1, 2):
        contents.add("it", f"v{number}", answering(number))
    with Server(contents) as registry:
        team = {"config_url": file.as_uri(), "registry": registry.host}
        yield lambda **more: serving(tmp_path, {"team": team | more})


async def test_a_team_changes_its_skills_and_tools_without_a_restart(serve, file):
    async with serve(native_tools=["subtract"]) as served:
        assert await served.ask("team/it") == 1
        save(file, "\ufeff" + V2 + 'native-tools = ["add"]\r\n')
        await served.comes_to_answer("team/it", 2)
        assert await served.tools("team") == ["add", "subtract"]
        save(file, "skills = []")
        await until(lambda: served.catalog.names() == [])
        assert served.catalog.cached() == []
        assert await served.tools("team") == ["subtract"]
        with pytest.raises(UnknownSkill):
            await served.ask("team/it")


async def test_a_tag_that_does_not_exist_leaves_the_last_good_version(serve, file, caplog):
    async with serve() as served:
        save(file, V1.replace("v1", "v9"))
        await until(lambda: "it:v9 does not exist" in caplog.text)
        assert await served.ask("team/it") == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("skills = [", "not valid TOML"),
        ("", "`skills` is missing"),
        ("skills = []".encode("utf-16"), "not UTF-8"),
        ("#" * (2 << 20), "more than 1 MiB"),
        (V2.replace("tag", "tags"), "Did you mean `tag`?"),
        ('skills = [{ name = "a" }, { name = "a" }]', "'a' is listed 2 times"),
        ('skills = [{ name = "../a" }]', "a skill's name has"),
        (V2 + 'native-tools = ["divide"]', "`native-tools[0]`"),
        (V2 + 'models = ["large"]', "`models` is not a setting"),
        (V2 + 'mcp-servers = [{ command = "true" }]', "the operator's to set"),
        (V2 + 'mcp-servers = ["http://127.0.0.1:9/mcp"]', "namespaces.team.allowed-mcp-servers"),
        (None, "No such file"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_file_leaves_the_last_good_one_and_says_so(serve, file, caplog, content, cause):
    async with serve() as served:
        file.unlink() if content is None else save(file, content)
        await until(lambda: "Still serving what its last good version lists" in caplog.text)
        assert cause in caplog.text
        assert await served.ask("team/it") == 1
        assert served.toolbox.server_urls("team") == []


async def test_a_file_that_was_never_good_fails_calls_until_it_is_mended(serve, file):
    save(file, "skills = 1")
    async with serve() as served:
        with pytest.raises(HostError, match=r"namespace 'team'.*`skills`") as failure:
            await served.ask("team/it")
        assert failure.value.status == 500
        save(file, V2)
        await until(served.catalog.names)
        assert await served.ask("team/it") == 2


async def test_an_allowed_mcp_server_is_used_only_while_it_is_allowed(serve, file):
    url = f"http://127.0.0.1:{free_port()}/mcp"
    save(file, V1 + f'mcp-servers = ["{url}"]')
    async with serve(allowed_mcp_servers=[url]) as served:
        assert served.toolbox.server_urls("team") == [url]
    async with serve(allowed_mcp_servers=[url.removesuffix("/mcp")]) as served:
        assert served.toolbox.server_urls("team") == []


async def test_a_file_behind_a_token_outlasts_its_server(serve, caplog):
    with Server(lambda _: (200, {}, V2.encode())) as storage, Server(None) as server:
        server.answer = behind(
            "Bearer hunter2", "", lambda _: (302, {"Location": storage.url}, b"")
        )
        remote = {
            "config_url": f"{server.url}/team.toml?key=hunter2",
            "config_access_token": "hunter2",
        }
        async with serve(**remote) as served:
            server.answer = lambda _: (403, {}, b"")
            await until(lambda: "check `config-access-token`" in caplog.text)
            assert await served.ask("team/it") == 2
    assert storage.authorizations() == set()
    async with serve(**remote) as served:
        assert await served.ask("team/it") == 2
    assert "hunter2" not in caplog.text
