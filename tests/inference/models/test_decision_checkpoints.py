import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

from pharia_host.inference.checkpoints import BadModel, open_files
from pharia_host.inference.decision_model import Calibration, Head, read_package
from pharia_skill import Choice, CsiError, Message, Score, YesNo
from tests.support.decision_checkpoints import HEAD


def test_the_head_gives_the_worked_logits():
    key = [[1, 0, 0], [0, 1, 0]]
    tensors = {
        **{f"{who}_norm.weight": [1, 1, 1] for who in ("candidate", "query")},
        **{f"{who}_norm.bias": [0, 0, 0] for who in ("candidate", "query")},
        "key.weight": key,
        "query.weight": [[0, 0, 1], [1, 0, 0]],
        "candidate_mlp.weight": [[0, 1, 0], [0, 0, 1]],
        "candidate_mlp.bias": [0.5, -0.5],
        "query_mlp.weight": key,
        "scalar.weight": [[1, -2]],
    }
    head = Head({name: np.float32(values) for name, values in tensors.items()})
    logits = head.logits(np.float32([[1, 2, 4], [3, 0, 1]]), np.float32([0, 1, 3]))
    assert logits.dtype == np.float32
    assert logits == pytest.approx([-1.79074, 2.29902], abs=1e-5)


def test_offsets_are_added_before_the_temperature_divides():
    calibration = Calibration({3: [0.5, 0, -0.5]}, {"score": 2})
    answer = Score("How?", ["a", "b", "c"]).answer(calibration.probabilities("score", [0, 1, 2]))
    shown = [*answer.probabilities.values(), answer.score, answer.confidence]
    assert shown == pytest.approx([0.25428, 0.32650, 0.41923, 1.16495, 0.01867], abs=1e-5)


@pytest.fixture(scope="module")
def reference(folders):
    folder = folders["decider"]
    tokenizer = AutoTokenizer.from_pretrained(folder / "../tiny")
    backbone = AutoModel.from_pretrained(folder / "backbone")
    head = load_file(folder / "decision_head.safetensors")

    def norm(who, rows):
        return functional.layer_norm(rows, [64], head[f"{who}.weight"], head[f"{who}.bias"])

    @torch.no_grad()
    def logits(prefix, *options):
        pieces = [prefix, *(f"\n<option>\n{option}\n</option>" for option in options)]
        pieces.append(
            "\n\nSelect the single option best supported by the context and instructions."
            "\nDecision:"
        )
        ids, ends = [], []
        for piece in pieces:
            ids += tokenizer(piece, add_special_tokens=False).input_ids
            ends.append(len(ids) - 1)
        rows = backbone(torch.tensor([ids])).last_hidden_state[0]
        c, q = norm("candidate_norm", rows[ends[1:-1]]), norm("query_norm", rows[-1])
        bilinear = (c @ head["key.weight"].T) @ (head["query.weight"] @ q) / HEAD**0.5
        inner = c @ head["candidate_mlp.weight"].T + head["candidate_mlp.bias"]
        inner = functional.gelu(inner + head["query_mlp.weight"] @ q)
        return bilinear + inner @ head["scalar.weight"][0], len(ids)

    return logits


def test_answers_equal_a_plain_forward_pass(csi, reference):
    state = {"z": "Grüße", "a": [1, {"y": None, "b": True}]}
    questions = {
        "team": Choice("Who?", {"sales": None, "billing": {"does": "money"}, "other": "The rest"}),
        "angry": YesNo({"ask": "Angry?"}),
        "three": Score("How bad?", ["low", "mid", "high"]),
        "two": Score("How bad?", ["low", "high"]),
    }
    context = 'Context:\n{"a":[1,{"b":true,"y":null}],"z":"Grüße"}\n\nTask type: '
    passes = {
        "team": reference(
            context + "choice\nQuestion:\nWho?\nOptions:",
            '{"description":null,"key":"sales"}',
            '{"description":{"does":"money"},"key":"billing"}',
            '{"description":"The rest","key":"other"}',
        ),
        "angry": reference(
            context + 'noul\nQuestion:\n{"ask":"Angry?"}\nOptions:',
            '{"description":"No","key":"false"}',
            '{"description":"Yes","key":"true"}',
        ),
        "three": reference(
            context + "score\nQuestion:\nHow bad?\nOptions:",
            '{"description":"low","key":"0"}',
            '{"description":"mid","key":"1"}',
            '{"description":"high","key":"2"}',
        ),
        "two": reference(
            context + "score\nQuestion:\nHow bad?\nOptions:",
            '{"description":"low","key":"0"}',
            '{"description":"high","key":"1"}',
        ),
    }
    offsets = {"three": torch.tensor([0.5, 0, -0.5])}
    temperatures = {"team": 1.5, "angry": 0.5, "three": 2, "two": 2}

    decision = csi.decide("decider", state, questions)

    for name, (logits, _) in passes.items():
        expected = ((logits + offsets.get(name, 0)) / temperatures[name]).log_softmax(0)
        found = np.log(list(decision[name].probabilities.values()))
        np.testing.assert_allclose(found, expected, atol=0.03, err_msg=name)
    assert decision.usage.prompt == sum(length for _, length in passes.values())
    assert decision.usage.completion == 0


@pytest.mark.parametrize("model", ["decider", "default"])
def test_questions_find_their_state_in_the_cache(csi, embedded, model):
    before = embedded.services.inference.stats.cached_tokens
    csi.decide(model, f"For {model}: " + "word " * 200, {n: YesNo(f"{n}?") for n in "abcde"})
    assert embedded.services.inference.stats.cached_tokens - before >= 4 * 180


def test_input_over_the_manifests_limit_is_refused(csi):
    with pytest.raises(CsiError, match=r"'long' .* has 3,\d+ tokens.*at most 3,000"):
        csi.decide("decider", "word " * 3000, {"long": YesNo("Well?")})


def test_a_decision_model_asked_to_chat_says_what_it_is_for(csi):
    with pytest.raises(CsiError, match=r"cannot chat\. It is a decision model.*csi\.decide"):
        csi.chat("decider", [Message.user("Hello")])


@pytest.fixture
def copy(folders, tmp_path):
    weights = shutil.ignore_patterns("model.safetensors", "tokenizer.json")
    return shutil.copytree(folders["decider"], tmp_path / "copy", ignore=weights)


@pytest.mark.parametrize(
    ("file", "change", "reason"),
    [
        ("config.json", {"format_version": 3}, "format_version is 3"),
        ("config.json", {"model_config": "../secret.json"}, "outside its folder"),
        ("decision_config.json", {"head_variant": "per-type"}, "head_variant is 'per-type'"),
        ("decision_config.json", {"architecture": "qwen3.5-x"}, "architecture is 'qwen3.5-x'"),
        ("decision_config.json", {"head_dim": 8}, r"key.weight .* \[24, 64\].* \[8, 64\]"),
        ("score_bias.json", {"offsets": {"3": [1, 2]}}, "2 offsets for 3 levels"),
        ("calibration.json", {"temperature_by_type": {"noul": 1}}, "temperature_by_type"),
    ],
)
def test_an_unsupported_checkpoint_is_refused_by_name(copy, file, change, reason):
    (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | change))
    with pytest.raises(BadModel, match=reason):
        read_package(open_files(str(copy)))


@pytest.mark.parametrize(
    "file", ["decision_head.safetensors", "backbone/config.json", "calibration.json"]
)
def test_a_missing_file_is_named(copy, file):
    (copy / file).unlink()
    with pytest.raises(BadModel, match=f"has no {file}"):
        read_package(open_files(str(copy)))


def test_a_missing_tensor_is_named(copy):
    tensors = load_file(copy / "decision_head.safetensors")
    del tensors["scalar.weight"]
    save_file(tensors, copy / "decision_head.safetensors")
    with pytest.raises(BadModel, match=r"lacks the tensor scalar\.weight"):
        read_package(open_files(str(copy)))


def test_without_a_manifest_the_offsets_still_apply(copy):
    (copy / "MODEL_MANIFEST.json").unlink()
    calibration = read_package(open_files(str(copy))).calibration
    assert calibration == Calibration({3: [0.5, 0, -0.5]}, {})
