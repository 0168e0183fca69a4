"""The host memory that a training job asks for on each node. Too little kills the job, so the figure is generous."""

import math

from megatron_mome.model.config import ModelConfig
from megatron_mome.planning.host import GPU_PROCESS_BYTES, host_table_bytes, saved_bytes
from megatron_mome.settings.schema import Settings
from mome_data.network import is_url

_GIB = 2**30
_CPU_PROCESS = _GIB  # Python and torch
# Blocks that are not compiled keep more than the planner models, and a CPU's allocator holds on to freed memory.
_CPU_MARGIN = 2


def node_gibibytes(settings: Settings, config: ModelConfig, nodes: int, ranks: int) -> int:
    """Return what a node with `ranks` ranks needs."""
    if settings.run.device == "cpu":
        size = ranks * (_CPU_PROCESS + _CPU_MARGIN * _planned_bytes(settings, config, nodes * ranks))
    else:
        size = ranks * GPU_PROCESS_BYTES
    size += host_table_bytes(settings, config, nodes, ranks)
    if settings.checkpoint.background:
        size += saved_bytes(settings, config, nodes, ranks)
    if any(map(is_url, settings.data.paths)):
        size += settings.data.cache_gb * 1e9  # on a node without a disk, temporary files count as memory
    return math.ceil(size / _GIB)


def _planned_bytes(settings: Settings, config: ModelConfig, ranks: int) -> float:
    """Return what `mome plan` gives for the fullest rank."""
    # These import torch.
    from megatron_mome.planning.memory import memory_bytes
    from megatron_mome.planning.rows import RowCounter
    from megatron_mome.planning.stage import PlannedStage

    counter = RowCounter(config, settings.train.batch_rows, None)
    stages = [PlannedStage(settings, config, counter, stage, ranks) for stage in range(settings.parallel.pipeline)]
    return max(sum(memory_bytes(stage).values()) for stage in stages)
