"""One table's part of a training step, without the backbone: plan, fetch, read, return and update."""

import math
import statistics
import time
from dataclasses import replace
from typing import Any

import torch

from megatron_mome.architecture import model_config
from megatron_mome.backend import Backend
from megatron_mome.model.init import initialise_rows
from megatron_mome.model.memory import memory_for
from megatron_mome.optim.schedule import Schedule
from megatron_mome.parallel.layout import Layout
from megatron_mome.parallel.world import World
from megatron_mome.settings.schema import ParallelSettings, Settings
from megatron_mome.training.batches import Batcher
from megatron_mome.training.build import build_tables
from mome_data.dataset import Dataset
from mome_data.order import SampleOrder
from mome_launch.hardware import device_name, peak_memory, reset_peak_memory
from mome_launch.run import join

# What ranks fetch, and over how many of them a table is sharded.
_LAYOUTS = {"rows": ("rows", 0), "slots": ("slots", 0), "replicated": ("rows", 1)}


def time_exchange(settings: Settings, dataset: Dataset, steps: int) -> dict[str, Any] | None:
    """A collective. Returns the results on rank 0."""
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
    return {"device": device, "torch": torch.__version__, "results": rows} if world.rank == 0 else None


def _run(settings: Settings, dataset: Dataset, steps: int, world: World, backend: Backend) -> tuple[float, int, float]:
    """This rank's bytes sent per step, its peak memory over what it held before, and its median step."""
    config = model_config(settings, dataset.vocab_size, dataset.seq_len)
    layout, schedule = Layout(settings, config, world), Schedule(settings, config)
    config = replace(config, layers=1, memory_at=(), router="hidden")
    before = reset_peak_memory(backend.device)
    ((name, table),) = build_tables(settings, config, layout, backend).items()
    initialise_rows(table.weight, table.owned.start, table.shape, name, config, settings.run.seed)
    groups = torch.arange(config.vocab_size) // config.group_size
    batcher = Batcher(settings.train.batch_rows, config, [table.readers], layout, backend, groups)
    order = SampleOrder(dataset.train, settings.run.seed)
    memory = memory_for(config, backend.kernels.ops.read).to(backend.device)
    torch.nn.init.zeros_(memory.router_bias)

    # Random logits spread the picks evenly, which is the worst case for slot fetches.
    tokens, generator = layout.micro_rows * config.context, torch.Generator(backend.device).manual_seed(world.rank)
    values = torch.randn(tokens, config.kv_heads, table.shape[2], generator=generator, device=backend.device).to(
        backend.dtype
    )
    logits = torch.randn(tokens, config.kv_heads * (config.slots + 1), generator=generator, device=backend.device)
    seconds = []
    for step in range(steps):
        started, samples = time.perf_counter(), batcher.samples(step)
        plan = batcher.prepare(dataset.train.rows(order.rows(samples.start, samples.stop))).plan
        table.fetch(plan, with_grad=True)
        for rows in plan.micro_batches:
            memory.inject(values, logits, table.lookups(rows, 1)[0]).backward(values)
        table.return_grad()
        table.update(step=step + 1, **schedule.adam("table", 0))
        torch.get_device_module(backend.device).synchronize()
        seconds.append(time.perf_counter() - started)
    sent = layout.table_group.traffic.sent + layout.table_replicas.traffic.sent
    return sent / steps, peak_memory(backend.device) - before, statistics.median(seconds)
