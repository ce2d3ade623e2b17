import json
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from pharia_host.cli import main
from tests.datasets.conftest import lines, results_in
from tests.support.hosts import PHARIA_HOST, SMOLLM, eventually
from tests.support.small_skills import answering

MIRROR = Path(__file__).with_name("skills") / "mirror.py"
EXAMPLES = Path(__file__).parents[2] / "skills"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PHARIA_DATA_DIR", str(tmp_path / "data"))
    shutil.copy(MIRROR, tmp_path)


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def mirrored(row, text, size=None):
    return {"row": row, "output": {"text": text, "size": size, "confidence": 0.75}}


def test_a_batch_that_is_killed_at_seeded_moments_loses_and_doubles_no_row():
    seeded, out = random.Random(1), Path("out.jsonl")
    texts = [seeded.choice(["slow", f"row {row}"]) for row in range(100)]
    Path("in.jsonl").write_text(lines({"text": text} for text in texts))
    arguments = ["batch", "mirror.py", "in.jsonl", "-o", out, "--concurrency"]
    moments = sorted(seeded.sample(range(1, 50), 3))
    out.touch()
    for rows, stop in zip(moments, (signal.SIGKILL, signal.SIGINT, signal.SIGKILL), strict=True):
        process = subprocess.Popen([*PHARIA_HOST, *arguments, "4"], start_new_session=True)
        goal = max(rows, out.read_text().count("\n") + 1)
        try:
            eventually(lambda: out.read_text().count("\n") >= goal or process.poll(), 500)  # noqa: B023
        finally:
            os.killpg(process.pid, stop)
        assert process.wait() == {signal.SIGKILL: -9, signal.SIGINT: 130}[stop]
    done = len(results_in(out))
    result = command(*arguments, 64)
    assert (result.exit_code, f"Ran {100 - done} in" in result.stderr) == (0, True)
    assert results_in(out) == [mirrored(row, text) for row, text in enumerate(texts, 1)]

    Path("mirror.py").write_text(MIRROR.read_text().replace("0.75", "0.25"))
    assert "the skill changed" in command(*arguments, 64).stderr


def test_a_component_runs_over_the_folder_that_also_takes_its_results():
    Path("in").mkdir()
    Path("in/a.txt").write_text("a")
    Path("it.wasm").write_bytes(answering(42))
    for _ in range(2):
        result = command("batch", "it.wasm", "in", "-o", "in/out.jsonl", "--field", "text")
        assert result.exit_code == 0, result.stderr
        assert results_in(Path("in/out.jsonl")) == [{"row": 1, "file": "a.txt", "output": 42}]


def test_a_batch_on_a_running_host_records_failures_and_notices_another_version(host):
    shutil.copy(MIRROR, host.skills)
    Path("scan.pdf").write_bytes(b"12345")
    Path("in.csv").write_text("Text;Scan\na;scan.pdf\nraise;\nb;c;d\ne;\n")
    arguments = ["batch", "mirror", "in.csv", "-o", "out.jsonl", "--url", host.url]
    assert command(*arguments).exit_code == 1
    a, raised, wide, e = results_in(Path("out.jsonl"))
    assert [a, e] == [mirrored(1, "a", 5), mirrored(4, "e")]
    assert raised == {"row": 2, "error": "ValueError: as asked"}
    assert wide["error"].startswith("Line 4: The header has 2 cells")
    (host.skills / "mirror.py").write_text(MIRROR.read_text().replace("0.75", "0.25"))
    assert "the skill changed" in command(*arguments).stderr


def test_a_streaming_skills_output_is_its_text_and_payload(host):
    source = """
from pydantic import BaseModel
from pharia_skill import Csi, MessageWriter, message_stream

class Word(BaseModel):
    word: str

@message_stream
def spell(csi: Csi, writer: MessageWriter[Word], input: Word) -> None:
    writer.begin_message()
    for letter in input.word:
        writer.append_to_message(letter)
    writer.end_message(input)
"""
    (host.skills / "spell.py").write_text(source)
    Path("in.csv").write_text("word\nhello\n")
    command("batch", "local/spell", "in.csv", "-o", "out.jsonl", "--url", host.url)
    output = {"text": "hello", "payload": {"word": "hello"}}
    assert results_in(Path("out.jsonl")) == [{"row": 1, "output": output}]


def test_an_evaluation_counts_tokens_gates_on_its_score_and_survives_its_scorer(host):
    shutil.copy(MIRROR, host.skills)
    Path("cases.csv").write_text("text,expected.text\nmodel,model\nmodel,model\nraise,raise\na,b\n")
    Path("mine.py").write_text("def score(input, expected, output): return 1 / 0")
    arguments = ["eval", "mirror", "cases.csv", "--url", host.url, "--report", "r.json"]
    broken = command(*arguments, "--scorer", "mine.py")
    assert "scorer failed on row 1. ZeroDivisionError" in broken.stderr
    passed = command(*arguments, "--fail-under", "50%")
    assert (passed.exit_code, "earlier run did 3 of 4" in passed.stderr) == (0, True)
    report = json.loads(Path("r.json").read_bytes())
    assert (report["score"], report["tokens"]) == (0.5, {"prompt": 6, "completion": 4})
    failed = command(*arguments, "--fail-under", "0.51", "--baseline", "r.json")
    assert (failed.exit_code, "earlier run" in failed.stderr) == (1, False)
    assert "no case changed" in failed.stdout


def test_the_readmes_evaluation_beats_chance():
    arguments = [EXAMPLES / "route.py", EXAMPLES / "cases/route.csv", "--html", "r.html"]
    result = command("eval", *arguments, "--model", f"default={SMOLLM}", "--report", "r.json")
    report = json.loads(Path("r.json").read_bytes())
    assert report["interval"][0] > 1 / 3, result.output
    assert report["tokens"]["prompt"] > 0
    assert "Confidence of team" in result.stdout
    assert Path("r.html").read_text().count("<details") == 30


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("batch mirror.py in.csv -o in.csv --restart", "would be overwritten"),
        ("batch gone.py in.csv -o out.jsonl", "no file gone.py"),
        ("batch mirror in.csv -o out.jsonl --url localhost --model a=b", "decides what --model"),
        ("batch mirror in.csv -o out.jsonl --url ftp://localhost", "an address such as"),
        ("eval mirror.py in.csv --fail-under 90", "at most 1"),
        ("eval mirror.py in.csv --target 100%", "between 0 and 1"),
        ("eval mirror.py in.csv --tolerance a=-1", "not a number"),
        ("eval mirror.py in.csv --baseline in.csv", "no report"),
        ("eval mirror.py in.csv --scorer mirror.py:gone", "no function gone"),
    ],
)
def test_a_mistake_in_the_flags_is_named_before_any_call(arguments, cause):
    Path("in.csv").write_text("text\na\n")
    result = command(*arguments.split())
    assert (result.exit_code > 0, cause in result.stderr) == (True, True), result.stderr
    assert Path("in.csv").read_text() == "text\na\n"


def test_a_stopped_retry_is_not_told_to_repeat_the_calls_that_may_have_acted(monkeypatch):
    def stop(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("pharia_host.datasets.callee._url", stop)
    Path("in.csv").write_text("text\na\n")
    result = command("batch", "a", "in.csv", "-o", "o.csv", "--url", "host.test", "--retry-failed")
    assert (result.exit_code, "again, without --retry-failed," in result.stderr) == (130, True)
