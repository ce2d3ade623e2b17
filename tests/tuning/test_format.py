import hashlib
import json
import pickle

import numpy as np
import pytest
from safetensors.numpy import load, save

from pharia_host.tuning.confidence import Calibration, Curve
from pharia_host.tuning.examples import Examples
from pharia_host.tuning.format import Base, Tuning
from pharia_skill.tuning import BadTuning
from tests.tuning.tunings import SCORECARD, Route, bag_of_words, extracting, files_of, with_head

EXAMPLES = Examples([("grüß", {"team": "billing"})], bag_of_words(["grüß"]))
CALL = with_head(
    extracting(Route), examples=EXAMPLES, adapter=b"lora", model=Base(source="m", fingerprint="f")
)
FILES = files_of(CALL)


def test_a_tuning_is_read_as_it_was_written():
    tuning = Tuning.read(FILES)
    call = tuning.by_key[CALL.signature.key]
    assert (call.model, call.adapter, call.calibration) == (CALL.model, b"lora", CALL.calibration)
    assert call.examples.cases == EXAMPLES.cases
    assert np.array_equal(call.heads["/team"].weights, CALL.heads["/team"].weights)
    assert tuning.scorecard == SCORECARD
    assert tuning.files() == FILES


def manifest(change):
    data = json.loads(FILES["tuning.json"])
    change(data)
    return {"tuning.json": json.dumps(data).encode()}


def first_call(**fields):
    return manifest(lambda data: data["calls"][0].update(fields))


def arrays(content):
    checksum = {"arrays.safetensors": hashlib.sha256(content).hexdigest()}
    return {"arrays.safetensors": content, **manifest(lambda m: m["checksums"].update(checksum))}


def with_bias(bias):
    return arrays(save(load(FILES["arrays.safetensors"]) | {"0.0.bias": bias}))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"tuning.json": FILES["tuning.json"][:200]}, "tuning.json is damaged"),
        ({"tuning.json": b" " * (33 << 20)}, "larger than 32 MiB"),
        ({"tuning.json": b'{"version": 2}'}, "version 2, and this host reads version 1"),
        ({"arrays.safetensors": FILES["arrays.safetensors"][:-1]}, "arrays.safetensors is damaged"),
        ({"adapter-0.safetensors": b"other"}, "belongs to another tuning"),
        ({"scorecard.json": b"{}"}, "scorecard.json is damaged"),
        (arrays(pickle.dumps({})), "do not fit together"),
        (with_bias(np.zeros(4, np.float32)), "do not fit its options"),
        (with_bias(np.full(3, np.nan, np.float32)), "do not fit its options"),
        (first_call(adapter="../secret"), "it has no ../secret"),
        (first_call(heads=["/unknown"]), "do not fit together"),
        (first_call(embedder=None), "do not fit its options or its embedder"),
        (first_call(heads=[], model=None), "does not name the model"),
        (first_call(shown=10_000), "shown"),
        (manifest(lambda data: data["calls"].extend(data["calls"] * 64)), "at most 64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_tuning_is_refused_with_its_cause(damage, cause):
    with pytest.raises(BadTuning, match=cause):
        Tuning.read(FILES | damage)


def test_each_field_has_its_own_threshold_and_the_whole_answer_another():
    fields = {"/a": Curve(slope=2, threshold=0.9), "/b/*": Curve(threshold=0.5), "/c": Curve()}
    calibration = Calibration(fields=fields, whole=Curve(threshold=0.3), target=0.9)
    verdict = calibration.judge({"/a": 0.8, "/b/0": 0.9, "/b/1": 0.4, "/c": 1.0, "/free": 0.01})
    # Twice the logit squares the odds, from 4 to 16.
    assert verdict.confidence["/a"] == pytest.approx(16 / 17)
    assert verdict.whole == pytest.approx(16 / 17 * 0.9 * 0.4)
    assert (verdict.sure, verdict.unsure) == (True, ["/b/1", "/c"])


@pytest.mark.parametrize("raw", [{}, {"/a": 0.0}])
def test_a_value_that_has_no_probability_is_never_sure(raw):
    lax = Curve(intercept=50, threshold=0)
    verdict = Calibration(fields={"/a": lax}, whole=lax, target=0.9).judge(raw)
    assert (verdict.sure, verdict.unsure) == (False, ["/a"])
