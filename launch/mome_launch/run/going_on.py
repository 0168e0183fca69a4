"""Refuses settings and data with which a run could not go on from a checkpoint, as itself or as a branch."""

from pathlib import Path
from typing import Any

from megatron_mome.bank.marks import EDITABLE_MODES
from megatron_mome.settings.architecture import ROTARY_SETTINGS, model_config, shape_of_weights, shape_settings
from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.schema import Settings
from megatron_mome.settings.values import as_text
from mome_checkpoints.store.manifest import Checkpoint
from mome_checkpoints.store.run_folder import RunFolder
from mome_checkpoints.store.trunk import Trunk, names_the_trunk
from mome_data.mixture import Corpus, sources_of
from mome_launch.run.branch import Branch, start_of_fall, weights_in
from mome_launch.run.changes import Change, describe_change, differences, learning_changes
from mome_launch.run.facts import open_facts

_FREE_TO_CHANGE = ("model.max_positions", "bank.search", "bank.probes")
_RATE_ENDINGS = ("_lr", "_decay", "optim.scale", "optim.backbone_scale")


def check_resume(settings: Settings, run: RunFolder, corpus: Corpus, checkpoint: Checkpoint) -> None:
    """Refuse what would not go on as the same run, naming all that differs."""
    saved, step = checkpoint.settings(), checkpoint.provenance.step
    misfits = _misfits(settings, corpus, checkpoint)
    changes = misfits + _changes_of_course(settings, checkpoint)
    changes += changes_that_matter({"train.cooldown": saved["train.cooldown"]}, settings.flat())
    branch, branch_from = Branch.recorded_in(checkpoint), settings.run.branch_from
    if branch_from and not (branch and names_the_trunk(branch_from, saved["run.branch_from"], branch.origin)):
        changes.append(describe_change("run.branch_from", Change(saved["run.branch_from"], branch_from)))
    # Without text of its own, a run's data set is only a by-product of its facts, which are checked by themselves.
    has_only_facts = settings.bank.path and not (settings.data.paths or saved["data.path"] or saved["data.mix"])
    if checkpoint.provenance.data_fingerprint != corpus.fingerprint and not has_only_facts:
        before = saved["data.path"] or as_text(saved["data.mix"])
        if settings.data.mix:
            changes.append(f"data.mix={as_text(settings.data.mix)} has other data sets or shares than {before} had")
        else:
            changes.append(f"data.path={settings.data.path} is another data set than {before} was")
    if 0 < settings.train.steps < step:
        shortened = describe_change("train.steps", Change(before=saved["train.steps"], now=settings.train.steps))
        changes.append(f"{shortened}, and {step} are done")
    if not changes:
        return
    way_out = "run.init_from cannot take weights into another shape or tokenizer"
    if not misfits:
        way_out = f"run.init_from can start it from {run.path}, and run.branch_from can go on with other data or rates"
    raise SettingsError(
        f"Cannot resume {run.path}: {'; '.join(changes)}. Change that back, or set another run.dir for a new run; "
        f"{way_out}."
    )


def check_branch(settings: Settings, corpus: Corpus, trunk: Trunk, branch: Branch) -> None:
    """Refuse a branch that changes more than the mixture, the schedule and the budget."""
    checkpoint, problem = trunk.checkpoint, f"run.branch_from={trunk.named}"
    if not checkpoint.provenance.data_fingerprint:
        raise SettingsError(f"{problem} was imported, and has no optimizer state to go on with; use run.init_from.")
    changes = _misfits(settings, corpus, checkpoint) + _changes_of_course(settings, checkpoint)
    if corpus.seq_len != checkpoint.provenance.config.context:
        changes.append(
            f"{_data_key(settings)} has sequences of {corpus.seq_len:,} tokens, "
            f"not {checkpoint.provenance.config.context:,}"
        )
    if changes:
        raise SettingsError(
            f"{problem} does not fit this run: {'; '.join(changes)}. A branch keeps its trunk's model, seed and batch; "
            "run.init_from takes only the weights."
        )
    _check_data_of_branch(settings, corpus, checkpoint)
    if settings.train.cooldown:
        _check_cooldown(settings, trunk, branch)


def _check_data_of_branch(settings: Settings, corpus: Corpus, checkpoint: Checkpoint) -> None:
    saved, known = checkpoint.settings(), weights_in(checkpoint)
    for path, source in zip(settings.data.paths, sources_of(corpus), strict=False):
        is_new = source.dataset.fingerprint not in known
        if is_new and path in (saved["data.path"], *saved["data.mix"]):
            raise SettingsError(
                f"{_data_key(settings)}: {path} is another data set than the trunk read there, so the branch has no "
                "place in it. Put the trunk's back, or give the new one another path."
            )
        if is_new and settings.bank.path and settings.bank.questions == 1:
            raise SettingsError(
                f"{_data_key(settings)}: {path} would never be read, since a branch keeps its trunk's "
                "bank.questions=1. Use run.init_from."
            )


def _check_cooldown(settings: Settings, trunk: Trunk, branch: Branch) -> None:
    """Refuse a cooldown that would not go on from the trunk's rates."""
    checkpoint, problem = trunk.checkpoint, f"run.branch_from={trunk.named}"
    changes = learning_changes(
        differences(checkpoint.settings(), settings.flat()), settings, checkpoint.provenance.config
    )
    if jumps := [describe_change(key, change) for key, change in changes.items() if key.endswith(_RATE_ENDINGS)]:
        raise SettingsError(
            f"train.cooldown goes on from the trunk's rates, which would jump: {'; '.join(jumps)}. "
            "State the trunk's values, or branch with train.steps."
        )
    if not branch.timeline.rate:
        fall = start_of_fall(checkpoint, Path(trunk.origin))
        raise SettingsError(
            f"{problem} has cooled down already, so train.cooldown would train at a rate of 0. "
            f"Branch from an earlier checkpoint{f', such as {fall}' if fall else ''}."
        )


def changes_that_matter(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Describe the settings that differ, of those that both have and that must stay."""
    changes = differences(before, now)
    return [describe_change(key, change) for key, change in changes.items() if key not in _FREE_TO_CHANGE]


def _misfits(settings: Settings, corpus: Corpus, checkpoint: Checkpoint) -> list[str]:
    """Describe the changes with which the weights could not even start a new run."""
    config = model_config(settings, corpus.vocab_size, corpus.seq_len)
    misfits = changes_that_matter(shape_of_weights(checkpoint.provenance.config), shape_settings(config))
    if checkpoint.provenance.tokenizer_fingerprint != corpus.tokenizer_fingerprint:
        misfits.append(f"{_data_key(settings)} has another tokenizer")
    return misfits


def _changes_of_course(settings: Settings, checkpoint: Checkpoint) -> list[str]:
    """Describe the changes in what decides which samples come next, and what was trained."""
    saved = checkpoint.settings()
    fixed = ["run.seed", "train.batch_rows", "train.freeze", *ROTARY_SETTINGS]
    if settings.memory.kind != "none":
        fixed.append("optim.table")  # each has state of its own
    if settings.run.init_from and Path(settings.run.init_from).resolve() != Path(saved["run.init_from"]).resolve():
        fixed.append("run.init_from")
    if settings.bank.path and settings.data.paths:
        fixed.append("bank.questions")  # with the step, it gives the place in the text
    changes = changes_that_matter({key: saved[key] for key in fixed}, settings.flat())
    facts = open_facts(settings)
    before, now = checkpoint.provenance.facts_fingerprint, facts.fingerprint if facts else ""
    is_compared_with_the_bank = before and now and settings.bank.mode in EDITABLE_MODES  # in `bank_start.py`
    if before != now and not is_compared_with_the_bank:
        changes.append(f"bank.path={settings.bank.path} holds other facts than before")
    return changes


def _data_key(settings: Settings) -> str:
    return "data.mix" if settings.data.mix else "data.path"
