"""Decisions by a chat model."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pharia_skill import Choice, CsiError, Score, YesNo

TEAM = "Which team should handle this message?"


def test_an_option_counts_by_how_much_the_state_raises_its_likelihood(csi, folders):
    tokenizer = AutoTokenizer.from_pretrained(folders["tiny"])
    model = AutoModelForCausalLM.from_pretrained(folders["tiny"])

    @torch.no_grad()
    def logprob(state, answer):
        turn = {"role": "user", "content": f"Text:\n{state}\n\nQuestion: Which?"}
        prompt = tokenizer.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
        before = tokenizer(prompt).input_ids + tokenizer("Answer:").input_ids
        ids = tokenizer(f" {answer}").input_ids
        rows = model(torch.tensor([before + ids])).logits[0].log_softmax(-1)
        total = sum(rows[len(before) - 1 + at, token] for at, token in enumerate(ids))
        return total / len(ids) ** 0.5

    options = {"red": None, "red wine": None, "red car": None, "blue": "like the sea", "tea": None}
    said = ["red", "red wine", "red car", "blue (like the sea)", "tea"]
    gains = torch.stack(
        [logprob("Hi", text) - logprob("This is some text.", text) for text in said]
    )

    answer = csi.decide("tiny", "Hi", Choice("Which?", options))
    assert list(answer.probabilities.values()) == pytest.approx(gains.softmax(0).tolist(), abs=0.01)


def test_a_real_model_answers_each_kind_of_question(csi):
    questions = {
        "team": Choice(TEAM, ["software", "billing", "shipping"]),
        "angry": YesNo("Is the customer angry?", yes="angry", no="calm and friendly"),
        "mood": Score("How satisfied is the customer?", ["unhappy", "neutral", "delighted"]),
    }
    state = "This is outrageous! You charged my card twice, and I want a refund of the payment."
    decision = csi.decide("default", state, questions)
    assert {name: answer.choice for name, answer in decision.items()} == {
        "team": "billing",
        "angry": True,
        "mood": 0,
    }


def test_the_order_of_the_options_changes_nothing(csi):
    options = ["billing", "shipping and returns", "software"]
    orders = {"forth": Choice(TEAM, options), "back": Choice(TEAM, options[::-1])}
    decision = csi.decide("default", "Where is it?", orders)
    assert decision["forth"].probabilities == pytest.approx(
        decision["back"].probabilities, abs=0.01
    )


def test_a_long_option_can_beat_a_short_one(csi):
    long = "shipping, parcels, couriers and all other matters of delivery"
    question = Choice(TEAM, ["billing", long])
    assert csi.decide("default", "The courier lost my parcel.", question).choice == long
    assert csi.decide("default", "You charged my card twice.", question).choice == "billing"


def test_255_options_each_get_a_probability(csi):
    answer = csi.decide("tiny", "Room 17", Choice("Which room?", [f"{n}" for n in range(255)]))
    assert len(set(answer.probabilities.values())) == 255
    assert sum(answer.probabilities.values()) == pytest.approx(1)


def test_levels_with_the_same_wording_are_equally_likely(csi):
    answer = csi.decide("tiny", "Fine.", Score("How?", ["good", "good"]))
    assert answer.probabilities == {0: 0.5, 1: 0.5}


def test_a_state_that_is_too_long_is_refused_not_cut(csi):
    with pytest.raises(CsiError, match=r"'fits' has 3\d\d tokens.*at most 256"):
        csi.decide("tiny", "word " * 300, {"fits": YesNo("Does it fit?")})
