"""Bytes that a stage's forward passes leave for their backward passes."""

import math
from functools import cache

import torch

from megatron_mome.model.attend import AttentionPlan, plan_attention
from megatron_mome.model.boundaries import Boundaries
from megatron_mome.model.config import ModelConfig
from megatron_mome.planning.stage import FP32, PlannedStage, StageShape

# For a candidate of the copy head: its token twice and its match's length in int64, and three numbers in fp32.
_CANDIDATE_BYTES = 3 * 8 + 3 * FP32


def activation_bytes(stage: PlannedStage) -> float:
    """Return what the backward passes need, with the head's logits and the rows on their way between buffers."""
    config, chunks = stage.config, len(stage.pieces)
    in_flight = _micro_batches_in_flight(stage)

    # Numbers for each token. With recomputation a block keeps only its input, until it runs again.
    blocks = [_block_channels(config, layer) + _memory_channels(config, layer) for layer in stage.layers]
    kept = len(blocks) * config.width if stage.settings.train.recompute else sum(blocks)
    channels = in_flight * (kept + chunks * config.boundary_width)
    channels += max(blocks, default=0)  # the block that the backward pass is working on
    if stage.has_head:
        channels += config.padded_vocab

    masks = in_flight * sum(_mask_numbers(config, piece.layers) for piece in stage.pieces)

    # Each micro-batch has a copy of the rows that it reads, and one more holds their gradient.
    rows = (in_flight * stage.micro_copies + 1) * stage.micro_wanted
    if stage.table_size > 1:
        rows += max(stage.wanted, stage.most_touched)  # on their way to or from their owners

    head_gradients = 2 * FP32 * config.padded_vocab * config.width if stage.has_head else 0
    candidates = _CANDIDATE_BYTES * stage.micro_tokens * config.copy_window if stage.has_head else 0
    numbers = stage.micro_tokens * channels + masks + rows * stage.row_size
    return stage.itemsize * numbers + head_gradients + candidates


def certain_activation_bytes(stage: StageShape) -> int:
    """Return the bytes that one micro-batch leaves for its backward pass, however the blocks are compiled."""
    config, train = stage.config, stage.settings.train
    if train.freeze != "none":
        return 0  # the blocks below the first memory keep nothing
    channels = config.width  # the block's input
    if not train.recompute:
        # Attention's queries, keys, values and output, and the feed-forward's first product. No compiler repeats those.
        channels += 2 * (config.heads + config.kv_heads) * config.head_dim
        channels += 0 if config.experts else config.hidden
    return stage.itemsize * stage.micro_tokens * len(stage.layers) * channels


def _micro_batches_in_flight(stage: StageShape) -> float:
    """Return how many micro-batches have run forward and not yet backward, once megatron-core's schedule is warm."""
    chunks = len(stage.pieces)
    later_stages = stage.stages - stage.stage - 1
    chunks_ahead = later_stages if chunks == 1 else 2 * later_stages + (chunks - 1) * stage.stages
    return min(chunks_ahead + 1, stage.micro_batches * chunks) / chunks


def _block_channels(config: ModelConfig, layer: int) -> int:
    """Return the numbers that a compiled block keeps for each token."""
    # Around each of two norms; queries, keys and values before and after their rotation; the attention's output.
    attention = 4 * config.width + (3 * config.heads + 4 * config.kv_heads) * config.head_dim
    if _attention_plan(config.context, config.window(layer)).band is not None:
        attention += config.heads * config.head_dim  # its output is kept in blocks, and again once they are joined
    if not config.experts:
        return attention + (3 if config.backbone.gated else 2) * config.hidden
    used = config.experts_per_token + config.shared_experts
    return attention + 2 * config.experts_per_token * config.width + 2 * used * config.expert_width


def _memory_channels(config: ModelConfig, layer: int) -> int:
    """Return the numbers that a layer's memory keeps for each token. Those of one row are too few to count."""
    rows = config.indexer.rows_per_token
    if rows == 1 or layer not in config.memory_layers:
        return 0
    # The joined rows, the key and the value that are made of them, and the state before the value is added.
    return rows * math.prod(config.table_shape[1:]) + 3 * config.width


def _mask_numbers(config: ModelConfig, layers: range) -> int:
    """Return the size of the masks of one forward pass. The layers with one window share theirs."""
    plans = [_attention_plan(config.context, window) for window in {config.window(layer) for layer in layers}]
    return sum(mask.numel() for plan in plans for mask in (plan.mask, plan.band) if mask is not None)


@cache
def _attention_plan(context: int, window: int | None) -> AttentionPlan:
    """Return the model's own plan for a training sequence, with masks that take no memory."""
    boundaries = Boundaries(queries=context, keys=context, device=torch.device("meta"))
    return plan_attention(boundaries, window, torch.float32)
