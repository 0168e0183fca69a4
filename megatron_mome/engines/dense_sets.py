"""Sorts a rank's dense weights into the sets that travel together. The engine and the planner both ask here."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from megatron_mome.engines.buckets import Buckets, DenseWeight
from megatron_mome.model.experts import RoutedExperts
from megatron_mome.model.layer import Declared
from megatron_mome.model.transformer import Piece


class DenseSet(NamedTuple):
    """What the weights of one buffer have in common."""

    trained: bool
    spread: bool  # experts, which only one rank of each expert group holds
    # Otherwise every rank updates all of them, as it does scales and biases: one all-reduce is then all that they need.
    sharded: bool
    vectors: bool
    # Both ends of a pipeline hold a tied embedding. In a set of its own, it has the same owners at each.
    tied: bool

    @property
    def leaves_early(self) -> bool:
        """Whether its gradients leave during the backward pass. Only one set of each process group may.

        A weight that one rank does not use holds back its set there, and two sets would then swap their turns.
        """
        return not self.vectors and not self.tied


def dense_sets(
    declared: Mapping[Piece, Mapping[str, Declared]], ranks: int, expert_ranks: int, zero: bool, frozen: bool
) -> dict[DenseSet, Buckets]:
    """Lay out the weights of a stage's pieces for the `ranks` that run the stage. `frozen` trains only the memory."""
    members: dict[DenseSet, list[DenseWeight]] = defaultdict(list)
    for piece, weights in declared.items():
        for name, (weight, in_memory) in weights.items():
            if weight.group in ("table", "fixed"):
                continue
            is_vector = len(weight.shape) < 2
            kind = DenseSet(
                trained=in_memory or not frozen,
                spread=expert_ranks > 1 and isinstance(weight, RoutedExperts),
                sharded=zero and not is_vector,
                vectors=is_vector,
                tied=name == "tied_embedding" and not (0 in piece.layers and piece.has_head),
            )
            # AdamW treats each element by itself, so the two largest weights need no single owner.
            by_rows = kind.sharded and weight.group in ("embedding", "head")
            members[kind].append(DenseWeight(name, weight.shape, 0 if is_vector else _use(name, piece), by_rows))
    return {kind: Buckets(each, ranks // expert_ranks if kind.spread else ranks) for kind, each in members.items()}


def use_of_block(layer: int) -> int:
    """Return a block's place in the forward pass. Even places are between blocks."""
    return 2 * layer + 1


def use_of_start(piece: Piece) -> int:
    return 2 * piece.layers.start


def use_of_head(piece: Piece) -> int:
    return 2 * piece.layers.stop


def _use(name: str, piece: Piece) -> int:
    """Return a weight's place in the forward pass. But for the head, those outside the blocks count as first."""
    if name.startswith("blocks."):
        return use_of_block(int(name.split(".")[1]))
    return use_of_head(piece) if name == "head" else use_of_start(piece)
