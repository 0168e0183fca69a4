"""Settings that a run takes, unless it states them: from its starting model, its trunk and its built facts."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_mome.settings.bank import PYTHON_FACTS, BankSettings
from megatron_mome.settings.build import TEXTS, all_fields, merged
from megatron_mome.settings.fields import SettingsError

if TYPE_CHECKING:
    from mome_checkpoints.store.manifest import Checkpoint

# A branch takes every stored setting from its trunk, except those with these prefixes.
_NOT_INHERITED = (
    # The job, its layout and its saving are the branch's own.
    *("run.", "parallel.", "checkpoint.", "train.micro_rows", "train.compile", "train.kernels", "train.recompute"),
    # The model's shape is read from its config, and the budget from train.steps.
    *("model.", "memory.", "train.tokens", "train.flops", "train.cooldown"),
)
# Entries of more tokens than this are fewer by default, so that a bank of few facts stays near 100 MB.
_LONG_ENTRY, _SMALL_BANK = 32, BankSettings(entries=2**18)


def with_inherited(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's stated settings over those that it inherits."""
    from mome_checkpoints.store.run_folder import RunFolder
    from mome_checkpoints.store.trunk import open_trunk

    run = RunFolder(Path(values["run.dir"]).expanduser())
    # Once the run has a checkpoint, that stands for its model or trunk, which may then move.
    own = run.latest()
    if own and own.provenance.branch:
        return _over_the_trunks(values, own, own.provenance.branch["step"])
    if values.get("run.branch_from"):
        if own:
            raise SettingsError(
                f"run.dir={run.path} holds a run that is no branch; give the branch a run.dir of its own."
            )
        trunk = open_trunk(run, values["run.branch_from"]).checkpoint
        return _over_the_trunks(values, trunk, trunk.provenance.step)
    if values.get("train.cooldown"):
        raise SettingsError("train.cooldown is for a branch; add run.branch_from and a new run.dir.")
    of_the_bank = _of_the_stored_bank(own) if own else _of_the_facts(values)
    return of_the_bank | _of_the_model(values, own) | dict(values)


def _over_the_trunks(values: Mapping[str, Any], checkpoint: "Checkpoint", branch_step: int) -> dict[str, Any]:
    from megatron_mome.settings.architecture import shape_settings

    saved, known = checkpoint.settings(), all_fields()
    inherited = {key: value for key, value in saved.items() if key in known and not key.startswith(_NOT_INHERITED)}
    inherited["run.seed"] = saved["run.seed"]
    if saved["train.cooldown"]:
        inherited["train.cooldown"] = saved["train.steps"] - branch_step  # what is left of it
    stated = {key: value for key, value in values.items() if value or key not in TEXTS}
    result = merged(inherited | _of_the_stored_bank(checkpoint) | shape_settings(checkpoint.provenance.config), stated)
    if result.get("train.cooldown"):
        result["train.steps"] = branch_step + result["train.cooldown"]
    return result


def _of_the_facts(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the sizes of a bank that suit the facts in bank.path."""
    named = str(values.get("bank.path") or "no facts")
    path = Path(named).expanduser()
    if path.is_dir():
        from megatron_mome.bank.fact_set import FactSet

        facts = FactSet.load(path)
        count, length = len(facts.rows), facts.length
    elif path.is_file() or named == PYTHON_FACTS:
        from megatron_mome.bank.building import measure_facts
        from megatron_mome.bank.entries import entry_length

        count, longest = measure_facts(named)
        has_tokenizer = any(values.get(key) for key in (*TEXTS, "run.init_from"))
        length = entry_length(longest, by_byte=not has_tokenizer)
    else:
        return {}
    fits_small_bank = "bank.frozen" not in values and count <= _SMALL_BANK.frozen_entries
    if length > _LONG_ENTRY and fits_small_bank:
        return {"bank.length": length, "bank.entries": _SMALL_BANK.entries}
    return {"bank.length": length}


def _of_the_stored_bank(checkpoint: "Checkpoint") -> dict[str, Any]:
    """Return what a run that goes on keeps of its bank, whatever the facts and the defaults now are."""
    saved, config = checkpoint.settings(), checkpoint.provenance.config
    kept = {key: saved[key] for key in ("bank.length", "bank.entries", "bank.similarity")}
    if config.bank == "content":
        kept["bank.exact_match"] = config.bank_exact_match
        kept["bank.copy_spans"] = config.bank_copy_spans
    return kept


def _of_the_model(values: Mapping[str, Any], own: "Checkpoint | None") -> dict[str, Any]:
    """Return the shape of `run.init_from`."""
    from megatron_mome.settings.architecture import shape_settings

    if own and own.settings()["run.init_from"]:
        return shape_settings(own.provenance.config)
    if own or not values.get("run.init_from"):
        return {}
    from mome_checkpoints.open_model import open_model

    return shape_settings(open_model(values["run.init_from"]).config)
