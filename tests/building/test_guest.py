"""Python inside a component. A draft has to pass every test that its built component passes."""

import importlib.metadata
import random

import pytest

from pharia_host.calls.skill import SkillRaised
from pharia_skill.guest.snapshot import Generators


@pytest.fixture(params=["local", "pharia", "draft"])
def run(request, probe):
    return probe(request.param)


def failure(run, code):
    with pytest.raises(SkillRaised) as caught:
        run(code)
    return caught.value


def test_pydantic_is_the_real_one(run):
    code = """
        import datetime, decimal, uuid, pydantic, pydantic_core
        class Order(BaseModel):
            id: uuid.UUID
            price: decimal.Decimal
            at: pydantic.PastDatetime
            url: pydantic.HttpUrl
            code: str = Field(pattern=r"^[A-Z]{2}$")
        order = Order(id=uuid.UUID(int=1).hex, price="1.50", at=0, url="http://a.test", code="DE")
        result = [pydantic_core._pydantic_core.__file__[-3:], order]
    """
    assert run(code) == [
        ".so",
        {
            "id": "00000000-0000-0000-0000-000000000001",
            "price": "1.50",
            "at": "1970-01-01T00:00:00Z",
            "url": "http://a.test/",
            "code": "DE",
        },
    ]


def test_the_standard_library_can_be_imported_late(run):
    code = """
        result = __import__("difflib").get_close_matches("appel", ["ape", "apple"], 1)
        result += [__import__("xml.dom.minidom").dom.minidom.parseString("<a/>").firstChild.tagName]
        result += ["é".encode("cp1252").hex(), __import__("email.utils").utils.quote('"')]
    """
    assert run(code) == ["apple", "a", "e9", '\\"']


def test_a_module_of_the_package_can_be_imported_by_a_computed_name(run):
    code = (
        "import importlib; result = importlib.import_module('probe.plugins.' + 'greeter').GREETING"
    )
    assert run(code).startswith("hello")


def test_an_installed_package_comes_with_its_requirements_and_metadata(run):
    code = """
        from importlib.metadata import version
        result = [late.render("{{ name }}!", name="<b>"), version("jinja2"), version("pydantic")]
    """
    assert run(code) == ["&lt;b&gt;!", importlib.metadata.version("jinja2"), "2.14.4"]


def test_a_package_that_the_source_never_names_is_absent(run):
    assert "No module named 'click'" in str(failure(run, "import click"))


def test_a_late_native_import_names_the_cause_and_an_optional_one_is_done_without(run):
    assert "'numpy' needs native code" in str(failure(run, "late.native()"))
    assert run("result = late.optional()") == "did without"


@pytest.mark.parametrize(
    "expression",
    [
        "(Path(__file__).parent / 'data/note.txt').read_text()",
        "open(os.path.join(os.path.dirname(__file__), 'data', '..', 'data', 'note.txt')).read()",
        "open(file='probe/data/note.txt', mode='rb').read().decode()",
        "Path(__file__).resolve().with_name('data').joinpath('note.txt').read_text()",
        "importlib.resources.files('probe').joinpath('data/note.txt').read_text()",
        "importlib.resources.files('probe.data').joinpath('note.txt').read_text()",
        "pkgutil.get_data('probe', 'data/note.txt').decode()",
    ],
)
def test_data_files_of_the_package_can_be_read(run, expression):
    code = (
        f"import importlib.resources, os, pkgutil; from pathlib import Path; result = {expression}"
    )
    assert run(code) == "Grüße\nzweite Zeile\n"


def test_data_files_can_be_listed(run):
    code = """
        import glob, os
        from pathlib import Path
        here = Path(__file__).parent
        result = [
            sorted(path.name for path in (here / "data").iterdir()),
            [path.name for path in here.rglob("*.json")],
            glob.glob("probe/*/*.txt"),
            [folders for _, folders, _ in os.walk(here)],
            [(here / "data").is_dir(), (here / "data").is_file(), (here / "nothing").exists()],
            (here / "data/facts.json").stat().st_size,
        ]
    """
    assert run(code) == [
        ["facts.json", "note.txt"],
        ["facts.json"],
        ["probe/data/note.txt"],
        [["data", "plugins"], [], []],
        [True, False, False],
        15,
    ]


def test_files_beside_the_package_are_absent_and_nothing_can_be_written(run):
    assert "only the data files in its own package" in str(failure(run, "open('conftest.py')"))
    assert "cannot write files" in str(failure(run, "open('probe/data/note.txt', 'w')"))


def test_time_zones_work(run):
    code = """
        import datetime, zoneinfo
        noon = datetime.datetime(2024, 7, 1, 12, tzinfo=datetime.UTC)
        result = noon.astimezone(zoneinfo.ZoneInfo("Asia/Kathmandu")).isoformat()
    """
    assert run(code) == "2024-07-01T17:45:00+05:45"


def test_each_call_draws_its_own_random_numbers_unless_it_chose_a_seed(run):
    code = (
        "import uuid; result = [random.random(), DICE.random(), uuid.uuid4(), LOADED_DICE.random()]"
    )
    *first, seeded = run(code)
    *second, seeded_again = run(code)
    assert all(a != b for a, b in zip(first, second, strict=True))
    assert seeded == seeded_again == random.Random(7).random()


def test_a_seed_chosen_at_import_outlasts_the_reseeding_before_a_call():
    generators, before = Generators(), random.getstate()
    try:
        with generators.watched():
            random.seed(7)
        random.seed()
        generators.renew()
        assert random.random() == random.Random(7).random()
    finally:
        random.setstate(before)


def test_no_state_outlives_a_call(run):
    assert [run("calls.append(1); result = len(calls)") for _ in range(2)] == [1, 1]


def test_an_exception_gives_its_type_and_message_and_a_traceback_with_source(run):
    error = failure(run, "fail(KeyError('oat milk'))")
    assert str(error) == "KeyError: 'oat milk'"
    assert 'File "/skill/probe/main.py"' in error.traceback
    assert "    raise error\n" in error.traceback
    assert "pharia_skill" not in error.traceback


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("raise SystemExit(3)", "SystemExit: 3"),
        ("raise ValueError", "ValueError"),
        ("raise ValueError('\\ud800')", "ValueError: \\ud800"),
        ("def f(): f()\nf()", "RecursionError: maximum recursion depth exceeded"),
        ("output = {}", "TypeError: The skill must return an instance of Output, not a dict."),
    ],
)
def test_unusual_failures_are_reported_like_any_other(run, code, message):
    assert str(failure(run, code)) == message


def test_invalid_input_names_each_field(run):
    with pytest.raises(SkillRaised, match=r"(?s)code.*it is blank.*count.*greater than or equal"):
        run.send({"code": " ", "count": 0})


def test_what_is_printed_arrives_without_a_newline_or_a_flush(run):
    run("import sys; print('é', end=''); print('!', end='', file=sys.stderr)")
    assert run.printed.decode() == "é!"


def test_metadata_has_the_docstring_and_both_schemas(run):
    metadata = run.metadata()
    assert metadata.skill_type == "function"
    assert metadata.description == "Run some Python.\n\nIt may use `csi`."
    assert metadata.input_schema["required"] == ["code"]
    assert metadata.input_schema["properties"]["count"]["minimum"] == 1
    assert list(metadata.output_schema["properties"]) == ["result"]


@pytest.mark.parametrize("form", ["local", "draft"])
def test_ten_megabytes_go_in_and_out(probe, form):
    text = "ü" * 5_000_000
    assert probe(form)(f"result = '{text}'") == text


def test_the_pharia_target_names_its_limit_on_output(probe):
    assert len(probe("pharia")("result = 'x' * 2_700_000")) == 2_700_000
    assert "--target local" in str(failure(probe("pharia"), "result = 'x' * 2_800_000"))
