"""Upstream's guests report a failure as the text of its traceback."""

import traceback

import pytest

from pharia_host.config.limits import Limits
from pharia_host.sandbox import faults


def report(code):
    try:
        exec(code, {})
    except Exception:
        return traceback.format_exc()
    raise AssertionError("The code did not raise.")


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("raise LookupError", "LookupError"),
        (r"raise ValueError('two\n  lines')", "ValueError: two\n  lines"),
        ("try: 1 / 0\nexcept Exception: raise OSError('last')", "OSError: last"),
        ("try: 1 / 0\nexcept Exception as e: raise OSError('last') from e", "OSError: last"),
        ("def f(): f()\nf()", "RecursionError: maximum recursion depth exceeded"),
        ("1 +", "SyntaxError: invalid syntax"),
        (
            "try: 1 / 0\nexcept Exception as e: raise ExceptionGroup('all', [e])",
            "ExceptionGroup: all (1 sub-exception)",
        ),
    ],
)
def test_the_summary_is_the_last_exceptions_type_and_message(code, expected):
    assert faults.summary(report(code)) == expected


def test_text_that_is_no_traceback_is_kept():
    assert faults.summary("missing field `topic` at line 1") == "missing field `topic` at line 1"


def test_a_report_of_countless_tracebacks_has_a_short_summary():
    assert faults.summary(report("1 / 0") * 200_000).count("\n") < 10


def test_a_huge_message_is_cut_short():
    error = faults.raised("ValueError: " + "x" * 10**6, "y" * 10**6, 0, Limits())
    assert str(error).startswith("ValueError: xxx")
    assert len(str(error)) + len(error.traceback) < 200_000


@pytest.mark.parametrize(
    ("text", "summary"),
    [
        (report("raise KeyError('Ann')"), "KeyError"),
        ("Ann: owes 5", "The skill failed"),
        (report("from pharia_skill import SkillError\nraise SkillError(404, 'No.')"), None),
    ],
)
def test_others_than_admins_are_told_only_an_exceptions_type(text, summary):
    assert faults.raised(faults.summary(text), text, 0, Limits()).summary == summary
