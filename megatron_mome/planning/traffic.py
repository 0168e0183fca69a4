"""What a rank of a stage sends in a step, by kind. All-reduces and broadcasts count as a ring sends them."""

from collections.abc import Iterator
from functools import partial

from megatron_mome.planning.cluster import Transfer
from megatron_mome.planning.dense import Exchanged
from megatron_mome.planning.stage import FP32, PlannedStage

_ID_BYTES = 4
_ALL_REDUCE = 2  # passes over the data: a reduce-scatter and an all-gather


def transfers(stage: PlannedStage) -> list[Transfer]:
    """Return all that one rank of the stage sends in a step."""
    dense = _deepspeed(stage) if stage.deepspeed else _dense(stage)
    norm = _ring("gradients", size=0, calls=1, ranks=stage.ranks, passes=_ALL_REDUCE)
    return [*_tables(stage), *dense, norm, *_activations(stage)]


def _to_others(ranks: int) -> float:
    """Return the share of evenly spread data that leaves a rank."""
    return (ranks - 1) / ranks


def _ring(kind: str, *, size: float, calls: float, ranks: int, stride: int = 1, passes: float = 1) -> Transfer:
    """Return `calls` collectives over `size` bytes in all. One pass is a reduce-scatter or an all-gather."""
    sent, messages = passes * size * _to_others(ranks), passes * calls * (ranks - 1)
    return Transfer(kind, sent, messages=messages, ranks=ranks, stride=stride, ring=True)


def _all_to_all(kind: str, *, sent: float, calls: int, ranks: int, stride: int = 1, most: float = 0) -> Transfer:
    return Transfer(kind, sent, messages=calls * (ranks - 1), ranks=ranks, stride=stride, most=most)


def _tables(stage: PlannedStage) -> Iterator[Transfer]:
    if not stage.tables:
        return
    group = stage.table_size
    # For each row that a rank wants of another, its id and its gradient go there, and its weights come back.
    bytes_per_row = _ID_BYTES + 2 * stage.tables_read * stage.row_size * stage.itemsize
    by_slot = stage.settings.memory.fetch == "slots"
    fetches = stage.micro_batches * len(stage.memory_layers) if by_slot else stage.exchanges
    calls = fetches + stage.exchanges
    yield _all_to_all("table_rows", sent=stage.wanted_of_others * bytes_per_row, calls=calls, ranks=group)

    # The copies of a table sum their gradients.
    summed, copies = stage.tables * stage.touched * stage.row_size * FP32, stage.ranks // group
    yield _ring("table_copies", size=summed, calls=stage.exchanges, ranks=copies, stride=group, passes=_ALL_REDUCE)


def _dense(stage: PlannedStage) -> Iterator[Transfer]:
    for weights in stage.dense.exchanged:
        # All ranks of the stage hold the same weights, but for the experts, which only one rank in each group holds.
        stride = stage.expert_size if weights.kind.spread else 1
        yield from _buckets(weights, stride, stage.itemsize)
        if weights.handed_over:
            for kind, itemsize in (("gradients", FP32), ("weights", stage.itemsize)):
                mean, most = itemsize * weights.handed_over / weights.ranks, itemsize * weights.most_handed_over
                yield _all_to_all(kind, sent=mean, most=most, calls=1, ranks=weights.ranks, stride=stride)
        if weights.kind.tied:
            # The two ends of a pipeline each hold the embedding, and sum the gradient of the rows that they own.
            size = FP32 * sum(weights.first + weights.later) / (weights.ranks if weights.kind.sharded else 1)
            yield _ring("gradients", size=size, calls=1, ranks=2, stride=stage.ranks // 2, passes=_ALL_REDUCE)


def _buckets(weights: Exchanged, stride: int, itemsize: int) -> Iterator[Transfer]:
    """Yield the rings of one set of weights.

    The first buckets have no pass to hide behind: their gradients are ready last, and their weights are needed first.
    """
    sharded = weights.kind.sharded
    for sizes, can_hide in ((weights.first, False), (weights.later, True)):
        ring = partial(_ring, calls=len(sizes), ranks=weights.ranks, stride=stride)
        summing = ring("gradients", size=FP32 * sum(sizes), passes=1 if sharded else _ALL_REDUCE)
        yield summing._replace(behind="backward") if can_hide else summing
        if sharded:
            gathering = ring("weights", size=itemsize * sum(sizes))
            yield gathering._replace(behind="forward") if can_hide else gathering


def _deepspeed(stage: PlannedStage) -> Iterator[Transfer]:
    """Count in passes over the weights: DeepSpeed's own, then those between it and each weight's owner."""
    zero, held = stage.settings.parallel.zero, stage.dense.held
    ring = partial(_ring, calls=len(stage.layers), ranks=stage.ranks)  # about one collective for each block in a pass
    gradient_passes = {1: 2 + 2, 2: 2 * stage.micro_batches + 2, 3: stage.micro_batches + 1}[zero]
    yield ring("gradients", size=FP32 * held, passes=gradient_passes)
    # ZeRO 3 gathers the weights for each forward pass, and again for the backward pass unless it has kept them.
    gathers = stage.micro_batches * (2 - stage.kept_whole / held) if zero == 3 else 1
    yield ring("weights", size=stage.itemsize * held, passes=gathers + 1)


def _activations(stage: PlannedStage) -> Iterator[Transfer]:
    config = stage.config
    channel_bytes = stage.tokens * stage.itemsize
    # Each piece sends its output forward and its input's gradient back, but not past an end of the pipeline.
    sends = 2 * len(stage.pieces)
    if stage.stage == 0:
        sends -= 1
    if stage.has_head:
        sends -= 1
    size, messages = sends * config.boundary_width * channel_bytes, sends * stage.micro_batches
    yield Transfer("pipeline", size, messages=messages, ranks=stage.stages, stride=stage.data_size)

    # To the experts and back, in the forward pass, in the backward pass, and when a block runs again.
    passes = 3 if stage.settings.train.recompute else 2
    trips = 2 * passes * len(stage.layers)
    sent = trips * config.experts_per_token * config.width * channel_bytes * _to_others(stage.expert_size)
    yield _all_to_all("experts", sent=sent, calls=trips * stage.micro_batches, ranks=stage.expert_size)
