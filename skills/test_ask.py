from pathlib import Path

from click.testing import CliRunner

from pharia_host.cli import main
from pharia_skill import Cursor, DocumentPath, SearchResult
from pharia_skill.testing import ScriptedCsi
from skills.ask import Citation, Input, Output, ask


def hit(name, text):
    path = DocumentPath("examples", "island", name)
    return SearchResult(path, text, 0.8, Cursor(0, 0), Cursor(0, len(text) - 1))


def test_the_model_is_shown_the_passages_and_the_sentence_of_its_quote_is_cited():
    year = "They come in April. They leave in August. Winter is quiet."
    hits = [hit("birds.txt", "Puffins nest here."), hit("year.txt", year)]
    csi = ScriptedCsi("In August.", '{"answer": "in August"}', hits=hits)
    assert ask(csi, Input(question="When do the puffins leave?")) == Output(
        answer="In August.",
        sources=["birds.txt", "year.txt"],
        citations=[Citation(document="year.txt", quote="They leave in August.")],
    )
    assert f"Puffins nest here.\n\n{year}" in csi.requests[1].messages[-1].content


def test_a_real_model_answers_from_the_documents_or_not_at_all(host_csi, host_settings):
    folder, data = Path(__file__).with_name("documents"), host_settings.data_dir
    command = ["index", "add", "examples/island", str(folder), "--data-dir", str(data)]
    assert "6 added" in CliRunner().invoke(main, command).output
    output = ask(host_csi, Input(question="How many steps does the lighthouse have?"))
    assert "163" in output.answer
    assert output.sources[0] == output.citations[0].document == "lighthouse.html"
    assert "163" in output.citations[0].quote
    assert ask(host_csi, Input(question="What is a monad?")) == Output(answer=None, sources=[])
