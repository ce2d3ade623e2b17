"""A network that also sees images.

Families differ in how an image enters: with positions of their own, with attention in both
directions, or at several layers. So a prompt goes through the model's own forward pass, up to the
end of its last image. The keys and values of that pass are copied into the pages, and from there on
the sequence is text like any other.
"""

from __future__ import annotations

import functools
import io
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import DynamicCache

from ....errors import InvalidRequest
from ...device import Device, upload
from ...scheduler import Budget, S, Sequence, TokenChunk
from ..network import ImagePlaceholder, Network, Outputs, Pretrained
from .modules import CACHE_NAMES, ModelCall
from .paged import PagedNetwork

log = logging.getLogger(__name__)

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_SIZES_KEPT = 256
_TRIAL_SIZE = (448, 64)


def with_vision(
    network: Network, model: Pretrained, native: dict[str, str], folder: Path, device: Device
) -> Network:
    """If the model's images are beyond us, it still writes text, and its `info` says why."""
    try:
        return VisionNetwork(network, model, native, Processor(folder, model.config), device)
    except Exception as error:  # A processor is a program, and may raise anything.
        cause = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
        if isinstance(error, ImportError) and "torchvision" in cause.lower():
            cause = "its processor needs the package torchvision; install it beside the host"
        refusal = f"its architecture '{model.config.model_type}' is served for text only ({cause})"
        log.warning("The model in %s sees no images: %s.", folder, refusal)
        network.info = replace(network.info, image_refusal=refusal)
        return network


def attention_of(model: Pretrained) -> dict[str, str]:
    """What each part of the model uses, in the form that `set_attn_implementation` takes."""
    config = model.config
    parts = {"": config} | {name: getattr(config, name, None) for name in config.sub_configs}
    return {name: part._attn_implementation for name, part in parts.items() if part is not None}


class VisionNetwork:
    def __init__(
        self,
        network: Network,
        model: Pretrained,
        native: dict[str, str],
        processor: Processor,
        device: Device,
    ) -> None:
        self._network, self._model, self._native = network, model, native
        self._processor, self._device = processor, device
        self.lora = network.lora if isinstance(network, PagedNetwork) else None
        self._call = ModelCall(model)
        self.image_token: int = model.config.image_token_id
        self.info = replace(network.info, image_marker=processor.marker)
        self.placeholder = functools.lru_cache(_SIZES_KEPT)(self._placeholder)
        self._inputs: dict[str, Any] = {}
        self._shifts: Tensor | None = None
        self._check()
        if hasattr(model.base_model, "get_rope_index"):
            # At a fixed address, so that a recorded graph reads each step's own.
            self._shifts = torch.zeros(
                self.info.context_length + 2 * device.step_tokens + 64 * device.batch_size,
                dtype=torch.int64,
                device=device.place,
            )
        model.register_forward_pre_hook(self._complete_arguments, with_kwargs=True)

    def allocate(self, cache_size: int) -> Budget:
        if self._shifts is not None:
            self._shifts.zero_()
        return self._network.allocate(cache_size)

    def arrange(self, chunks: list[TokenChunk[S]]) -> list[TokenChunk[S]]:
        return self._network.arrange(chunks)

    def describe(self) -> str:
        return f"{self._network.describe()}, with images"

    def forward(self, chunks: list[TokenChunk[S]]) -> Outputs:
        if not isinstance(self._network, PagedNetwork):
            parts = [self._forward_alone(chunk) for chunk in chunks]
            logits = [own for _, own in parts if own is not None]
            return torch.cat([states for states, _ in parts]), torch.cat(logits) if logits else None
        if chunks[0].start < chunks[0].sequence.images.end:
            (chunk,) = chunks
            return self._fill_pages(self._network, chunk), None
        self._shift([c.sequence.images.shift for c in chunks for _ in range(c.size)])
        return self._network.forward(chunks)

    def _forward_alone(self, chunk: TokenChunk[S]) -> Outputs:
        """On a network that leaves the cache to the model."""
        sequence = chunk.sequence
        self._shift([sequence.images.shift])
        if sequence.state is not None or not sequence.images.pngs:
            return self._network.forward([chunk])
        with self._with_images(sequence, chunk.end):
            return self._network.forward([chunk])

    def _fill_pages(self, network: PagedNetwork, chunk: TokenChunk[S]) -> Tensor:
        cache: Pretrained = DynamicCache(config=self._model.config)
        for layer in cache.layers:
            if getattr(layer, "is_sliding", False):
                layer.sliding_window = chunk.end + 1  # A later prompt may need all its pages.
        argument = next(name for name in CACHE_NAMES if name in self._call.parameters)
        tokens = upload(chunk.sequence.tokens[: chunk.end], self._device.place)
        paged = attention_of(self._model)
        self._model.set_attn_implementation(self._native)
        try:
            whole = replace(chunk, start=0)
            with self._with_images(chunk.sequence, chunk.end), network.lora.applied([whole]):
                hidden, _, _ = self._call(tokens, None, use_cache=True, **{argument: cache})
        finally:
            self._model.set_attn_implementation(paged)
        network.adopt(chunk, cache)
        return hidden[chunk.start :]

    @contextmanager
    def _with_images(self, sequence: Sequence, end: int) -> Iterator[None]:
        place, dtype = self._device.place, self._device.dtype
        inputs = self._processor.inputs(sequence.images.pngs, torch.tensor(sequence.tokens[:end]))
        self._inputs = {
            name: value.to(place, dtype if value.is_floating_point() else value.dtype)
            if isinstance(value, Tensor)
            else value
            for name, value in inputs.items()
        }
        try:
            yield
        finally:
            self._inputs = {}
            if self._shifts is not None:
                # The model would apply this sequence's shift to the next one.
                self._model.base_model.rope_deltas = None

    def _shift(self, shifts: list[int]) -> None:
        if self._shifts is not None:
            self._shifts[: len(shifts)] = upload(shifts, self._device.place)

    def _complete_arguments(
        self, model: object, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self._shifts is not None and (positions := named.get("position_ids")) is not None:
            named = named | {"position_ids": positions + self._shifts[: positions.shape[-1]]}
        return arguments, named | self._inputs

    def _placeholder(self, width: int, height: int) -> ImagePlaceholder:
        try:
            inputs = self._processor.blank(width, height)
        except ValueError as error:
            raise InvalidRequest(
                f"The model cannot take an image of {width:,} by {height:,} pixels: {error}"
            ) from None
        shift = 0
        if positions := getattr(self._model.base_model, "get_rope_index", None):
            shift = int(positions(**inputs)[1])
        return ImagePlaceholder(self._processor.text(inputs["input_ids"][0]), shift)

    def _check(self) -> None:
        inputs = self._processor.blank(*_TRIAL_SIZE)
        if any("cross_attention" in name for name in inputs):
            raise ValueError("every token attends to its images through further layers")
        if self.image_token not in inputs["input_ids"]:
            raise ValueError("its processor gives an image no tokens")


def has_processor(folder: Path) -> bool:
    return any((folder / name).is_file() for name in PROCESSOR_FILES)


class Processor:
    """A checkpoint's own processor, which turns images into tokens and tensors."""

    def __init__(self, folder: Path, config: Pretrained) -> None:
        self._inner = _load_processor(folder, config)
        marker = getattr(self._inner, "image_token", None)
        self.marker: str = getattr(marker, "content", marker) or ""
        if not self.marker:
            raise ValueError("its processor has no marker for an image")

    def text(self, tokens: Tensor) -> str:
        decode = self._inner.tokenizer.decode
        return str(decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def blank(self, width: int, height: int) -> dict[str, Any]:
        """The model's inputs for nothing but an image of this size."""
        return self._run([Image.new("RGB", (width, height))])

    def inputs(self, pngs: Iterable[bytes], tokens: Tensor) -> dict[str, Any]:
        """What the model needs besides `tokens`, in which the images are already spelled out."""
        inputs = self._run([Image.open(io.BytesIO(png), formats=["PNG"]) for png in pngs])
        own = inputs.pop("input_ids")
        for name in [name for name in inputs if name.endswith("token_type_ids")]:
            # A token's type follows from its id, and plain text has the type 0.
            kinds = inputs[name]
            inputs[name] = torch.zeros_like(tokens[None])
            for token in own[kinds != 0].unique():
                inputs[name][0, tokens == token] = kinds[own == token][0]
        return inputs

    def _run(self, images: list[Image.Image]) -> dict[str, Any]:
        inputs = self._inner(
            text=[self.marker * len(images)],
            images=[[image.convert("RGB") for image in images]],
            add_special_tokens=False,
            return_tensors="pt",
        )
        return {name: value for name, value in inputs.items() if name != "attention_mask"}


def _load_processor(folder: Path, config: Pretrained) -> Pretrained:
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

    if not has_processor(folder):
        raise ValueError(f"it has no {PROCESSOR_FILES[0]}")
    if type(config) not in PROCESSOR_MAPPING:
        raise ValueError("transformers has no processor for it")
    kind: Pretrained = PROCESSOR_MAPPING[type(config)]
    if "video_processor" in kind.get_attributes():
        kind = _without_video(kind)
    return kind.from_pretrained(folder, local_files_only=True, trust_remote_code=False)


def _without_video(kind: Pretrained) -> Pretrained:
    """That part is never used, and would need torchvision. So it is not loaded, and left `None`."""

    def check(self: object, name: str, part: object) -> object:
        return None if part is None else kind.check_argument_for_proper_class(self, name, part)

    def build(_: Any, /, parts: dict[str, Any], **options: Any) -> Pretrained:
        return lenient.from_dict(parts | {"video_processor": None}, **options)

    lenient: Pretrained = type(kind.__name__, (kind,), {"check_argument_for_proper_class": check})
    loaded = [name for name in kind.get_attributes() if name != "video_processor"]
    methods = {"get_attributes": classmethod(lambda _: loaded), "from_dict": classmethod(build)}
    return type(kind.__name__, (kind,), methods)
