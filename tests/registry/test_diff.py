import json
import shutil
from datetime import date
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, create_model

from pharia_skill import tuning, wasm
from pharia_skill.registry.artifact import METADATA_SECTION
from pharia_skill.registry.compatibility import schema_breaks
from tests.support.small_skills import answering


class Node(BaseModel):
    name: str
    children: list["Node"]


class NumberedNode(BaseModel):
    name: int
    children: list["NumberedNode"]


def bounded(kind=int, **bounds):
    return Annotated[kind, Field(**bounds)]


def by_team(*names):
    return dict[Enum("Team", {name: name for name in names}), int]


def schema(**fields):
    spelled = {name: it if isinstance(it, tuple) else (it, ...) for name, it in fields.items()}
    return create_model("It", **spelled).model_json_schema()


@pytest.mark.parametrize(
    ("narrow", "wide", "place", "value"),
    [
        (str, str | None, "/x", "null"),
        (int, float, "/x", "a number with a fraction"),
        (Literal["a"], Literal["a", "b"], "/x", '"b"'),
        (Literal["a", "b"], str, "/x", "a string other than the listed ones"),
        (date, str, "/x", 'a string that fails format "date"'),
        (
            Annotated[int, Field(le=5)],
            Annotated[int, Field(le=9)],
            "/x",
            "an integer that fails maximum 5",
        ),
        (bounded(gt=0), bounded(ge=0), "/x", "an integer that fails exclusiveMinimum 0"),
        (bounded(le=4), bounded(lt=9), "/x", "an integer that fails maximum 4"),
        (Literal[1, 2], bounded(ge=1, le=2), "/x", "an integer other than the listed ones"),
        (Literal["a"], bounded(str, max_length=1), "/x", "a string other than the listed ones"),
        (by_team("a", "b"), by_team("a", "b", "c"), "/x", "an object with other keys"),
        (by_team("a", "b"), dict[str, int], "/x", "an object with other keys"),
        (list[int], list[int | str], "/x/*", "a string"),
        (tuple[int, str], tuple[int, str | bool], "/x/1", "a boolean"),
        (dict[str, int], dict[str, int | None], "/x/*", "null"),
        (Node, Node | NumberedNode, "/x/name", "an integer"),
    ],
)
def test_an_input_may_widen_and_an_output_may_narrow(narrow, wide, place, value):
    narrow, wide = schema(x=narrow), schema(x=wide)
    assert schema_breaks("input", narrow, wide) == schema_breaks("output", wide, narrow) == []
    assert f"The input's {place} may no longer be {value}." in schema_breaks("input", wide, narrow)
    assert f"The output's {place} may now be {value}." in schema_breaks("output", narrow, wide)


@pytest.mark.parametrize("side", ["input", "output"])
def test_a_field_may_come_but_not_go(side):
    one, two = schema(a=Any), schema(a=Any, b=(Node | None, None))
    assert schema_breaks(side, one, two) == schema_breaks(side, two, two) == []
    assert schema_breaks(side, two, one) == [f"The {side}'s /b is gone."]


def test_only_an_input_breaks_by_a_new_required_field():
    old, new = schema(a=int), schema(a=int, b=int)
    assert schema_breaks("input", old, new) == ["The input's /b may no longer be left out."]
    assert schema_breaks("output", old, new) == []


def test_an_input_breaks_if_it_takes_fewer_further_fields():
    closed = create_model("It", __config__=ConfigDict(extra="forbid"), a=(int, ...))
    old, new = schema(a=int), closed.model_json_schema()
    assert schema_breaks("input", old, new) == [
        "The input may no longer be an object with further fields."
    ]
    assert schema_breaks("input", new, old) == schema_breaks("input", new, new) == []
    named = create_model("Named", a=(int, 0))
    found = schema_breaks("input", schema(x=dict[str, str]), schema(x=named))
    assert found == ["The input's /x/a may no longer be a string."]


def save(name, teams=("a", "b"), score=None, **card):
    metadata = {"input_schema": schema(text=str), "output_schema": schema(team=Literal[teams])}
    content = answering(name) + wasm.custom_section(METADATA_SECTION, json.dumps(metadata).encode())
    if score:
        after = tuning.Estimate(value=score, low=score - 0.1, high=score + 0.1, cases=50)
        scorecard = tuning.Scorecard(cases=200, calls=[], after=after, **card)
        content += tuning.as_sections({tuning.SCORECARD: scorecard.model_dump_json().encode()})
    Path(f"{name}.wasm").write_bytes(content)


@pytest.mark.parametrize(
    ("new", "said"),
    [
        ({"score": 0.7, "target": 0.9}, "The score fell from 80.0%"),
        ({"score": 0.8}, "The target for sure answers fell from 90.0% to none."),
        ({}, "The tuning, which scored 80.0%"),
        ({"score": 0.8, "target": 0.9, "teams": ("a", "c")}, 'output\'s /team may now be "c".'),
    ],
)
def test_diff_fails_and_a_moved_tag_warns(cli, registry, new, said):
    env = {"SKILL_REGISTRY": registry.host}
    save("old", score=0.8, target=0.9)
    save("new", **new)
    cli("publish old -n it -t v1", **env)
    for line in ("diff old new", "diff it:v1 new.wasm"):
        result = cli(line, **env)
        assert (result.exit_code, said in result.stdout) == (1, True)
    cli("tag it:v1 prod", **env)
    cli("tag it:v1 test", **env)
    for line in ("publish new -n it -t test", "tag it:test prod"):
        result = cli(line, **env)
        assert (result.exit_code, said in result.stderr) == (0, True)


def test_a_better_version_passes_and_one_without_schemas_does_not(cli):
    save("old", score=0.8)
    save("new", teams=("a",), score=0.85)
    assert cli("diff old new").exit_code == 0
    result = cli("diff greet greet")
    assert (result.exit_code, "does not state its schemas" in result.stderr) == (1, True)


def test_agreement_with_a_teacher_does_not_pass_for_a_score(cli):
    save("real", score=0.7)
    save("taught", score=0.85, against_teacher=True)
    shown = cli("inspect taught").stdout
    assert ("Agrees with the teacher after: 85.0%" in shown, "Right" in shown) == (True, False)
    for line, status in (("diff real taught", 1), ("diff taught real", 0)):
        result = cli(line)
        assert (result.exit_code, "are not compared" in result.stdout) == (status, True)


def test_a_scorecard_is_shown_and_the_text_of_cases_is_warned_of(cli, registry):
    save("it", score=0.8, holds_cases=True)
    assert "holds the text of cases" in cli(f"publish it -R {registry.host}").stderr
    for name in ("it", f"{registry.host}/it"):
        assert "Right after: 80.0% (70.0% to 90.0%, 50 cases)" in cli(f"inspect {name}").stdout


def test_a_build_states_its_schemas_and_carries_its_tuning(cli):
    shutil.copy(Path(__file__).parents[2] / "skills/haiku.py", ".")
    (folder := Path("haiku.tuning")).mkdir()
    (folder / "weights.safetensors").write_bytes(b"\0\1")
    assert "has no scorecard.json" in cli("build haiku.py").stderr

    after = tuning.Estimate(value=0.5, low=0.4, high=0.6, cases=99)
    scorecard = tuning.Scorecard(cases=200, calls=[], after=after)
    (folder / tuning.SCORECARD).write_text(scorecard.model_dump_json())
    (folder / ".DS_Store").touch()
    assert "carries the tuning" in cli("build haiku.py").stdout
    carried = tuning.embedded(Path("haiku.wasm").read_bytes())
    assert (carried["weights.safetensors"], len(carried)) == (b"\0\1", 2)
    stated = json.loads(cli("inspect --json haiku.wasm").stdout)
    assert stated["metadata"]["input_schema"]["required"] == ["topic"]
    assert stated["scorecard"]["after"]["cases"] == 99
