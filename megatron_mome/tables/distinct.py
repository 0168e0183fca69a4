"""Finds the distinct rows among those that are read. Results are 32 bits wide, as memory bounds the speed."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

# Marking rows in a list of all rows beats sorting them, up to this many rows in the list for each that is read.
_MOST_ROWS_PER_READ = 8


class Grouped(NamedTuple):
    """Reads by their row."""

    distinct: np.ndarray  # the rows, ascending
    places: np.ndarray  # each read's index into `distinct`
    order: np.ndarray  # the reads, stably sorted by row


def group_by_row(rows: np.ndarray) -> Grouped:
    """Sort reads of the rows [n]."""
    if _ascends(rows):  # as when one rank asks an owner
        in_place = np.arange(len(rows), dtype=np.int32)
        return Grouped(rows.astype(np.uint32, copy=False), in_place, in_place)

    # Position and row are the low and high half of one key: numpy's vectorised sort is several times faster than its
    # stable argsort, and than np.unique.
    keys = np.empty((len(rows), 2), "<u4")
    keys[:, 0] = np.arange(len(rows), dtype=np.uint32)
    keys[:, 1] = rows
    keys.view("<u8").sort(axis=0)
    order, ascending = keys[:, 0].astype(np.int32), np.ascontiguousarray(keys[:, 1])

    is_first = np.ones(len(rows), dtype=bool)
    np.not_equal(ascending[1:], ascending[:-1], out=is_first[1:])
    index = is_first.astype(np.int32)
    index[0] = 0
    places = np.empty_like(order)
    places[order.astype(np.intp)] = index.cumsum(out=index)  # numpy is slow with an index of another type
    return Grouped(ascending.compress(is_first), places, order)


def union_of(parts: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the distinct rows of all parts in ascending order, and where each part's rows lie among them."""
    lengths = [len(part) for part in parts]
    first = min((int(part.min()) for part in parts if len(part)), default=0)
    stop = max((int(part.max()) + 1 for part in parts if len(part)), default=0)
    if stop - first <= _MOST_ROWS_PER_READ * sum(lengths):
        return _union_by_marking(parts, range(first, stop))
    distinct, places, _ = group_by_row(np.concatenate(parts))
    return distinct, [places[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]


def _union_by_marking(parts: Sequence[np.ndarray], within: range) -> tuple[np.ndarray, list[np.ndarray]]:
    def from_start(part: np.ndarray) -> np.ndarray:
        return np.subtract(part, within.start, dtype=np.intp)

    is_read = np.zeros(len(within), dtype=bool)
    for part in parts:
        is_read[from_start(part)] = True
    place_of_row = is_read.astype(np.int32)
    place_of_row[:1] -= 1
    place_of_row.cumsum(out=place_of_row)
    distinct = np.flatnonzero(is_read).astype(np.uint32)
    distinct += within.start
    return distinct, [place_of_row.take(from_start(part)) for part in parts]


def _ascends(rows: np.ndarray) -> bool:
    return bool(np.all(rows[1:] > rows[:-1]))
