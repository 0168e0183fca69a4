"""How long a step takes, by what the time goes to."""

from collections import defaultdict

from megatron_mome.planning.cluster import ROW_COPY_RATE, Cluster
from megatron_mome.planning.stage import PlannedStage
from megatron_mome.planning.traffic import transfers

_OVERHEAD_TOKENS = 1024  # each micro-batch costs as much as this many more tokens
_MEMORY_USE = 0.7  # the share of the memory's bandwidth, or the host link's, that is reached
# Of a pass and the traffic behind it, this share of the shorter is saved. It was measured with `mome bench link`.
_OVERLAP = 0.8
# A backward pass costs two forward passes, and recomputation adds one more to those three.
_PASSES, _RECOMPUTED_PASSES = 3, 4

TIME_ASSUMPTIONS = (
    f"Each micro-batch costs as much as {_OVERHEAD_TOKENS:,} more tokens.",
    "The megatron engine's dense gradients travel behind the last backward pass, and its weights behind the first "
    f"forward pass. That saves {_OVERLAP:.0%} of the shorter of the two, as it does on throttled CPU ranks. "
    "Nothing else overlaps.",
    "Experts are evenly loaded. Starting and validating take no time.",
)


def step_seconds(stages: list[PlannedStage], cluster: Cluster, block_flops: int, head_flops: int) -> dict[str, float]:
    """Return the parts of a step, each as long as on its slowest stage. The FLOPs are those of one token."""
    computes = [_flops(stage, block_flops, head_flops) / cluster.flop_rate for stage in stages]
    first = stages[0]
    updated_bytes = max(stage.updated_bytes for stage in stages)
    seconds = {
        "compute": max(computes),
        "bubble": max(computes) * (first.stages - 1) / (first.micro_batches * len(first.pieces)),
        "exchange": max(_exposed(stage, cluster, compute) for stage, compute in zip(stages, computes, strict=True)),
        "dense_update": max(stage.dense.update_flops for stage in stages) / cluster.flop_rate,
        "table_update": 2 * updated_bytes / (_MEMORY_USE * cluster.gpu.memory_rate),  # read, and then written
    }
    # One thread copies a row through a pinned buffer and the link, while the step does all of the above.
    per_byte = 1 / ROW_COPY_RATE + 1 / (_MEMORY_USE * cluster.gpu.host_rate)
    staging = per_byte * max(stage.host_link_bytes for stage in stages)
    return seconds | {"table_stall": max(0.0, staging - sum(seconds.values()))}


def _flops(stage: PlannedStage, block_flops: int, head_flops: int) -> float:
    """Return the FLOPs that one rank of the stage spends on a step's passes."""
    per_token = block_flops * len(stage.layers) / stage.config.layers * _passes(stage) / _PASSES
    if stage.has_head:
        per_token += head_flops
    return per_token * (stage.tokens + stage.micro_batches * _OVERHEAD_TOKENS)


def _passes(stage: PlannedStage) -> int:
    """Return how many forward passes cost as much as all that a block does for a micro-batch."""
    return _RECOMPUTED_PASSES if stage.settings.train.recompute else _PASSES


def _exposed(stage: PlannedStage, cluster: Cluster, compute: float) -> float:
    """Return the seconds of a stage's traffic that its `compute` seconds do not hide."""
    sending: dict[str | None, float] = defaultdict(float)  # by the pass that it is behind
    for transfer in transfers(stage):
        sending[transfer.behind] += cluster.seconds(transfer)

    micro_batch = compute / stage.micro_batches
    forward = micro_batch / _passes(stage)
    overlapping = min(sending["forward"], forward) + min(sending["backward"], micro_batch - forward)
    return sum(sending.values()) - _OVERLAP * overlapping
