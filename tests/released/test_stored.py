"""What a release stored must open in every later one.

The files in `stored` were written by a release's own code, or for the two TOML files, read by it
into `settings.json`. Never write them again: a new format gets new files beside them.
"""

import json
import shutil
import sqlite3
import time
import tomllib
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import psycopg
import pytest
import wasmtime
from click.testing import CliRunner
from pydantic import SecretStr

from pharia_host.cli import main
from pharia_host.config.layers import load_settings
from pharia_host.config.namespaces import NamespaceFile
from pharia_host.config.settings import Settings
from pharia_host.testing.embedded import EmbeddedHost
from pharia_skill import (
    After,
    ChatParams,
    Choice,
    ChunkParams,
    CsiError,
    Document,
    DocumentPath,
    EqualTo,
    GreaterThan,
    Image,
    IndexPath,
    IsNull,
    JsonSchema,
    Language,
    Message,
    MetadataFilter,
    Text,
    With,
    needs_approval,
    pending_calls,
)
from pharia_skill.registry import RegistryError
from pharia_skill.registry.client import Registry
from pharia_skill.testing import ReplayCsi, ScriptedCsi
from tests.support.catalogs import serving
from tests.support.postgres import running_postgres

STORED = Path(__file__).with_name("stored")
DOCUMENTS = [
    Document(
        DocumentPath("team", "notes", "bread"),
        [Text("Knead the dough and bake it hot. Grüße!")],
        {"kind": "food", "by": {"age": 41}, "at": "2024-05-01T12:00:00Z"},
    ),
    Document(
        DocumentPath("team", "notes", "sky/moons"),
        [Image(), Text("A telescope shows the moons of Jupiter.")],
        {"tags": ["night"], "by": {"age": 9}},
    ),
]
PULLING = {
    "team": {"skills": [{"name": "it"}], "registry": "registry.test", "base-repository": "acme"}
}


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.services)])
def indexed(request, tmp_path):
    dump = (STORED / f"index-1.{request.param}.sql").read_text("utf-8")
    if request.param == "sqlite":
        with closing(sqlite3.connect(tmp_path / "documents.sqlite")) as db:
            db.executescript(dump)
        yield Settings(data_dir=tmp_path)
        return
    with running_postgres() as server:
        with psycopg.connect(url := server.new_database()) as db:
            db.execute(dump)
        yield Settings(data_dir=tmp_path, index_url=url)


def test_an_index_is_read_searched_and_filtered(indexed):
    with EmbeddedHost.open(indexed) as host, host.csi() as csi:

        def found(*condition):
            filters = [With([MetadataFilter(*condition)])] if condition else []
            hits = csi.search(IndexPath("team", "notes", "default"), "astronomy", 5, None, filters)
            return [(hit.document_path.name, hit.start.item) for hit in hits]

        assert csi.documents([document.path for document in DOCUMENTS]) == DOCUMENTS
        bread, moons = ("bread", 0), ("sky/moons", 1)
        assert found() == [moons, bread]
        assert found("kind", EqualTo("food")) == found("by.age", GreaterThan(10)) == [bread]
        assert found("at", After(datetime(2024, 1, 1, tzinfo=UTC))) == [bread]
        assert found("tags[]", EqualTo("night")) == found("kind", IsNull()) == [moons]
        (hit,) = csi.search(IndexPath("team", "notes", "default"), "telescopes", 5, mode="keyword")
        assert hit.document_path.name == "sky/moons"


def load_dump(name, path, *statements):
    with closing(sqlite3.connect(path)) as db:
        db.executescript((STORED / name).read_text("utf-8") + ";".join(statements))


def command(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize("as_backup", [False, True])
def test_an_index_of_format_2_and_its_backup_are_searched(tmp_path, as_backup):
    if as_backup:
        load_dump("index-2.sqlite.sql", tmp_path / "backup", "PRAGMA user_version = 1819713702")
        command("index", "restore", tmp_path / "backup", "--data-dir", tmp_path)
    else:
        load_dump("index-2.sqlite.sql", tmp_path / "documents.sqlite", "PRAGMA journal_mode = WAL")
    with EmbeddedHost.open(Settings(data_dir=tmp_path)) as host, host.csi() as csi:
        bread = csi.document(DocumentPath("team", "notes", "bread.txt"))
        assert bread.text == "Knead the dough and bake it hot. Grüße!\n"
        index = IndexPath("team", "notes", "default")
        for query, mode in (("astronomy", "semantic"), ("telescopes", "keyword")):
            assert csi.search(index, query, mode=mode)[0].document_path.name == "sky/moons.md"


def test_a_store_keeps_its_values_and_runs_only_the_approval_that_was_pending(tmp_path):
    refunded = []

    @needs_approval
    def refund(order: int) -> str:
        refunded.append(order)
        return "Paid now."

    # As if the approvals were a day old, and not past their expiry.
    renew = f"UPDATE pharia_store SET expires = {time.time() + 29 * 86400} WHERE expires"
    load_dump("store-1.sqlite.sql", tmp_path / "store.sqlite", renew)
    with EmbeddedHost.open(Settings(data_dir=tmp_path)) as host, host.csi() as real:
        assert real.store.get("greeting") == {"text": "Grüße", "count": 3}
        answers = []
        for conversation in ("decided", "pending", "pending"):
            csi = ScriptedCsi("Done.")
            csi._ledger = real._ledger
            messages = real.store.get(conversation, list[Message])
            (call,) = pending_calls(messages)
            csi.chat("default", messages, tools=[refund], approvals={call.id: True})
            answers.append(messages[-1].content)
    assert (answers, refunded) == (["Order 7 is refunded.", "Paid now.", "Paid now."], [8])


@pytest.fixture
def batch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "batch-1", tmp_path / "batch"))
    monkeypatch.setenv("PHARIA_DATA_DIR", str(tmp_path / "data"))


def test_a_batch_goes_on_where_it_stopped(batch_folder):
    whole = (out := Path("out.jsonl")).read_text().splitlines()
    out.write_text(f"{whole[0]}\n{whole[2]}\n")
    assert "Ran 2 in" in command("batch", "double.py", "cases.csv", "-o", out)
    assert out.read_text().splitlines() == whole


def test_a_report_is_a_baseline(batch_folder):
    skill = Path("double.py")
    skill.write_text(skill.read_text().replace("2 * input.value", "[2, 4, 7, 8][input.value - 1]"))
    said = command("eval", skill, "cases.csv", "--baseline", STORED / "report-1.json")
    assert "From 75.0% to 100.0%: 1 better and 0 worse." in said


def double(number: int) -> int:
    """Twice the number."""
    return 2 * number


def recorded_calls(csi):
    hello, path = [Message.user("Grüß dich")], DocumentPath("n", "c", "d")
    shaped = ChatParams(max_tokens=9, response_format=JsonSchema("any", schema={"type": "object"}))
    answers = [
        csi.chat("m", hello, shaped).message.content,
        csi.chat("m", list(hello), tools=[double]).message.content,
        csi.chat_stream("m", hello).consume_message().content,
        csi.complete("m", "a").text,
        [event.text for event in csi.completion_stream("m", "b").stream()],
        csi.decide("m", "state", {"pick": Choice("Which?", ["x", "y"])})["pick"].choice,
        csi.embed("m", ["a"]),
        [score.score for score in csi.explain("a", "b", "m")],
        [chunk.text for chunk in csi.chunk("text", ChunkParams("m", 3))],
        csi.select_language("text", [Language.Zulu]),
        [hit.content for hit in csi.search(IndexPath("n", "c", "i"), "q")],
        csi.document(path).path.name,
        csi.document_metadata(path),
        csi.invoke_tool("t", a=1).contents,
        [tool.name for tool in csi.list_tools()],
    ]
    with pytest.raises(CsiError, match="It failed"):
        csi.complete("m", "fail")
    return answers


def test_a_recording_replays():
    answers = json.loads((STORED / "recording-1.answers.json").read_bytes())
    assert recorded_calls(ReplayCsi(STORED / "recording-1.json")) == answers


@pytest.mark.anyio
async def test_a_pulled_skill_is_served_while_its_registry_is_down(tmp_path, monkeypatch):
    async def down(*_):
        raise RegistryError("The registry is down.")

    monkeypatch.setattr(Registry, "resolve", down)
    monkeypatch.setattr(Registry, "pull", down)
    shutil.copytree(STORED / "pulled-1", tmp_path / "skills")
    (text,) = tmp_path.glob("skills/components/*.wat")
    text.with_suffix(".wasm").write_bytes(wasmtime.wat2wasm(text.read_text()))
    async with serving(tmp_path, PULLING) as served:
        assert await served.ask("team/it") == 42


def read_settings():
    def plain(value):
        if isinstance(value, SecretStr):
            return value.get_secret_value()
        return f"./{value.relative_to(STORED)}" if value.is_absolute() else str(value)

    files = {
        "config.toml": load_settings(STORED / "config.toml"),
        "namespace.toml": NamespaceFile.model_validate(
            tomllib.loads((STORED / "namespace.toml").read_text())
        ),
    }
    given = {
        name: read.model_dump(by_alias=True, exclude_unset=True) for name, read in files.items()
    }
    return json.loads(json.dumps(given, default=plain))


def test_a_config_with_every_key_means_what_it_meant():
    assert read_settings() == json.loads((STORED / "settings.json").read_bytes())
