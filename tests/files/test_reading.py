import pytest

from pharia_skill import CsiError, File, NoTextError
from pharia_skill.testing import DevCsi, RecordingCsi, ReplayCsi, StubCsi
from tests.files.pdfs import pdf
from tests.support.pictures import lettering, opened, saved

RUN = "/v1/skills/local/look/run"


@pytest.fixture
def csi(host, monkeypatch):
    monkeypatch.setenv("PHARIA_KERNEL_ADDRESS", host.url)
    return DevCsi()


def test_a_skill_in_the_sandbox_reads_a_pdf_by_page(served):
    response = served.http.post(RUN, files={"scan": ("a.pdf", pdf("One", "", "Three"))})
    assert response.json() == {"pages": ["One", "", "Three"]}


def test_a_skill_in_the_sandbox_is_told_that_its_model_has_no_vision(served):
    response = served.http.post(RUN, files={"scan": pdf("One")}, data={"model": "default"})
    assert "Model 'default' cannot see images: it is a model for text only" in response.text


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (saved(lettering(""), "a.pdf"), r"'a.pdf' cannot be read: it holds no text.*images="),
        (saved(lettering(""), "a.jpg"), r"'a.jpg' cannot be read: it holds no text.*images="),
        (File("a.txt", b" \n"), "'a.txt' cannot be read: .*(no text|empty)"),
        (File("a.pdf", pdf("One")[:200]), "damaged"),
    ],
    ids=["scan", "picture", "blank", "damaged"],
)
def test_a_file_without_text_is_an_error(csi, file, cause):
    with pytest.raises(CsiError, match=cause) as raised:
        csi.read(file)
    assert isinstance(raised.value, NoTextError) == ("holds no text" in str(raised.value))


def test_reading_and_rendering_are_recorded_and_replayed(csi, tmp_path):
    file, recorder = File("März.pdf", pdf("One", "Two")), RecordingCsi(csi)
    texts, pages = recorder.read(file), recorder.render(file)
    assert texts == ["One", "Two"]
    # The pages are 300 points wide, of which 72 make an inch.
    assert [(p.name, opened(p).width // 2) for p in pages] == [
        ("März-1.png", 312),
        ("März-2.png", 312),
    ]
    recorder.save(tmp_path / "calls.json")
    replay = ReplayCsi(tmp_path / "calls.json")
    assert (replay.read(file), replay.render(file)) == (texts, pages)


def test_the_stub_reads_a_files_bytes_as_its_pages():
    assert StubCsi().read(File("a.pdf", "Grüße\fTwo".encode())) == ["Grüße", "Two"]
    with pytest.raises(CsiError, match="holds no text"):
        StubCsi().read(File("scan.pdf", b""))
