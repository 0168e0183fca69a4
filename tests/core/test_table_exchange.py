"""What the tables launch and send in a step grows neither with the ranks nor, for collectives, with the tables."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_mome.embedding.ranks import Ranks
from megatron_mome.optim.rates import Rates
from megatron_mome.parallel.world import World
from megatron_mome.tables import working_set as working_sets
from megatron_mome.tables.optimizer import TableAdamW
from megatron_mome.tables.plan import plan_rows
from megatron_mome.tables.slots import SlotWorkingSet
from megatron_mome.tables.table import ShardedTable
from megatron_mome.tables.working_set import WorkingSet, sharing_an_exchange
from runs import CPU, run_ranks

SHAPE = ROWS, SLOTS, _ = 23, 3, 4
TABLES = 3
# The all-to-alls and all-reduces of a step. With slots, each table's read sends flags and gets slots.
COLLECTIVES = {"rows": (2, 0), "host": (2, 0), "slots": (2 * TABLES + 1, 0), "replicated": (0, 1)}


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function._opname] += 1
        return function(*args, **kwargs or {})


def reads_of(rank):
    """Return the rows that a rank's tokens read, and for each table the one slot that they use and its gradient."""
    random = torch.Generator().manual_seed(rank)
    rows = torch.randperm(ROWS, generator=random)[:15]
    slots = torch.randint(SLOTS, (TABLES, len(rows)), generator=random)
    return rows, slots, torch.randn(TABLES, len(rows), SHAPE[2], generator=random)


def one_step(world, way):
    """Return the operators of a step, what it read from each table, and the gradient of the owned rows."""
    layout = Ranks(World(), table_replicas=world) if way == "replicated" else Ranks(world)
    optimizer = TableAdamW(CPU)
    tables = [ShardedTable(SHAPE, (0,), layout, optimizer, on_host=way == "host") for _ in range(TABLES)]
    for table, weight in zip(tables, weights(), strict=True):
        table.store.state().weight.copy_(weight[table.owned.start : table.owned.stop])
    working_set = SlotWorkingSet(tables, top_k=1) if way == "slots" else WorkingSet(tables)
    rows, slots, grads = reads_of(world.rank)
    plan = plan_rows([{(0,): rows.numpy()}], ROWS, [(0,)], layout, CPU)

    read = []
    with Operators() as operators:
        working_set.fetch(plan, with_grad=True)
        for table, picked, grad in zip(tables, slots, grads, strict=True):
            (lookup,) = working_set.lookups(table, plan.micro_batches[(0,)][0], layers=1)
            copy = lookup.table(torch.eye(SLOTS)[picked, None]) if way == "slots" else lookup.table
            read.append(copy[lookup.rows, picked])
            read[-1].backward(grad)
        working_set.return_grad()
        for table in tables:
            table.update(Rates(lr=0.1, betas=(0.8, 0.99), eps=1e-10, weight_decay=0.0))
    return operators.counts, torch.stack(read).detach(), torch.stack([table.dense_grad() for table in tables])


def weights():
    return torch.arange(TABLES * np.prod(SHAPE), dtype=torch.float32).view(TABLES, *SHAPE)


def steps_on_two_and_three_ranks(joined):
    worlds = {2: joined[0].split([range(2), range(2, 3)]), 3: joined[0]}
    return {(ranks, way): one_step(world, way) for ranks, world in worlds.items() for way in COLLECTIVES}


@pytest.fixture(scope="module")
def steps():
    return run_ranks(steps_on_two_and_three_ranks, 3)


@pytest.mark.slow
@pytest.mark.parametrize("way", COLLECTIVES)
def test_more_ranks_take_no_more_operators_and_tables_share_their_collectives(steps, way):
    on_two, on_three = (steps[0][ranks, way][0] for ranks in (2, 3))
    assert on_two == on_three
    assert (on_three["alltoall_base_"], on_three["allreduce_"]) == COLLECTIVES[way]


@pytest.mark.slow
@pytest.mark.parametrize("way", COLLECTIVES)
def test_each_table_gives_its_own_rows_and_owners_add_in_rank_order(steps, way):
    expected, each_table = torch.zeros(TABLES, *SHAPE), torch.arange(TABLES)[:, None]
    for rank in range(3):
        rows, slots, grads = reads_of(rank)
        assert torch.equal(steps[rank][3, way][1], weights()[each_table, rows, slots])
        expected[each_table, rows, slots] += grads
    owned = [of_rank[3, way][2] for of_rank in steps]
    if way == "replicated":  # An all-reduce has an order of its own.
        torch.testing.assert_close(owned, [expected] * 3)
    else:
        assert torch.equal(torch.cat(owned, dim=1), expected)


def test_tables_travel_together_if_the_same_stages_read_them_and_an_owner_can_buffer_them(monkeypatch):
    monkeypatch.setattr(working_sets, "_EXCHANGE_BYTES", int(2.5 * weights()[0].nbytes))
    readers = [(0,), (1,), (0,), (0,), (1,)]
    tables = [ShardedTable(SHAPE, stages, Ranks(World()), TableAdamW(CPU)) for stages in readers]
    assert [list(map(tables.index, together)) for together in sharing_an_exchange(tables)] == [[0, 2], [3], [1, 4]]
