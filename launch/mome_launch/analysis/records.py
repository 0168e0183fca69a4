"""What finished and unfinished runs have written down."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron_mome.model.config import ModelConfig
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.store.manifest import Checkpoint
from mome_checkpoints.store.run_folder import RunFolder, find_checkpoint
from mome_launch.run.branch import Branch
from mome_launch.run.changes import describe_change, differences, experiment
from mome_launch.run.preflight import METRICS, SOURCE_BPB

_METRICS = ("step", "loss", "tokens_per_s", "val_bpb", "val_tokens", "core")


@dataclass(frozen=True)
class RunRecord:
    """A run as far as one of its checkpoints."""

    name: str
    checkpoint: Checkpoint
    settings: dict[str, Any]
    config: ModelConfig
    metrics: dict[str, np.ndarray]  # a value for each step up to the checkpoint's; NaN where there is none
    history: tuple[str, ...]  # the settings that it learned under before they changed on a resume
    branch: Branch | None  # whose metrics begin after its step

    @property
    def step(self) -> int:
        return self.checkpoint.provenance.step

    @property
    def seed(self) -> int:
        return self.settings["run.seed"]

    @property
    def step_tokens(self) -> int:
        return self.settings["train.batch_rows"] * self.config.context

    @property
    def experiment(self) -> dict[str, Any]:
        return experiment(self.settings, self.config)

    @property
    def sources(self) -> list[str]:
        """The names of a mixture's data sets that have been scored."""
        return [key.removeprefix(SOURCE_BPB) for key in self.metrics if key.startswith(SOURCE_BPB)]

    def last(self, metric: str) -> float | None:
        """Return a metric at the checkpoint's own step, so that it belongs to the tokens that stand beside it."""
        value = self.metrics[metric][-1] if metric in self.metrics else np.nan
        return None if np.isnan(value) else float(value)


def departures(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> list[str]:
    """Describe each expected setting that has another value. One that is missing counts as None."""
    found = {key: actual.get(key) for key in expected}
    return [describe_change(key, change, ", not") for key, change in differences(expected, found).items()]


def read_runs(names: Sequence[str | Path]) -> list[RunRecord]:
    """Read the named runs, checkpoints and folders of runs. A checkpoint that is named twice counts once."""
    found: dict[Path, RunRecord] = {}
    for path in (run for name in names for run in _runs_in(Path(name).expanduser())):
        checkpoint = find_checkpoint(path)
        if checkpoint.folder.resolve() not in found:
            records = checkpoint.folder.resolve().parent.parent / METRICS
            branch = Branch.recorded_in(checkpoint)
            metrics, history = _read_metrics(records, branch.step if branch else 0, checkpoint.provenance.step)
            found[checkpoint.folder.resolve()] = RunRecord(
                name=str(path),
                checkpoint=checkpoint,
                settings=checkpoint.settings(),
                config=checkpoint.provenance.config,
                metrics=metrics,
                history=history,
                branch=branch,
            )
    return list(found.values())


def _runs_in(path: Path) -> list[Path]:
    if RunFolder(path).steps() or not path.is_dir():
        return [path]
    runs = [child for child in sorted(path.iterdir()) if RunFolder(child).steps() or (child / METRICS).exists()]
    if unsaved := [run for run in runs if not RunFolder(run).steps()]:
        # Leaving out a seed that diverged would flatter its group.
        raise CheckpointError(f"{unsaved[0]} has started but has no checkpoint. Wait for it, or name the other runs.")
    return runs or [path]


def _read_metrics(path: Path, first: int, step: int) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    """Return the metrics and history of a run that began after step `first`, up to `step`.

    A resumed run takes the later steps again.
    """
    if not path.is_file() or not step:
        raise CheckpointError(f"{path} is missing or empty. Give a run that was trained, or use `mome eval`.")
    table = np.full((step, len(_METRICS)), np.nan)
    history: list[str] = []
    of_sources: dict[str, np.ndarray] = defaultdict(lambda: np.full(step, np.nan))
    for values, record in _lines(path, step):
        steps_before = int(values[0]) - 1
        table[steps_before] = values
        for key in filter(lambda key: key.startswith(SOURCE_BPB), record):
            of_sources[key][steps_before] = record[key]
        history += [f"{key}={value} up to step {steps_before}" for key, value in record["changed_from"].items()]
    if missing := (first + 1 + np.flatnonzero(np.isnan(table[first:, 0]))).tolist():
        raise CheckpointError(f"{path} lacks step {missing[0]} of the checkpoint's {step}; restore the whole file.")
    table[np.isinf(table)] = np.nan
    return dict(zip(_METRICS, table.T, strict=True)) | of_sources, tuple(history)


def _lines(path: Path, last_step: int) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
    """Yield each step's metrics and its record, whose `changed_from` has the settings that changed just before it."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
                values = np.array([record.get(key) for key in _METRICS], dtype=float)
                record["changed_from"] = dict(record.get("changed_from", {}))
                if not values[0] >= 1:
                    raise ValueError("no step")
            except (ValueError, TypeError, AttributeError) as error:
                raise CheckpointError(f"Line {number} of {path} is not a step's record; remove it.") from error
            if values[0] <= last_step:
                yield values, record
            if values[0] >= last_step:
                return
