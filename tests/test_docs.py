import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S), 1
        )
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_every_python_example_runs(code, host, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(re.sub(r"http://(localhost|127\.0\.0\.1):8081", host.url, code))
    runner = ["-m", "pytest"] if "def test_" in code else []
    env = {**os.environ, "PHARIA_KERNEL_ADDRESS": host.url}
    result = subprocess.run(
        [sys.executable, *runner, script], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_readmes_skill_answers_the_readmes_request(host):
    readme = (ROOT / "README.md").read_text()
    (host.skills / "order.py").write_text(re.search(r"```python\n(.*?)```", readme, re.S)[1])
    path, body = re.search(r"curl localhost:8081(\S+) .*?'(\{.*?\})'", readme, re.S).groups()
    response = host.http.post(path, content=body, headers={"Content-Type": "application/json"})
    assert list(response.json()) == ["quantity", "item", "city"], response.text


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
