import re
import runpy
import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner

from pharia_host.files.readers import read_pages
from pharia_skill.cli import main as pharia_skill
from pharia_skill.testing import ScriptedCsi
from skills.invoice import SCANNED
from tests.files.pdfs import partly_scanned
from tests.support.hosts import eventually, running_host
from tests.support.model_servers import model_server
from tests.support.registries import Contents, Server, key_pair
from tests.support.small_skills import answering

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(info):
    """The code blocks whose opening line matches `info`, each after that pattern's groups."""
    return [
        pytest.param(*block.groups(), id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(
            re.finditer(rf"^```{info}\n(.*?)^```", page.read_text(), re.M | re.S), 1
        )
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_every_python_example_runs(code, request, tmp_path, monkeypatch):
    if "DevCsi" in code:
        monkeypatch.setenv("PHARIA_KERNEL_ADDRESS", request.getfixturevalue("host").url)
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text(code)
    runpy.run_path("example.py")


@pytest.mark.parametrize(("file", "code"), blocks(r"\w+ (\S+)"))
def test_an_excerpt_stands_in_the_file_that_its_block_names(file, code):
    source = (ROOT / file).read_text()
    assert any(textwrap.indent(code, " " * depth) in source for depth in (0, 4, 8))


def test_the_first_skills_edit_applies_to_a_new_project(tmp_path):
    page = (ROOT / "docs/first-skill.md").read_text()
    shown, edit = re.findall(r"```py\n(.*?)```", page, re.S)
    CliRunner().invoke(pharia_skill, ["new", str(tmp_path / "triage"), "--project"])
    file = tmp_path / "triage/triage.py"
    assert file.read_text().endswith(shown)
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:-1]) + edit)
    module, csi = runpy.run_path(str(file)), ScriptedCsi('{"team": "billing"}')
    assert module["triage"](csi, module["Input"](text="A bill.")).team == "billing"
    assert "I cannot log in." in [message.content for message in csi.requests[0].messages]


def test_the_readmes_skill_answers_the_readmes_request(host):
    readme = (ROOT / "README.md").read_text()
    (host.skills / "order.py").write_text(re.search(r"```python\n(.*?)```", readme, re.S)[1])
    path, body = re.search(r"curl localhost:8081(\S+) .*?'(\{.*?\})'", readme, re.S).groups()
    response = host.http.post(path, content=body, headers={"Content-Type": "application/json"})
    assert list(response.json()) == ["quantity", "item", "city"], response.text


def test_the_invoice_example_knows_how_the_reader_marks_a_scanned_page():
    assert read_pages("a.pdf", partly_scanned())[1].endswith(SCANNED)


def test_the_production_settings_serve_the_promoted_version_to_their_token_alone(tmp_path):
    secret = "the-secret-of-the-helpdesk"
    with Server(Contents()) as registry, model_server() as model:
        place = {"SKILL_REGISTRY": registry.host, "SKILL_REPOSITORY": "team/skills"}
        run = CliRunner(env=place).invoke
        file = tmp_path / "route.wasm"
        key_pair(tmp_path, "cosign")
        for version in ("v1", "v2"):
            file.write_bytes(answering(version))
            line = f"publish {file} --tag {version} --key {tmp_path}/cosign.key"
            assert run(pharia_skill, line).exit_code == 0
        assert run(pharia_skill, ["tag", "route:v1", "prod"]).exit_code == 0
        config = (ROOT / "skills/production.toml").read_text()
        remote = f'default = {{ source = "big", url = "{model.url}" }}'
        config = re.sub("default = .*", remote, config)
        env = {
            "PHARIA_BIND": "127.0.0.1",
            "ACCESS__OIDC__ISSUER": registry.url,
            "NAMESPACES__DESK__REGISTRY": registry.host,
            "ACCESS__TOKENS__HELPDESK__SECRET": secret,
        }
        with running_host(tmp_path, config=config, env=env) as host:
            token = {"Authorization": f"Bearer {secret}"}
            assert host.run("desk/route", {}, headers=token).json() == "v1"
            assert host.run("desk/route", {}).status_code == 401
            assert host.http.get("/v1/models", headers=token).status_code == 403
            once = token | {"Prefer": "respond-async", "Idempotency-Key": "ticket-1042"}
            [job] = {host.run("desk/route", {}, headers=once).headers["location"] for _ in "ab"}
            assert eventually(lambda: host.http.get(job, headers=token).json()["output"]) == "v1"
    assert '"caller": "helpdesk"' in (tmp_path / "audit.jsonl").read_text()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
