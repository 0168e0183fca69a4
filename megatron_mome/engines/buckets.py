"""Where dense weights lie in the flat buffer that ranks exchange, and which rank updates each.

A ring is the fastest way across nodes, and it gives every rank an equal *slot* of a bucket. Muon needs whole matrices,
so each matrix also has an *owner*. Owners' matrices lie in rank order, so that most of a small group's are in their own
slots. The rest is handed over between slots and owners.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

_ALIGNMENT = 128  # elements; kernels want each weight's address aligned
# More buckets would hide more of the exchange, but each collective pays the latency of the whole ring.
_BUCKETS = 8


class DenseWeight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    use: int  # its place in the forward pass; the weights of a block share one
    by_rows: bool  # whether each rank owns some of its rows

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Bucket(NamedTuple):
    """What one collective carries."""

    place: slice  # in the buffer; the number of ranks divides its length
    weights: list[DenseWeight]


class Handover(NamedTuple):
    """A part of one rank's matrix that lies in another rank's slot."""

    place: slice
    holder: int
    owner: int


class Buckets:
    """The layout of some weights that `ranks` ranks all hold. It is the same on each, and needs no running job."""

    def __init__(self, weights: Iterable[DenseWeight], ranks: int) -> None:
        self.ranks = ranks
        self.weights = {weight.name: weight for weight in weights}
        self.in_order: list[Bucket] = []  # as the forward pass needs them
        self.places: dict[str, slice] = {}
        self.handovers: list[Handover] = []
        self.size = 0

        whole = _fill_buckets([weight for weight in self.weights.values() if not weight.by_rows])
        self.owners = deal(_order_of_dealing(whole, ranks), ranks)
        split = [[weight] for weight in self.weights.values() if weight.by_rows]
        for members in sorted(whole + split, key=lambda members: members[0].use):
            self.in_order.append(self._add_split(members[0]) if members[0].by_rows else self._add_whole(members))

    def owned_rows(self, name: str, rank: int) -> range:
        """Return the rows of a weight that a rank updates, which may be none."""
        rows = range(self.weights[name].shape[0])
        if not self.weights[name].by_rows:
            return rows if self.owners[name] == rank else rows[:0]
        each = math.ceil(len(rows) / self.ranks)
        return rows[rank * each : (rank + 1) * each]

    def _add_split(self, weight: DenseWeight) -> Bucket:
        """Append a bucket of one weight, in which a rank's slot is its rows."""
        rows, start = weight.shape[0], self.size
        length = _round_up(rows, self.ranks) * weight.size // rows
        self.places[weight.name] = slice(start, start + weight.size)
        self.size += _round_up(length, _ALIGNMENT)
        return Bucket(slice(start, start + length), [weight])

    def _add_whole(self, weights: list[DenseWeight]) -> Bucket:
        """Append a bucket of whole weights, and note which parts are outside their owners' slots."""
        start = end = self.size
        for weight in sorted(weights, key=lambda weight: self.owners[weight.name]):
            self.places[weight.name] = slice(end, end + weight.size)
            end += _round_up(weight.size, _ALIGNMENT)
        self.size += _round_up(end - start, _ALIGNMENT * self.ranks)

        slot = (self.size - start) // self.ranks
        for weight in weights:
            place, owner = self.places[weight.name], self.owners[weight.name]
            for holder in range((place.start - start) // slot, math.ceil((place.stop - start) / slot)):
                first = start + holder * slot
                if holder != owner:
                    in_slot = slice(max(place.start, first), min(place.stop, first + slot))
                    self.handovers.append(Handover(in_slot, holder, owner))
        return Bucket(slice(start, self.size), weights)


def deal(sizes: Mapping[str, int], ranks: int) -> dict[str, int]:
    """Give whole weights to ranks in the order of `sizes`, each to the rank that has least. Return their owners."""
    held, owners = [0] * ranks, {}
    for name, size in sizes.items():
        owners[name] = held.index(min(held))
        held[owners[name]] += size
    return owners


def deal_largest_first(sizes: Mapping[str, int], ranks: int) -> dict[str, int]:
    """Return the owners of weights that lie in no buckets, as under DeepSpeed."""
    return deal(dict(sorted(sizes.items(), key=lambda item: -item[1])), ranks)


def _fill_buckets(weights: list[DenseWeight]) -> list[list[DenseWeight]]:
    """Group whole blocks. The first is alone, because no compute can hide its bucket."""
    enough = sum(weight.size for weight in weights) / _BUCKETS
    buckets: list[list[DenseWeight]] = []
    for _, block in groupby(sorted(weights, key=lambda weight: weight.use), key=lambda weight: weight.use):
        if len(buckets) < 2 or sum(weight.size for weight in buckets[-1]) >= enough:
            buckets.append([])
        buckets[-1].extend(block)
    return buckets


def _order_of_dealing(buckets: Sequence[list[DenseWeight]], ranks: int) -> dict[str, int]:
    """Return the sizes of the weights, in an order that evens out the ranks' totals and keeps handovers small.

    Weights that overflow a slot go first, from the largest down. The others go bucket by bucket, to even out each.
    """
    turns: dict[DenseWeight, tuple[int, int]] = {}
    for index, weights in enumerate(buckets):
        slot = sum(weight.size for weight in weights) / ranks
        turns |= {weight: (-1 if weight.size > slot else index, -weight.size) for weight in weights}
    return {weight.name: weight.size for weight in sorted(turns, key=turns.__getitem__)}


def _round_up(count: int, unit: int) -> int:
    return count + -count % unit
