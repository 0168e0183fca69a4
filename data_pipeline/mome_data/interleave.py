"""Which source of a mixture each sample comes from.

A run resumes from its step number alone, so this is part of the data format and must never change.

The sources are the leaves of a Huffman tree. Each fork deals the samples that reach it to its two sides as evenly as
whole numbers allow. So after any number of samples, each source is within 1.7 of its share, and mostly within 1.
"""

import heapq
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple


class _Fork(NamedTuple):
    left: "_Fork | str"
    right: "_Fork | str"
    # The left side's share.
    numerator: int
    denominator: int

    def divide(self, before: int, places: list[int]) -> tuple[int, list[int], list[int]]:
        """Return how many of the `before` earlier samples went left, and which of the next go left and right.

        At all times, the left side has had its share rounded to the nearest whole number.
        """
        one, share = 2 * self.denominator, 2 * self.numerator
        went_left, owed = divmod(before * share + self.denominator, one)
        left, right = [], []
        for place in places:
            owed += share
            if owed >= one:
                owed -= one
                left.append(place)
            else:
                right.append(place)
        return went_left, left, right


class Interleave:
    """Deals an endless stream of samples to named sources. The order in which they are listed has no effect."""

    def __init__(self, weights: Mapping[str, float]) -> None:
        # Names break ties between equal weights.
        heap: list[tuple[Fraction, str, _Fork | str]] = sorted(
            (share, name, name) for name, share in exact_shares(weights).items()
        )
        while len(heap) > 1:
            (lighter, name, left), (heavier, _, right) = heapq.heappop(heap), heapq.heappop(heap)
            fork = _Fork(left, right, *(lighter / (lighter + heavier)).as_integer_ratio())
            heapq.heappush(heap, (lighter + heavier, name, fork))
        self._root = heap[0][2]

    def deal(self, start: int, stop: int) -> dict[str, tuple[int, list[int]]]:
        """Deal the samples from `start` to `stop` - 1.

        Return for each source how many it had before, and the places among these samples that it gets.
        """
        dealt = {}
        unvisited = [(self._root, start, list(range(stop - start)))]
        while unvisited:
            node, before, places = unvisited.pop()
            if isinstance(node, str):
                dealt[node] = before, places
                continue
            left_before, left, right = node.divide(before, places)
            unvisited += [(node.left, left_before, left), (node.right, before - left_before, right)]
        return dealt

    def counts(self, samples: int) -> dict[str, int]:
        """Return how many of the first `samples` each source gets."""
        return {name: before for name, (before, _) in self.deal(samples, samples).items()}


def exact_shares(weights: Mapping[str, float]) -> dict[str, Fraction]:
    """Return the shares of those with a weight. Weights count as written, so 0.7 and 0.3 are the same as 7 and 3."""
    exact = {name: Fraction(str(weight)) for name, weight in weights.items() if weight}
    total = sum(exact.values())
    return {name: weight / total for name, weight in exact.items()}
