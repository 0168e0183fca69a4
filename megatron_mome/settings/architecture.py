"""Settings to a model's shape, and back. It needs no torch."""

from dataclasses import fields
from typing import Any, TypeVar

from megatron_mome.model.backbone import Backbone
from megatron_mome.model.config import NO_MEMORY, ModelConfig
from megatron_mome.model.indexer import Indexer
from megatron_mome.model.memory import Memory, RoutedMemory
from megatron_mome.model.parts import Part
from megatron_mome.model.router import Router
from megatron_mome.settings.fields import SettingsError, part_key
from megatron_mome.settings.schema import MemorySettings, Settings

Kind = TypeVar("Kind", bound=Part)
_MOST_TABLE_ROWS = 2**32  # Rows are sorted and sent to their owners as 32 bits.
# These change what a model computes, but none of its weights, so a new run from those weights may set others.
ROTARY_SETTINGS = ("model.rope_base", "model.rope_scaling")

# Each of these maps the key of a setting to its field in ModelConfig.
_SIZES = {
    f"model.{name}": name
    for name in (
        *("layers", "width", "head_dim", "heads", "kv_heads", "hidden", "tied"),
        *("norm_eps", "windows", "max_positions", "rope_base", "copy_window", "indexed_vocab"),
    )
}
_BANK = {"bank.mode": "bank"} | {f"bank.{name}": f"bank_{name}" for name in ("entries", "length", "search", "probes")}
_MOE = {
    "moe.experts": "experts",
    "moe.top_k": "experts_per_token",
    "moe.shared": "shared_experts",
    "moe.width": "expert_width",
}


def model_config(settings: Settings, vocab_size: int, seq_len: int) -> ModelConfig:
    """Return the shape of the model for data with this vocabulary and sequence length."""
    model, values = settings.model, settings.flat()
    if 0 < model.vocab_size < vocab_size:
        raise SettingsError(
            f"model.vocab_size={model.vocab_size} is below the data's {vocab_size} tokens. "
            "Prepare the data with the model's tokenizer, or leave model.vocab_size at 0."
        )
    shape = {field: values[key] for key, field in _SIZES.items()}
    if settings.moe.experts:
        shape |= {field: values[key] for key, field in _MOE.items()}
    if settings.bank.mode != "none":
        shape |= {field: values[key] for key, field in _BANK.items()}
        before_the_last = set(settings.bank.layers) - {model.layers - 1}
        shape["bank_at"] = tuple(sorted(before_the_last))
    if settings.bank.mode == "content":
        shape["bank_copy_spans"] = settings.bank.copy_spans
    if settings.bank.mode == "content" and settings.bank.exact_match:
        shape["bank_exact_match"] = True
        shape["bank_only_questions"] = bool(settings.bank.path) and settings.bank.questions == 1
        shape["bank_sentences"] = settings.bank.sentences
    if settings.memory.kind != NO_MEMORY:
        shape |= _memory_shape(settings.memory, values)
    config = ModelConfig(
        vocab_size=model.vocab_size or vocab_size,
        context=seq_len,
        backbone=_part(Backbone, model.backbone, values),
        rope_scaling=model.rope_scaling,
        document_mask=settings.train.document_mask,
        **shape,
    )
    _check_table_rows(config)
    return config


def shape_settings(config: ModelConfig) -> dict[str, Any]:
    """Return the settings that decide what a model's weights are and mean, with nothing left to be worked out."""
    values = {key: getattr(config, field) for key, field in _SIZES.items()} | {
        "model.vocab_size": config.vocab_size,
        "model.max_positions": config.longest_input if config.max_positions else 0,
        "model.rope_scaling": list(config.rope_scaling),
        "memory.kind": NO_MEMORY,
        "moe.experts": 0,
        "bank.mode": "none",
    }
    for part in config.parts:
        values[part.key] = part.name
        values |= {part_key(type(part), name): value for name, value in part.settings().items()}
    if config.memory is not None:
        values["memory.layers"] = list(config.memory_layers)
    if config.experts:
        values |= {key: getattr(config, field) for key, field in _MOE.items()}
    if config.bank:
        values |= {key: getattr(config, field) for key, field in _BANK.items()}
        values["bank.layers"] = list(config.bank_layers)
    if config.bank == "content":
        values["bank.copy_spans"] = config.bank_copy_spans
    return values


def shape_of_weights(config: ModelConfig) -> dict[str, Any]:
    """Return the `shape_settings` that a new run from this model's weights must keep."""
    return {key: value for key, value in shape_settings(config).items() if key not in ROTARY_SETTINGS}


def describe(config: ModelConfig) -> str:
    """Return a phrase that says what a model is made of."""
    phrases = [f"{config.layers} {config.backbone.name} layers of width {config.width}"]
    if config.memory is not None:
        phrases.append(config.memory.describe())
    elif not config.bank:
        phrases.append("no memory")
    if config.bank:
        phrases.append(f"a {config.bank} bank of {config.bank_entries:,} entries")
    if config.copy_window:
        phrases.append("a copy head")
    if config.experts:
        phrases.append(f"{config.experts_per_token} of {config.experts} experts")
    return ", ".join(phrases)


def _check_table_rows(config: ModelConfig) -> None:
    if config.memory is None:
        return
    indexer, rows = config.indexer, config.table_shape[0]
    if rows > _MOST_TABLE_ROWS:
        stated = {part_key(type(indexer), name): value for name, value in indexer.settings().items()}
        stated = stated or {"model.vocab_size": config.vocab_size}
        sizes = ", ".join(f"{key}={value}" for key, value in stated.items() if type(value) is int)
        raise SettingsError(
            f"memory.rows={indexer.name} with {sizes or 'these settings'} gives a table of {rows:,} rows, and the most "
            f"is {_MOST_TABLE_ROWS:,}. Use fewer rows, and wider ones."
        )


def _memory_shape(settings: MemorySettings, values: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of ModelConfig that describe the memory."""
    memory = _part(Memory, settings.kind, values)
    indexer = memory.only_indexer or settings.rows
    if settings.rows not in (indexer, MemorySettings.rows):
        raise SettingsError(
            f"memory.kind={memory.name} reads {indexer} rows, so it cannot take memory.rows={settings.rows}; "
            "leave that out."
        )
    shape = {
        "memory": memory,
        "indexer": _part(Indexer, indexer, values),
        "memory_at": tuple(sorted(set(settings.layers))),
    }
    if isinstance(memory, RoutedMemory):
        shape["router"] = _part(Router, settings.router, values)
    return shape


def _part(kind: type[Kind], name: str, values: dict[str, Any]) -> Kind:
    """Build the part of this kind and name, with its own settings taken from `values`."""
    part = kind.registered()[name]
    return part.configured({field.name: values[part_key(part, field.name)] for field in fields(part)})
