"""Refuses settings that are each in range, but cannot go together."""

from megatron_mome.model.backbone import Backbone
from megatron_mome.model.memory import Memory
from megatron_mome.settings.architecture import model_config
from megatron_mome.settings.data import DataSettings
from megatron_mome.settings.fields import SettingsError, divisors
from megatron_mome.settings.schema import ModelSettings, Settings
from megatron_mome.settings.values import as_text


def check_combinations(settings: Settings) -> None:
    """Raise a SettingsError for the first settings that do not go together, whatever the number of ranks."""
    _check_backbone(settings.model)
    _check_parts(settings)
    _check_data(settings.data)
    settings.bank.check(settings.model.layers)
    model, moe, train, optim = settings.model, settings.moe, settings.train, settings.optim
    has_one_budget = bool(train.tokens) != bool(train.flops)
    if not train.steps and not has_one_budget:
        raise SettingsError("train.steps=0 needs one budget in its place: train.tokens or train.flops.")
    has_memory = settings.memory.kind != "none" or settings.bank.mode != "none"
    if train.freeze == "backbone" and not has_memory:
        raise SettingsError("train.freeze=backbone with memory.kind=none leaves nothing to train; add a memory.")
    if model.copy_window and settings.bank.mode != "none":
        raise SettingsError(
            f"model.copy_window={model.copy_window} cannot go with bank.mode={settings.bank.mode}, whose last read "
            "takes the copy head's place; use model.copy_window=0."
        )
    if 0 < moe.experts < moe.top_k:
        raise SettingsError(f"moe.top_k={moe.top_k} exceeds moe.experts={moe.experts}; lower it or add experts.")
    if moe.experts and (moe.width % 8 or model.width % 8):
        raise SettingsError(f"moe.width={moe.width} and model.width={model.width} must be multiples of 8 for experts.")
    if optim.warmup + optim.warmdown > 1:
        raise SettingsError(
            f"optim.warmup={optim.warmup} and optim.warmdown={optim.warmdown} are shares of the run "
            "and add up to more than 1; lower one."
        )


def _check_data(data: DataSettings) -> None:
    if data.path and data.mix:
        raise SettingsError("data.path and data.mix are both set; move the path into data.mix, with a weight.")
    if data.mix and data.corpus != "any":
        raise SettingsError(f"data.mix is not the data of data.corpus={data.corpus}; add --data.corpus any.")


def _check_backbone(model: ModelSettings) -> None:
    if model.head_dim % 2:
        raise SettingsError(f"model.head_dim={model.head_dim} must be even, since rotary positions pair channels.")
    if model.heads % model.kv_heads:
        raise SettingsError(
            f"model.kv_heads={model.kv_heads} does not divide the {model.heads} heads; "
            f"try one of {divisors(model.heads)}."
        )
    if model.rope_scaling and not _is_llama3_scaling(model.rope_scaling):
        raise SettingsError(
            f"model.rope_scaling={as_text(model.rope_scaling)} must be a factor, a low and a higher frequency factor, "
            "and the first context, such as 8,1,4,8192."
        )


def _is_llama3_scaling(numbers: tuple[float, ...]) -> bool:
    match numbers:
        case factor, low, high, context:
            return factor > 0 and 0 < low < high and context > 0
    return False


def _check_parts(settings: Settings) -> None:
    # The data's vocabulary and sequence length are not known yet.
    config = model_config(settings, vocab_size=1, seq_len=1)
    for part in config.parts:
        try:
            part.check(config)
        except ValueError as error:
            raise SettingsError(str(error)) from error
    if config.memory is None:
        return
    kind = f"memory.kind={config.memory_kind}"
    if not all(0 <= layer < config.layers for layer in config.memory_at):
        raise SettingsError(f"memory.layers={as_text(settings.memory.layers)} must lie from 0 to {config.layers - 1}.")
    if config.memory_site == "feed_forward" and (config.experts or not config.backbone.gated):
        gated = " or ".join(name for name, backbone in Backbone.registered().items() if backbone.gated)
        raise SettingsError(
            f"{kind} replaces half of a gated feed-forward; use model.backbone {gated}, and no experts."
        )
    if config.indexer.rows_per_token > 1 and not config.memory.reads_several_rows:
        able = " or ".join(name for name, memory in Memory.registered().items() if memory.reads_several_rows)
        raise SettingsError(
            f"{kind} reads one row for a token, but memory.rows={config.indexer.name} gives "
            f"{config.indexer.rows_per_token}; use memory.kind={able}, or other rows."
        )
    if settings.memory.fetch == "slots" and not config.slots:
        raise SettingsError(f"{kind} reads whole rows; use memory.fetch=rows.")
