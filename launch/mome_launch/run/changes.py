"""Which settings decide a run's results, and which of them differ from its checkpoint's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from megatron_mome.model.config import ModelConfig
from megatron_mome.settings.architecture import shape_settings
from megatron_mome.settings.schema import Settings
from mome_checkpoints.store.manifest import Checkpoint

_BESIDE_THE_SHAPE = (
    *("train.steps", "train.cooldown", "train.batch_rows", "train.freeze"),
    *("run.init_from", "data.corpus", "data.shards"),
)
# These say where the data lies and how it was checked. Fingerprints tell whether it is the same.
_ABOUT_THE_DATA = ("bank.path", "data.corpus", "data.shards")
_SCORING = ("eval.tokens", "eval.core", "eval.core_items")


class Change(NamedTuple):
    """A setting's value in a checkpoint, and in the command that resumes it."""

    before: Any
    now: Any


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Change]:
    """Return the settings that both have, with other values."""
    return {key: Change(value, now[key]) for key, value in before.items() if key in now and now[key] != value}


def describe_change(key: str, change: Change, contrast: str = " but was") -> str:
    """Return a phrase such as `run.seed is 1 but was 2`. Every message that contrasts two values uses it."""
    return f"{key} is {change.now!r}{contrast} {change.before!r}"


def experiment(settings: Mapping[str, Any], config: ModelConfig) -> dict[str, Any]:
    """Return the settings that decide what a run learns, apart from its seed and data. A layout does not."""
    has_bank = settings["bank.mode"] != "none"
    # Whether the settings with each prefix have an effect on this model's learning.
    has_effect = {
        "train.document_mask": True,
        "optim.": True,
        "optim.table": config.memory_kind != "none",
        "optim.bank_": has_bank,
        "optim.adam": False,
        "optim.max_skips": False,
        "train.softmax_groups": True,
        "train.full_softmax": settings["train.softmax_groups"] > 1,
        "moe.balance_": config.experts > 0,
        "bank.": has_bank or bool(settings["bank.path"]),  # a model without a bank can be asked questions too
    }
    used = tuple(prefix for prefix, effect in has_effect.items() if effect)
    idle = tuple(prefix for prefix, effect in has_effect.items() if not effect)
    learning = [key for key in settings if key.startswith(used) and not key.startswith(idle)]
    shape = {key: value for key, value in shape_settings(config).items() if key != "model.max_positions"}
    return {key: settings[key] for key in (*_BESIDE_THE_SHAPE, *learning)} | shape


def changes_since(checkpoint: Checkpoint, settings: Settings, config: ModelConfig) -> dict[str, Change]:
    """Return every setting that differs from the checkpoint's. Two spellings of one shape do not differ."""
    before = checkpoint.settings() | shape_settings(checkpoint.provenance.config)
    return differences(before, settings.flat() | shape_settings(config))


def learning_changes(changes: Mapping[str, Change], settings: Settings, config: ModelConfig) -> dict[str, Change]:
    """Return those of `changes` that alter what the following steps learn."""
    keys = {*experiment(settings.flat(), config), "train.dtype", "train.fp8"}.difference(_ABOUT_THE_DATA)
    return {key: change for key, change in changes.items() if key in keys}


def result_changes(changes: Mapping[str, Change], settings: Settings, config: ModelConfig) -> dict[str, Change]:
    """Return those of `changes` that would have given another model or other scores."""
    keys = {*learning_changes(changes, settings, config), *_SCORING, "model.max_positions"}
    return {key: change for key, change in changes.items() if key in keys}
