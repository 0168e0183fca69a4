"""Everything that can refuse a run without loading torch: its layout, data, folder and starting point."""

import json
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from megatron_mome.bank.fact_set import TEXT
from megatron_mome.bank.marks import EDITABLE_MODES, MARKS
from megatron_mome.evaluation.core_tasks import read_tasks
from megatron_mome.model.config import ModelConfig
from megatron_mome.settings.architecture import model_config, shape_of_weights, shape_settings
from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.layout import check_layout
from megatron_mome.settings.schema import Settings
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.formats.group_map import read_groups
from mome_checkpoints.open_model import open_model
from mome_checkpoints.source import CheckpointSource, ModelSource
from mome_checkpoints.store.bank_log import LOG
from mome_checkpoints.store.lock import LOCK, was_locked
from mome_checkpoints.store.manifest import MANIFEST, Checkpoint
from mome_checkpoints.store.run_folder import RunFolder
from mome_checkpoints.store.trunk import Trunk, link_trunk, open_trunk
from mome_data.dataset import Dataset
from mome_data.mixture import Corpus
from mome_data.tokenizer import Tokenizer
from mome_launch.run.branch import Branch
from mome_launch.run.changes import changes_since, describe_change, result_changes
from mome_launch.run.data import locate_tokenizer, open_data
from mome_launch.run.facts import build_if_needed, facts_folder, open_facts
from mome_launch.run.going_on import changes_that_matter, check_branch, check_resume

if TYPE_CHECKING:
    from mome_launch.run.bank_start import BankStart

METRICS, STATUS = "metrics.jsonl", "status.json"
SOURCE_BPB = "val_bpb/"  # in a step's record, before the name of each source of a mixture


@dataclass(frozen=True)
class Start:
    """The checkpoint that a run goes on from, or else the model that it takes its weights from, if any."""

    checkpoint: Checkpoint | None
    resumes: bool
    source: ModelSource | None = None
    branch: Branch | None = None  # if the run is one
    trunk: Trunk | None = None  # if the checkpoint is not yet the branch's own
    bank: "BankStart | None" = None  # if a stored bank must be brought up to date

    def settled(self, settings: Settings) -> Settings:
        """Return the settings with what the checkpoint decides: where the run came from, and a cooldown's end."""
        if self.checkpoint is None:
            return settings
        saved = self.checkpoint.settings()
        branch_from = self.trunk.named if self.trunk else saved["run.branch_from"]
        run = replace(settings.run, init_from=saved["run.init_from"], branch_from=branch_from)
        train = settings.train
        if self.branch and train.cooldown:  # a live trunk may have moved on since the settings were read
            train = replace(train, steps=self.branch.step + train.cooldown)
        return replace(settings, run=run, train=train)

    def linked(self, run: RunFolder) -> "Start":
        """Return this start with a trunk's checkpoint safe from pruning, in the run's own folder."""
        if self.trunk is None:
            return self
        trunk = link_trunk(run, self.trunk)
        return replace(self, checkpoint=trunk.checkpoint, trunk=trunk)


def job_size() -> int:
    """Return the number of ranks: that of the program's own process group, or else the one that torchrun states."""
    group = _default_group()
    return group.size() if group else int(os.environ.get("WORLD_SIZE", 1))


def job_rank() -> int:
    """Return this process's number among the ranks that `job_size` counts."""
    group = _default_group()
    return group.rank() if group else int(os.environ.get("RANK", 0))


def _default_group() -> Any:
    distributed = sys.modules.get("torch.distributed")  # without it there is no group, and it takes seconds to import
    return distributed.group.WORLD if distributed else None


def preflight(settings: Settings, ranks: int) -> tuple[RunFolder, Corpus]:
    """Check a run's layout and folder, and open its data. Built-in text and facts are prepared here."""
    check_layout(settings, ranks)
    run = RunFolder(Path(settings.run.dir).expanduser())
    if run.path.exists() and not run.path.is_dir():
        raise SettingsError(f"run.dir={run.path} is a file; name a folder.")
    if (run.path / MANIFEST).exists() and run.path.absolute().parent.name == "checkpoints":
        raise SettingsError(f"run.dir={run.path} is a checkpoint; give its run's folder, or use run.init_from.")
    if not run.steps():
        _refuse_to_overwrite(run)
    return run, _open_data_and_facts(settings, run) if settings.bank.path else open_data(settings, run)


def _open_data_and_facts(settings: Settings, run: RunFolder) -> Corpus:
    """Build the run's facts if need be, and return its text. Without data.path, that is the facts' own."""
    dataset = open_data(settings, run) if settings.data.paths else None
    tokenizer: str | Path | None = None  # with none to follow, the facts get a new one
    if dataset:
        tokenizer = dataset.tokenizer_path
    elif checkpoint := run.latest():
        tokenizer = checkpoint.folder
    elif settings.run.branch_from:
        tokenizer = locate_tokenizer(str(open_trunk(run, settings.run.branch_from).checkpoint.folder))
    elif settings.run.init_from:
        tokenizer = locate_tokenizer(settings.run.init_from)
    build_if_needed(settings, tokenizer)

    facts = open_facts(settings)
    assert facts is not None
    dataset = dataset or Dataset(facts_folder(settings) / TEXT)
    if not facts.tokenizer.agrees_with(Tokenizer.load(dataset.tokenizer_path)):
        raise SettingsError(
            f"bank.path={settings.bank.path} has another tokenizer than the data. "
            f"Use `mome bank build --tokenizer {dataset.tokenizer_path}`."
        )
    return dataset


def find_start(settings: Settings, run: RunFolder, dataset: Corpus) -> Start:
    """Return what the run starts from, and refuse a checkpoint that these settings and data cannot continue."""
    start = _stored_start(settings, run, dataset)
    return replace(start, bank=_bank_start(settings, start))


def _bank_start(settings: Settings, start: Start) -> "BankStart | None":
    """Merge the run's facts and logged writes into the bank that it starts with. Only this may load torch."""
    checkpoint = start.checkpoint
    source = CheckpointSource.of(checkpoint) if checkpoint else start.source
    if source is None or source.config.bank not in EDITABLE_MODES:
        return None
    facts = open_facts(settings)
    if checkpoint and MARKS in checkpoint.shapes and not checkpoint.later_writes:
        is_unchanged = source.facts_fingerprint == (facts.fingerprint if facts else "")
        if is_unchanged:
            return None
    from mome_launch.run.bank_start import plan_bank_start

    return plan_bank_start(settings, source, facts, start.resumes)


def _stored_start(settings: Settings, run: RunFolder, dataset: Corpus) -> Start:
    if checkpoint := run.latest():
        check_resume(settings, run, dataset, checkpoint)
        return Start(checkpoint.with_later_writes(), resumes=True, branch=Branch.recorded_in(checkpoint))
    if settings.run.branch_from:
        trunk = open_trunk(run, settings.run.branch_from)
        branch = Branch.begin(trunk, settings, dataset)
        start = Start(trunk.checkpoint, resumes=True, branch=branch, trunk=trunk)
        check_branch(start.settled(settings), dataset, trunk, branch)
        return start
    config = model_config(settings, dataset.vocab_size, dataset.seq_len)
    source = None
    if settings.run.init_from:
        source = _fitting_source(settings.run.init_from, config, dataset)
    elif settings.train.freeze != "none":
        raise SettingsError("train.freeze=backbone would keep random weights; name a trained model in run.init_from.")

    # These two are read here only so that a fault in them shows before any rank starts.
    if config.group_size > 1 and not (source and source.config.group_size > 1):
        given_groups(settings, config, dataset)
    if settings.eval.core:
        read_tasks(Path(settings.eval.core).expanduser())
    return Start(checkpoint=None, resumes=False, source=source)


def refuse_stale_results(settings: Settings, start: Start, dataset: Corpus) -> None:
    """Refuse new settings for a run with no step left to take, whose old results would pass for theirs."""
    if start.checkpoint is None:
        return
    from megatron_mome.training.build import with_steps  # this loads torch

    step = start.checkpoint.provenance.step
    settings = with_steps(start.settled(settings), dataset.vocab_size, dataset.seq_len)
    config = model_config(settings, dataset.vocab_size, dataset.seq_len)
    if step < settings.last_step:
        return
    limit = "train.steps" if step >= settings.train.steps else "run.stop_after"
    if start.trunk:
        raise SettingsError(
            f"run.branch_from={start.trunk.named} is at step {step}, and this run would stop at {settings.last_step}. "
            f"Raise {limit}, or branch from an earlier checkpoint."
        )
    changes = result_changes(changes_since(start.checkpoint, settings, config), settings, config)
    if changes:
        listed = "; ".join(describe_change(key, change) for key, change in changes.items())
        train_on = "branch from it" if settings.train.cooldown and step >= settings.train.steps else f"raise {limit}"
        raise SettingsError(
            f"{settings.run.dir} has taken its {step} steps with other settings: {listed}. "
            f"Change that back, {train_on} to train on, set another run.dir for a new run, "
            "or score this one anew with `mome eval`."
        )


def has_ended(run: RunFolder) -> bool:
    """Tell whether the last job in this folder got to its end, which comes after its last scores."""
    path = run.path / STATUS
    return path.is_file() and json.loads(path.read_bytes())["state"] in ("finished", "stopped")


def given_groups(settings: Settings, config: ModelConfig, dataset: Corpus) -> np.ndarray:
    """Return each token's group, from the map that memory.groups names."""
    if not settings.memory.groups:
        raise SettingsError("memory.rows=grouped needs a map in memory.groups; make one with `mome groups`.")
    path, tokenizer = Path(settings.memory.groups).expanduser(), Tokenizer.load(dataset.tokenizer_path)
    return read_groups(path, config.vocab_size, config.group_size, tokenizer)


def _fitting_source(name: str, config: ModelConfig, dataset: Corpus) -> ModelSource:
    """Open the model that a new run starts from, and refuse one of another tokenizer or shape."""
    source = open_model(name)
    problem = f"run.init_from={name} does not fit this run"
    if not source.tokenizer().agrees_with(Tokenizer.load(dataset.tokenizer_path)):
        raise SettingsError(f"{problem}: its tokenizer differs. Use `mome prepare --tokenizer {source.name}`.")
    before = shape_of_weights(source.config)
    # A new memory starts with no effect, unless it replaces a part of the model.
    if source.config.memory is None and config.memory_site != "feed_forward":
        del before["memory.kind"]
    if not source.config.bank:
        del before["bank.mode"]
    if changes := changes_that_matter(before, shape_settings(config)):
        raise SettingsError(f"{problem}: {'; '.join(changes)}. Leave those settings out, and it takes the model's.")
    return source


def _refuse_to_overwrite(run: RunFolder) -> None:
    """Refuse a folder without a checkpoint whose records would be lost, since training starts again there."""
    for path in (run.path / METRICS, run.path / STATUS, run.path / LOCK):
        if path.exists() and path.stat().st_size and not was_locked(run.path):
            raise CheckpointError(f"{path} is not from a run of ours and would be lost; set another run.dir.")
    has_edits = (run.path / LOG).exists() and (run.path / LOG).stat().st_size
    if has_edits or ((run.path / STATUS).exists() and '"running"' not in (run.path / STATUS).read_text()):
        raise CheckpointError(
            f"{run.checkpoints} is empty or gone, and starting again would erase the run's records. "
            "Put a checkpoint back, or set another run.dir."
        )
