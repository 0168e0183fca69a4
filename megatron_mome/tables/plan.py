"""Which rows a step reads and who owns them. Rows follow from tokens alone, so this runs on the host, a step ahead."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from megatron_mome.backend import Backend
from megatron_mome.model.rows import Layers
from megatron_mome.parallel.world import World, share

# The pipeline stages that read a table.
Readers = tuple[int, ...]


class TableLayout(Protocol):
    """What a table needs to know of a `Layout`."""

    table_group: World
    table_replicas: World
    stage: int

    def table_group_stages(self) -> list[int]: ...


class MicroRows(NamedTuple):
    """The rows that one micro-batch reads in a layer. A token that reads several rows counts as that many tokens."""

    distinct: Tensor  # each as an index into the working set, ascending
    of_token: Tensor  # each token's index into `distinct`
    order: Tensor  # the tokens, stably sorted by row


class Segments(NamedTuple):
    """Which of the asked rows are each touched row: those at order[starts[i] : starts[i + 1]], in rank order."""

    order: Tensor
    starts: Tensor


@dataclass(frozen=True)
class Route:
    """How a table's rows travel within its group in one step."""

    wanted_counts: list[int]  # rows of this rank's working set, by owner
    asked: Tensor  # rows of this rank's shard that ranks want, rank after rank
    asked_counts: list[int]
    touched: Tensor  # the rows of this shard that get a gradient in any copy of the table, ascending
    touched_on_host: np.ndarray
    asked_to_touched: Tensor
    segments: Segments | None  # None without process groups, where no gradient travels


@dataclass(frozen=True)
class RowPlan:
    """Layers with tables of their own map tokens to rows alike, so tables that the same stages read share a route."""

    micro_batches: dict[Layers, list[MicroRows]]  # for the memory layers of this rank's stage
    routes: dict[Readers, Route]
    wanted: np.ndarray  # the table's row at each place of the working set


def plan_rows(
    rows: Mapping[Layers, np.ndarray],
    table_rows: int,
    readers: Sequence[Readers],
    layout: TableLayout,
    backend: Backend,
) -> RowPlan:
    """Plan the rows [micro-batches, tokens] that this rank reads in its layers. Every rank must call it."""
    group, replicas, upload = layout.table_group, layout.table_replicas, backend.upload

    # The working set has each row once, whichever layers and micro-batches read it.
    grouped = {layers: [_group_by_row(micro_batch) for micro_batch in each] for layers, each in rows.items()}
    wanted, places = union_of([part.distinct for parts in grouped.values() for part in parts])
    places_of_next = iter(places)
    micro_batches = {
        layers: [
            MicroRows(upload(next(places_of_next).astype(np.int64)), upload(part.of_token), upload(part.order))
            for part in parts
        ]
        for layers, parts in grouped.items()
    }

    # Tell each owner which of its rows are wanted.
    wanted_counts = _counts_by_owner(wanted, table_rows, group.size)
    owned = share(table_rows, group.rank, group.size)
    asked_of_any, asked_counts = _exchange(group, wanted, wanted_counts)
    asked_of_any = asked_of_any - np.uint32(owned.start)

    def route(stages: Readers) -> Route:
        reads = np.isin(layout.table_group_stages(), stages)  # for each rank
        asked = asked_of_any if reads.all() else asked_of_any[reads.repeat(asked_counts)]
        touched, places, order = _group_by_row(asked)
        if replicas.distributed:
            touched_here, touched = touched, _union_over_ranks(replicas, touched, len(owned))
            places = np.searchsorted(touched, touched_here)[places]
        segments = None
        if group.distributed or replicas.distributed:
            lengths = np.bincount(places, minlength=len(touched))
            segments = Segments(upload(order), upload(np.append(0, lengths).cumsum(dtype=np.int32)))
        touched = touched.astype(np.int64)
        return Route(
            wanted_counts=(wanted_counts * (layout.stage in stages)).tolist(),
            asked=upload(asked.astype(np.int64)),
            asked_counts=(reads * asked_counts).tolist(),
            touched=upload(touched),
            touched_on_host=touched,
            asked_to_touched=upload(places),
            segments=segments,
        )

    return RowPlan(micro_batches, {stages: route(stages) for stages in dict.fromkeys(readers)}, wanted)


def _counts_by_owner(ascending: np.ndarray, table_rows: int, ranks: int) -> np.ndarray:
    starts = np.array([share(table_rows, rank, ranks).start for rank in range(ranks)], np.uint32)
    return np.diff(np.searchsorted(ascending, starts), append=len(ascending))


def _exchange(world: World, rows: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Send each rank its run of `rows`. Return the runs that arrive, in rank order, and their lengths."""
    received, received_counts = world.exchange_ids(rows.view(np.int32), counts.tolist())
    return received.view(np.uint32), received_counts


def _union_over_ranks(world: World, ascending: np.ndarray, table_rows: int) -> np.ndarray:
    """Return the rows that any rank has. Each rank joins those of one range, and then sends them to all."""
    in_my_range, _ = _exchange(world, ascending, _counts_by_owner(ascending, table_rows, world.size))
    mine = _group_by_row(in_my_range).distinct
    union, _ = _exchange(world, np.tile(mine, world.size), np.full(world.size, len(mine)))
    return union


class _Grouped(NamedTuple):
    """Tokens by their row. All is 32 bits wide, since planning is bound by the host's memory."""

    distinct: np.ndarray  # the rows, ascending
    of_token: np.ndarray  # each token's index into `distinct`
    order: np.ndarray  # the tokens, stably sorted by row


def _group_by_row(rows: np.ndarray) -> _Grouped:
    if np.all(rows[1:] > rows[:-1]):  # as when one rank asks, or one set is joined
        in_place = np.arange(len(rows), dtype=np.int32)
        return _Grouped(rows.astype(np.uint32, copy=False), in_place, in_place)

    # Position and row are the low and high half of one key: numpy's vectorised sort is several times faster than its
    # stable argsort, and than np.unique.
    keys = np.empty((len(rows), 2), "<u4")
    keys[:, 0] = np.arange(len(rows), dtype=np.uint32)
    keys[:, 1] = rows
    keys.view("<u8").sort(axis=0)
    order, ascending = keys[:, 0].astype(np.int32), keys[:, 1]

    is_first = np.ones(len(rows), dtype=bool)
    np.not_equal(ascending[1:], ascending[:-1], out=is_first[1:])
    index = is_first.astype(np.int32)
    index[:1] = 0
    of_token = np.empty_like(order)
    of_token[order] = index.cumsum(out=index)
    return _Grouped(ascending.compress(is_first), of_token, order)


def union_of(sets: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the distinct rows of some ascending sets, and where each set's rows lie among them."""
    union, places, _ = _group_by_row(np.concatenate([np.empty(0, np.uint32), *sets]))
    return union, _split(places, [len(each) for each in sets])


def _split(joined: np.ndarray, counts: list[int]) -> list[np.ndarray]:
    return [joined[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]
