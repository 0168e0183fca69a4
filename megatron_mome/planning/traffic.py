"""Bytes that a rank of a stage sends in a step, by kind. All-reduces and broadcasts count as a ring sends them."""

from typing import NamedTuple

from megatron_mome.planning.stage import FP32, PlannedStage

_ID_BYTES = 4
_ALL_REDUCE = 2  # passes over the data: a reduce-scatter and an all-gather


class Transfer(NamedTuple):
    """Some bytes that a rank sends to the others of a group."""

    kind: str
    size: float
    ranks: int  # of the group that it stays within
    stride: int = 1  # between those ranks
    ring: bool = False


def transfers(stage: PlannedStage) -> list[Transfer]:
    """Return all that one rank of the stage sends in a step."""
    dense = _deepspeed(stage) if stage.deepspeed else _dense(stage)
    return [*_tables(stage), *dense, *_activations(stage)]


def _to_others(ranks: int) -> float:
    """Return the share of evenly spread data that leaves a rank."""
    return (ranks - 1) / ranks


def _tables(stage: PlannedStage) -> list[Transfer]:
    group, copies = stage.table_size, stage.ranks // stage.table_size
    # For each row that a rank wants of another, its id and its gradient go there, and its weights come back.
    bytes_per_row = _ID_BYTES + 2 * stage.tables_read * stage.row_size * stage.itemsize
    # The copies of a table sum their gradients.
    summed = stage.tables * stage.touched * stage.row_size * FP32
    return [
        Transfer("table_rows", stage.wanted_of_others * bytes_per_row, ranks=group),
        Transfer("table_copies", _ALL_REDUCE * summed * _to_others(copies), ranks=copies, stride=group, ring=True),
    ]


def _dense(stage: PlannedStage) -> list[Transfer]:
    dense, found = stage.dense, []
    # All ranks of the stage hold the same weights, but for the experts, which only one rank in each group holds.
    on_every_rank = dense.trained - dense.trained_experts
    for count, stride in ((on_every_rank, 1), (dense.trained_experts, stage.expert_size)):
        ranks = stage.data_size // stride
        share = count * _to_others(ranks)
        published = stage.itemsize * share if stage.settings.parallel.zero else 0
        passes = 1 if stage.settings.parallel.zero else _ALL_REDUCE
        found.append(Transfer("gradients", passes * FP32 * share, ranks=ranks, stride=stride, ring=True))
        found.append(Transfer("weights", published, ranks=ranks, stride=stride, ring=True))

    # The two ends of a pipeline each hold a tied embedding, and sum its gradient.
    config = stage.config
    is_an_end = stage.stages > 1 and stage.stage in (0, stage.stages - 1)
    if config.tied and is_an_end and dense.trained == dense.held:
        found.append(Transfer("gradients", FP32 * config.padded_vocab * config.width, ranks=2, stride=stage.ranks // 2))
    return found


def _deepspeed(stage: PlannedStage) -> list[Transfer]:
    """Count in passes over the weights: DeepSpeed's own, then those between it and each weight's owner."""
    zero = stage.settings.parallel.zero
    one_pass = stage.dense.held * _to_others(stage.ranks)
    gradient_passes = {1: 2 + 2, 2: 2 * stage.micro_batches + 2, 3: stage.micro_batches + 1}[zero]
    # ZeRO 3 gathers the weights for each forward pass, and again for the backward pass unless it has kept them.
    gathers = stage.micro_batches * (2 - stage.kept_whole / stage.dense.held) if zero == 3 else 1
    return [
        Transfer("gradients", gradient_passes * FP32 * one_pass, ranks=stage.ranks, ring=True),
        Transfer("weights", (gathers + 1) * stage.itemsize * one_pass, ranks=stage.ranks, ring=True),
    ]


def _activations(stage: PlannedStage) -> list[Transfer]:
    config = stage.config
    channel_bytes = stage.tokens * stage.itemsize
    # Each piece sends its output forward and its input's gradient back, but not past an end of the pipeline.
    sends = 2 * len(stage.pieces)
    if stage.stage == 0:
        sends -= 1
    if stage.has_head:
        sends -= 1
    # To the experts and back, in the forward pass, in the backward pass, and when a block runs again.
    passes = 3 if stage.settings.train.recompute else 2
    trips = 2 * passes * len(stage.layers) * config.experts_per_token
    to_experts = trips * config.width * channel_bytes * _to_others(stage.expert_size)
    return [
        Transfer("pipeline", sends * config.boundary_width * channel_bytes, ranks=stage.stages, stride=stage.data_size),
        Transfer("experts", to_experts, ranks=stage.expert_size),
    ]
