"""Bytes that the fullest rank of a stage holds, by kind."""

from megatron_mome.model.config import ModelConfig
from mome_launch.planning.stage import FP32, PlannedStage

_BUFFER_SLACK = 1.1  # a table's buffers grow a little past the largest step, which is above the mean


def memory_bytes(stage: PlannedStage) -> dict[str, int]:
    kinds = _dense_state(stage) | _table_state(stage) | {"activations": _activations(stage)}
    if stage.config.bank:
        # Ids, and the index's keys, hashes, lengths, list and filter, with each entry's origin.
        kinds["bank"] = stage.config.bank_entries * (4 * (stage.config.bank_length + 3) + 128 + 24 + 3 + 8 + 32 + 8)
    return {kind: round(size) for kind, size in kinds.items()}


def _dense_state(stage: PlannedStage) -> dict[str, float]:
    dense, zero = stage.dense, stage.settings.parallel.zero
    if stage.deepspeed:
        # DeepSpeed's own shards come on top of each owner's weights and gradients.
        return {
            "weights": stage.itemsize * (stage.kept_whole + dense.held / stage.ranks * (zero == 3)),
            "gradients": FP32 * (dense.owned + dense.held / (stage.ranks if zero > 1 else 1)),
            "optimizer": FP32 * (dense.owned + dense.moments + dense.held / stage.ranks),
        }
    fp32_copies = dense.owned if stage.itemsize < FP32 else 0
    return {
        "weights": stage.itemsize * dense.held,
        "gradients": FP32 * dense.trained,
        "optimizer": FP32 * (fp32_copies + dense.moments),
    }


def _table_state(stage: PlannedStage) -> dict[str, float]:
    wanted, touched = (min(_BUFFER_SLACK * rows, stage.config.table_shape[0]) for rows in (stage.wanted, stage.touched))
    # One fp32 buffer holds the working set's gradients, and then those of the owner's rows.
    read = stage.itemsize * wanted + FP32 * max(wanted, touched)
    unread = FP32 * touched
    return {
        "table_shards": 3 * FP32 * stage.tables * stage.owned_rows * stage.row_size,
        "working_set": (stage.tables_read * read + (stage.tables - stage.tables_read) * unread) * stage.row_size,
    }


def _activations(stage: PlannedStage) -> float:
    """What the backward pass needs, the head's logits, and rows on their way between buffers."""
    config, chunks = stage.config, len(stage.parts)
    later = stage.stages - stage.stage - 1
    # Chunks that have run forward and not yet backward, as megatron-core's schedules warm up.
    ahead = later if chunks == 1 else 2 * later + (chunks - 1) * stage.stages
    in_flight = min(ahead + 1, stage.micro_batches * chunks) / chunks
    block = _block_channels(config)
    kept = config.width if stage.settings.train.recompute else block
    channels = in_flight * (len(stage.layers) * kept + chunks * config.boundary_width) + block
    channels += config.padded_vocab * stage.has_head
    copied_rows = (in_flight * stage.tables_read + bool(stage.tables_read)) * stage.micro_wanted
    sent_rows = stage.wanted * bool(stage.tables) * (stage.table_size > 1)
    head_gradients = 2 * FP32 * config.padded_vocab * config.width * stage.has_head
    return (
        stage.itemsize * (stage.micro_tokens * channels + (copied_rows + sent_rows) * stage.row_size) + head_gradients
    )


def _block_channels(config: ModelConfig) -> int:
    """Numbers that a compiled block keeps for each token."""
    # Around each of two norms; queries, keys and values before and after their rotation; the attention's output.
    attention = 4 * config.width + (3 * config.heads + 4 * config.kv_heads) * config.head_dim
    if not config.experts:
        return attention + (2 if config.backbone == "nanochat" else 3) * config.hidden
    used = config.experts_per_token + config.shared_experts
    return attention + 2 * config.experts_per_token * config.width + 2 * used * config.expert_width
