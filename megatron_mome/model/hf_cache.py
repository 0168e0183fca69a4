"""Lets transformers' caches hold what our memories keep beside attention's keys and values."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import DynamicLayer, StaticLayer

from .boundaries import Boundaries
from .hf_inputs import read_boundaries, read_static_boundaries


def capacity_of(cache: Any) -> int:
    """Return how many tokens a static cache can hold."""
    return max(layer.max_cache_len for layer in cache.layers)


class CacheInUse:
    """One pass's use of a cache. Layers past the blocks' own are added as the model asks for them.

    Every pass asks in the same order, which numbers them. So none stays empty, which transformers does not expect.
    """

    def __init__(self, cache: Any, blocks: int, tokens: Tensor, cache_position: Tensor | None) -> None:
        """`cache_position` is what transformers 4 gives with a static cache."""
        if not isinstance(cache, DynamicCache | StaticCache):
            raise ValueError(
                f"This model takes a DynamicCache or a StaticCache, not a {type(cache).__name__}: "
                "beside keys and values, its cache may hold token ids, which must stay exact."
            )
        self._cache: Any = cache
        self._blocks, self._next_layer = blocks, blocks
        self._cached = cache.get_seq_length()
        # Of a static cache: its length, and the places [seq] to which the new tokens go.
        self._capacity = 0
        self._places: Tensor | None = None
        if isinstance(cache, StaticCache):
            self._capacity = capacity_of(cache)
            new = torch.arange(tokens.shape[1], device=tokens.device)
            self._places = new + self._cached if cache_position is None else cache_position
        self._reach(blocks - 1)
        # A config with sliding windows gets layers that forget. Our windows are masks over all keys.
        for index, slides in enumerate(cache.is_sliding):
            if slides:
                self._cache.layers[index] = self._new_layer()

    def boundaries(self, tokens: Tensor, attention_mask: Tensor | None) -> Boundaries:
        """Describe the new tokens [batch, seq] among all that the cache will hold."""
        if self._places is None:
            return read_boundaries(tokens, attention_mask, cached=self._cached)
        return read_static_boundaries(tokens, self._places, self._capacity, attention_mask)

    def update(self, keys: Tensor, values: Tensor, layer: int, /) -> tuple[Tensor, Tensor]:
        """Do what `cache.Cache.update` promises."""
        if layer >= self._blocks:
            layer = self._next_layer
            self._next_layer += 1
            self._reach(layer)
        if self._places is None:
            if self._cache.get_seq_length(layer) != self._cached:
                raise ValueError(
                    "This cache lacks what the model keeps of earlier tokens, such as their ids. "
                    "Only the model itself can fill it, so prefix tuning cannot work; use LoRA."
                )
            return self._cache.update(keys, values, layer)
        where = {"cache_position": self._places}
        if keys.shape == values.shape:
            return self._cache.update(keys, values, layer, where)
        # In transformers 4, a static layer's keys and values have one shape.
        both = torch.cat([keys, values], dim=-1)
        held, _ = self._cache.update(both, both, layer, where)
        return held.split([keys.shape[-1], values.shape[-1]], dim=-1)

    def _reach(self, layer: int) -> None:
        while len(self._cache.layers) <= layer:
            self._cache.layers.append(self._new_layer())

    def _new_layer(self) -> Any:
        return DynamicLayer() if self._places is None else StaticLayer(self._capacity)
