"""The order in which training visits rows.

A run resumes from its step number alone, so this order is part of the data format and must never change. That is why
it uses hashes and integer arithmetic: numpy's generators may give other numbers in another release.
"""

import hashlib
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

WINDOW_SHARDS = 32
# About this many rows of a window's order are sorted at a time. It does not change the order.
_BAND_ROWS = 2**15


class ShardedRows(Protocol):
    """What an order needs of a split."""

    shard_starts: np.ndarray  # the first row of each shard, and then the number of rows

    def prefetch(self, shards: Iterable[int]) -> None: ...


class _Band(NamedTuple):
    """A stretch of the order."""

    first_sample: int
    rows: np.ndarray


class SampleOrder:
    """An endless stream of row indices. Each epoch shuffles the shards, then the rows within windows of shards."""

    def __init__(self, split: ShardedRows, seed: int) -> None:
        self._prefetch = split.prefetch
        self._announced: tuple[int, int] | None = None
        self._shard_starts = split.shard_starts
        self._epoch_rows = int(split.shard_starts[-1])
        self._seed = seed
        self._windows = lru_cache(2)(self._plan_windows)
        self._band = _Band(0, np.empty(0, np.int64))
        self._window = 0, 0  # the band's epoch, and its window in that

    def rows(self, start: int, stop: int) -> np.ndarray:
        """Return the row indices of samples start to stop - 1, as int64. The split is told which shards come next."""
        pieces = []
        while start < stop:
            if not 0 <= start - self._band.first_sample < len(self._band.rows):
                self._move_to(start)
            pieces.append(self._band.rows[start - self._band.first_sample : stop - self._band.first_sample])
            start += len(pieces[-1])
        if pieces and self._window != self._announced:
            self._announce(*self._window)
        return np.concatenate(pieces) if pieces else np.empty(0, np.int64)

    def _move_to(self, sample: int) -> None:
        epoch, position = divmod(sample, self._epoch_rows)
        _, window_starts = self._windows(epoch)
        window = int(np.searchsorted(window_starts, position, side="right")) - 1
        in_window = position - int(window_starts[window])
        first, rows = self._band_of_window(epoch, window, in_window)
        self._window, self._band = (epoch, window), _Band(sample - in_window + first, rows)

    def _announce(self, epoch: int, window: int) -> None:
        """Tell the split the shards of this window and of the next."""
        self._announced = epoch, window
        windows, _ = self._windows(epoch)
        if window + 1 < len(windows):
            following = windows[window + 1]
        else:
            next_windows, _ = self._windows(epoch + 1)
            following = next_windows[0]
        self._prefetch([*windows[window].tolist(), *following.tolist()])

    def _plan_windows(self, epoch: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the shards of each window, and the position in the epoch at which each window starts."""
        shard_rows = np.diff(self._shard_starts)
        shards = np.argsort(_sort_keys(len(shard_rows), f"{self._seed} {epoch}"))
        count = window_count(len(shards))
        windows = [shards[window::count] for window in range(count)]
        return windows, np.cumsum([0, *(shard_rows[window].sum() for window in windows)])

    def _band_of_window(self, epoch: int, window: int, position: int) -> tuple[int, np.ndarray]:
        """Return where the band around a position of a window starts, and its rows in the order in which they are read.

        A band holds the rows whose keys lie in one range, so the others need not be sorted or kept.
        """
        shards = self._windows(epoch)[0][window]
        starts_in_window = np.cumsum([0, *np.diff(self._shard_starts)[shards]])
        keys = _sort_keys(starts_in_window[-1], f"{self._seed} {epoch} {window}")
        band_bits = max(1, (len(keys) // _BAND_ROWS).bit_length())
        bands = (keys >> np.uint64(64 - band_bits)).view(np.int64)
        band_starts = np.cumsum([0, *np.bincount(bands)])
        band = np.searchsorted(band_starts, position, side="right") - 1

        members = np.flatnonzero(bands == band)
        in_shard = np.searchsorted(starts_in_window, members, side="right") - 1
        rows = self._shard_starts[shards[in_shard]] + members - starts_in_window[in_shard]
        return int(band_starts[band]), rows[np.argsort(keys[members])]


def window_count(shards: int) -> int:
    return -(-shards // WINDOW_SHARDS)


def _sort_keys(size: int, name: str) -> np.ndarray:
    """Return outputs of SplitMix64, by which to shuffle. They never tie, so any sorting algorithm gives one order."""
    keys = np.arange(size, dtype=np.uint64)
    keys *= np.uint64(0x9E3779B97F4A7C15)
    keys += np.uint64(int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little"))
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    keys ^= keys >> np.uint64(31)
    return keys
