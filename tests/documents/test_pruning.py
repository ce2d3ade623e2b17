"""`index add` of several folders, and of folders that go away."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest

from pharia_host.config.settings import Settings
from pharia_host.documents.embedder import Embedder
from pharia_host.documents.entries import Embedded
from pharia_host.documents.ingestion import FileIngestion
from pharia_host.documents.service import Documents, open_database
from pharia_host.documents.sources import SourceFile
from pharia_host.errors import InvalidRequest
from tests.documents.entries import NOTES, RECIPE
from tests.files.pdfs import partly_scanned

pytestmark = pytest.mark.anyio

A = {"README.md": "About a.", "one.txt": "One.", "deep/two.txt": "Two."}
B = {"README.md": "About b.", "other.txt": "Other."}


def folder(path, files):
    for name, text in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(text)
    return path


@pytest.fixture
async def add(tmp_path, monkeypatch):
    """Gives the texts that are stored afterwards. No model is needed for that."""

    async def embed(self, documents, caller):
        return [Embedded(RECIPE, [], []) for _ in documents]

    async def unchecked(self, collection, index, state, caller):
        return state

    monkeypatch.setattr(Embedder, "documents", embed)
    monkeypatch.setattr(Embedder, "recipe", lambda self: RECIPE)
    monkeypatch.setattr(Documents, "_check_model", unchecked)
    settings = Settings(data_dir=tmp_path / "data")
    documents = Documents(settings, None)

    async def add(*paths, **flags):
        ingestion = FileIngestion(documents, NOTES, print, lambda text, done: None, **flags)
        try:
            add.failed = (await ingestion.run(paths))["failed"] > 0
        except InvalidRequest:
            add.failed = True
        with closing(open_database(settings)) as store:
            return {d.name: store.get(NOTES, d.name).text for d in store.listing(NOTES, "", 99)}

    add.documents = documents
    yield add
    await documents.close()


@pytest.fixture
async def a(add, tmp_path):
    assert await add(folder(tmp_path / "a", A)) == A
    return tmp_path / "a"


async def test_another_folders_document_is_replaced_only_on_request(add, a, tmp_path, capsys):
    b = folder(tmp_path / "b", B)
    assert (await add(b), add.failed) == ({**B, **A}, True)
    assert f"taken by a document from {a / 'README.md'}" in capsys.readouterr().out
    assert (await add(b / "README.md"), add.failed) == ({**B, **A}, True)
    assert (await add(b, replace=True), add.failed) == ({**A, **B}, False)


async def test_an_untouched_file_is_read_again_by_a_changed_reader(add, tmp_path, monkeypatch):
    pages = folder(tmp_path / "pages", {"a.html": "<del>49</del>39"})
    with monkeypatch.context() as patch:
        patch.setattr("pharia_host.files.html.marked", lambda text, **marks: text)
        assert await add(pages) == {"a.html": "4939"}
    assert await add(pages) == {"a.html": "~~49~~ 39"}


async def test_records_of_two_files_with_one_id_do_not_replace_each_other(add, tmp_path):
    files = {f"{name}.jsonl": f'{{"id": "1", "text": "{name}"}}' for name in "xy"}
    folder(tmp_path, files)
    await add(tmp_path / "x.jsonl")
    assert (await add(tmp_path / "y.jsonl"), add.failed) == ({"1": "x"}, True)


@pytest.mark.parametrize("mount_point_stays", [False, True])
@pytest.mark.parametrize("b", [B, {"README.md": A["README.md"]}])
async def test_a_folder_that_is_not_mounted_loses_nothing(add, a, tmp_path, b, mount_point_stays):
    other = folder(tmp_path / "b", b)
    await add(other)
    a.rename(tmp_path / "away")
    if mount_point_stays:
        a.mkdir()
    assert await add(other, prune=True) == {**b, **A}
    assert await add(a, prune=True) == await add(a, other, prune=True) == {**b, **A}


async def test_an_empty_folder_is_pruned_on_request(add, a):
    shutil.rmtree(a)
    a.mkdir()
    assert await add(a, prune=True, allow_empty=True) == {}


async def test_a_disk_within_the_folder_that_is_not_mounted_loses_nothing(add, a, tmp_path):
    (a / "linked").symlink_to(disk := folder(tmp_path / "disk", {"far.txt": "Far."}))
    before = await add(a)
    await add.documents.set_files(NOTES, {"deep/two.txt": SourceFile(a / "deep/two.txt", "", True)})
    shutil.rmtree(disk)
    (a / "deep/two.txt").unlink()
    assert await add(a, prune=True) == before


async def test_a_folder_that_was_moved_and_edited_is_followed(add, a, tmp_path):
    moved = folder(a.rename(tmp_path / "moved"), {"README.md": "New."})
    (moved / "one.txt").unlink()
    assert await add(moved, prune=True) == {"README.md": "New.", "deep/two.txt": "Two."}
    (moved / "deep/two.txt").unlink()
    assert await add(moved, prune=True) == {"README.md": "New."}


async def test_a_fresh_checkout_is_known_by_its_texts_on_request(add, a, tmp_path):
    rest = {name: text for name, text in A.items() if name != "one.txt"}
    fresh = folder(tmp_path / "fresh", rest)
    shutil.rmtree(a)
    assert await add(fresh, prune=True, replace=True) == rest


async def test_a_folder_that_is_much_like_an_unmounted_one_takes_nothing_from_it(add, a, tmp_path):
    sibling = folder(tmp_path / "b", {name: text for name, text in A.items() if name != "one.txt"})
    a.rename(tmp_path / "away")
    assert await add(sibling, prune=True) == A


def test_a_source_of_format_2_is_its_path():
    assert SourceFile.unpack(b"/docs/a.txt") == SourceFile(Path("/docs/a.txt"))


async def test_a_scanned_page_is_named_and_nothing_is_stored_for_it(add, tmp_path, capsys):
    (file := tmp_path / "a.pdf").write_bytes(partly_scanned())
    assert ((await add(file))["a.pdf"].split(), add.failed) == (["One", "Four"], False)
    assert f"1 page of {file} with an image and no text: 2." in capsys.readouterr().out


async def test_an_unchanged_file_is_stored_again_if_more_is_read_of_it(add, a, monkeypatch):
    monkeypatch.setattr("pharia_host.files.readers.document_text", lambda *_: "More.")
    assert (await add(a))["one.txt"] == "More."
