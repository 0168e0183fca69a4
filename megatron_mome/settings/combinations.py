"""Refuses settings that are each in range, but cannot go together."""

from megatron_mome.settings.fields import SettingsError, divisors, numbers_in
from megatron_mome.settings.schema import ModelSettings, Settings


def check_combinations(settings: Settings) -> None:
    _check_backbone(settings.model)
    if settings.memory.kind != "none":
        _check_memory(settings)
    settings.bank.check(settings.model.layers)
    model, moe, train, optim = settings.model, settings.moe, settings.train, settings.optim
    if not train.steps and bool(train.tokens) == bool(train.flops):
        raise SettingsError("train.steps=0 needs one budget in its place: train.tokens or train.flops.")
    if train.freeze == "backbone" and settings.memory.kind == settings.bank.mode == "none":
        raise SettingsError("train.freeze=backbone with memory.kind=none leaves nothing to train; add a memory.")
    if 0 < moe.experts < moe.top_k:
        raise SettingsError(f"moe.top_k={moe.top_k} exceeds moe.experts={moe.experts}; lower it or add experts.")
    if moe.experts and (moe.width % 8 or model.width % 8):
        raise SettingsError(f"moe.width={moe.width} and model.width={model.width} must be multiples of 8 for experts.")
    if optim.warmup + optim.warmdown > 1:
        raise SettingsError(
            f"optim.warmup={optim.warmup} and optim.warmdown={optim.warmdown} are shares of the run "
            "and add up to more than 1; lower one."
        )


def _check_backbone(model: ModelSettings) -> None:
    if model.head_dim % 2:
        raise SettingsError(f"model.head_dim={model.head_dim} must be even, since rotary positions pair channels.")
    if model.heads % model.kv_heads:
        raise SettingsError(
            f"model.kv_heads={model.kv_heads} does not divide the {model.heads} heads; "
            f"try one of {divisors(model.heads)}."
        )
    if not model.windows or set(model.windows) - set("SL" if model.backbone == "nanochat" else "L"):
        raise SettingsError(f"model.windows={model.windows!r} must be L, or on nanochat a pattern such as SSSL.")
    scaling = numbers_in("model.rope_scaling", model.rope_scaling, float)
    if scaling and not (len(scaling) == 4 and min(scaling) > 0 and scaling[1] < scaling[2]):
        raise SettingsError(
            f"model.rope_scaling={model.rope_scaling} must be a factor, a low and a higher frequency factor, and the "
            "first context, such as 8,1,4,8192."
        )


def _check_memory(settings: Settings) -> None:
    model, memory = settings.model, settings.memory
    if not all(0 <= layer < model.layers for layer in numbers_in("memory.layers", memory.layers, int)):
        raise SettingsError(f"memory.layers={memory.layers} must lie from 0 to {model.layers - 1}.")
    if memory.kind == "stem" and (model.backbone == "nanochat" or settings.moe.experts):
        raise SettingsError(
            "memory.kind=stem replaces half of a gated feed-forward; use model.backbone llama or qwen3, and no experts."
        )
    if memory.kind == "bigram" and memory.rows == "grouped":
        raise SettingsError("memory.kind=bigram hashes tokens, so it cannot take memory.rows=grouped; leave that out.")
    parts = 1
    if memory.kind == "bigram":
        parts = model.heads
    elif memory.kind == "mome" and memory.injection == "hidden":
        parts = model.kv_heads
    if model.width % parts:
        raise SettingsError(f"This memory deals model.width={model.width} to {parts} heads; make it a multiple.")
    if memory.kind != "mome":
        if memory.fetch == "slots":
            raise SettingsError(f"memory.kind={memory.kind} reads whole rows; use memory.fetch=rows.")
        return
    if memory.top_k > memory.slots:
        raise SettingsError(f"memory.top_k={memory.top_k} exceeds memory.slots={memory.slots}; lower it or add slots.")
    if memory.router == "value" and memory.injection == "hidden":
        raise SettingsError("memory.injection=hidden comes before the values exist; use memory.router=hidden.")
