"""Which rows a step reads and who owns them. Rows follow from tokens alone, so this runs on the host, a step ahead."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from megatron_mome.backend import Backend
from megatron_mome.parallel.world import World, share


class MicroRows(NamedTuple):
    """The rows of one micro-batch."""

    distinct: Tensor  # each as an index into the working set, ascending
    of_token: Tensor  # each token's index into `distinct`
    order: Tensor  # the tokens, stably sorted by row


@dataclass(frozen=True)
class RowPlan:
    """One plan serves every table, since all layers map tokens to rows alike."""

    micro_batches: list[MicroRows]
    wanted_counts: list[int]  # rows of the working set, by owner
    asked: Tensor  # rows of this rank's shard that ranks want, rank after rank
    asked_counts: list[int]
    touched: Tensor  # the distinct ones of `asked`, ascending
    asked_to_touched: Tensor


def plan_rows(rows: np.ndarray, table_rows: int, world: World, backend: Backend) -> RowPlan:
    """`rows` [micro-batches, tokens] are this rank's reads. A collective on the host group."""
    grouped = [_group_by_row(micro_batch) for micro_batch in rows]
    wanted = _distinct(np.concatenate([distinct for distinct, _, _ in grouped]))
    ends = [share(table_rows, rank, world.size).stop for rank in range(world.size)]
    wanted_counts = np.diff(np.searchsorted(wanted, ends), prepend=0).tolist()
    asked, asked_counts = world.exchange_ids(wanted.astype(np.uint32).view(np.int32), wanted_counts)
    asked = asked.view(np.uint32).astype(np.int64) - share(table_rows, world.rank, world.size).start
    touched = _distinct(asked)
    upload = backend.upload
    return RowPlan(
        [
            MicroRows(upload(np.searchsorted(wanted, distinct)), upload(of_token), upload(order))
            for distinct, of_token, order in grouped
        ],
        wanted_counts,
        upload(asked),
        asked_counts,
        upload(touched),
        upload(np.searchsorted(touched, asked)),
    )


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
