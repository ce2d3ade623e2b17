"""A language model on transformers' own modules.

Most run on the paged cache, through a registered attention function. The others run as
transformers runs them: one sequence at a time, each with a cache of its own.
"""

import inspect
from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from ....caller import Caller
from ...device import Device, upload
from ...jobs import ModelInfo
from ...pages import PAGE
from ...scheduler import Budget, S, Sequence, TokenChunk
from ..network import Network, Outputs, Pretrained
from .attention import AttentionLayer
from .hybrid import HybridNetwork, Mixers, states_in
from .lora import Lora
from .paged import PROBE_TEXTS, PagedNetwork, interleaved, probe_texts, same
from .weights import pack_linears

Attend = Callable[[int, Tensor, Tensor, AttentionLayer], Tensor]
"""See `attention.Attention`."""

# What an attention function may be given without that changing its result.
_HARMLESS = {"position_ids", "cache_position", "use_cache", "dropout", "is_causal", "return_dict"}

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")

_PLAIN_LAYERS = {"full_attention", "sliding_attention", "mlp", "moe"}


def language_network(model: Pretrained, info: ModelInfo, device: Device) -> Network:
    """There is no list of the architectures that pages suit. Instead, two sequences go through the
    pages in interleaved chunks, and must come out as from the model's own forward pass."""
    if not model._can_set_attn_implementation():
        return UnbatchedNetwork(model, info, device, "its attention cannot be replaced")
    native = model.config._attn_implementation
    try:
        return _on_pages(model, info, device)
    except Exception as error:  # The probe runs the model's own code, which may raise anything.
        reason = str(error)
    model.set_attn_implementation(native)
    return UnbatchedNetwork(model, info, device, reason)


def _on_pages(model: Pretrained, info: ModelInfo, device: Device) -> PagedNetwork:
    texts = probe_texts(info.vocab_size)
    passes = [ModelCall(model)(upload(t, device.place), None, use_cache=True) for t in texts]
    expected = torch.stack([hidden for hidden, _, _ in passes])
    model.set_attn_implementation("paged_pharia")
    network = _probe_network(model, next(iter(passes[0][2].values()), None), info, device)

    def agrees() -> bool:
        return same(interleaved(network.forward, texts), expected)

    if not agrees():
        raise ValueError("it computes differently in a packed batch")
    pack_linears(model, device, agrees)
    return network


def _probe_network(
    model: Pretrained, cache: Pretrained, info: ModelInfo, device: Device
) -> PagedNetwork:
    """It has just the room for the probe. `cache` is what one of the model's own passes left."""
    recurrent = {index for index, _, _ in states_in(cache)}
    if getattr(model, "_is_stateful", False) and not recurrent:
        raise ValueError("it keeps a state of an unknown kind")
    decoder = ModuleDecoder(model, info, device, recurrent)
    if recurrent:
        hybrid = HybridNetwork(decoder, Mixers(model, cache, device), info, device)
        hybrid.divide(PROBE_TEXTS * hybrid.page_size, PROBE_TEXTS, 0)
        return hybrid
    network = PagedNetwork(decoder, info, device)
    network.allocate(PROBE_TEXTS * network.page_size)
    return network


def _attention(
    module: Pretrained,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if attend is None:
        raise ValueError("its layers pass no arguments on to their attention")
    unknown = [
        name
        for name, given in others.items()
        if given is not None and given is not False and name not in _HARMLESS
    ]
    if unknown or attention_mask is not None or key.shape != value.shape:
        raise ValueError(f"its attention uses {', '.join(unknown) or 'a form of its own'}")
    _, heads, tokens, width = query.shape
    entries = torch.cat([key[0].transpose(0, 1), value[0].transpose(0, 1)], 1)
    scale = width**-0.5 if scaling is None else scaling
    layer = AttentionLayer(heads, key.shape[1], width, scale, sliding_window, softcap, s_aux)
    mixed = attend(module.layer_idx, query[0].transpose(0, 1), entries, layer)
    return mixed.view(1, tokens, heads, width), None


AttentionInterface.register("paged_pharia", _attention)


class ModuleDecoder:
    """Learns the shapes of the model's attention layers by running one token through them."""

    name = "transformers' modules on pages"

    def __init__(
        self, model: Pretrained, info: ModelInfo, device: Device, recurrent: Container[int]
    ) -> None:
        self._call = ModelCall(model)
        self.lora = Lora(device)
        self.lora.watch(model)
        self.layers: list[AttentionLayer] = []
        self.sources: list[int] = []
        self._numbers: dict[int, int] = {}
        windows = _windows(model.config.get_text_config(), recurrent)
        made: dict[int, Tensor] = {}

        def observe(index: int, queries: Tensor, entries: Tensor, layer: AttentionLayer) -> Tensor:
            if index in self._numbers:
                raise ValueError("its layers do not attend once each")
            context = info.context_length
            if min(layer.window or context, context) != min(windows[index] or context, context):
                raise ValueError("its sliding window is known only to its mask")
            made[index], self._numbers[index] = entries, len(self.layers)
            self.layers.append(layer)
            # Gemma 4's later layers attend to the keys of earlier ones.
            self.sources.append(next(i for i in made if i == index or made[i].equal(entries)))
            return queries.flatten(1)

        token = torch.ones(1, dtype=torch.int64, device=device.place)
        self._call(token, None, position_ids=token[None], use_cache=False, attend=observe)
        if not self.layers:
            raise ValueError("none of its layers attends")

    def __call__(
        self, tokens: Tensor, positions: Tensor, rows: Tensor | None, attention: Attend
    ) -> Outputs:
        def attend(index: int, queries: Tensor, entries: Tensor, layer: AttentionLayer) -> Tensor:
            return attention(self._numbers[index], queries, entries, layer)

        hidden, logits, _ = self._call(
            tokens, rows, position_ids=positions[None], use_cache=False, attend=attend
        )
        return hidden, logits


def _windows(config: Pretrained, recurrent: Container[int]) -> list[int | None]:
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if others := {kind for i, kind in enumerate(kinds) if i not in recurrent} - _PLAIN_LAYERS:
        raise ValueError(f"it has {', '.join(sorted(others))} layers")
    if "longrope" in str(getattr(config, "rope_parameters", "")):
        raise ValueError("its rotation depends on the longest sequence in the batch")
    return [window if "sliding" in kind else None for kind in kinds]


class ModelCall:
    """One call of a model, which gives hidden states, logits and its cache, whatever its name."""

    def __init__(self, model: Pretrained) -> None:
        self._model = model
        self._head = model.get_output_embeddings()
        self.parameters = inspect.signature(model.forward).parameters

    def __call__(
        self, tokens: Tensor, rows: Tensor | None, **arguments: Any
    ) -> tuple[Tensor, Tensor | None, dict[str, Any]]:
        seen: list[Tensor] = []

        def select(_: object, inputs: tuple[Tensor]) -> Tensor:
            """The head gets only the wanted rows, and the model still caps or scales its logits."""
            seen.append(inputs[0][0])
            return inputs[0][:, -1:] if rows is None else inputs[0].index_select(1, rows)

        if self._head is None:
            outputs = self._model(input_ids=tokens[None], **arguments)
            hidden, logits = outputs.last_hidden_state[0], None
        else:
            with self._head.register_forward_pre_hook(select):
                outputs = self._model(input_ids=tokens[None], **arguments)
            hidden, logits = seen[0], None if rows is None else outputs.logits[0]
        names = [name for name in CACHE_NAMES if name in self.parameters and name in outputs]
        return hidden, logits, {name: outputs[name] for name in names[:1]}


class UnbatchedNetwork:
    """Computes one sequence at a time. `reason` says why the model is not on pages."""

    def __init__(self, model: Pretrained, info: ModelInfo, device: Device, reason: str) -> None:
        self.info = replace(info, reuses_prefixes=False)
        self._call = ModelCall(model)
        self._device = device
        self._reason = reason
        config = model.config.get_text_config()
        # An estimate, as the model keeps its cache to itself.
        heads = getattr(config, "num_attention_heads", 1)
        shared = (getattr(config, "num_key_value_heads", None) or heads) / heads
        numbers = 2 * config.num_hidden_layers * config.hidden_size * shared
        self._page_size = int(PAGE * numbers * device.dtype.itemsize)
        self._caches = True
        self._caches = self._cache_works()

    def allocate(self, cache_size: int) -> Budget:
        device = self._device
        pages = cache_size // self._page_size
        return Budget(device.batch_size, device.step_tokens, pages, paged=False, chunked=False)

    def arrange(self, chunks: list[TokenChunk[S]]) -> list[TokenChunk[S]]:
        return chunks

    def forward(self, chunks: list[TokenChunk[S]]) -> Outputs:
        parts = []
        for chunk in chunks:
            sequence = chunk.sequence
            if sequence.state is None:
                parts.append(self._extend(sequence, 0, chunk.end, chunk.rows, chunk.size))
                continue
            # Not every recurrent layer can go on from its state by several tokens at once.
            for position in range(chunk.start, chunk.end):
                rows = int(position >= chunk.end - chunk.rows)
                parts.append(self._extend(sequence, position, position + 1, rows, 1))
        logits = [own for _, own in parts if own is not None]
        return torch.cat([hidden for hidden, _ in parts]), torch.cat(logits) if logits else None

    def _extend(self, sequence: Sequence, start: int, end: int, rows: int, states: int) -> Outputs:
        device = self._device.place
        tokens = upload(sequence.tokens[start:end], device)
        wanted = upload(range(len(tokens) - rows, len(tokens)), device) if rows else None
        arguments = dict(sequence.state) if isinstance(sequence.state, dict) else {}
        if start and "position_ids" in self._call.parameters:
            arguments["position_ids"] = upload([range(start, end)], device)
        hidden, logits, cache = self._call(tokens, wanted, use_cache=self._caches, **arguments)
        sequence.state = cache if self._caches and cache else None
        return hidden[-states:], logits

    def _cache_works(self) -> bool:
        """Whether the model's cache gives its own results. If not, each step starts over."""
        tokens = probe_texts(self.info.vocab_size)[0]
        sequence, size = Sequence(tokens, Caller(), 0, logits=False), len(tokens)
        expected, _, _ = self._call(upload(tokens, self._device.place), None, use_cache=False)
        try:
            self.forward([TokenChunk(sequence, 0, size // 2, 0)])
            found, _ = self.forward([TokenChunk(sequence, size // 2, size, 0)])
        except Exception:
            return False
        return sequence.state is not None and same(found, expected[size // 2 :])

    def describe(self) -> str:
        cache = "" if self._caches else " and with no cache"
        return f"one sequence at a time{cache} on {self.info.device}, because {self._reason}"
