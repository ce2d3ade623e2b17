import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from pharia_host.inference.explanation import find_spans, without
from pharia_skill import CsiError, Granularity

WORD, SENTENCE, PARAGRAPH = Granularity.WORD, Granularity.SENTENCE, Granularity.PARAGRAPH


def parts(text, granularity, markers=()):
    return [text[start:end] for start, end in find_spans(text, granularity, markers)]


def test_a_score_is_the_logprob_that_the_target_loses_without_the_word(csi, folders):
    tokenizer = AutoTokenizer.from_pretrained(folders["tiny"])
    model = AutoModelForCausalLM.from_pretrained(folders["tiny"])

    @torch.no_grad()
    def logprob(prompt):
        before, target = tokenizer(prompt).input_ids, tokenizer(" sat down").input_ids
        rows = model(torch.tensor([before + target])).logits[0].log_softmax(-1)
        return sum(rows[len(before) - 1 + at, token].item() for at, token in enumerate(target))

    scores = csi.explain("The grüne, cat", " sat down", "tiny", WORD)
    assert [(score.start, score.length) for score in scores] == [(0, 3), (4, 5), (11, 3)]
    reduced = ["grüne, cat", "The, cat", "The grüne,"]
    expected = [logprob("The grüne, cat") - logprob(prompt) for prompt in reduced]
    assert [score.score for score in scores] == pytest.approx(expected, abs=0.03)


def test_the_sentence_that_holds_the_answer_scores_highest(csi):
    prompt = "It rained all day. The password is tulip. Lunch was late.\nThe password is"
    scores = csi.explain(prompt, " tulip", "default", SENTENCE)
    best = max(scores, key=lambda score: score.score)
    assert prompt[best.start : best.start + best.length] == "The password is tulip."


def test_a_prompt_of_one_part_is_compared_with_none(csi):
    (score,) = csi.explain("The capital of France is", " Paris", "default", PARAGRAPH)
    assert score.score > 3


@pytest.mark.parametrize("prompt", ["", " \n "])
def test_a_blank_prompt_has_no_parts(csi, prompt):
    assert csi.explain(prompt, "Hello", "tiny") == []


@pytest.mark.parametrize(
    ("prompt", "target", "model", "reason"),
    [
        ("Hello", "", "tiny", "The target is empty"),
        ("word " * 300, "end", "tiny", "context of model 'tiny' holds 256"),
        ("word " * 1025, "end", "default", r"1,025 parts.*limits.batch-size.*coarser"),
    ],
    ids=["no target", "too long", "too many parts"],
)
def test_what_cannot_be_explained_is_refused(csi, prompt, target, model, reason):
    with pytest.raises(CsiError, match=reason):
        csi.explain(prompt, target, model, WORD)


@pytest.mark.parametrize(
    ("text", "granularity", "expected"),
    [
        ("“Don't,” he said - 3.5 times.", WORD, ["Don't", "he", "said", "3.5", "times"]),
        ("नमस्ते दुनिया 你好。", WORD, ["नमस्ते", "दुनिया", "你", "好"]),
        ('It is 3.5 m. "Why?" No\r\nend', SENTENCE, ["It is 3.5 m.", '"Why?"', "No", "end"]),
        ("好。真的！", SENTENCE, ["好。", "真的！"]),
        ("One\r\ntwo\r\n \r\n  Three\n", PARAGRAPH, ["One\r\ntwo", "Three"]),
    ],
)
def test_text_is_cut_where_a_reader_would(text, granularity, expected):
    assert parts(text, granularity) == expected


def test_special_tokens_belong_to_no_part():
    assert parts("<|start|>user Hi<|end|>", WORD, ["<|start|>", "<|end|>"]) == ["user", "Hi"]


@pytest.mark.parametrize(("paragraphs", "count"), [(1, 15), (8, 24), (40, 40)])
def test_auto_takes_the_unit_that_comes_nearest_to_thirty_parts(paragraphs, count):
    text = "\n\n".join(["Here are just five words. " * 3] * paragraphs)
    assert len(parts(text, Granularity.AUTO)) == count


def test_leaving_out_a_part_keeps_the_line_breaks():
    assert without("One.\n\nTwo. Three.", (6, 10)) == "One.\n\nThree."
    assert without("One. Two.\n\nThree.", (5, 9)) == "One.\n\nThree."


@settings(derandomize=True, deadline=None)
@given(st.text("ab .!?\n\r\t“。好"), st.sampled_from(Granularity))
def test_parts_are_in_order_and_miss_no_letter(text, granularity):
    spans = find_spans(text, granularity)
    edges = [edge for span in spans for edge in span]
    assert edges == sorted(edges)
    assert list(filter(str.isalpha, "".join(parts(text, granularity)))) == list(
        filter(str.isalpha, text)
    )
