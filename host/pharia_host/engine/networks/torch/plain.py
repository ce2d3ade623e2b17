"""Any causal model as transformers runs it: one sequence at a time, each with its own cache."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ....caller import Caller
from ...device import Device, upload
from ...jobs import ModelInfo
from ...pages import PAGE
from ...scheduler import Budget, S, Sequence, TokenChunk
from ..network import Outputs
from .decoder import Pretrained
from .probe import probe_texts, same

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class Pass:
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


class Plain:
    def __init__(self, model: Pretrained, info: ModelInfo, device: Device, reason: str) -> None:
        self.info = replace(info, reuses_prefixes=False)
        self._pass = Pass(model)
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
        if start and "position_ids" in self._pass.parameters:
            arguments["position_ids"] = upload([range(start, end)], device)
        hidden, logits, cache = self._pass(tokens, wanted, use_cache=self._caches, **arguments)
        sequence.state = cache if self._caches and cache else None
        return hidden[-states:], logits

    def _cache_works(self) -> bool:
        """If it does not, each step computes the whole sequence again."""
        tokens = probe_texts(self.info.vocab_size)[0]
        sequence, size = Sequence(tokens, Caller(), 0, logits=False), len(tokens)
        expected, _, _ = self._pass(upload(tokens, self._device.place), None, use_cache=False)
        try:
            self.forward([TokenChunk(sequence, 0, size // 2, 0)])
            found, _ = self.forward([TokenChunk(sequence, size // 2, size, 0)])
        except Exception:
            return False
        return sequence.state is not None and same(found, expected[size // 2 :])

    def describe(self) -> str:
        cache = "" if self._caches else " and with no cache"
        return f"one sequence at a time{cache} on {self.info.device}, because {self._reason}"
