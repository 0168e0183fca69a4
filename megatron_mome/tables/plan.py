"""Which rows a step reads and who owns them. Rows follow from tokens alone, so this runs on the host, a step ahead."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from megatron_mome.backend import Backend
from megatron_mome.parallel.layout import Layout
from megatron_mome.parallel.world import share

# The pipeline stages that read a table.
Readers = tuple[int, ...]


class MicroRows(NamedTuple):
    """The rows of one micro-batch."""

    distinct: Tensor  # each as an index into the working set, ascending
    of_token: Tensor  # each token's index into `distinct`
    order: Tensor  # the tokens, stably sorted by row


@dataclass(frozen=True)
class Route:
    """How a table's rows travel within its group in one step."""

    wanted_counts: list[int]  # rows of this rank's working set, by owner
    asked: Tensor  # rows of this rank's shard that ranks want, rank after rank
    asked_counts: list[int]
    touched: Tensor  # the rows of this shard that get a gradient in any copy of the table, ascending
    asked_to_touched: Tensor


@dataclass(frozen=True)
class RowPlan:
    """All layers map tokens to rows alike, so tables that the same stages read share a route."""

    micro_batches: list[MicroRows]
    routes: dict[Readers, Route]


def plan_rows(
    rows: np.ndarray, table_rows: int, readers: Sequence[Readers], layout: Layout, backend: Backend
) -> RowPlan:
    """`rows` [micro-batches, tokens] are what this rank's tokens read. A collective on the host groups."""
    group, upload = layout.table_group, backend.upload
    grouped = [_group_by_row(micro_batch) for micro_batch in rows if any(layout.stage in stages for stages in readers)]
    wanted = _distinct(np.concatenate([np.empty(0, np.int64), *(distinct for distinct, _, _ in grouped)]))
    ends = [share(table_rows, rank, group.size).stop for rank in range(group.size)]
    wanted_counts = np.diff(np.searchsorted(wanted, ends), prepend=0)
    all_asked, asked_counts = group.exchange_ids(wanted.astype(np.uint32).view(np.int32), wanted_counts.tolist())
    owned = share(table_rows, group.rank, group.size)
    all_asked = all_asked.view(np.uint32).astype(np.int64) - owned.start

    def route(stages: Readers) -> Route:
        reads = np.isin(layout.table_group_stages(), stages)
        asked = all_asked[np.repeat(reads, asked_counts)]
        touched = _distinct(asked)
        if layout.table_replicas.distributed:
            flags = np.zeros(len(owned), dtype=bool)
            flags[touched] = True
            touched = np.flatnonzero(layout.table_replicas.any_on_host(flags))
        return Route(
            (wanted_counts * (layout.stage in stages)).tolist(),
            upload(asked),
            (reads * asked_counts).tolist(),
            upload(touched),
            upload(np.searchsorted(touched, asked)),
        )

    micro_batches = [
        MicroRows(upload(np.searchsorted(wanted, distinct)), upload(of_token), upload(order))
        for distinct, of_token, order in grouped
    ]
    return RowPlan(micro_batches, {stages: route(stages) for stages in dict.fromkeys(readers)})


def _group_by_row(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    # Row and position in one key: numpy's vectorised sort is several times faster than its stable argsort.
    keys = np.sort(rows.astype(np.uint64) << 32 | np.arange(len(rows), dtype=np.uint64))
    ascending, order = (keys >> 32).astype(np.int64), keys.astype(np.int32)
    is_first = _starts_a_run(ascending)
    of_token = np.empty_like(order)
    of_token[order] = np.cumsum(is_first) - 1
    return ascending[is_first], of_token, order


def _distinct(rows: np.ndarray) -> np.ndarray:
    # np.unique hashes before it sorts, which is many times slower on integers.
    ascending = np.sort(rows)
    return ascending[_starts_a_run(ascending)]


def _starts_a_run(ascending: np.ndarray) -> np.ndarray:
    return np.diff(ascending, prepend=-1) != 0
