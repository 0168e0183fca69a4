"""The table rows that this rank reads in a step: fetching them from their owners, and returning their gradients."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from megatron_mome.model.memory_layer import Lookup
from megatron_mome.tables.plan import MicroRows, Readers, Route, RowPlan
from megatron_mome.tables.table import ShardedTable

# The most that an owner sends in one exchange of several tables, and so the most that it buffers for them.
_EXCHANGE_BYTES = 2**31


def most_tables_in_an_exchange(shape: Sequence[int], itemsize: int) -> int:
    # At worst every rank asks for all of an owner's share, which adds up to one table with any number of ranks.
    return max(1, _EXCHANGE_BYTES // (math.prod(shape) * itemsize))


def sharing_an_exchange(tables: Iterable[ShardedTable]) -> Iterator[list[ShardedTable]]:
    """Divide tables of one shape into lists that each travel together. Every rank finds the same lists."""
    by_readers: dict[Readers, list[ShardedTable]] = {}
    for table in tables:
        by_readers.setdefault(table.readers, []).append(table)
    for alike in by_readers.values():
        most = most_tables_in_an_exchange(alike[0].shape, alike[0].backend.dtype.itemsize)
        for first in range(0, len(alike), most):
            yield alike[first : first + most]


class _GrowingRows:
    """The row count changes every step. Fresh allocations would fragment a GPU's memory and fault on a CPU."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self._most = shape[0]
        self._buffer = torch.empty(0, *shape[1:], dtype=dtype, device=device)

    def take(self, count: int) -> Tensor:
        """Return `count` rows whose contents are undefined."""
        if count > len(self._buffer):
            self._buffer = self._buffer.new_empty(min(count + count // 16, self._most), *self._buffer.shape[1:])
        return self._buffer[:count]


class WorkingSet:
    """The rows of some tables that have one shape and one route.

    Every rank calls `fetch`, `lookups` for each micro-batch, and `return_grad`, in this order. The tables' rows lie
    side by side, so that one all-to-all carries them all.
    """

    def __init__(self, tables: Sequence[ShardedTable]) -> None:
        self.tables, first = tables, tables[0]
        self._readers, self._backend = first.readers, first.backend
        self._group, self._replicas = first.group, first.replicas

        shape = first.shape[0], len(tables), *first.shape[1:]
        self._row_buffer = _GrowingRows(shape, self._backend.dtype, self._backend.device)
        self._grad_buffer = _GrowingRows(shape, torch.float32, self._backend.device)
        self._rows = self._row_buffer.take(0)  # [wanted, tables, ...]
        self._grad = self._take_grad_buffer(0)  # [tables, wanted, ...]
        self._route: Route

    def fetch(self, plan: RowPlan, with_grad: bool, next_plan: RowPlan | None = None) -> None:
        """Fill the working set. With the next step's plan, rows in host memory set out for the device."""
        self._route = plan.routes[self._readers]
        self._rows = self._row_buffer.take(sum(self._route.wanted_counts))
        self._fill()
        if next_plan:
            for table in self.tables:
                table.store.expect(next_plan.routes[self._readers])
        if with_grad:
            self._grad = self._take_grad_buffer(len(self._rows)).zero_()

    def lookups(self, table: ShardedTable, rows: MicroRows, layers: int) -> list[Lookup]:
        """Return one for each layer that reads these rows of `table`. They share one copy of the micro-batch's rows."""
        index = self.tables.index(table)
        copy = self._gather(self._rows[:, index], rows.distinct)
        return [Lookup(self._lend(copy, index, rows), rows.of_token, rows.order) for _ in range(layers)]

    def take_grad(self, plan: RowPlan, grad: Tensor) -> None:
        """Stand for `fetch` and the passes, for a caller that has summed the fp32 gradient [tables, wanted, ...]."""
        self._route, self._grad = plan.routes[self._readers], grad
        self._rows = self._row_buffer.take(grad.shape[1])
        for table in self.tables:
            table.store.stage(self._route)

    def return_grad(self) -> None:
        """Send gradients to the rows' owners, which add them up in rank order. Both buffers are reused for it."""
        route = self._route
        if route.segments:
            self._rows.copy_(self._grad.transpose(0, 1))
            received = self._send_grad()
            self._grad = self._take_grad_buffer(len(route.touched))
            self._backend.kernels.sum_segments(received, route.segments.order, route.segments.starts, self._grad)
            self._replicas.sum(self._grad)
        for table, grad in zip(self.tables, self._grad, strict=True):
            table.set_grad(route, grad)

    def _fill(self) -> None:
        route = self._route
        if self._group.distributed:
            asked = self._read_asked(out=self._new_asked())
            self._group.exchange(self._rows, asked, route.wanted_counts, route.asked_counts)
        else:
            self._read_asked(out=self._rows)

    def _send_grad(self) -> Tensor:
        """Send the gradients that have taken the rows' place. Return those of the rows asked of this owner."""
        route = self._route
        return self._group.exchange(self._new_asked(), self._rows, route.asked_counts, route.wanted_counts)

    def _new_asked(self) -> Tensor:
        """Return room [asked, tables, ...] for the rows that ranks have asked this owner for, in the compute type."""
        return self._rows.new_empty(len(self._route.asked), *self._rows.shape[1:])

    def _read_asked(self, out: Tensor) -> Tensor:
        """Fill `out` with the current weights of those rows."""
        for index, table in enumerate(self.tables):
            table.store.read(self._route, out[:, index])
        return out

    def _take_grad_buffer(self, count: int) -> Tensor:
        """Return [tables, count, ...], since an update needs each table's gradient in one piece."""
        return self._grad_buffer.take(count).view(len(self.tables), count, *self._rows.shape[2:])

    def _lend(self, copy: Tensor, index: int, rows: MicroRows) -> Tensor:
        """Hand a micro-batch's copy of its rows of table `index` to one layer.

        The model treats it as any other weight, so compiled code stays pure. Its gradient is added to the step's fp32
        sum by a hook, outside compilation and recomputation.
        """
        table = copy.detach()

        def collect(leaf: Tensor) -> None:
            assert leaf.grad is not None
            self._backend.kernels.add_rows(self._grad[index], rows.distinct, leaf.grad)
            leaf.grad = None
            leaf.data = leaf.new_empty(0)  # the spent graph keeps its leaves for as long as the loss lives

        if torch.is_grad_enabled():
            table.requires_grad_().register_post_accumulate_grad_hook(collect)
        if self._backend.compile:
            torch._dynamo.maybe_mark_dynamic(table, 0)
        return table

    def _gather(self, source: Tensor, rows: Tensor) -> Tensor:
        """Return source[rows]."""
        out = source.new_empty(len(rows), *source.shape[1:])
        self._backend.kernels.gather_rows(source, rows, out)
        return out
