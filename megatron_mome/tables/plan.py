"""Which rows a step reads and who owns them. Rows follow from tokens alone, so this runs on the host, a step ahead."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from megatron_mome.backend import Backend
from megatron_mome.model.rows import Layers
from megatron_mome.parallel.world import World, share
from megatron_mome.tables.distinct import group_by_row, union_of

# The pipeline stages that read a table.
Readers = tuple[int, ...]
# From this many reads in a micro-batch on, a GPU sorts them. A host core would take 10 ms and more for each.
_MANY_READS = 2**19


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
    reads: Iterable[Mapping[Layers, np.ndarray]],
    table_rows: int,
    readers: Sequence[Readers],
    layout: TableLayout,
    backend: Backend,
) -> RowPlan:
    """Plan the rows [tokens] that each of this rank's micro-batches reads in its layers. Every rank must call it."""
    group, replicas, upload = layout.table_group, layout.table_replicas, backend.upload

    # The working set has each row once, whichever layers and micro-batches read it.
    parts = [_sort_tokens(layers, rows, backend) for micro_batch in reads for layers, rows in micro_batch.items()]
    wanted, places_of_parts = union_of([part.distinct for part in parts])
    micro_batches: dict[Layers, list[MicroRows]] = {}
    for part, places in zip(parts, places_of_parts, strict=True):
        rows = MicroRows(upload(places).long(), part.of_token, part.order)
        micro_batches.setdefault(part.layers, []).append(rows)

    # Tell each owner which of its rows are wanted.
    wanted_counts = _counts_by_owner(wanted, table_rows, group.size)
    owned = share(table_rows, group.rank, group.size)
    asked_of_any, asked_counts = _exchange(group, wanted, wanted_counts)
    asked_of_any = asked_of_any - np.uint32(owned.start)

    def route(stages: Readers) -> Route:
        reads = np.isin(layout.table_group_stages(), stages)  # for each rank
        asked = asked_of_any if reads.all() else asked_of_any[reads.repeat(asked_counts)]
        touched, places, order = group_by_row(asked)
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


class _SortedTokens(NamedTuple):
    """A `MicroRows` before the working set is known."""

    layers: Layers
    distinct: np.ndarray  # rows of the table
    of_token: Tensor
    order: Tensor


def _sort_tokens(layers: Layers, rows: np.ndarray, backend: Backend) -> _SortedTokens:
    if not _device_sorts(len(rows), backend):
        distinct, places, order = group_by_row(rows)
        return _SortedTokens(layers, distinct, backend.upload(places), backend.upload(order))
    distinct, (places,) = union_of([rows])
    of_token = backend.upload(places)
    return _SortedTokens(layers, distinct, of_token, of_token.argsort(stable=True).int())


def _device_sorts(reads: int, backend: Backend) -> bool:
    return backend.device.type == "cuda" and reads >= _MANY_READS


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
    mine, _ = union_of([in_my_range])
    union, _ = _exchange(world, np.tile(mine, world.size), np.full(world.size, len(mine)))
    return union
