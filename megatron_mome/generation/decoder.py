"""Runs a model over a growing sequence, each token once."""

from typing import Any, Protocol, cast

import torch
from torch import Tensor

from megatron_mome.model.attention import Attention
from megatron_mome.model.bank_window import WINDOW
from megatron_mome.model.boundaries import NOWHERE, Boundaries
from megatron_mome.model.memory_layer import Lookup
from megatron_mome.model.transformer import Transformer

_PREFILL_TOKENS = 512


class Feeds(Protocol):
    device: torch.device

    def feed(self, tokens: Tensor) -> Tensor:
        """Append tokens [n], and return the fp32 logits of the token after them, valid until the next call."""


class RingCache:
    """Keys and values in buffers of a fixed size, where new positions replace those that attention no longer sees."""

    def __init__(self, model: Transformer, capacity: int) -> None:
        self._held: dict[int, list[Tensor]] = {}
        self.positions = torch.full((capacity,), NOWHERE, device=model.device)
        self._places = self.positions[:0]

    def reserve(self, positions: Tensor) -> Boundaries:
        """Make room for the positions that the next forward pass stores, and describe the keys that it will see."""
        self._places = positions % len(self.positions)
        self.positions.index_copy_(0, self._places, positions)
        return Boundaries(
            queries=len(positions),
            keys=len(self.positions),
            device=positions.device,
            positions=self.positions[None],
            query_keys=self._places,
        )

    def update(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        if layer not in self._held:
            self._held[layer] = [
                new.new_zeros(*new.shape[:2], len(self.positions), new.shape[3]) for new in (keys, values)
            ]
        held_keys, held_values = self._held[layer]
        return held_keys.index_copy_(2, self._places, keys), held_values.index_copy_(2, self._places, values)


class Decoder:
    """Feeds one sequence of at most `length` tokens. On a GPU, single tokens replay a CUDA graph."""

    def __init__(self, model: Transformer, length: int) -> None:
        self.model, self.device = model, model.device
        for module in model.modules():
            if isinstance(module, Attention):
                module.join_in_place()
        config = model.config
        windows = [config.window(layer) or length for layer in range(config.layers)]
        reach = max(*windows, WINDOW, config.indexer.history, config.memory_reach, config.copy_reach)
        reach = max(reach, config.citation_reach)
        capacity = min(length, reach + _PREFILL_TOKENS)
        self._cache = RingCache(model, capacity + -capacity % 16)  # fused attention wants an aligned mask
        self._seen = torch.zeros(1, dtype=torch.int64, device=self.device)
        self._graph: torch.cuda.CUDAGraph | None = None
        # Grouped products wait for the host, except on recent cards in bf16. So does a search of the bank.
        self._can_replay = self.device.type == "cuda" and not model.config.experts and not model.config.bank
        # A graph cannot read tables on the host, so their rows are fetched before it and copied into its input.
        self._fetches_first = any(table.stays_on_host for table in model.tables().values())
        self._token: Tensor  # the graph's inputs and output
        self._lookups: dict[int, Lookup] | None = None
        self._logits: Tensor

    @torch.no_grad()
    def feed(self, tokens: Tensor) -> Tensor:
        if self._graph is not None and len(tokens) == 1:
            self._token.copy_(tokens)
            if self._lookups is not None:
                for layer, fetched in self._fetch(tokens).items():
                    cast(Tensor, self._lookups[layer].table).copy_(cast(Tensor, fetched.table))
            self._graph.replay()
            return self._logits
        for chunk in tokens.split(_PREFILL_TOKENS):
            logits = self._forward(chunk)
        if self._can_replay and len(tokens) == 1:
            # That call has compiled the kernels for one token, which capture cannot do. Capture runs nothing.
            self._token, self._graph = tokens.clone(), torch.cuda.CUDAGraph()
            self._lookups = self._fetch(tokens) if self._fetches_first else None
            with torch.cuda.graph(self._graph):
                self._logits = self._forward(self._token, self._lookups)
        return logits

    def _fetch(self, token: Tensor) -> dict[int, Lookup]:
        """Return the table rows that `token` [1] reads if it comes next. The next pass overwrites what this caches."""
        return self.model.lookups(token[None], self._cache.reserve(self._seen), self._cache)

    def _forward(self, tokens: Tensor, lookups: dict[int, Lookup] | None = None) -> Tensor:
        positions = self._seen + torch.arange(len(tokens), device=self.device)
        self._seen += len(tokens)
        boundaries = self._cache.reserve(positions)
        return (
            self.model(tokens[None], boundaries, cache=self._cache, positions=positions, lookups=lookups)
            .at(0, -1)
            .logits
        )


class TransformersDecoder:
    def __init__(self, model: Any) -> None:
        self.model, self.device = model, model.device
        self._cache: dict[str, Any] = {}

    @torch.no_grad()
    def feed(self, tokens: Tensor) -> Tensor:
        output = self.model(tokens[None], use_cache=True, **self._cache)
        # Its name differs between models and releases.
        self._cache = {key: value for key, value in output.items() if key != "logits"}
        return output.logits[0, -1].float()
