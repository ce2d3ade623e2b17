import pytest
from click.testing import CliRunner

from pharia_skill.cli import main
from tests.support.registries import Contents, Server
from tests.support.small_skills import answering


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """An empty folder with `greet.wasm`, and none of the user's own logins."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    for name in ("REGISTRY", "REPOSITORY", "REGISTRY_USER", "REGISTRY_TOKEN"):
        monkeypatch.delenv(f"SKILL_{name}", raising=False)
    (tmp_path / ".env").touch()
    (tmp_path / "greet.wasm").write_bytes(answering("hello", padding=600_000))


@pytest.fixture
def cli():
    def run(line, **env):
        return CliRunner().invoke(main, line, env=env, catch_exceptions=False)

    return run


@pytest.fixture
def refusal(cli):
    """The one line with which a command fails."""

    def run(line, **env):
        result = cli(line, **env)
        assert (result.exit_code, result.stdout) == (1, "")
        [error] = [line for line in result.stderr.splitlines() if not line.endswith("MB)...")]
        return error

    return run


@pytest.fixture
def contents():
    return Contents()


@pytest.fixture
def registry(contents):
    with Server(contents) as server:
        yield server
