"""Trains a LoRA adapter with peft, in a process of its own.

It reads a `Training` from its standard input, and answers with `Progress` and at last an `Adapter`
or an error. The loss is on the tokens that the model chooses, and only they get logits.
"""

import hashlib
import inspect
import math
import os
import pickle
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import peft
import peft.helpers
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import Cache
from transformers.masking_utils import eager_mask

from pharia_skill.disk import atomic_write

from ..errors import HostError, Unavailable
from .cores import ThreadCount, usable_cores
from .device import Device, open_device, upload
from .jobs import Adapter, AdapterRefused, Example, Progress, Training
from .networks.network import Pretrained
from .networks.torch import lora
from .networks.torch.hybrid import states_in
from .networks.torch.modules import CACHE_NAMES
from .networks.torch.preflight import supported_config
from .networks.torch.pretrained import load_modules
from .pages import common_length
from .wire import LENGTH, frame

RANK, ALPHA = 16, 32
RATE, WARM_UP = 8e-4, 0.1
BATCH = 4
STEPS, FEWEST_EPOCHS, MOST_EPOCHS = 160, 2, 10
"""Few cases are gone through more often than many, to come near so many steps."""

PASS_TOKENS = 2048
"""A batch is split into passes of at most so many tokens, whose activations are all kept."""

SAVE_SECONDS = 30.0

_SHORT = 1024
"""Up to so many tokens, attention's scores are small enough to keep."""


def train(job: Training, report: Callable[[Progress], None]) -> Adapter:
    base, batches = job.spec.fingerprint(), _batches(job.examples)
    recipe = lora.VERSION, base, RANK, ALPHA, RATE, WARM_UP, len(batches), job.examples
    name = hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]
    result, checkpoint = (job.folder / f"{name}.{x}.safetensors" for x in ("adapter", "state"))
    with suppress(OSError, ValueError):
        lora.decode(weights := result.read_bytes())
        return Adapter.of(weights)

    job.folder.mkdir(parents=True, exist_ok=True)
    trainer, first = Trainer(job), 0
    # A checkpoint that cannot be read costs only the time to make it again.
    with suppress(OSError, SafetensorError):
        first = trainer.restore(safetensors.torch.load(checkpoint.read_bytes()))
    sizes = [sum(e.size for e in batch) for batch in batches]
    began = saved = time.monotonic()
    for step in range(first, len(batches)):
        loss = trainer.step(batches[step], _rate(step, len(batches)))
        if (now := time.monotonic()) - saved >= SAVE_SECONDS:
            with atomic_write(checkpoint, 0o600) as file:
                file.write(safetensors.torch.save(trainer.state(step + 1)))
            saved = now
        left = (now - began) * sum(sizes[step + 1 :]) / sum(sizes[first : step + 1])
        report(Progress(step + 1, len(batches), loss, left))
    weights = lora.encode(trainer.tensors(), base, ALPHA / RANK)
    with atomic_write(result, 0o600) as file:
        file.write(weights)
    checkpoint.unlink(missing_ok=True)
    return Adapter.of(weights)


def _batches(examples: list[Example]) -> list[list[Example]]:
    steps, generator = math.ceil(len(examples) / BATCH), random.Random(0)
    epochs = min(max(FEWEST_EPOCHS, round(STEPS / steps)), MOST_EPOCHS)
    orders = [generator.sample(examples, len(examples)) for _ in range(epochs)]
    return [order[start::steps] for order in orders for start in range(steps)]


def _rate(step: int, steps: int) -> float:
    rising = math.ceil(WARM_UP * steps)
    return RATE * min((step + 1) / rising, (steps - step) / (steps - rising + 1))


class Trainer:
    def __init__(self, job: Training) -> None:
        self._device = device = _training_device(job)
        self._model = model = load_modules(job.spec, supported_config(job.spec), device)
        arguments = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in arguments), "cache")
        config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=[*lora.adaptable(model)])
        torch.manual_seed(0)
        self._peft: Pretrained = peft.get_peft_model(model, config)
        self.parameters = {n: p for n, p in self._peft.named_parameters() if p.requires_grad}
        self._optimizer = torch.optim.AdamW(self.parameters.values(), weight_decay=0, fused=True)
        longest = max(example.size for example in job.examples)
        if not device.cuda and longest <= _SHORT and model.config._attn_implementation == "sdpa":
            model.set_attn_implementation("products_pharia")
        if longest > PASS_TOKENS:
            # Each layer is then computed again for its gradients, and can keep no cache.
            model.train().gradient_checkpointing_enable()
            self._shares_prefixes = False
        else:
            with torch.no_grad():
                cache = self._prefix(job.examples[0].prompt[:2])
            # A recurrent state is updated in place, so no gradient could pass through it.
            self._shares_prefixes = isinstance(cache, Cache) and not states_in(cache)

    def step(self, batch: list[Example], rate: float) -> float:
        loss = self.backward(batch)
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), 1.0)
        if not math.isfinite(loss + float(norm)):
            raise AdapterRefused(
                'Training gave values that are not finite. Set dtype = "float32" in [engine].'
            )
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss

    def backward(self, batch: list[Example]) -> float:
        """Adds the gradients of the mean loss of the batch's chosen tokens, and returns that."""
        count, total = sum(len(example.chosen) for example in batch), 0.0
        shared = 0
        if self._shares_prefixes and len(batch) > 1:
            shared = min(common_length(batch[0].prompt, e.prompt[:-1]) for e in batch)
        for examples in _passes(batch, shared):
            loss = self._loss(examples, shared) / count
            loss.backward()  # type: ignore[no-untyped-call]
            total += loss.item()
        return total

    def _loss(self, examples: list[Example], shared: int) -> Tensor:
        """The `shared` first tokens are computed once, and their gradient flows through the
        cache. Padding comes last in each row, where no real token attends to it."""
        cache, place = None, self._device.place
        if shared:
            cache = self._prefix(examples[0].prompt[:shared])
            cache.batch_repeat_interleave(len(examples))
        rows = [e.prompt[shared:] + e.reply[: e.chosen[-1]] for e in examples]
        width = max(map(len, rows))
        wanted = [
            row * width + len(e.prompt) - shared + at - 1
            for row, e in enumerate(examples)
            for at in e.chosen
        ]
        padded = [row + row[-1:] * (width - len(row)) for row in rows]
        named = {self._cache_name: cache} if shared else {}
        logits = self._call(padded, wanted, use_cache=bool(shared), **named).logits[0]
        targets = upload([e.reply[at] for e in examples for at in e.chosen], place)
        return functional.cross_entropy(logits.float(), targets, reduction="sum")

    def _prefix(self, tokens: list[int]) -> Pretrained:
        outputs = self._call([tokens], [], use_cache=True)
        return next((outputs[name] for name in CACHE_NAMES if name in outputs), None)

    def _call(self, tokens: list[list[int]], wanted: list[int], **named: object) -> Pretrained:
        place, dtype = self._device.place, self._device.dtype

        def select(_: object, inputs: tuple[Tensor]) -> Tensor:
            return inputs[0].flatten(0, 1).index_select(0, upload(wanted, place))[None]

        with (
            self._model.get_output_embeddings().register_forward_pre_hook(select),
            torch.autocast(place.type, torch.bfloat16, enabled=dtype == torch.bfloat16),
            # Or peft would widen each input, only for autocast to narrow it again.
            peft.helpers.disable_input_dtype_casting(self._peft),
        ):
            return self._model(input_ids=upload(tokens, place), **named)

    def tensors(self) -> dict[str, Tensor]:
        found = peft.get_peft_model_state_dict(self._peft, save_embedding_layers=False)
        return {name: tensor.to("cpu", torch.bfloat16) for name, tensor in found.items()}

    def state(self, steps: int) -> dict[str, Tensor]:
        state = {"steps": torch.tensor(steps)}
        for name, parameter in self.parameters.items():
            own = {"value": parameter.detach(), **self._optimizer.state.get(parameter, {})}
            state |= {f"{name}/{part}": tensor for part, tensor in own.items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> int:
        """Returns the number of steps that were done."""
        steps = int(state.pop("steps"))
        for key, tensor in state.items():
            name, _, part = key.rpartition("/")
            if part == "value":
                self.parameters[name].data.copy_(tensor)
            else:
                own = self._optimizer.state[self.parameters[name]]
                own[part] = tensor.to(self._device.place, copy=True)
        return steps


def _passes(batch: list[Example], shared: int) -> Iterator[list[Example]]:
    rest = sorted(batch, key=lambda e: -e.size)
    while rest:
        count = max(1, (PASS_TOKENS - shared) // (rest[0].size - shared))
        yield rest[:count]
        del rest[:count]


def _attention(
    module: Pretrained,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    scaling: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Two plain products. In bfloat16 on a CPU, they take half the time of torch's own kernel."""
    batch, heads, tokens, width = query.shape
    grouped = (query * (scaling or width**-0.5)).reshape(batch, key.shape[1], -1, width)
    scores = grouped @ key.transpose(2, 3)
    masked = scores.view(batch, heads, tokens, -1) + attention_mask.to(scores.dtype)
    mixed = masked.softmax(-1).view_as(scores) @ value
    return mixed.view(batch, heads, tokens, -1).transpose(1, 2).contiguous(), None


AttentionInterface.register("products_pharia", _attention)
AttentionMaskInterface.register("products_pharia", eager_mask)


def _training_device(job: Training) -> Device:
    """bfloat16 where the hardware has it. In float16, small gradients would vanish."""
    device = open_device(job.settings)
    if device.cuda:
        half = device.dtype == torch.bfloat16
    else:
        half = job.settings.dtype != "float32" and torch.cpu._is_avx512_bf16_supported()
    return replace(device, dtype=torch.bfloat16 if half else torch.float32)


def main() -> None:
    # Libraries print too, and must not write into the messages.
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send(message: Progress | Adapter | HostError) -> None:
        channel.write(frame(message))
        channel.flush()

    (length,) = LENGTH.unpack(sys.stdin.buffer.read(LENGTH.size))
    job: Training = pickle.loads(sys.stdin.buffer.read(length))
    most = job.settings.threads or min(torch.get_num_threads(), usable_cores())
    threads = ThreadCount(most, torch.set_num_threads)

    def stepped(progress: Progress) -> None:
        send(progress)
        threads.adjust()

    try:
        send(train(job, stepped))
    except HostError as error:
        send(error)
    except torch.OutOfMemoryError:
        send(Unavailable("Training ran out of the GPU's memory. Lower engine.cache-size."))
    except Exception as error:  # The model's own code runs here, and may raise anything.
        send(Unavailable(f"The adapter could not be trained: {type(error).__name__}: {error}"))


if __name__ == "__main__":
    main()
