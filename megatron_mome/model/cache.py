"""What decoding keeps from one pass to the next.

All of it is stored like attention's keys, with an entry for each position, so that beams reorder and crop it alike.
After the blocks' own layers, a cache has one for the indexer's tokens, one for each read of the bank, one for each
state of each memory layer, one for the copy head's tokens, and two for the bank's citations and their tokens.
"""

from typing import Protocol

from torch import Tensor

from .config import ModelConfig


class Cache(Protocol):
    def update(self, keys: Tensor, values: Tensor, layer: int, /) -> tuple[Tensor, Tensor]:
        """Store new keys and values [batch, heads, seq, head_dim], and return all that are held."""


def keep(cache: Cache, new: Tensor, cache_layer: int) -> Tensor:
    """Store a tensor [batch, seq, channels], and return it for all the keys that the cache holds."""
    as_one_head = new[:, None]
    held, _ = cache.update(as_one_head, as_one_head[..., :1], cache_layer)
    return held[:, 0]


def keep_state(cache: Cache, config: ModelConfig, layer: int, name: str, new: Tensor) -> Tensor:
    """Do what `keep` does, for one of a memory layer's states."""
    return keep(cache, new, _first_state_layer(config) + _states(config).index((layer, name)))


def layer_of_tokens(config: ModelConfig) -> int:
    return config.layers


def layer_of_bank_read(config: ModelConfig, layer: int) -> int:
    return config.layers + 1 + config.bank_layers.index(layer)


def layer_of_copy_head(config: ModelConfig) -> int:
    return _first_state_layer(config) + len(_states(config))


def layers_of_citations(config: ModelConfig) -> range:
    first = layer_of_copy_head(config) + (1 if config.copy_window else 0)
    return range(first, first + (2 if config.bank_exact_match else 0))


def _first_state_layer(config: ModelConfig) -> int:
    return config.layers + 1 + len(config.bank_layers)


def _states(config: ModelConfig) -> list[tuple[int, str]]:
    return [(layer, name) for layer in config.memory_layers for name in config.memory_states]
