"""One table's part of a training step, without the backbone: plan, fetch, read, return and update."""

import math
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import torch

from megatron_mome.backend import Backend, choose_backend
from megatron_mome.model.init import initialise_rows, table_weight
from megatron_mome.model.memory_layer import MemoryLayer
from megatron_mome.model.rows import token_rows
from megatron_mome.optim.schedule import Schedule
from megatron_mome.parallel.layout import Layout
from megatron_mome.parallel.world import World
from megatron_mome.planning.shape import planned_config
from megatron_mome.settings.architecture import model_config
from megatron_mome.settings.schema import ParallelSettings, Settings
from megatron_mome.tables.constants import stand_in_constants
from megatron_mome.tables.optimizer import TABLE_OPTIMIZERS
from megatron_mome.training.batches import Batch, Batcher
from megatron_mome.training.build import build_tables, build_working_sets
from mome_data.dataset import Dataset
from mome_data.order import SampleOrder
from mome_launch.bench.kernel_read import authors_read
from mome_launch.bench.timing import compared, results_on, take_turns
from mome_launch.cluster.hardware import device_name, peak_memory, reset_peak_memory
from mome_launch.run.training import join

# What ranks fetch, and over how many of them a table is sharded.
_LAYOUTS = {"rows": ("rows", 0), "slots": ("slots", 0), "replicated": ("rows", 1)}


def time_exchange(settings: Settings, dataset: Dataset, steps: int) -> dict[str, Any] | None:
    """Measure each layout of a table. Every rank must call it, and all but rank 0 get None."""
    settings = replace(settings, train=replace(settings.train, compile="false"))
    world, backend = join(settings)
    shape = model_config(settings, dataset.vocab_size, dataset.seq_len).table_shape
    # A reduce-scatter and an all-gather each send all of the table but the rank's own share.
    whole_table = 2 * math.prod(shape) * backend.dtype.itemsize * (world.size - 1) / world.size
    _run(settings, dataset, 1, world, backend)  # so that no layout is charged for what libraries set up once
    rows = []
    for name, (fetch, group) in _LAYOUTS.items():
        chosen = replace(settings, memory=replace(settings.memory, fetch=fetch), parallel=ParallelSettings(table=group))  # type: ignore[arg-type]
        sent, memory, seconds = zip(*world.gather(_run(chosen, dataset, steps, world, backend)), strict=True)
        mean_sent = statistics.mean(sent)
        rows.append(
            {
                "layout": name,
                "sent_bytes": mean_sent,
                "saving": whole_table / mean_sent,
                "peak_bytes": max(memory),
                "step_ms": 1000 * max(seconds),
            }
        )
    world.leave()
    tokens = settings.train.batch_rows * dataset.seq_len // world.size
    device = f"{world.size} x {device_name(backend.device)}; table {list(shape)}, {tokens:,} tokens per rank"
    return results_on(backend.device, rows) | {"device": device} if world.rank == 0 else None


def time_memory(settings: Settings, dataset: Dataset, rounds: int) -> dict[str, Any]:
    """Time a table on one device, beside the authors' formulation with a dense gradient and PyTorch's fused AdamW."""
    settings = replace(settings, train=replace(settings.train, compile="false"), parallel=ParallelSettings())
    backend = choose_backend(settings)
    work = TableWork(settings, dataset, World(), backend)
    seconds = take_turns({"ours": work.step, "plain": work.authors_step()}, rounds, backend.device)
    tokens = settings.train.batch_rows * dataset.seq_len
    row = compared(f"one table {list(work.table.shape)}, {tokens:,} tokens a step", seconds)
    return results_on(backend.device, [row])


def _run(settings: Settings, dataset: Dataset, steps: int, world: World, backend: Backend) -> tuple[float, int, float]:
    """Return this rank's bytes sent per step, its peak memory over what it held before, and its median step."""
    before = reset_peak_memory(backend.device)
    work = TableWork(settings, dataset, world, backend)
    seconds = take_turns({"step": work.step}, steps, backend.device, warm_up=0)["step"]
    sent = work.layout.table_group.traffic.sent + work.layout.table_replicas.traffic.sent
    return sent / steps, peak_memory(backend.device) - before, seconds


class TableWork:
    """One table with random inputs for its read, and the rows of real text."""

    def __init__(self, settings: Settings, dataset: Dataset, world: World, backend: Backend) -> None:
        config = planned_config(settings, dataset)
        self.layout = Layout(settings, config, world)
        self._rates = Schedule(settings, config).table_rates(0)
        self._optimizer = TABLE_OPTIMIZERS[settings.optim.table](backend)

        config = replace(config, layers=1, memory_at=())
        ((name, self.table),) = build_tables(settings, config, self.layout, self._optimizer).items()
        (self._working_set,) = build_working_sets(settings, config, [self.table])
        self._weight = self.table.store.state().weight
        initialise_rows(self._weight, self.table.owned.start, name, table_weight(config), settings.run.seed)
        readers, constants = [self.table.readers], stand_in_constants(config)
        self._batcher = Batcher(settings.train.batch_rows, config, readers, self.layout, backend, constants)
        self._split = dataset.train
        self._order = SampleOrder(dataset.train, settings.run.seed)
        self._steps = count()

        self._memory = MemoryLayer(config, backend.kernels.ops)
        # Random logits spread the picks evenly, which is the worst case for slot fetches.
        normal = partial(
            torch.randn, generator=torch.Generator(backend.device).manual_seed(world.rank), device=backend.device
        )
        tokens = self.layout.micro_rows * config.context
        self._values = normal(tokens, config.kv_heads, self.table.shape[2]).to(backend.dtype)
        router_logits = normal(tokens, config.kv_heads, config.slots, requires_grad=True)
        gate_logits = normal(tokens, config.kv_heads)
        self._logits = router_logits, gate_logits

    def step(self) -> None:
        """Plan, fetch, read, return and update, as a training step does."""
        step = next(self._steps)
        batch = self._batch(step)
        self._working_set.fetch(batch.plan, with_grad=True)
        (micro_batches,) = batch.plan.micro_batches.values()
        for rows in micro_batches:
            (lookup,) = self._working_set.lookups(self.table, rows, layers=1)
            self._memory.read(self._values, *self._logits, lookup).backward(self._values)
        self._working_set.return_grad()
        self.table.update(self._rates)
        self._optimizer.count_update(self._rates)

    def authors_step(self) -> Callable[[], None]:
        """Return the same step in the authors' formulation, on a copy of the table."""
        table = torch.nn.Parameter(self._weight.to(self._values, copy=True))
        optimizer = torch.optim.AdamW([table], fused=True, **self._rates._asdict())
        config, constants = self._batcher.config, self._batcher.constants
        inputs = self._batch(0).inputs.cpu()
        rows = token_rows(inputs.flatten(0, 1), config, constants=constants).view(len(inputs), -1).to(table.device)

        def step() -> None:
            for micro_batch in rows:
                authors_read(self._values, *self._logits, table, micro_batch, config.top_k).backward(self._values)
            optimizer.step()
            optimizer.zero_grad()

        return step

    def _batch(self, step: int) -> Batch:
        samples = self._batcher.samples(step)
        return self._batcher.prepare(self._split.rows(self._order.rows(samples.start, samples.stop)))
