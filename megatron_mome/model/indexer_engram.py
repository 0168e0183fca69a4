"""Engram's rows, by DeepSeek's hash of the last few tokens.

A *head* is a range of the table whose length is a prime. Each order of n-gram has several heads in each layer, and a
token reads one row of each. All heads lie end to end in one table: by layer, then by order.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache
from itertools import count, islice
from typing import TYPE_CHECKING, Any

from .indexer import GROUPS, NO_TOKEN, Indexer, IndexerInputs
from .parts import setting

if TYPE_CHECKING:
    from torch import Tensor

    from .config import ModelConfig

_LARGEST_INT64 = 2**63 - 1
_SEED_PER_LAYER = 10_007
_DEFAULT_ROWS_PER_TOKEN = 5  # of the vocabulary, in each head, as in DeepSeek's demo


class EngramIndexer(Indexer, name="engram"):
    shared = True
    by_layer = True

    orders: int = setting(
        3, "The longest n-gram: rows are found by the last 2 tokens, the last 3, and so on", least=2, most=8
    )
    hash_heads: int = setting(
        8, "Rows that a token reads for each length of n-gram, each by another hash", least=1, most=64
    )
    rows_per_head: int = setting(0, "Rows for each hash, rounded up to a prime; 0 is 5 x the vocabulary", most=2**32)
    canonical: bool = setting(True, "Hash tokens alike that differ only in case, accents or white space")

    @property
    def history(self) -> int:
        return self.orders - 1

    @property
    def rows_per_token(self) -> int:
        return (self.orders - 1) * self.hash_heads

    def head_sizes(self, config: ModelConfig) -> list[list[int]]:
        """Return the rows of each head in each memory layer. They are consecutive primes, so no two are equal."""
        least = self.rows_per_head or _DEFAULT_ROWS_PER_TOKEN * config.vocab_size
        heads = self.rows_per_token
        primes = _primes_from(least, len(config.memory_layers) * heads)
        return [list(primes[first : first + heads]) for first in range(0, len(primes), heads)]

    def table_rows(self, config: ModelConfig) -> int:
        return sum(map(sum, self.head_sizes(config)))

    def constant_shapes(self, config: ModelConfig) -> dict[str, tuple[int, ...]]:
        layers = len(config.memory_layers)
        shapes = {"multipliers": (layers, self.orders), "head_sizes": (layers, self.rows_per_token), "filler": (1,)}
        return shapes | {GROUPS: (config.vocab_size,)} if self.canonical else shapes

    def make_constants(self, config: ModelConfig, inputs: IndexerInputs) -> dict[str, list[Any]]:
        ids = inputs.canonical_ids() if self.canonical else list(range(config.vocab_size))
        # Multipliers are odd, and so small that no product with an id overflows.
        bound = max(1, _LARGEST_INT64 // (max(ids) + 1) // 2)
        draws = [inputs.draw(_SEED_PER_LAYER * layer, bound, self.orders) for layer in config.memory_layers]
        constants: dict[str, list[Any]] = {
            "multipliers": [[2 * number + 1 for number in numbers] for numbers in draws],
            "head_sizes": self.head_sizes(config),
            # DeepSeek fills a short window with its padding token. Our tokenizers have none.
            "filler": [ids[inputs.start_id]],
        }
        return constants | {GROUPS: ids} if self.canonical else constants

    def layer_rows(
        self, config: ModelConfig, layer: int, constants: Mapping[str, Tensor], tokens: Tensor, *earlier: Tensor
    ) -> Tensor:
        index = config.memory_layers.index(layer)
        multipliers = constants["multipliers"][index]
        # Both are [layers, orders - 1, hash_heads].
        sizes = constants["head_sizes"].unflatten(1, (-1, self.hash_heads))
        first_rows = sizes.flatten().cumsum(0).view_as(sizes) - sizes

        # Each order's hash is that of the order before, with one more token mixed in.
        hashes = tokens.new_empty(*tokens.shape, len(earlier), 1)
        mixed = tokens * multipliers[0]
        for back, ids in enumerate(earlier, start=1):
            mixed = mixed ^ (ids.where(ids != NO_TOKEN, constants["filler"]) * multipliers[back])
            hashes[..., back - 1, 0] = mixed
        return (hashes % sizes[index]).add_(first_rows[index]).flatten(-2)


@cache
def _primes_from(least: int, wanted: int) -> tuple[int, ...]:
    return tuple(islice(filter(_is_prime, count(max(least, 2))), wanted))


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
