"""A run's records: metrics.jsonl and TensorBoard events."""

import json
import math
import os
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from megatron_mome.training.loop import StepResult
from mome_checkpoints.errors import CheckpointError
from mome_launch.session import Scores

_TAGS = {
    "loss": "train/loss",
    "grad_norm": "train/grad_norm",
    "lr_scale": "train/lr_scale",
    "tokens_per_s": "speed/tokens_per_s",
    "mfu": "speed/mfu",
    "val_bpb": "val/bpb",
    "core": "val/core",
    "fact_accuracy": "val/fact_accuracy",
}


class Metrics:
    """Opening it drops the steps after `steps_done`, which a resumed run takes again."""

    def __init__(self, path: Path, steps_done: int) -> None:
        self.last = _cut_after(path, steps_done)
        self._file = path.open("a", encoding="utf-8")
        self._board = SummaryWriter(str(path.parent), purge_step=steps_done + 1, max_queue=1000, flush_secs=10)

    def record(self, result: StepResult, mfu: float, scores: Scores) -> None:
        validation, core, fact_accuracy = scores
        values = vars(result) | {"mfu": mfu}
        del values["preempted"], values["expert_loads"]
        # The busiest expert's load over the mean: 1 is even.
        peaks = [max(load) * len(load) / max(sum(load), 1) for load in result.expert_loads]
        if peaks:
            values["expert_load"] = max(peaks)
        if validation:
            values |= {"val_bpb": validation.score.bpb, "val_tokens": validation.score.tokens}
        if fact_accuracy is not None:
            values["fact_accuracy"] = fact_accuracy
        if core:
            values["core"] = core.core
        # JSON has no NaN.
        self.last = {key: value if math.isfinite(value) else None for key, value in values.items()}
        self._file.write(json.dumps(self.last) + "\n")
        self._file.flush()
        scalars = {tag: values[key] for key, tag in _TAGS.items() if key in values}
        scalars |= {f"expert_load/layer_{layer}": peak for layer, peak in enumerate(peaks)}
        scalars |= {f"core/{label}": accuracy for label, accuracy in core.accuracies.items()} if core else {}
        for layer, used in validation.usage.items() if validation else ():
            scalars[f"gate_strength/layer_{layer}"] = used.gate
            scalars[f"effective_slots/layer_{layer}"] = used.effective_slots
            scalars |= {f"slot_usage_layer_{layer}/slot_{slot}": share for slot, share in enumerate(used.slot_shares)}
        for tag, value in scalars.items():
            self._board.add_scalar(tag, value, values["step"])

    def sync(self) -> None:
        """Call before a checkpoint, so that no step that it holds can go missing here."""
        os.fsync(self._file.fileno())
        self._board.flush()

    def close(self) -> None:
        self._board.close()
        self._file.close()


def _cut_after(path: Path, step: int) -> dict[str, Any]:
    """Returns the last record that stays. A line that a crash left unfinished goes too."""
    last: dict[str, Any] = {}
    size = 0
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
            last, size = record, size + len(line)
        file.truncate(size)
    return last
