"""Turns `section.key` values, from a file or the command line, into checked settings."""

import difflib
import math
from collections.abc import Iterable, Mapping
from dataclasses import Field, fields, replace
from typing import Any, get_args

from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.schema import Settings


def all_fields() -> dict[str, Field]:
    defaults = Settings()
    return {
        f"{section.name}.{field.name}": field
        for section in fields(defaults)
        for field in fields(getattr(defaults, section.name))
    }


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the closest choice, or nothing."""
    choices = list(choices)
    same_ending = [choice for choice in choices if choice.rpartition(".")[2] == word.rpartition(".")[2]]
    close = same_ending or difflib.get_close_matches(word.lower(), choices, n=1)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def divisors(number: int) -> list[int]:
    return [count for count in range(1, number + 1) if number % count == 0]


def check_key(key: str) -> Field:
    known = all_fields()
    if key not in known:
        hint = " Use `mome launch` for several processes." if key == "nproc" else suggestion(key, known)
        raise SettingsError(f"{key} is not a setting.{hint} `mome recipes tiny` lists them all.")
    return known[key]


def parse_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Check each key and give each value its field's type."""
    return {key: _parse(key, value, check_key(key)) for key, value in values.items()}


def build_settings(values: Mapping[str, Any]) -> Settings:
    """Settings with `values` over the defaults, and with sizes that were left at 0 filled in."""
    settings = Settings()
    for key, value in parse_values(values).items():
        section, name = key.split(".")
        settings = replace(settings, **{section: replace(getattr(settings, section), **{name: value})})
    model = settings.model
    width = model.width or math.ceil(64 * model.layers / model.head_dim) * model.head_dim
    settings = replace(settings, model=replace(model, width=width, kv_heads=model.kv_heads or width // model.head_dim))
    if settings.moe.experts and not settings.moe.width:
        even_share = 4 * width / (settings.moe.top_k + settings.moe.shared)
        unit = 128 if even_share >= 512 else 8
        settings = replace(settings, moe=replace(settings.moe, width=max(1, round(even_share / unit)) * unit))
    _check_combinations(settings)
    return settings


def _parse(key: str, value: Any, field: Field) -> Any:
    if field.type in (int, float):
        return _parse_number(key, value, field)
    if field.type is str:
        if key == "parallel.split" and isinstance(value, list):
            return ",".join(map(str, value))
        if not isinstance(value, str):
            raise SettingsError(f"{key}={value!r} must be text; put it in quotes.")
        if key != "run.sample_prompt" and any(character < " " for character in value):
            raise SettingsError(
                f"{key}={value!r} holds a control character; write a path with / or in 'single quotes'."
            )
        return value
    choices = get_args(field.type) or ("true", "false")
    word = str(value).strip().lower()
    if word not in choices:
        raise SettingsError(f"{key}={value!r} is not one of {', '.join(choices)}.")
    return word == "true" if field.type is bool else word


def _parse_number(key: str, value: Any, field: Field) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (field.type is int and not number.is_integer()):
        kind = "a whole number such as 2000" if field.type is int else "a number such as 0.5"
        raise SettingsError(f"{key}={value!r} must be {kind}.")
    if field.type is int:
        # Not through the float, which would round a long seed.
        number = int(value) if str(value).isdecimal() else int(number)
    least, most = field.metadata["least"], field.metadata["most"]
    if number < least or (most is not None and number > most):
        allowed = f"{least} or more" if most is None else f"a value from {least} to {most}"
        raise SettingsError(f"{key}={value} is out of range; use {allowed}.")
    return number


def _check_combinations(settings: Settings) -> None:
    model, memory, moe, optim = settings.model, settings.memory, settings.moe, settings.optim
    if model.head_dim % 2:
        raise SettingsError(f"model.head_dim={model.head_dim} must be even, since rotary positions pair channels.")
    if model.width % model.head_dim:
        rounded = math.ceil(model.width / model.head_dim) * model.head_dim
        raise SettingsError(
            f"model.width={model.width} is no multiple of model.head_dim={model.head_dim}; try {rounded}."
        )
    heads = model.width // model.head_dim
    if heads % model.kv_heads:
        raise SettingsError(
            f"model.kv_heads={model.kv_heads} does not divide the {heads} heads; try one of {divisors(heads)}."
        )
    if memory.kind != "none" and memory.top_k > memory.slots:
        raise SettingsError(f"memory.top_k={memory.top_k} exceeds memory.slots={memory.slots}; lower it or add slots.")
    if 0 < moe.experts < moe.top_k:
        raise SettingsError(f"moe.top_k={moe.top_k} exceeds moe.experts={moe.experts}; lower it or add experts.")
    if moe.experts and (moe.width % 8 or model.width % 8):
        raise SettingsError(f"moe.width={moe.width} and model.width={model.width} must be multiples of 8 for experts.")
    if optim.warmup + optim.warmdown > 1:
        raise SettingsError(
            f"optim.warmup={optim.warmup} and optim.warmdown={optim.warmdown} are shares of the run "
            "and add up to more than 1; lower one."
        )
