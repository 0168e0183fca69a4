"""One lookup table: this rank's share of its rows, and the working set of the rows that this rank reads."""

from typing import Any

import torch
from torch import Tensor

from megatron_mome.backend import Backend
from megatron_mome.model.memory import Lookup
from megatron_mome.parallel.shard import Shard
from megatron_mome.parallel.world import World, share
from megatron_mome.tables.plan import MicroRows, RowPlan


class _GrowingRows:
    """The row count changes every step. Fresh allocations would fragment a GPU's memory and fault on a CPU."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self._most = shape[0]
        self._buffer = torch.empty(0, *shape[1:], dtype=dtype, device=device)

    def take(self, count: int) -> Tensor:
        """`count` rows whose contents are undefined."""
        if count > len(self._buffer):
            self._buffer = self._buffer.new_empty(min(count + count // 16, self._most), *self._buffer.shape[1:])
        return self._buffer[:count]


class ShardedTable:
    """A step calls `fetch`, `lookup` for each micro-batch, `return_grad` and `update`, in this order on every rank."""

    def __init__(self, shape: tuple[int, ...], world: World, backend: Backend) -> None:
        self.shape, self.world, self.backend = shape, world, backend
        self.owned = share(shape[0], world.rank, world.size)
        self.weight = torch.empty(len(self.owned), *shape[1:], device=backend.device)
        self.moments = {key: torch.zeros_like(self.weight) for key in ("exp_avg", "exp_avg_sq")}
        self._row_buffer = _GrowingRows(shape, backend.dtype, backend.device)
        self._grad_buffer = _GrowingRows(shape, torch.float32, backend.device)
        self._working = self._row_buffer.take(0)
        # Of the working set while a step computes; of the plan's touched rows after `return_grad`.
        self.grad = self._grad_buffer.take(0)

    def shard(self, tensor: Tensor) -> Shard:
        """Place the weight or one of the moments within the whole table."""
        return Shard(tensor, self.owned.start, self.shape[0], replicated=False)

    def fetch(self, plan: RowPlan, with_grad: bool) -> None:
        self._working = self._row_buffer.take(sum(plan.wanted_counts))
        if self.world.distributed:
            sent = self._new_rows(len(plan.asked))
            self.backend.kernels.gather_rows(self.weight, plan.asked, sent)
            self.world.exchange(self._working, sent, plan.wanted_counts, plan.asked_counts)
        else:
            self.backend.kernels.gather_rows(self.weight, plan.asked, self._working)
        if with_grad:
            self.grad = self._grad_buffer.take(len(self._working)).zero_()

    def lookup(self, rows: MicroRows) -> Lookup:
        """A micro-batch's own copy of its rows.

        The model treats it as any other weight, so compiled code stays pure. Its gradient is added to the step's fp32
        sum by a hook, outside compilation.
        """
        table = self._new_rows(len(rows.distinct))
        self.backend.kernels.gather_rows(self._working, rows.distinct, table)

        def collect(leaf: Tensor) -> None:
            assert leaf.grad is not None
            self.backend.kernels.add_rows(self.grad, rows.distinct, leaf.grad)
            leaf.grad = None

        if torch.is_grad_enabled():
            table.requires_grad_().register_post_accumulate_grad_hook(collect)
        if self.backend.compile:
            torch._dynamo.maybe_mark_dynamic(table, 0)
        return Lookup(table, rows.of_token, rows.order)

    def return_grad(self, plan: RowPlan) -> None:
        """Send gradients to the rows' owners, which add them up in rank order. Both buffers are reused for it."""
        if not self.world.distributed:
            return
        received = self._new_rows(len(plan.asked))
        self.world.exchange(received, self._working.copy_(self.grad), plan.asked_counts, plan.wanted_counts)
        self.grad = self._grad_buffer.take(len(plan.touched)).zero_()
        counts = plan.asked_counts
        for rows, grad in zip(plan.asked_to_touched.split(counts), received.split(counts), strict=True):
            self.backend.kernels.add_rows(self.grad, rows, grad)

    def update(self, plan: RowPlan, **rule: Any) -> None:
        """One AdamW step on every owned row, read or not."""
        self.backend.kernels.table_update(self.weight, *self.moments.values(), self.grad, plan.touched, **rule)

    def _new_rows(self, count: int) -> Tensor:
        return self._working.new_empty(count, *self.shape[1:])
