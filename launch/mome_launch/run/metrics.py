"""A run's records: metrics.jsonl and TensorBoard events."""

import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from megatron_mome.training.loop import StepResult
from mome_checkpoints.errors import CheckpointError
from mome_launch.run.preflight import SOURCE_BPB
from mome_launch.run.session import Scores

_TAGS = {
    "loss": "train/loss",
    "extra_loss": "train/extra_loss",
    "grad_norm": "train/grad_norm",
    "lr_scale": "train/lr_scale",
    "tokens_per_s": "speed/tokens_per_s",
    "mfu": "speed/mfu",
    "table_stall_s": "speed/table_stall_s",
    "val_bpb": "val/bpb",
    "core": "val/core",
    "fact_accuracy": "val/fact_accuracy",
}
# Room in a line for all four scores, with their names and every digit.
_SCORE_BYTES = 140


class Metrics:
    """Writes a run's records. Opening it drops the steps after `steps_done`, which a resumed run takes again.

    A step's line is written before its checkpoint, and its scores are filled in after that.
    """

    def __init__(self, path: Path, steps_done: int) -> None:
        self._path = path
        self.last, self._line_start = _cut_after(path, steps_done)
        self._file = path.open("r+b")
        self._board = SummaryWriter(str(path.parent), purge_step=steps_done + 1, max_queue=1000, flush_secs=10)

    def record_step(self, result: StepResult, mfu: float, changed_from: dict[str, Any], awaits_scores: bool) -> None:
        """Add a line. `changed_from` has the old values of the settings that are new in this step."""
        values = vars(result) | {"mfu": mfu}
        del values["preempted"], values["expert_loads"]
        for name in ("extra_loss", "table_stall_s"):  # Most runs have neither.
            if not values[name]:
                del values[name]
        # The busiest expert's load over the mean: 1 is even.
        peaks = [max(load) * len(load) / max(sum(load), 1) for load in result.expert_loads]
        if peaks:
            values["expert_load"] = max(peaks)
        self.last = _without_nan(values)
        if changed_from:
            self.last["changed_from"] = changed_from
        self._append_line(spare_bytes=_SCORE_BYTES if awaits_scores else 0)
        self._plot(result.step, values, {f"expert_load/layer_{layer}": peak for layer, peak in enumerate(peaks)})

    def record_scores(self, step: int, scores: Scores) -> None:
        """Fill scores into the line of the newest step."""
        validation, core, fact_accuracy = scores
        values: dict[str, float] = {}
        details: dict[str, float] = {}
        if validation:
            values |= {"val_bpb": validation.score.bpb, "val_tokens": validation.score.tokens}
            values |= {SOURCE_BPB + name: bpb for name, bpb in validation.by_source.items()}
            details |= {f"val_by_source/{name}": bpb for name, bpb in validation.by_source.items()}
            for layer, used in validation.usage.items():
                details[f"gate_strength/layer_{layer}"] = used.gate
                details[f"effective_slots/layer_{layer}"] = used.effective_slots
                for slot, share in enumerate(used.slot_shares):
                    details[f"slot_usage_layer_{layer}/slot_{slot}"] = share
        if fact_accuracy is not None:
            values["fact_accuracy"] = fact_accuracy
        if core:
            values["core"] = core.core
            details |= {f"core/{label}": accuracy for label, accuracy in core.accuracies.items()}
        if self.last.get("step") != step:  # the file was deleted or cut short
            self.last = {"step": step}
            self._append_line(spare_bytes=_SCORE_BYTES)
        self.last |= _without_nan(values)
        self._rewrite_line()
        self._plot(step, values, details)

    def sync(self) -> None:
        """Put the records on disk. Call it before a checkpoint, so that none of its steps can go missing here."""
        os.fsync(self._file.fileno())
        self._board.flush()

    def close(self) -> None:
        self._board.close()
        with suppress(OSError):  # every write was flushed, so this could only repeat an error
            self._file.close()

    def _append_line(self, spare_bytes: int) -> None:
        self._line_start = self._file.seek(0, os.SEEK_END)
        self._write(json.dumps(self.last).encode() + b" " * spare_bytes + b"\n")

    def _rewrite_line(self) -> None:
        """Write over the last line in place, so that neither a kill nor a full disk can cost its step."""
        text = json.dumps(self.last).encode()
        room = self._file.seek(0, os.SEEK_END) - self._line_start - len(b"\n")
        self._write(b" " * (len(text) - room))  # if the file has to grow, it does so before the line is touched
        self._file.seek(self._line_start)
        self._write(text.ljust(room) + b"\n")

    def _write(self, content: bytes) -> None:
        try:
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from error

    def _plot(self, step: int, values: dict[str, float], details: dict[str, float]) -> None:
        scalars = {tag: values[key] for key, tag in _TAGS.items() if key in values} | details
        for tag, value in scalars.items():
            self._board.add_scalar(tag, value, step)


def _without_nan(values: dict[str, float]) -> dict[str, Any]:
    """Return the values with None for those that JSON cannot hold."""
    return {key: value if math.isfinite(value) else None for key, value in values.items()}


def _cut_after(path: Path, step: int) -> tuple[dict[str, Any], int]:
    """Return the last record that stays, and where its line starts. A line that a crash left unfinished goes too."""
    last: dict[str, Any] = {}
    last_start = size = 0
    with path.open("a+b") as file:
        file.seek(0)
        for number, line in enumerate(file, 1):
            if last.get("step", 0) >= step or not line.endswith(b"\n"):
                break
            try:
                record = json.loads(line) if line.strip() else last
                if record and record["step"] > step:
                    break
            except (ValueError, KeyError, TypeError) as error:
                raise CheckpointError(f"Line {number} of {path} is not a step's record; remove it.") from error
            last, last_start, size = record, size, size + len(line)
        file.truncate(size)
    return last, last_start
