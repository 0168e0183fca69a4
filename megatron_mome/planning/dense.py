"""The dense weights of one pipeline stage, and the share of their state that its fullest rank owns."""

from functools import cache
from typing import NamedTuple

import torch

from megatron_mome.engines.dense_sets import dense_sets
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.layer import Declared
from megatron_mome.model.transformer import Piece, Transformer


class DenseSizes(NamedTuple):
    """The sizes of the dense weights on one rank, in parameters."""

    held: int
    trained: int
    trained_experts: int  # of `trained`, the routed experts that are spread over ranks
    owned: int
    moments: int  # the optimizer's numbers for the owned weights
    mean_owned: int  # as `owned` and `moments`, but of the stage's mean rank
    mean_moments: int

    def of_mean_rank(self) -> "DenseSizes":
        return self._replace(owned=self.mean_owned, moments=self.mean_moments)


@cache
def dense_sizes(config: ModelConfig, pieces: tuple[Piece, ...], owners: int, frozen: bool) -> DenseSizes:
    """Count the weights of a stage's pieces. ZeRO deals out those that `owners` ranks all hold among them."""
    by_piece = {piece: _declarations(config, piece) for piece in pieces}
    groups = {name: each.weight.group for declared in by_piece.values() for name, each in declared.items()}
    expert_ranks = config.experts // len(pieces[0].experts) if config.experts else 1
    sets = dense_sets(by_piece, max(owners, expert_ranks), expert_ranks, zero=owners > 1, frozen=frozen)

    owned, moments = [0] * owners, [0] * owners
    for kind, buckets in sets.items():
        for rank in range(owners):
            # Neighbours in an expert group hold different experts under one name, so each of them owns its own.
            replica = rank // expert_ranks if kind.spread else rank
            for name, weight in buckets.weights.items():
                rows = len(buckets.owned_rows(name, replica)) if kind.sharded else weight.shape[0]
                size = weight.size * rows // weight.shape[0]
                owned[rank] += size
                if kind.trained:
                    # Muon has one moment, and a variance for each row that is too small to count. AdamW has two.
                    moments[rank] += size * (1 if groups[name] == "matrix" else 2)

    sizes = {kind: sum(weight.size for weight in buckets.weights.values()) for kind, buckets in sets.items()}
    fullest = max(range(owners), key=lambda rank: owned[rank] + moments[rank])
    return DenseSizes(
        held=sum(sizes.values()),
        trained=sum(size for kind, size in sizes.items() if kind.trained),
        trained_experts=sum(size for kind, size in sizes.items() if kind.trained and kind.spread),
        owned=owned[fullest],
        moments=moments[fullest],
        mean_owned=sum(owned) // owners,
        mean_moments=sum(moments) // owners,
    )


@cache
def _declarations(config: ModelConfig, piece: Piece) -> dict[str, Declared]:
    """Return the declarations of a piece's dense parameters."""
    with torch.device("meta"):
        declared = Transformer(config, piece=piece).declarations()
    return {name: each for name, each in declared.items() if each.weight.group not in ("table", "fixed")}
