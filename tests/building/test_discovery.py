import pytest

from pharia_skill.build import BuildError, discovery
from tests.building.samples import STREAM, function


@pytest.fixture(autouse=True)
def in_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("given", "name", "module", "root"),
    [
        ("top", "top", "top", "."),
        ("top.py", "top", "top", "."),
        ("./loose/../top.py", "top", "top", "."),
        ("loose/one.py", "one", "one", "loose"),
        ("loose.one", "one", "loose.one", "."),
        ("loose", "one", "one", "loose"),
        ("my-skill.py", "my-skill", "my-skill", "."),
        ("whole", "whole", "whole", "."),
        ("whole/", "whole", "whole", "."),
        ("whole/__init__.py", "whole", "whole", "."),
        ("src/deep", "deep", "deep.inner.main", "src"),
        ("src/deep/inner/main.py", "main", "deep.inner.main", "src"),
    ],
)
def test_a_skill_is_found_by_module_package_or_path(write, given, name, module, root):
    folder = write(
        {
            **dict.fromkeys(["top.py", "my-skill.py", "whole/__init__.py"], function()),
            **dict.fromkeys(["loose/one.py", "loose/test_one.py"], function()),
            **dict.fromkeys(["src/deep/__init__.py", "src/deep/inner/__init__.py"], ""),
            **dict.fromkeys(["src/deep/inner/main.py", "src/deep/tests/other.py"], function()),
        }
    )
    found = discovery.find(given)
    assert (found.name, found.module, found.roots[0]) == (name, module, folder / root)


def test_a_source_path_is_searched_for_the_module(write):
    folder = write({"src/far.py": STREAM})
    assert discovery.find("far", source_paths=[folder / "src"]).kind == "message_stream"


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("from pharia_skill import skill as s\n@s\ndef f(): ...", "function"),
        ("import pharia_skill\n@pharia_skill.agent\ndef f(): ...", "message_stream"),
        ("import pharia_skill as ps\n@ps.message_stream\ndef f(): ...", "message_stream"),
        ("from pharia_skill.message_stream import agent\n@agent\ndef f(): ...", "message_stream"),
        ("from pharia_skill import *\n@skill\n@other\ndef f(): ...", "function"),
        ("from pharia_skill import skill\nrun = skill(f)", "function"),
        ("from pharia_skill import agent\nif True:\n  @agent\n  def f(): ...", "message_stream"),
        ("\ufefffrom pharia_skill import skill\r\n@skill\r\ndef f(): ...", "function"),
        ("@agent\ndef broken(:", "message_stream"),
        ("from crew import agent\n@agent\ndef f(): ...", None),
        ("def skill(f): ...\n@skill\ndef f(): ...", None),
        ("agent = make()\nanswer = agent('a question')", None),
        ("'''\n@skill\ndef f(): ...\n'''\n# @agent", None),
        ("from pharia_skill import skill\ndef make():\n  @skill\n  def f(): ...", None),
    ],
)
def test_the_kind_is_read_from_the_decorator_however_it_is_spelt(write, source, kind):
    path = write({"one.py": source}) / "one.py"
    assert (discovery.at(path).kind if discovery.is_skill(path) else None) == kind


@pytest.mark.parametrize(
    ("given", "kind", "message"),
    [
        ("nothing", None, "no file, folder or module called 'nothing'.*--source-path"),
        ("plain.py", None, "plain.py has no skill. Put @skill"),
        ("notes.txt", None, "no Python file"),
        ("many", None, r"several skills \(a.py, b.py\)"),
        ("many/a.py", "message_stream", "holds a skill, not a message-stream-skill"),
        ("v1.2.py", None, "dot in its name"),
    ],
)
def test_what_is_no_single_skill_is_refused_with_the_cause(write, given, kind, message):
    write({"plain.py": "", "notes.txt": "", "many/__init__.py": ""})
    write(dict.fromkeys(["many/a.py", "many/b.py", "v1.2.py"], function()))
    with pytest.raises(BuildError, match=message):
        discovery.find(given, kind)


def test_a_stated_kind_is_believed_where_the_text_shows_no_decorator(write):
    write({"entry.py": "from elsewhere import MessageStream"})
    assert discovery.find("entry", "message_stream").module == "entry"


def test_each_skill_of_a_package_with_several_goes_by_its_module(write):
    write({"all/desk/__init__.py": "", "all/desk/models.py": "", "all/one/__init__.py": ""})
    skills = ["top.py", "one/main.py", "desk/triage.py", "desk/reply/__init__.py"]
    skills += ["both/__init__.py", "both/more.py", "desk/_old.py", "desk/test_it.py"]
    write({f"all/{path}": function() for path in skills})
    assert {found.name: found.module for found in discovery.find_all("all")} == {
        "top": "top",
        "one": "one.main",
        "triage": "desk.triage",
        "reply": "desk.reply",
        "both": "both",
        "more": "both.more",
    }
    assert [found.name for found in discovery.find_all("all/desk")] == ["reply", "triage"]
    assert [found.name for found in discovery.find_all("all/one")] == ["one"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (".", "a.py and desk/a.py would both be the skill 'a'"),
        ("empty", "empty has no skill"),
        ("a.py", "--all takes a folder"),
    ],
)
def test_all_skills_are_refused_with_the_cause(write, given, message):
    write({"desk/__init__.py": "", "empty/notes.txt": ""})
    write(dict.fromkeys(["a.py", "desk/a.py", "desk/b.py"], function()))
    with pytest.raises(BuildError, match=message):
        discovery.find_all(given)
