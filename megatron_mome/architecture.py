"""Settings to a model's shape, and back. It needs no torch."""

from dataclasses import replace
from typing import Any

from megatron_mome.model.config import ModelConfig
from megatron_mome.settings.fields import SettingsError, numbers_in
from megatron_mome.settings.schema import Settings

# Settings and the fields of ModelConfig that they are.
_BACKBONE = {
    f"model.{name}": name
    for name in (
        *("backbone", "layers", "width", "head_dim", "heads", "kv_heads", "hidden", "tied"),
        *("norm_eps", "windows", "max_positions", "rope_base"),
    )
}
_MOME = {f"memory.{name}": name for name in ("slots", "top_k", "router", "injection")}
_BANK = {"bank.mode": "bank"} | {f"bank.{name}": f"bank_{name}" for name in ("entries", "length", "search", "probes")}
_MOE = {
    "moe.experts": "experts",
    "moe.top_k": "experts_per_token",
    "moe.shared": "shared_experts",
    "moe.width": "expert_width",
}


def model_config(settings: Settings, vocab_size: int, seq_len: int) -> ModelConfig:
    """`vocab_size` and `seq_len` are the data's."""
    model, memory, values = settings.model, settings.memory, settings.flat()
    if 0 < model.vocab_size < vocab_size:
        raise SettingsError(
            f"model.vocab_size={model.vocab_size} is below the data's {vocab_size} tokens. "
            "Prepare the data with the model's tokenizer, or leave model.vocab_size at 0."
        )
    keys = _BACKBONE | (_MOME if memory.kind == "mome" else {}) | (_MOE if settings.moe.experts else {})
    config = ModelConfig(
        model.vocab_size or vocab_size,
        seq_len,
        rope_scaling=tuple(numbers_in("model.rope_scaling", model.rope_scaling, float)),
        **{field: values[key] for key, field in keys.items()},
    )
    if settings.bank.mode != "none":
        layers = set(numbers_in("bank.layers", settings.bank.layers, int)) - {model.layers - 1}
        config = replace(config, bank_at=tuple(sorted(layers)), **{field: values[key] for key, field in _BANK.items()})
    if memory.kind == "none":
        return config
    return replace(
        config,
        baseline="" if memory.kind == "mome" else memory.kind,
        memory_at=tuple(sorted(set(numbers_in("memory.layers", memory.layers, int)))),
        bigram_factor=memory.bigram_factor if "bigram" in (memory.kind, memory.rows) else 0,
        group_size=memory.group_size if memory.rows == "grouped" else 1,
    )


def shape_settings(config: ModelConfig) -> dict[str, Any]:
    """The settings that decide what a model's weights are and mean, with nothing left to be worked out."""
    keys = _BACKBONE | (_MOME if config.slots else {}) | (_MOE if config.experts else {"moe.experts": "experts"})
    values = {key: getattr(config, field) for key, field in keys.items()} | {
        "model.vocab_size": config.vocab_size,
        "model.rope_scaling": ",".join(f"{number:.12g}" for number in config.rope_scaling),
        "memory.kind": config.memory_kind,
        "bank.mode": "none",
    }
    if config.bank:
        values |= {key: getattr(config, field) for key, field in _BANK.items()}
        values["bank.layers"] = ",".join(map(str, config.bank_layers))
    if config.memory_kind == "none":
        return values
    values |= {"memory.layers": ",".join(map(str, config.memory_layers)), "memory.rows": "identity"}
    if config.bigram_factor:
        return values | {"memory.rows": "bigram", "memory.bigram_factor": config.bigram_factor}
    if config.group_size > 1:
        return values | {"memory.rows": "grouped", "memory.group_size": config.group_size}
    return values


def describe(config: ModelConfig) -> str:
    names = {"none": "no memory", "value": "Value Embedding", "stem": "STEM", "bigram": "Bigram", "ple": "PLE"}
    parts = [
        f"{config.layers} {config.backbone} layers of width {config.width}",
        names.get(config.memory_kind, f"MoME, {config.top_k} of {config.slots} slots"),
    ]
    if config.bank:
        parts[1:] = [
            *parts[1:][: config.memory_kind != "none"],
            f"a {config.bank} bank of {config.bank_entries:,} entries",
        ]
    if config.experts:
        parts.append(f"{config.experts_per_token} of {config.experts} experts")
    return ", ".join(parts)
