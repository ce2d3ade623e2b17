"""Decisions by a chat model."""

import operator

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.decision_cases import TASKS
from pharia_host.inference.decisions import wordings
from pharia_skill import Choice, CsiError, DecisionRequest, Score, YesNo

TEAM = "Which team should handle this message?"


def test_an_option_counts_by_how_much_the_state_raises_its_likelihood(csi, folders):
    tokenizer = AutoTokenizer.from_pretrained(folders["tiny"])
    model = AutoModelForCausalLM.from_pretrained(folders["tiny"])

    @torch.no_grad()
    def logprobs(state, answer):
        turn = {"role": "user", "content": f"Text:\n{state}\n\nQuestion: Which?"}
        prompt = tokenizer.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
        before = tokenizer(prompt).input_ids + tokenizer("Answer:").input_ids
        ids = tokenizer(f" {answer}").input_ids
        rows = model(torch.tensor([before + ids])).logits[0].log_softmax(-1)
        return torch.stack([rows[len(before) - 1 + at, token] for at, token in enumerate(ids)])

    options = {"red": None, "red wine": None, "red car": None, "blue": "like the sea", "tea": None}
    said = ["red", "red wine", "red car", "blue (like the sea)", "tea"]
    gains = [logprobs("Hi", text) - logprobs("This is some text.", text) for text in said]
    weights = torch.stack([gain.exp().cumprod(0).mean() for gain in gains])
    expected = (weights / weights.sum()).tolist()

    # The second state reuses the scores after the neutral text.
    csi.decide("tiny", "Bye", Choice("Which?", options))
    answer = csi.decide("tiny", "Hi", Choice("Which?", options))
    assert list(answer.probabilities.values()) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("long", [False, True], ids=["short options", "the right one is long"])
def test_a_real_model_is_right_far_more_often_than_chance(csi, long):
    task = next(task for task in TASKS if len(task.states) == 5)
    requests, expected = [], []
    for right, states in enumerate(task.states):
        options = list(task.question.criteria)
        if long:
            options[right] = task.wordy[right]
        question = {"topic": Choice(task.question.instructions, options)}
        requests += [DecisionRequest("default", state, question) for state in states]
        expected += [options[right]] * len(states)
    picks = [decision["topic"].choice for decision in csi.decide_concurrent(requests)]
    # Guessing gets 2 of these 10, and 7 in fewer than one run of a thousand.
    assert sum(map(operator.eq, picks, expected)) >= 7


def test_each_kind_of_option_is_put_as_the_model_would_say_it():
    assert wordings(YesNo("Well?")) == ["No", "Yes"]
    assert wordings(YesNo("Well?", yes="It is")) == ["No", "Yes (It is)"]
    snakes = Choice("What?", {"lost_card": None, "top_up": "top up", "fee": "a_b"})
    assert wordings(snakes) == ["lost card", "top up", "fee (a_b)"]
    assert wordings(Choice("What?", ["a_b", "a b"])) == ["a_b", "a b"]
    assert wordings(Score("How?", ["low", {"b": 1, "a": 2}])) == ["low", '{"a":2,"b":1}']


def test_the_order_of_the_options_changes_nothing(csi):
    options = ["billing", "shipping and returns", "software"]
    orders = {"forth": Choice(TEAM, options), "back": Choice(TEAM, options[::-1])}
    decision = csi.decide("default", "Where is it?", orders)
    assert decision["forth"].probabilities == pytest.approx(
        decision["back"].probabilities, abs=0.01
    )


def test_255_options_each_get_a_probability(csi):
    answer = csi.decide("tiny", "Room 17", Choice("Which room?", [f"{n}" for n in range(255)]))
    assert len(set(answer.probabilities.values())) == 255
    assert sum(answer.probabilities.values()) == pytest.approx(1)


def test_levels_with_the_same_wording_are_equally_likely(csi):
    answer = csi.decide("tiny", "Fine.", Score("How?", ["good", "good"]))
    assert answer.probabilities == {0: 0.5, 1: 0.5}


def test_a_state_that_is_too_long_is_refused_not_cut(csi):
    with pytest.raises(CsiError, match=r"'fits' cannot be asked.* 3\d\d tokens.* 256"):
        csi.decide("tiny", "word " * 300, {"fits": YesNo("Does it fit?")})
