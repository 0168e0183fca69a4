"""A working set whose rows travel slot by slot, once a router has picked them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_mome.model.memory_layer import Lookup
from megatron_mome.tables.plan import MicroRows
from megatron_mome.tables.table import ShardedTable
from megatron_mome.tables.working_set import WorkingSet


class SlotWorkingSet(WorkingSet):
    """It starts empty and fills in as layers read. No slot travels twice in a step.

    Owners already know each rank's rows from the plan, so a request is just a flag for each slot of those rows.
    """

    def __init__(self, tables: Sequence[ShardedTable], top_k: int) -> None:
        super().__init__(tables)
        self._top_k = top_k

    def lookups(self, table: ShardedTable, rows: MicroRows, layers: int) -> list[Lookup]:
        index, backend = self.tables.index(table), self._backend

        def fetch_picked(router_logits: Tensor) -> Tensor:
            picks = backend.kernels.pick_slots(router_logits.detach(), rows.of_token, len(rows.distinct), self._top_k)
            held = self._held[:, index]
            picked = held.new_zeros(held.shape).index_copy_(0, rows.distinct, picks)
            self._fetch_slots(index, missing=picked & ~held)
            return self._lend(self._gather(self._rows[:, index], rows.distinct), index, rows)

        fetch = torch.compiler.disable(fetch_picked) if backend.compile else fetch_picked
        return [Lookup(fetch, rows.of_token, rows.order)] * layers

    def _fill(self) -> None:
        # Zeros, since the backward kernel multiplies slots that were not picked by a zero weight.
        self._rows.zero_()
        self._asked_rows = self._read_asked(out=self._new_asked())  # from which this owner serves slots
        # Both are [rows, tables, slots].
        self._held = self._rows.new_zeros(self._rows.shape[:3], dtype=torch.bool)
        self._served = self._held.new_zeros(self._asked_rows.shape[:3])

    def _fetch_slots(self, index: int, missing: Tensor) -> None:
        """Fetch the slots of table `index` that are flagged in `missing` [wanted, slots]."""
        route = self._route
        asked = missing.new_empty(len(route.asked), missing.shape[1])
        self._group.exchange(
            asked.view(torch.uint8), missing.view(torch.uint8), route.asked_counts, route.wanted_counts
        )
        self._held[:, index].logical_or_(missing)
        self._served[:, index].logical_or_(asked)
        sources, send_counts = self._flagged_slots(asked, route.asked_counts, first_table=index)
        places, counts = self._flagged_slots(missing, route.wanted_counts, first_table=index)
        self._exchange_slots(self._rows, places, counts, self._gather(_slots(self._asked_rows), sources), send_counts)

    def _send_grad(self) -> Tensor:
        route = self._route
        sources, send_counts = self._flagged_slots(self._held.flatten(1), route.wanted_counts)
        places, counts = self._flagged_slots(self._served.flatten(1), route.asked_counts)
        # The owner's copy has been served, so it takes the gradients. A slot that a rank did not fetch adds zero.
        grad = self._asked_rows.zero_()
        self._exchange_slots(grad, places, counts, self._gather(_slots(self._rows), sources), send_counts)
        return grad

    def _exchange_slots(
        self, target: Tensor, places: Tensor, counts: list[int], sent: Tensor, send_counts: list[int]
    ) -> None:
        """Send each rank its run of `sent`, and put the slots that arrive at their `places` in `target`."""
        received = sent.new_empty(len(places), sent.shape[1])
        self._group.exchange(received, sent, counts, send_counts)
        _slots(target).index_copy_(0, places, received)

    def _flagged_slots(self, flags: Tensor, row_counts: list[int], first_table: int = 0) -> tuple[Tensor, list[int]]:
        """Return the places of the flagged slots among those of all tables, and their count by rank.

        Each line of `flags` stands for a row, and has its slots from those of `first_table` on.
        """
        _, tables, slots = self._held.shape
        line, slot = flags.nonzero().unbind(1)
        ends = torch.searchsorted(line.contiguous(), line.new_tensor([0, *row_counts]).cumsum(0))
        return (line * tables + first_table) * slots + slot, ends.diff().tolist()


def _slots(rows: Tensor) -> Tensor:
    """View [rows, tables, slots, channels] as one list of slots."""
    return rows.flatten(0, 2)
