import json
import logging

import pytest
from pydantic import ValidationError

from pharia_host.config.models import ModelSettings
from pharia_host.inference.loading import warn_if_greedy
from pharia_skill import CompletionParams

QWEN = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 20}


def test_an_alias_samples_as_it_is_set_to_unless_the_request_says_otherwise(csi):
    def text(model, **params):
        return csi.complete(model, "Hello", CompletionParams(max_tokens=6, seed=1, **params)).text

    assert text("warm") == text("tiny", temperature=3, top_k=50, top_p=0.9) != text("tiny")
    assert text("warm", temperature=0) == text("tiny")
    assert text("warm", top_k=0, top_p=1) == text("tiny", temperature=3) != text("warm")


@pytest.mark.parametrize(
    ("config", "settings", "advice"),
    [
        (QWEN, {}, "temperature = 0.6, top-p = 0.95, top-k = 20 in [models.mine]"),
        (QWEN, {"top-k": 5}, "temperature = 0.6"),
        ({"do_sample": True}, {}, "set temperature = 1.0 in"),
        ({"temperature": 0.15}, {}, "set temperature = 0.15 in"),
        (QWEN, {"temperature": 0}, None),
        (QWEN | {"do_sample": False}, {}, None),
        (QWEN | {"top_k": 1}, {}, None),
        ({"eos_token_id": 2}, {}, None),
    ],
)
def test_a_checkpoint_that_asks_for_sampling_is_not_run_greedily_in_silence(
    tmp_path, caplog, config, settings, advice
):
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    warn_if_greedy("mine", ModelSettings(source="m", **settings), tmp_path)
    assert advice in caplog.text if advice else not caplog.text


def test_the_warning_comes_when_the_model_is_loaded(csi, caplog):
    with caplog.at_level(logging.WARNING):
        csi.complete("sampler", "Hello", CompletionParams(max_tokens=1))
    assert "Model 'sampler' asks for sampling" in caplog.text


@pytest.mark.parametrize(
    "given", [{"temperature": -1}, {"temperature": "inf"}, {"top-p": 2}, {"top-k": -1}]
)
def test_a_setting_outside_its_range_is_refused(given):
    with pytest.raises(ValidationError, match=next(iter(given))):
        ModelSettings(source="m", **given)
