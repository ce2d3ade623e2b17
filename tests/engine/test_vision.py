"""Images in the engine, against transformers' own `generate` on the same checkpoint."""

import functools
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from PIL import Image

from pharia_host.engine.jobs import ImageSize, ModelSpec, PromptImage, ScoreTokens
from pharia_host.engine.networks.torch.vision import Processor
from pharia_host.errors import InvalidRequest
from tests.support.pictures import FAMILIES, noise, saved, tiny_vision_checkpoint

from .reference import close, engine_for, generate, reply

FIRST, SECOND, TALL = noise(seed=1), noise(seed=2), noise(70, 150)


class Checkpoint:
    def __init__(self, folder, architecture):
        self.folder = tiny_vision_checkpoint(folder, architecture)
        self.marker = FAMILIES[architecture]["marker"]
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        # transformers' own, loaded without the part for videos.
        self.processor = Processor(folder, self.model.config)._inner

    def inputs(self, *parts):
        text = "".join(part if isinstance(part, str) else self.marker for part in parts)
        images = [part for part in parts if not isinstance(part, str)]
        return self.processor(text=[text], images=[images] if images else None, return_tensors="pt")

    def job(self, *parts):
        images = [part for part in parts if not isinstance(part, str)]
        shown = tuple(PromptImage(saved(image).data, *image.size) for image in images)
        return generate(self.inputs(*parts)["input_ids"][0].tolist(), 20, logprobs=0, images=shown)

    def check(self, parts, steps):
        self.model.base_model.rope_deltas = None
        options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
        own = self.model.generate(**self.inputs(*parts), max_new_tokens=20, **options)
        logprobs, tokens = torch.cat(own.logits).log_softmax(-1).max(-1)
        assert reply(steps) == tokens.tolist()
        close([entry.logprob for step in steps for entry in step.logprobs], logprobs)

    def check_all(self, engine, *prompts):
        answers = engine.run(*(self.job(*parts) for parts in prompts))
        for parts, steps in zip(prompts, answers, strict=True):
            self.check(parts, steps)
        return answers


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return functools.cache(lambda name: Checkpoint(tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize("architecture", FAMILIES)
def test_a_batch_of_images_and_text_says_what_generate_says(checkpoints, architecture):
    checkpoint = checkpoints(architecture)
    engine = engine_for(checkpoint.folder, step_tokens=23)
    assert "on pages" in engine.loop.describe("m")
    first, second, *_ = checkpoint.check_all(
        engine,
        ["Look at ", FIRST, "What is it?"],
        ["Look at ", SECOND, "What is it?"],
        ["No image stands in this long line of plain text."],
        [TALL, " is one, and the other is ", FIRST, "Compare them, and take your time."],
    )
    assert first[0].logprobs != second[0].logprobs


@pytest.mark.parametrize("architecture", FAMILIES)
def test_an_image_is_spelled_as_the_processor_spells_it(checkpoints, architecture):
    checkpoint = checkpoints(architecture)
    [[spelling]] = engine_for(checkpoint.folder).run(ImageSize("m", *TALL.size))
    text = checkpoint.marker.replace(checkpoint.processor.image_token, spelling)
    assert checkpoint.processor.tokenizer.encode(text) == checkpoint.job(TALL).prompt


@pytest.mark.parametrize(
    ("architecture", "lead"), [("qwen3_vl", 0), ("qwen3_vl", 5), ("qwen3_vl", 11), ("qwen3_5", 5)]
)
def test_the_cache_serves_the_same_image_and_never_another(checkpoints, architecture, lead):
    checkpoint, opening = checkpoints(architecture), "Here is a picture:" + "." * lead
    engine = engine_for(checkpoint.folder)
    checkpoint.check_all(engine, [opening, FIRST, "What is in it, and where?"])
    checkpoint.check_all(engine, [opening, SECOND, "What is in it, and where?"])
    assert engine.stats.cached_tokens == 0
    checkpoint.check_all(engine, [opening, FIRST, "Who made it?"])
    # Its last token only closes the image.
    assert engine.stats.cached_tokens >= len(checkpoint.job(opening, FIRST).prompt) - 1

    # Nor does a prompt that only spells an image's tokens get to see that image.
    spelled = replace(checkpoint.job(opening, FIRST, "Who made it?"), images=())
    assert engine.run(spelled)[0][0].logprobs[0].logprob == pytest.approx(
        engine_for(checkpoint.folder).run(spelled)[0][0].logprobs[0].logprob, abs=1e-4
    )


@pytest.mark.parametrize("architecture", ["qwen3_vl", "qwen3_5"])
def test_an_answer_is_scored_with_the_image_in_view(checkpoints, architecture):
    checkpoint = checkpoints(architecture)
    engine, job = engine_for(checkpoint.folder), checkpoint.job(TALL, "Well?")
    [steps] = checkpoint.check_all(engine, [TALL, "Well?"])
    score = ScoreTokens("m", job.prompt + reply(steps), len(job.prompt), images=job.images)
    [[scores]] = engine_for(checkpoint.folder).run(score)
    written = [entry.logprob for step in steps for entry in step.logprobs]
    close([entry.logprob for entry in scores.tokens], written)


def test_requests_that_end_right_after_one_image_compute_it_once(checkpoints):
    checkpoint = checkpoints("llava")
    engine, job = engine_for(checkpoint.folder), checkpoint.job("ab", FIRST, "?")
    answers = engine.run(*[replace(job, max_tokens=1)] * 3)
    assert engine.stats.cached_tokens == 2 * (len(job.prompt) - 1)
    close(*([steps[0].logprobs[0].logprob] for steps in answers[::2]))
    checkpoint.check_all(engine, ["ab", FIRST, "!"])


def test_images_survive_a_cache_too_small_for_all_at_once(checkpoints):
    checkpoint = checkpoints("gemma3")
    engine = engine_for(checkpoint.folder, cache_size=7 * 16 * 2 * 2 * 2 * 16 * 4)
    checkpoint.check_all(engine, *(["Look", noise(seed=seed), "Well?"] for seed in range(4)))


def test_a_stream_goes_on_between_the_images_of_others(checkpoints):
    checkpoint = checkpoints("llava")
    engine = engine_for(checkpoint.folder, guess_tokens=0)
    stream = engine.submit(generate([5, 6], 500))
    others = [engine.submit(checkpoint.job(noise(seed=seed), "Well?")) for seed in range(6)]
    while not engine.answers[others[-1]]:
        engine.loop.turn()
    assert 6 <= len(reply(engine.answers[stream])) < 20


def test_an_image_that_the_processor_refuses_fails_alone(checkpoints):
    checkpoint = checkpoints("qwen3_vl")
    engine = engine_for(checkpoint.folder)
    [[refusal]] = engine.run(ImageSize("m", *Image.new("L", (2000, 2)).size))
    assert isinstance(refusal, InvalidRequest)
    assert "2,000 by 2 pixels" in str(refusal)
    checkpoint.check_all(engine, [FIRST, "Well?"])


def test_a_model_whose_processor_is_missing_writes_text_and_says_why(checkpoints, tmp_path):
    checkpoint = checkpoints("llava")
    left_out = shutil.ignore_patterns("*processor_config.json")
    engine = engine_for(shutil.copytree(checkpoint.folder, tmp_path / "m", ignore=left_out))
    [[info]] = engine.run(ModelSpec("m", tmp_path / "m"))
    assert info.image_marker is None
    assert "'llava' is served for text only (it has no preprocessor_c" in info.image_refusal
    checkpoint.check_all(engine, ["Only text."])
