import math

import pytest

from pharia_skill import (
    ChatParams,
    CompletionParams,
    CsiError,
    Message,
    Tool,
    TopLogprobs,
    YesNo,
)
from pharia_skill.csi.inference import JsonSchema, NamedToolChoice, Regex, Role, ToolCall

HELLO = [Message.user("Hello")]
HALF = "cut \ud83d"


@pytest.mark.parametrize(
    ("params", "reason"),
    [
        ({"max_tokens": -1}, r"max_tokens must be a number from \d up, not -1"),
        ({"temperature": -0.1}, "temperature must be"),
        ({"temperature": math.nan}, "temperature must be .* not nan"),
        ({"temperature": math.inf}, "temperature must be .* not inf"),
        ({"top_p": 1.5}, "top_p must be from 0 to 1, not 1.5"),
        ({"top_p": math.nan}, "top_p must be"),
        ({"top_k": -2}, "top_k must be"),
        ({"frequency_penalty": 2.5}, "frequency_penalty must be from -2 to 2"),
        ({"presence_penalty": -math.inf}, "presence_penalty must be"),
        ({"seed": 2**64}, "seed must be"),
        ({"logprobs": TopLogprobs(21)}, r"limit of 20 \(limits.top-logprobs\)"),
        ({"logprobs": TopLogprobs(-1)}, "top logprobs must be"),
        ({"stop": [""]}, "length of a stop string must be from 1"),
        ({"stop": ["x"] * 257}, "number of stop strings"),
        ({"stop": [HALF]}, r"surrogate pair \(U\+D83D\)"),
        ({"response_format": Regex(HALF)}, "surrogate"),
        ({"response_format": JsonSchema("a", schema={"maximum": math.nan})}, "not valid JSON"),
    ],
)
def test_a_bad_parameter_is_named_in_chat_and_in_completion(csi, params, reason):
    with pytest.raises(CsiError, match=reason):
        csi.chat("tiny", HELLO, ChatParams(**params))
    with pytest.raises(CsiError, match=reason):
        csi.complete("tiny", "Hello", CompletionParams(**params))


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 1, "top_p": 0},
        {"temperature": 1, "top_k": 0},
        {"temperature": 1, "top_k": 10**30},
        {"temperature": 1e-300},
        {"temperature": 1e300},
        {"temperature": 1, "seed": -(2**63)},
        {"temperature": 1, "seed": 2**64 - 1},
        {"frequency_penalty": -2, "presence_penalty": 2},
        {"logprobs": TopLogprobs(20)},
    ],
    ids=str,
)
def test_the_ends_of_each_range_are_served(csi, params):
    completion = csi.complete("tiny", "Hello", CompletionParams(max_tokens=2, **params))
    assert completion.usage.completion == 2


@pytest.mark.parametrize(
    ("messages", "params", "reason"),
    [
        ([], {}, "at least one message"),
        ([*HELLO, Message.user(HALF)], {}, r"messages\[1\] holds half of a surrogate"),
        ([Message(Role.User, None)], {}, r"messages\[0\] has no content"),
        ([Message.assistant(None, [ToolCall("1", "f", {"x": math.inf})])], {}, "not valid JSON"),
        (HELLO, {"max_completion_tokens": 0}, "max_completion_tokens must be"),
        (HELLO, {"tools": [Tool(f"t{n}") for n in range(129)]}, r"128 \(limits.tools\)"),
        (HELLO, {"tools": [Tool("a"), Tool("a")]}, "More than one tool is called 'a'"),
        (HELLO, {"tools": [Tool("")]}, r"tools\[0\] has no name"),
        (HELLO, {"tool_choice": "required"}, "no tools are given"),
        (HELLO, {"tools": [Tool("a")], "tool_choice": NamedToolChoice("b")}, r"'b'.*tools \(a\)"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_place(csi, messages, params, reason):
    with pytest.raises(CsiError, match=reason):
        csi.chat("tiny", messages, ChatParams(**params))


def test_half_a_surrogate_pair_is_refused_everywhere(csi):
    calls = [
        lambda: csi.complete("tiny", HALF),
        lambda: csi.explain("Hello", HALF, "tiny"),
        lambda: csi.embed("embedding", ["fine", HALF]),
        lambda: csi.decide("tiny", {"text": HALF}, YesNo("Well?")),
        lambda: csi.decide("tiny", "fine", YesNo(HALF)),
    ]
    for call in calls:
        with pytest.raises(CsiError, match="half of a surrogate pair"):
            call()


def test_a_state_with_nan_is_refused(csi):
    with pytest.raises(CsiError, match="The state is not valid JSON"):
        csi.decide("tiny", {"price": math.nan}, YesNo("Cheap?"))
