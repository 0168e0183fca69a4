"""Bytes that the fullest rank of a stage holds, by kind."""

from megatron_mome.bank.sizes import bank_bytes, entries_bytes
from megatron_mome.planning.activations import activation_bytes, certain_activation_bytes
from megatron_mome.planning.dense import DenseSizes
from megatron_mome.planning.stage import FP32, PlannedStage, StageShape

_ID_BYTES = 4
_STAGED_STEPS = 3  # One step's rows are in use, one's are arriving, and one's are going back.
_BUFFER_SLACK = 1.1  # a table's buffers grow a little past the largest step, which is above the mean


def memory_bytes(stage: PlannedStage) -> dict[str, int]:
    """Return the bytes that the stage's fullest rank holds on its device at the peak of a step."""
    kinds = _dense_state(stage, stage.dense) | {
        "table_shards": 0 if stage.on_host else _table_shards(stage),
        "working_set": _working_set(stage),
        # Rows travel before the first activation is made, and their gradients after the last is freed.
        "activations": max(activation_bytes(stage), _exchange_buffer(stage)),
    }
    if stage.on_host:
        kinds["staged_rows"] = _STAGED_STEPS * stage.updated_bytes
    if stage.config.bank:
        kinds["bank"] = bank_bytes(stage.config)
    return {kind: round(size) for kind, size in kinds.items()}


def certain_bytes(stage: StageShape, dense: DenseSizes) -> dict[str, float]:
    """Return the bytes that a rank which owns `dense` cannot do without, whatever the text, in any memory."""
    state: dict[str, float]
    if stage.deepspeed:
        # Its own buffers are left out. Every rank builds the whole model before ZeRO 3 shards it.
        state = {
            "weights": stage.itemsize * dense.held,
            "gradients": FP32 * dense.owned,
            "optimizer": FP32 * (dense.owned + dense.moments),
        }
    else:
        state = _dense_state(stage, dense)
    return {
        **state,
        "table_shards": _table_shards(stage),
        "bank": entries_bytes(stage.config),
        "batch": _ID_BYTES * stage.tokens,
        "activations": certain_activation_bytes(stage),
    }


def _dense_state(stage: StageShape, dense: DenseSizes) -> dict[str, float]:
    zero = stage.settings.parallel.zero
    if stage.deepspeed:
        # DeepSpeed's own shards come on top of each owner's weights and gradients.
        shard = dense.held / stage.ranks
        return {
            "weights": stage.itemsize * (stage.kept_whole + (shard if zero == 3 else 0)),
            "gradients": FP32 * (dense.owned + (shard if zero > 1 else dense.held)),
            "optimizer": FP32 * (dense.owned + dense.moments + shard),
        }
    fp32_copies = dense.owned if stage.itemsize < FP32 else 0
    return {
        "weights": stage.itemsize * dense.held,
        "gradients": FP32 * dense.trained,
        "optimizer": FP32 * (fp32_copies + dense.moments),
    }


def _table_shards(stage: StageShape) -> int:
    """Return the bytes of a rank's rows of all tables, with their optimizer state."""
    return stage.tables * stage.owned_rows * stage.row_bytes


def _exchange_buffer(stage: PlannedStage) -> float:
    """Return the bytes of the rows that the busiest owner sends in one exchange, or of their gradients."""
    if stage.ranks == 1 or stage.settings.memory.fetch == "slots":
        return 0
    return stage.tables_together * stage.most_asked * stage.row_size * stage.itemsize


def _working_set(stage: PlannedStage) -> float:
    """Return the bytes of the rows that a rank fetches in a step, and of their gradients."""
    table_rows = stage.config.table_shape[0]
    wanted = min(_BUFFER_SLACK * stage.wanted, table_rows)
    touched = min(_BUFFER_SLACK * stage.most_touched, table_rows)
    # One fp32 buffer holds the working set's gradients, and then those of the owner's rows.
    read = stage.itemsize * wanted + FP32 * max(wanted, touched)
    unread = FP32 * touched
    if stage.settings.memory.fetch == "slots":
        read += stage.itemsize * wanted  # An owner serves slots from a copy of the rows that it was asked for.
    return (stage.tables_read * read + (stage.tables - stage.tables_read) * unread) * stage.row_size
