"""How each memory layer uses its slots and its gate."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_mome.evaluation.scorers import eagerly
from megatron_mome.model.memory import Memory
from megatron_mome.model.read import route
from megatron_mome.training.batches import Batch
from megatron_mome.training.trainer import Trainer


class MemoryUsage(NamedTuple):
    slot_shares: list[float]  # each slot's share of the picks
    effective_slots: float  # exp of those shares' entropy: 1 if one slot takes all, M if they are even
    gate: float  # mean gate, from 0 to 2


def memory_usage(trainer: Trainer, batch: Batch) -> dict[int, MemoryUsage]:
    """By layer, over the scored tokens of one batch on all ranks."""
    config = trainer.config
    totals = torch.zeros(config.layers, config.slots + 1, dtype=torch.float64, device=batch.targets.device)
    with ExitStack() as stack:
        stack.enter_context(eagerly(trainer))
        for stage in trainer.engine.stages:
            for layer, memory in stage.memories().items():
                stack.enter_context(_counting(memory, batch.targets, totals[layer]))
        trainer.evaluate(batch)
    trainer.world.sum(totals)
    usage = {}
    for layer in config.memory_layers:
        picks, gates = totals[layer].split([config.slots, 1])
        shares = picks / picks.sum()
        mean_gate = gates / (batch.scored_tokens * config.kv_heads)
        usage[layer] = MemoryUsage(shares.tolist(), float(torch.special.entr(shares).sum().exp()), float(mean_gate))
    return usage


@contextmanager
def _counting(memory: Memory, targets: Tensor, total: Tensor) -> Iterator[None]:
    """Wrap a layer's read. `total` gathers each slot's picks and, last, the sum of the gates."""
    read, micro_batches = memory.read, iter(targets)

    def counted(values: Tensor, router_logits: Tensor, gate_logits: Tensor, *rest: Any) -> Tensor:
        scored = next(micro_batches) >= 0
        slots, _ = route(router_logits[scored], memory.top_k)
        total[:-1] += torch.bincount(slots.flatten(), minlength=memory.slots)
        total[-1] += 2 * F.sigmoid(gate_logits[scored].double()).sum()
        return read(values, router_logits, gate_logits, *rest)

    memory.read = counted
    try:
        yield
    finally:
        memory.read = read
