"""A layout's memory, traffic and time on some GPUs. Nothing here is measured."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from megatron_mome.model.config import ModelConfig
from megatron_mome.planning.cluster import ROW_COPY_RATE, Cluster
from megatron_mome.planning.host import host_estimates
from megatron_mome.planning.memory import memory_bytes
from megatron_mome.planning.rows import RowCounter
from megatron_mome.planning.stage import PlannedStage
from megatron_mome.planning.step_time import step_seconds
from megatron_mome.planning.traffic import transfers
from megatron_mome.settings.schema import Settings


@dataclass(frozen=True)
class Estimator:
    """Estimates one model and batch, in any layout."""

    config: ModelConfig
    counter: RowCounter
    cluster: Cluster
    flops_per_token: int
    head_flops: int

    def on(self, gpus: int) -> "Estimator":
        """Return the estimator for another number of the same GPUs."""
        return replace(self, cluster=replace(self.cluster, gpus=gpus))

    def stages(self, settings: Settings) -> list[PlannedStage]:
        count, ranks = settings.parallel.pipeline, self.cluster.gpus
        return [PlannedStage(settings, self.config, self.counter, stage, ranks) for stage in range(count)]

    def __call__(self, settings: Settings) -> dict[str, Any]:
        """Return a layout's estimates. Memory is the fullest GPU's, and bytes sent are the mean GPU's."""
        stages = self.stages(settings)
        memory = max(map(memory_bytes, stages), key=lambda kinds: sum(kinds.values()))
        sent: Counter[str] = Counter()
        for stage in stages:
            for transfer in transfers(stage):
                sent[transfer.kind] += round(transfer.size / len(stages))

        # The paper's count, in `flops_per_token`, leaves out a tied head.
        block_flops = self.flops_per_token - (0 if self.config.tied else self.head_flops)
        seconds = step_seconds(stages, self.cluster, block_flops, self.head_flops)
        step = sum(seconds.values())
        tokens = settings.train.batch_rows * self.config.context
        host = self._host(settings)
        fits_gpu = sum(memory.values()) <= self.cluster.usable_bytes
        every = settings.checkpoint.every
        saves = math.ceil(settings.train.steps / every) if every else 1
        return {
            "micro_batches": stages[0].micro_batches,
            "micro_rows": stages[0].micro_rows,
            "memory_bytes": memory | {"total": sum(memory.values())},
            **host,
            "host_link_bytes": round(max(stage.host_link_bytes for stage in stages)),
            "fits": fits_gpu and host["host_bytes"]["total"] <= self.cluster.host_memory,
            "sent_bytes": {**sent, "total": sent.total()},
            "step_seconds": seconds | {"total": step},
            "tokens_per_s": tokens / step,
            "hours": (settings.train.steps * step + saves * host["save"]["pause_s"]) / 3600,
        }

    def _host(self, settings: Settings) -> dict[str, Any]:
        cluster = self.cluster
        nodes, ranks = math.ceil(cluster.gpus / cluster.gpus_per_node), min(cluster.gpus, cluster.gpus_per_node)
        # A copy goes to fresh memory that is not pinned, so one thread of each rank sets its pace.
        rates = {"copy_rate": ranks * ROW_COPY_RATE, "disk_rate": cluster.disk_rate}
        return host_estimates(settings, self.config, nodes, ranks, memory=cluster.host_memory, **rates)
