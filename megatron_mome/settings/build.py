"""Turns `section.key` values, from a file or the command line, into checked settings."""

import copy
import difflib
import math
from collections.abc import Iterable, Mapping
from dataclasses import Field, fields, replace
from functools import cache
from typing import Any, Literal, get_type_hints

from megatron_mome.model.backbone import Backbone
from megatron_mome.model.config import NO_MEMORY, PART_FIELDS
from megatron_mome.model.memory import Memory
from megatron_mome.model.parts import Part, registered_parts, unregister
from megatron_mome.settings.combinations import check_combinations
from megatron_mome.settings.data import MIX
from megatron_mome.settings.fields import SettingsError, part_key
from megatron_mome.settings.plugins import PLUGINS, load_plugins
from megatron_mome.settings.schema import SECTIONS, ModelSettings, Settings
from megatron_mome.settings.values import is_setting_type, parse_value

BUDGETS = ("train.steps", "train.tokens", "train.flops", "train.cooldown")
TEXTS = ("data.path", MIX)

# An expert's width is rounded to a multiple of the first number, or of the second once it is as wide as the third.
_NARROW_EXPERT_UNIT = 8
_WIDE_EXPERT_UNIT = 128
_WIDE_EXPERT = 512
_CHANNELS_PER_LAYER = 64  # The default width follows the depth, as in nanochat.
_QUESTIONS_BESIDE_TEXT = 0.25


def all_fields() -> dict[str, Field]:
    """Return every setting's field by its key, with those of all registered parts."""
    parts: tuple[Any, ...] = tuple(registered_parts())
    return _fields_with(parts)


@cache
def _fields_with(parts: tuple[Any, ...]) -> dict[str, Field]:
    defaults = Settings()
    known = {f"{section}.{field.name}": field for section in SECTIONS for field in fields(getattr(defaults, section))}

    # A setting that picks a part takes the names that are registered.
    for kind in PART_FIELDS.values():
        names = (NO_MEMORY, *kind.registered()) if kind is Memory else tuple(kind.registered())
        known[kind.key] = _retyped(known[kind.key], Literal[names])

    of_parts: dict[str, Field] = {}
    for part in parts:
        try:
            of_parts = _part_fields(part, known, of_parts) | of_parts
        except SettingsError:
            # Otherwise it would fail every later call in a notebook too.
            unregister(part)
            raise
    return known | of_parts


def _part_fields(part: type[Part], ours: Mapping[str, Field], of_others: Mapping[str, Field]) -> dict[str, Field]:
    """Return a part's fields by key. Parts may share a key, if they give it one type."""
    declared = {}
    for field in fields(part):
        key = part_key(part, field.name)
        kind = get_type_hints(part)[field.name]
        if key in ours or (key in of_others and of_others[key].type != kind):
            raise SettingsError(f"{part.key}={part.name} declares {key}, which means something else; rename it.")
        if "meaning" not in field.metadata:
            raise SettingsError(f"{part.key}={part.name} must declare {field.name} = setting(DEFAULT, MEANING).")
        if not is_setting_type(kind):
            raise SettingsError(
                f"{part.key}={part.name} declares {key} as {kind}. "
                "Use bool, int, float, str or a Literal, or for a list of one of them tuple[TYPE, ...]."
            )
        declared[key] = _retyped(field, kind)
    return declared


def _retyped(field: Field, kind: Any) -> Field:
    changed = copy.copy(field)
    changed.type = kind
    return changed


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the closest choice, or "" if none is close."""
    choices = list(choices)
    same_ending = [choice for choice in choices if choice.rpartition(".")[2] == word.rpartition(".")[2]]
    close = same_ending or difflib.get_close_matches(word.lower(), choices, n=1)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def check_key(key: str) -> Field:
    """Return the field of a setting, or raise a SettingsError that suggests what was meant."""
    known = all_fields()
    if key not in known:
        hint = " Use `mome launch` for several processes." if key == "nproc" else suggestion(key, known)
        raise SettingsError(f"{key} is not a setting.{hint} `mome recipes tiny` lists them all.")
    return known[key]


def parse_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Check each key and give each value its field's type. Plug-ins among the values are loaded first."""
    if PLUGINS in values:
        load_plugins(parse_value(PLUGINS, values[PLUGINS], check_key(PLUGINS)))
    return {key: parse_value(key, value, check_key(key)) for key, value in values.items()}


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `changes` over `base`.

    A budget replaces every budget stated before it, data.path and data.mix replace the base's, and plug-ins add up.
    """
    names_text = any(changes.get(key) for key in TEXTS)
    values = {key: value for key, value in base.items() if not (names_text and key in TEXTS)}
    for key, value in changes.items():
        if key in BUDGETS and value:
            values = {other: stated for other, stated in values.items() if other not in BUDGETS}
        if key == PLUGINS:
            value = tuple(dict.fromkeys([*values.get(key, ()), *value]))
        values[key] = value
    return values


def with_implied(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` together with the defaults that depend on them."""
    implied: dict[str, Any] = {}
    for kind in PART_FIELDS.values():  # a later part's defaults win
        name = values.get(kind.key, all_fields()[kind.key].default)
        if part := kind.registered().get(name):
            implied |= {part_key(part, field.name): field.default for field in fields(part)}
            implied |= parse_values(part.defaults)
    if values.get("bank.path") and any(values.get(key) for key in TEXTS):
        implied["bank.questions"] = _QUESTIONS_BESIDE_TEXT
    if values.get("bank.mode") == "content" and values.get("bank.copy_spans", True):
        implied["bank.every"] = 1
    if values.get("bank.mode") == "slot":
        implied["bank.similarity"] = 0.0  # it makes all queries collapse onto one entry
    if values.get("train.tokens") or values.get("train.flops"):
        implied["train.steps"] = 0
    return implied | dict(values)


def build_settings(values: Mapping[str, Any]) -> Settings:
    """Return checked settings, with `values` over the defaults and with sizes that were left at 0 filled in."""
    settings = Settings()
    for key, value in with_implied(parse_values(values)).items():
        section, name = key.split(".")
        if key in settings.parts:
            settings = replace(settings, parts={**settings.parts, key: value})
        else:
            changed = replace(getattr(settings, section), **{name: value})
            settings = replace(settings, **{section: changed})
    settings = replace(settings, model=_filled(settings.model))
    if settings.moe.experts and not settings.moe.width:
        settings = replace(settings, moe=replace(settings.moe, width=_default_expert_width(settings)))
    check_combinations(settings)
    return settings


def _default_expert_width(settings: Settings) -> int:
    """Return the width at which a token's experts together cost what a dense feed-forward of 4 x width does."""
    even_share = 4 * settings.model.width / (settings.moe.top_k + settings.moe.shared)
    unit = _WIDE_EXPERT_UNIT if even_share >= _WIDE_EXPERT else _NARROW_EXPERT_UNIT
    return max(1, round(even_share / unit)) * unit


def _filled(model: ModelSettings) -> ModelSettings:
    """Return the model's settings with the sizes that were left at 0 worked out."""
    width = model.width or math.ceil(_CHANNELS_PER_LAYER * model.layers / model.head_dim) * model.head_dim
    if not model.heads and width % model.head_dim:
        rounded = math.ceil(width / model.head_dim) * model.head_dim
        raise SettingsError(f"model.width={width} is no multiple of model.head_dim={model.head_dim}; try {rounded}.")
    heads = model.heads or width // model.head_dim
    backbone = Backbone.registered()[model.backbone]()
    return replace(
        model,
        width=width,
        heads=heads,
        kv_heads=model.kv_heads or heads,
        hidden=model.hidden or backbone.default_hidden(width),
        norm_eps=model.norm_eps or backbone.default_norm_eps,
    )
