"""`pharia-host index` and the HTTP routes, on a real host with tokens."""

import json
import subprocess

import httpx2
import pytest
from click.testing import CliRunner

from pharia_host.cli import main
from tests.files.pdfs import pdf
from tests.support.hosts import NO_MODEL, PHARIA_HOST, running_host, sse

ADMIN, READER = "admin-token-for-tests-0123456789", "reader-token-for-tests-0123456789"
CONFIG = f"""{NO_MODEL}
[access.tokens.admin]
secret = "{ADMIN}"
admin = true

[access.tokens.reader]
secret = "{READER}"
namespaces = ["local"]

[namespaces.local]
document-namespaces = ["open"]
models = ["embedding"]

[models.reranker]
source = "cross-encoder/ms-marco-MiniLM-L6-v2"
"""


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with running_host(tmp_path_factory.mktemp("index-host"), config=CONFIG) as running:
        yield running


def client(host, token):
    return httpx2.Client(
        base_url=f"{host.url}/v1/collections",
        headers={"Authorization": f"Bearer {token}"},
        timeout=300,
        trust_env=False,
    )


@pytest.fixture
def admin(host):
    with client(host, ADMIN) as http:
        yield http


@pytest.fixture
def index(host):
    """Runs a command that needs no model, in this process."""

    def run(*arguments):
        flags = ["--data-dir", host.data_dir, "--config", host.folder / "config.toml"]
        return CliRunner().invoke(main, ["index", *map(str, [*arguments, *flags])])

    return run


def best(http, collection, query, **more):
    response = http.post(f"{collection}/indexes/default/search", json={"query": query, **more})
    assert response.status_code == 200, response.text
    return [hit["document_path"]["name"] for hit in response.json()]


def test_a_hit_names_its_page_and_headings(admin, index):
    admin.put("open/places/docs/lease", json={"text": ["# Lease\n\nHi.", "7. Notice\n\nA month."]})
    asked = {"query": "month", "mode": "keyword"}
    (hit,) = admin.post("open/places/indexes/default/search", json=asked).json()
    assert (hit["page"], hit["headings"]) == (2, ["Lease", "7. Notice"])
    assert (
        "  lease > Lease > 7. Notice  (page 2, characters 0-18)\n"
        in index("search", "open/places", "month", "--mode", "keyword").output
    )
    admin.delete("open/places")


def test_a_running_host_sees_what_the_commands_write(host, admin, index, tmp_path):
    admin.put("open/cli/docs/first", json={"text": "The first note."})
    assert best(admin, "open/cli", "volcano") == ["first"]
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/lava.txt").write_bytes("Lava flows from the crater.\r\n".encode("utf-16"))
    (tmp_path / "bees.pdf").write_bytes(pdf("Cover", "Bees gather nectar."))
    (tmp_path / "broken.pdf").write_bytes(b"%PDF-1.4 and no more")
    (tmp_path / "photo.png").touch()
    rows = ['{"name": "tea", "text": "Steep it.", "year": 2020}', '{"name": "tea", "text": "x"}']
    (tmp_path / "rows.jsonl").write_text("\n".join([*rows, '{"text": "\\ud800"}']))
    arguments = ["open/cli", tmp_path, "--metadata", '{"year": 1999}']

    # The chat model is one that cannot load, so this also shows that it is left alone.
    flags = ["--data-dir", host.data_dir, "--model", f"default={tmp_path}/missing"]
    command = [*PHARIA_HOST, "index", "add", *arguments, *flags]
    added = subprocess.run(command, cwd=host.folder, capture_output=True, text=True)
    assert added.stdout == "open/cli: 3 added, 0 replaced, 0 unchanged, 3 failed\n", added.stderr
    assert added.returncode == 1
    for said in ("photo.png", "broken.pdf: it is a damaged", "line 2: its name 'tea'", "line 3: "):
        assert said in added.stderr
    assert best(admin, "open/cli", "volcano") == ["deep/lava.txt"]
    recent = [{"with": [{"metadata": {"field": "year", "greater_than": 2000}}]}]
    assert best(admin, "open/cli", "volcano", filters=recent, max_results=9) == ["tea"]

    assert "0 added, 0 replaced, 3 unchanged" in index("add", *arguments).stdout
    assert index("list", "open/cli").stdout == "bees.pdf\ndeep/lava.txt\nfirst\ntea\n"
    listed = json.loads(index("list", "open/cli", "--json").stdout.splitlines()[0])
    assert listed == {"name": "bees.pdf", "metadata": {"year": 1999}}
    assert "open/cli  4 documents  indexes: default (sentence-transformers/" in index("list").stdout

    assert index("remove", "open/cli", "deep/lava.txt").exit_code == 0
    assert "deep/lava.txt" not in best(admin, "open/cli", "volcano", max_results=9)
    assert index("remove", "open/cli", "--index", "default").exit_code == 0
    assert best(admin, "open/cli", "honey") == ["bees.pdf"]
    assert index("remove", "open/cli", "--all").exit_code == 0
    assert admin.get("open/cli/docs").status_code == 404


def test_pruning_removes_only_what_has_gone_from_the_given_folder(admin, index, tmp_path):
    def add(*arguments):
        return index("add", "open/prune", *arguments)

    def stored():
        return set(index("list", "open/prune").stdout.split())

    docs, more = tmp_path / "docs", tmp_path / "more"
    for file in (docs / "stays.txt", docs / "deep/goes.txt", docs / "spoilt.txt", more / "b.txt"):
        file.parent.mkdir(exist_ok=True)
        file.write_text("Text.")
    (docs / "rows.jsonl").write_text('{"id": "one", "text": "1"}\n{"id": "two", "text": "2"}')
    (docs / "old.txt").write_bytes("Привет! Это обычный русский текст.".encode("cp1251"))
    assert "old.txt as Windows-1251, which is a guess" in add(docs, more).stderr
    admin.put("open/prune/docs/sent", json={"text": "Text."})
    everything = stored()

    (docs / "deep/goes.txt").unlink()
    (more / "b.txt").unlink()
    (docs / "spoilt.txt").write_text("")
    (docs / "rows.jsonl").write_text('{"id": "one", "text": "1"}\n{"id": "two", "te')
    assert add(tmp_path / "unmounted", "--prune").exit_code == 1
    assert stored() == everything
    pruned = add(docs, "--prune", "--encoding", "cp1251")
    assert pruned.stdout == "open/prune: 0 added, 0 replaced, 3 unchanged, 1 removed, 2 failed\n"
    assert "guess" not in pruned.stderr and "Kept 1 document with no known file" in pruned.stderr
    assert everything - stored() == {"deep/goes.txt"}

    (docs / "rows.jsonl").write_text('{"id": "one", "text": "1"}')
    (docs / "spoilt.txt").unlink()
    add(docs.rename(tmp_path / "moved"), more, "--prune", "--allow-empty")
    assert stored() == {"old.txt", "one", "sent", "stays.txt"}


def test_a_running_host_serves_a_restored_backup(admin, index, tmp_path):
    admin.put("open/kept/docs/old", json={"text": "Lava flows."})
    assert index("backup", tmp_path / "backup").exit_code == 0
    admin.delete("open/kept/docs/old")
    admin.put("open/kept/docs/new", json={"text": "Lava cools."})
    assert best(admin, "open/kept", "lava", mode="hybrid", max_results=5) == ["new"]
    assert index("restore", tmp_path / "backup").stdout.startswith("Restored ")
    assert best(admin, "open/kept", "lava", mode="hybrid", max_results=5) == ["old"]
    assert "Lava flows." in index("search", "open/kept", "flowing", "--mode", "keyword").stdout


def test_a_batch_of_documents_is_bounded_by_its_size(host, admin):
    admin.put("open/big/docs/a", json={"text": " " * 1_000_000})
    path = {"namespace": "open", "collection": "big", "name": "a"}
    refused = admin.post(f"{host.url}/csi/v1/documents", json=[path] * 200)
    assert refused.status_code == 413 and "limits.batch-results" in refused.text
    assert admin.post(f"{host.url}/csi/v1/document_metadata", json=[path] * 9).json() == [None] * 9


def test_the_rerank_route_gives_the_best_first(host, admin):
    texts = ["Puffins nest here.", {"text": "The last ferry leaves at 19:40."}, "Boats float."]
    body = {"model": "reranker", "query": "When is the last ferry?", "documents": texts, "top_n": 2}
    first, second = admin.post(f"{host.url}/v1/rerank", json=body).json()["results"]
    assert (first["index"], first["document"]) == (1, texts[1])
    assert first["relevance_score"] > 0 > second["relevance_score"]
    refused = admin.post(f"{host.url}/v1/rerank", json={**body, "documents": [1]})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "documents[0]")
    with client(host, READER) as reader:
        search = {"query": "a", "rerank": "reranker"}
        assert reader.post("open/x/indexes/default/search", json=search).status_code == 403


def test_the_search_command_prints_passages_that_cannot_drive_the_terminal(admin, index):
    admin.put("open/find/docs/bees", json={"contents": ["Cover", "Bees gather nectar.\x1b[2J"]})
    printed = index("search", "open/find", "honey", "making", "-n", "1").stdout
    assert printed.endswith(
        "  bees  (page 2, characters 0-22)\n    Bees gather nectar.\\x1b[2J\n\n"
    )


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["add", "notes", "."], 2, "not of the form my-team/handbook"),
        (["add", "a/b", "missing.txt"], 1, "missing.txt: no such file"),
        (["add", "a/b", "x.txt", "--metadata", "[1]"], 2, "give an object"),
        (["add", "a/b", "x.txt", "--encoding", "zip"], 2, "'zip' is no encoding"),
        (["restore", __file__], 1, "not a whole backup"),
        (["list", "a/b"], 1, "no document collection a/b"),
        (["search", "a/b", "q", "--filters", '[{"having": []}]'], 1, "'having'"),
        (["remove", "a/b"], 2, "or --all"),
    ],
)
def test_a_wrong_command_says_why(index, arguments, status, cause):
    result = index(*arguments)
    assert result.exit_code == status
    assert cause in result.stderr


def test_a_terminal_gets_a_bar_and_the_problems_as_they_are(index, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    result = index("add", "a/b", "[red]missing.txt")
    assert "━━━" in result.stderr
    assert "Not added: [red]missing.txt: no such file" in result.stderr
    assert result.stdout == "a/b: 0 added, 0 replaced, 0 unchanged, 1 failed\n"


def test_a_document_is_put_read_replaced_and_deleted(admin):
    url = "open/life/docs/a/b ü.html"
    page = "<title>Été</title><p>Café".encode("cp1252")
    guessed = admin.put(url, content=page)
    assert guessed.status_code == 201
    assert guessed.json()["guessed_encoding"].startswith("Windows-125")
    told = admin.put(url, content=page, headers={"Content-Type": "text/html; charset=cp1252"})
    assert told.json() == {"name": "a/b ü.html", "outcome": "unchanged"}
    document = admin.get(url).json()
    assert document == {
        "path": {"namespace": "open", "collection": "life", "name": "a/b ü.html"},
        "contents": [{"modality": "text", "text": "Café"}],
        "metadata": {"title": "Été"},
    }
    assert admin.put(url, json=document).json()["outcome"] == "unchanged"
    assert admin.put(url, json={"text": "Tea"}).json()["outcome"] == "replaced"
    assert admin.get("open/life/docs").json() == [{"name": "a/b ü.html", "metadata": None}]
    assert [admin.delete(url).status_code, admin.delete(url).status_code] == [204, 404]
    assert admin.delete("open/life").status_code == 204


def test_many_documents_are_posted_with_progress_and_listed_in_pages(admin):
    body = "".join(json.dumps({"name": name, "text": "Text."}) + "\n" for name in "abc")
    events = sse(
        admin.post("open/many/docs", content=body, headers={"Accept": "text/event-stream"})
    )
    assert [data["progress"] for _, data in events[:-1]] == pytest.approx([1 / 3, 2 / 3, 1])
    assert events[-1] == ("done", {"added": 3, "replaced": 0, "unchanged": 0, "failed": []})
    again = admin.post("open/many/docs", content=body + '{"text": "x"}\n{"id": 4, "text": "y"}')
    assert again.status_code == 422
    failed = [{"origin": "the body, line 4", "problem": 'it has no "name"'}]
    assert again.json() == {"added": 1, "replaced": 0, "unchanged": 3, "failed": failed}
    page = admin.get("open/many/docs", params={"after": "4", "limit": 2}).json()
    assert [listed["name"] for listed in page] == ["a", "b"]


def test_bad_bodies_are_refused_with_their_cause(admin):
    search = "open/x/indexes/default/search"
    for response, cause in [
        (admin.put("open/x/docs/a.pdf", content=b"Hello"), "'a.pdf': it is not a PDF"),
        (admin.put("open/x/docs/a", json={"txt": "Hello"}), 'no "text" (its keys: txt)'),
        (admin.put("open/x/docs/a.jsonl", content=b"{}"), "POST them"),
        (admin.put("open/x/docs/a", files={"file": b"Hello"}), "curl -T"),
        (admin.put("open/x/docs/a%00", content=b"Hello"), "cannot name a document"),
        (admin.post("open/x/docs", content=b"\0\0\0"), "it is not text"),
        (admin.post(search, json={"query": "a", "limit": 3}), "no 'limit'"),
        (admin.post(search, json={}), "query"),
        (admin.post(search, json={"query": "a", "mode": "exact"}), "'keyword' or 'hybrid'"),
    ]:
        assert response.status_code == 400, response.text
        assert cause in response.text


def test_a_scoped_token_reads_only_what_is_granted_and_writes_nothing(host, admin):
    for namespace in ("open", "closed"):
        admin.put(f"{namespace}/shared/docs/a", json={"text": "Text."})
    with client(host, READER) as reader:
        assert {c["namespace"] for c in reader.get(f"{host.url}/v1/collections").json()} == {"open"}
        for method, path in [
            ("GET", "docs"),
            ("GET", "docs/a"),
            ("POST", "indexes/default/search"),
        ]:
            for namespace, status in [("open", 200), ("closed", 403)]:
                response = reader.request(method, f"{namespace}/shared/{path}", json={"query": "a"})
                assert response.status_code == status
        for method, path in [
            ("PUT", "/docs/a"),
            ("POST", "/docs"),
            ("DELETE", "/docs/a"),
            ("DELETE", "/indexes/default"),
            ("DELETE", ""),
        ]:
            response = reader.request(method, f"open/shared{path}", json={"text": "x"})
            assert (response.status_code, "admin token" in response.text) == (403, True)
    assert host.http.get("/v1/collections").status_code == 401
