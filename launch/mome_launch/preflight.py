"""Everything that can refuse a run without loading torch: its layout, data, folder and starting point."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.layout import check_layout
from megatron_mome.settings.schema import Settings
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.lock import LOCK, was_locked
from mome_checkpoints.manifest import MANIFEST, Checkpoint
from mome_checkpoints.run_folder import RunFolder, find_checkpoint
from mome_data.dataset import Dataset
from mome_launch.run_data import open_data

METRICS, STATUS = "metrics.jsonl", "status.json"


@dataclass(frozen=True)
class Start:
    """The checkpoint that a run resumes, or only takes its weights from. None is a fresh start."""

    checkpoint: Checkpoint | None
    resumes: bool


def job_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def preflight(settings: Settings, ranks: int) -> tuple[RunFolder, Dataset]:
    check_layout(settings, ranks)
    run = RunFolder(Path(settings.run.dir).expanduser())
    if run.path.exists() and not run.path.is_dir():
        raise SettingsError(f"run.dir={run.path} is a file; name a folder.")
    if (run.path / MANIFEST).exists() and run.path.absolute().parent.name == "checkpoints":
        raise SettingsError(f"run.dir={run.path} is a checkpoint; give its run's folder, or use run.init_from.")
    if not run.steps():
        _refuse_to_overwrite(run)
    return run, open_data(settings, run)


def find_start(settings: Settings, run: RunFolder, dataset: Dataset) -> Start:
    """Refuses a checkpoint that these settings and data cannot continue."""
    if checkpoint := run.latest():
        _check_resume(settings, run, dataset, checkpoint)
        return Start(checkpoint, resumes=True)
    if not settings.run.init_from:
        return Start(None, resumes=False)
    checkpoint = find_checkpoint(Path(settings.run.init_from).expanduser())
    problem = f"run.init_from={settings.run.init_from} does not fit this run"
    if changes := _changes(checkpoint.settings(), settings, _shape_keys(settings)):
        raise SettingsError(f"{problem}: {'; '.join(changes)}. Use its settings.")
    if _tokenizer_change(checkpoint, dataset):
        raise SettingsError(f"{problem}: its tokenizer differs. Use `mome prepare --tokenizer {checkpoint.folder}`.")
    return Start(checkpoint, resumes=False)


def _refuse_to_overwrite(run: RunFolder) -> None:
    """Without a checkpoint, training starts again and replaces the folder's records."""
    for path in (run.path / METRICS, run.path / STATUS, run.path / LOCK):
        if path.exists() and path.stat().st_size and not was_locked(run.path):
            raise CheckpointError(f"{path} is not from a run of ours and would be lost; set another run.dir.")
    if (run.path / STATUS).exists() and '"running"' not in (run.path / STATUS).read_text():
        raise CheckpointError(
            f"{run.checkpoints} is empty or gone, and starting again would erase the run's records. "
            "Put a checkpoint back, or set another run.dir."
        )


def _check_resume(settings: Settings, run: RunFolder, dataset: Dataset, checkpoint: Checkpoint) -> None:
    saved, step = checkpoint.settings(), checkpoint.provenance.step
    misfits = _changes(saved, settings, _shape_keys(settings)) + _tokenizer_change(checkpoint, dataset)
    changes = misfits + _changes(saved, settings, ["run.seed", "train.batch_rows"])
    if settings.run.init_from and Path(settings.run.init_from).resolve() != Path(saved["run.init_from"]).resolve():
        changes += _changes(saved, settings, ["run.init_from"])
    if checkpoint.provenance.data_fingerprint != dataset.fingerprint:
        changes.append(f"data.path={settings.data.path} is another data set than {saved['data.path']} was")
    if settings.train.steps < step:
        changes.append(f"train.steps is {settings.train.steps} but was {saved['train.steps']}, and {step} are done")
    if changes:
        weights = "cannot take weights into another shape or tokenizer" if misfits else f"can start it from {run.path}"
        raise SettingsError(
            f"Cannot resume {run.path}: {'; '.join(changes)}. Change that back, or set another run.dir for a new run; "
            f"run.init_from {weights}."
        )


def _shape_keys(settings: Settings) -> list[str]:
    """The keys that decide what the weights are and mean."""
    keys = [key for key in settings.flat() if key.startswith("model.")] + ["memory.kind", "moe.experts"]
    if settings.memory.kind != "none":
        keys += ["memory.slots", "memory.top_k", "memory.rows"]
        keys += ["memory.bigram_factor"] if settings.memory.rows == "bigram" else []
    return keys + (["moe.top_k", "moe.shared", "moe.width"] if settings.moe.experts else [])


def _changes(saved: dict[str, Any], settings: Settings, keys: list[str]) -> list[str]:
    now = settings.flat()
    return [f"{key} is {now[key]!r} but was {saved[key]!r}" for key in keys if now[key] != saved[key]]


def _tokenizer_change(checkpoint: Checkpoint, dataset: Dataset) -> list[str]:
    same = checkpoint.provenance.tokenizer_fingerprint == dataset.tokenizer_fingerprint
    return [] if same else ["data.path has another tokenizer"]
