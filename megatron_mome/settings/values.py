"""Gives one value the type of its setting, whether it came as text from the command line, from TOML or from Python."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import Field
from typing import Any, Literal, get_args, get_origin

from megatron_mome.settings.data import MOST_SOURCES, Weights
from megatron_mome.settings.fields import SettingsError
from mome_data.network import refuse_credentials

_PROSE = "run.sample_prompt"  # The one text that is no name or path, and so may hold anything.
_BOOLEANS = (True, False)


def parse_value(key: str, value: Any, field: Field) -> Any:
    """Return `value` in the type of `field`, or raise a SettingsError that names `key`. A list becomes a tuple."""
    if field.type is Weights:
        return _parse_weights(key, value)
    if item_type := _item_type(field.type):
        return tuple(_parse_single(key, item, item_type, field) for item in _items(value, item_type))
    if isinstance(value, list | tuple):
        raise SettingsError(f"{key}={value!r} is a list, and this setting takes one value.")
    return _parse_single(key, value, field.type, field)


def is_list_type(kind: Any) -> bool:
    return _item_type(kind) is not None


def is_setting_type(kind: Any) -> bool:
    """Return whether `parse_value` can give a value this type."""
    single = _item_type(kind) or kind
    return single in (bool, int, float, str) or get_origin(single) is Literal


def as_text(value: Any) -> str:
    """Return a value as the command line spells it."""
    if isinstance(value, Mapping):
        return ",".join(f"{path}={weight:g}" for path, weight in value.items())
    if isinstance(value, list | tuple):
        return ",".join(map(as_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _item_type(kind: Any) -> Any:
    """Return X for tuple[X, ...], list[X] and Sequence[X], and None for any other type."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (list, Sequence) or (origin is tuple and arguments[1:] == (...,)):
        return arguments[0]
    return None


def _items(value: Any, item_type: Any) -> Sequence[Any]:
    """Return the items of a list, of text such as `1,3` or `[1, 3]`, or of a lone value."""
    if isinstance(value, list | tuple | range):
        return value
    text = str(value).strip()
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    separator = "," if item_type is str else r"[,\s]"  # A path may hold spaces.
    words = [word.strip().strip("\"'") for word in re.split(separator, text)]
    return [word for word in words if word]


def _parse_weights(key: str, value: Any) -> Weights:
    weights = Weights()
    for given_path, weight in _pairs(key, value):
        path = _parse_text(key, given_path)
        if isinstance(weight, Mapping):
            raise SettingsError(f'{key}: {path} is a table. Put a path that holds a dot in quotes, as "a.b" = 1.')
        if not path or path in weights:
            raise SettingsError(f"{key} names {path!r} twice." if path else f"{key} has a weight without a path.")
        weights[path] = _parse_number(f'{key}."{path}"', weight, float)
        _require_in_range(f'{key}."{path}"', weights[path], least=0, most=None)
    if weights and not any(weights.values()):
        raise SettingsError(f"{key} has only weights of 0, so nothing would be trained on; raise one.")
    if len(weights) > MOST_SOURCES:
        raise SettingsError(f"{key} has {len(weights):,} sets, and the most is {MOST_SOURCES}; prepare some together.")
    return weights


def _pairs(key: str, value: Any) -> list[tuple[Any, Any]]:
    """Return the paths and weights of a table, of a JSON object, or of text such as `web=3,code=1`."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, str):
        text = _parse_text(key, value).strip()
        with suppress(ValueError):  # The JSON is broken, or a path has no `=`.
            if text.startswith("{"):
                return json.loads(text, object_pairs_hook=list)
            pairs = [word.rsplit("=", 1) for word in text.split(",") if word.strip()]
            return [(path.strip(), weight) for path, weight in pairs]
    raise SettingsError(
        f'{key} needs a weight for each path. In a file, write "PATH" = 1 under [{key}]; '
        f"on the command line, --{key} PATH=3,OTHER=1."
    )


def _parse_single(key: str, value: Any, kind: Any, field: Field) -> Any:
    if kind is str:
        return _parse_text(key, value)
    if kind in (int, float):
        number = _parse_number(key, value, kind)
        _require_in_range(key, number, least=field.metadata["least"], most=field.metadata["most"])
        return number
    return _parse_choice(key, value, _BOOLEANS if kind is bool else get_args(kind))


def _parse_text(key: str, value: Any) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        raise SettingsError(f"{key}={value!r} must be text; put it in quotes.")
    if key == _PROSE:
        return value
    # In TOML's double quotes, the backslash of a Windows path starts an escape such as \t.
    if any(character < " " for character in value):
        raise SettingsError(f"{key}={value!r} holds a control character; write a path with / or in 'single quotes'.")
    refuse_credentials(key, value)
    return value


def _parse_number(key: str, value: Any, kind: type) -> float:
    text = str(value)
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if kind is float:
        if not math.isfinite(number):
            raise SettingsError(f"{key}={value!r} must be a number such as 0.5.")
        return number
    if not number.is_integer():
        raise SettingsError(f"{key}={value!r} must be a whole number such as 2000.")
    # Digits do not pass through the float, which would round a long seed.
    return int(text) if text.isdecimal() else int(number)


def _require_in_range(key: str, number: float, least: float, most: float | None) -> None:
    if number < least or (most is not None and number > most):
        allowed = f"{least} or more" if most is None else f"a value from {least} to {most}"
        raise SettingsError(f"{key}={number} is out of range; use {allowed}.")


def _parse_choice(key: str, value: Any, choices: Sequence[Any]) -> Any:
    by_word = {str(choice).lower(): choice for choice in choices}
    word = str(value).strip().lower()
    if word not in by_word:
        raise SettingsError(f"{key}={value!r} is not one of {', '.join(by_word)}.")
    return by_word[word]
