"""The dense weights of one pipeline stage: what its ranks hold, update and exchange."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from megatron_mome.engines.buckets import Buckets, DenseWeight, deal_largest_first
from megatron_mome.engines.dense_sets import DenseSet, dense_sets, use_of_block
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.layer import Declared
from megatron_mome.model.transformer import Piece, Transformer
from megatron_mome.optim.muon import MUON_ROUNDS


class Exchanged(NamedTuple):
    """One set of trained weights as the megatron engine sends it. Sizes are in parameters."""

    kind: DenseSet
    ranks: int
    first: list[int]  # the sizes of the buckets that the stage's first block waits for
    later: list[int]  # those of the other buckets
    handed_over: int  # between slots and owners, by all ranks together
    most_handed_over: int  # that one rank sends or receives


class DenseSizes(NamedTuple):
    """The sizes of the dense weights on one rank, in parameters."""

    held: int
    trained: int
    owned: int  # by the fullest rank
    moments: int  # the optimizer's numbers for the owned weights
    mean_owned: int  # as `owned` and `moments`, but of the stage's mean rank
    mean_moments: int
    update_flops: float  # of Muon, on the rank that has most to do
    exchanged: list[Exchanged]

    def of_mean_rank(self) -> "DenseSizes":
        return self._replace(owned=self.mean_owned, moments=self.mean_moments)


@cache
def dense_sizes(
    config: ModelConfig, pieces: tuple[Piece, ...], ranks: int, *, zero: bool, frozen: bool, deepspeed: bool
) -> DenseSizes:
    """Count the weights of a stage's pieces, on the `ranks` that run the stage. With `zero`, each has an owner."""
    by_piece = {piece: _declarations(config, piece) for piece in pieces}
    groups = {name: each.weight.group for declared in by_piece.values() for name, each in declared.items()}
    expert_ranks = config.experts // len(pieces[0].experts) if config.experts else 1
    sets = dense_sets(by_piece, ranks, expert_ranks, zero=zero, frozen=frozen)

    owned, moments, flops = np.zeros((3, ranks))  # each [ranks]
    for kind, buckets in sets.items():
        for weight, shares in _owned_shares(kind, buckets, deepspeed):
            if kind.spread:
                # Neighbours in an expert group hold different experts under one name, so each of them owns its own.
                shares = shares.repeat(expert_ranks)
            owned += shares * weight.size
            if kind.trained and groups[weight.name] == "matrix":
                # Muon has one moment, and a variance for each row that is too small to count.
                moments += shares * weight.size
                flops += shares * _muon_flops(weight.shape)
            elif kind.trained:
                moments += shares * 2 * weight.size

    sizes = {kind: sum(weight.size for weight in buckets.weights.values()) for kind, buckets in sets.items()}
    fullest = (owned + moments).argmax()
    first_use = use_of_block(pieces[0].layers.start)
    return DenseSizes(
        held=sum(sizes.values()),
        trained=sum(size for kind, size in sizes.items() if kind.trained),
        owned=round(owned[fullest]),
        moments=round(moments[fullest]),
        mean_owned=round(owned.mean()),
        mean_moments=round(moments.mean()),
        update_flops=float(flops.max()),
        exchanged=[_exchanged(kind, buckets, first_use) for kind, buckets in sets.items() if kind.trained],
    )


def _owned_shares(kind: DenseSet, buckets: Buckets, deepspeed: bool) -> Iterator[tuple[DenseWeight, np.ndarray]]:
    """Yield each weight of a set, with the share of it [ranks] that each rank updates."""
    ranks = np.arange(buckets.ranks)
    owners = buckets.owners
    if deepspeed:  # It deals out all matrices whole.
        owners = deal_largest_first({name: weight.size for name, weight in buckets.weights.items()}, buckets.ranks)
    for name, weight in buckets.weights.items():
        if not kind.sharded:
            yield weight, np.ones(buckets.ranks)
        elif name in owners:
            yield weight, (ranks == owners[name]).astype(float)
        else:
            rows = [len(buckets.owned_rows(name, rank)) for rank in range(buckets.ranks)]
            yield weight, np.array(rows) / weight.shape[0]


def _muon_flops(shape: tuple[int, ...]) -> int:
    """Return the FLOPs that make a matrix, or a stack of them, orthogonal."""
    short, long = sorted(shape[-2:])
    # A round makes the Gram matrix [short, short], squares it, and multiplies the matrix by the result.
    return math.prod(shape[:-2]) * MUON_ROUNDS * 2 * short**2 * (long + short + long)


def _exchanged(kind: DenseSet, buckets: Buckets, first_use: int) -> Exchanged:
    first: list[int] = []
    later: list[int] = []
    for bucket in buckets.in_order:
        sizes = first if bucket.weights[0].use <= first_use else later
        sizes.append(bucket.place.stop - bucket.place.start)

    of_holders: Counter[int] = Counter()
    of_owners: Counter[int] = Counter()
    for place, holder, owner in buckets.handovers if kind.sharded else []:
        of_holders[holder] += place.stop - place.start
        of_owners[owner] += place.stop - place.start
    most = max([*of_holders.values(), *of_owners.values()], default=0)
    return Exchanged(kind, buckets.ranks, first, later, handed_over=of_owners.total(), most_handed_over=most)


@cache
def _declarations(config: ModelConfig, piece: Piece) -> Mapping[str, Declared]:
    """Return the declarations of a piece's dense parameters."""
    with torch.device("meta"):
        declared = Transformer(config, piece=piece).declarations()
    return {name: each for name, each in declared.items() if each.weight.group not in ("table", "fixed")}
