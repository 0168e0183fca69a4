"""Recipes: TOML files of settings, built in or the user's, with overrides from the command line."""

import json
import os
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, reduce
from pathlib import Path
from typing import Any

from megatron_mome.settings.build import build_settings, check_key, merged, parse_values, suggestion
from megatron_mome.settings.data import MIX
from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.plugins import PLUGINS, is_file_name
from megatron_mome.settings.schema import Settings
from megatron_mome.settings.values import parse_value
from mome_launch.recipes.inherit import with_inherited

_PLUGIN_OPTION = "plugin"
_BUILT_IN = Path(__file__).parent


@cache
def built_in_recipes() -> dict[str, dict[str, Any]]:
    """Return the built-in recipes by name.

    A file is one recipe, which its first line describes. A file in families/ has a table for each of several.
    """
    recipes: dict[str, dict[str, Any]] = {}
    for path in sorted(_BUILT_IN.rglob("*.toml"), key=lambda path: (len(path.parts), path)):
        text = path.read_text("utf-8")
        if path.parent.name == "families":
            recipes |= tomllib.loads(text)
        else:
            recipes[path.stem] = tomllib.loads(text) | {"about": text.splitlines()[0].lstrip("# ")}
    return recipes


def settings_from(arguments: Sequence[str]) -> Settings:
    """Return the settings of a command line: one RECIPE and any number of `--section.key VALUE`, in any order."""
    return load_recipe(*one_recipe(arguments))


def as_arguments(recipe: str | Path, overrides: Mapping[str, Any]) -> list[str]:
    """Return the command line from which `settings_from` gets what `load_recipe` gets from these."""
    arguments = [str(recipe)]
    for key, value in _checked_overrides([str(recipe)], overrides).items():
        if key == PLUGINS:
            arguments += [f"--{_PLUGIN_OPTION}={plugin}" for plugin in value]  # one by one, as a path may hold a comma
        elif key == MIX:
            arguments.append(f"--{key}={json.dumps(value)}")  # likewise
        elif isinstance(value, tuple):
            arguments.append(f"--{key}={','.join(map(str, value))}")
        else:
            arguments.append(f"--{key}={value}")
    return arguments


def timeout_from(arguments: Sequence[str]) -> float:
    """Return run.timeout. Unlike `settings_from` it opens no model or run, which could itself stall."""
    recipe, overrides = one_recipe(arguments)
    return merged(given_values(recipe), overrides).get("run.timeout", Settings().run.timeout)


def one_recipe(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Return a command line's only recipe, and its overrides."""
    recipes, overrides = split_arguments(arguments)
    if len(recipes) != 1:
        found = ", ".join(recipes) or "none"
        raise SettingsError(f"Name one recipe, such as tiny, and then --section.key VALUE pairs; found {found}.")
    return recipes[0], overrides


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Return the words that stand alone, and the checked values of the `--section.key VALUE` pairs."""
    recipes: list[str] = []
    plugins: list[str] = []
    overrides: dict[str, Any] = {}
    words = iter(arguments)
    for word in words:
        if not word.startswith("--"):
            recipes.append(word)
            continue
        key, equals, value = word[2:].partition("=")
        key = key.replace("-", "_")
        given = value if equals else next(words, None)
        if given is None or (not equals and given.startswith("--")):
            if key != _PLUGIN_OPTION:
                check_key(key)
            raise SettingsError(f"--{key} has no value; write --section.key VALUE.")
        if key == _PLUGIN_OPTION:
            plugins.append(given)
        else:
            overrides.pop(key, None)  # a key that comes again takes the later place, since the last budget wins
            overrides[key] = given
    if plugins:
        in_the_setting = parse_values({PLUGINS: overrides.get(PLUGINS, "")})[PLUGINS]
        overrides[PLUGINS] = [*in_the_setting, *plugins]
    return recipes, _checked_overrides(recipes, overrides)


def _checked_overrides(recipes: Sequence[str], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Check and type the overrides. They may name parts from the recipes' plug-ins, and the recipes from theirs."""
    values = dict(_flatten(overrides))
    if isinstance(values.get(PLUGINS), os.PathLike):
        values[PLUGINS] = [values[PLUGINS]]  # as text, it would be split at its commas
    values = {key: _as_in_toml(value) for key, value in values.items()}
    if PLUGINS in values:
        parse_values({PLUGINS: values[PLUGINS]})  # which loads them
    for recipe in recipes:
        if Path(recipe).expanduser().is_file():
            given_values(recipe)  # likewise
    return parse_values(values)


def _as_in_toml(value: Any) -> Any:
    """Return a Python caller's paths as text, and its sequences as lists."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple | range):
        return [_as_in_toml(item) for item in value]
    return value


def load_recipe(recipe: str | Path, overrides: Mapping[str, Any]) -> Settings:
    """Return the settings of a built-in recipe or a file, with `overrides` by `section.key` on top."""
    changes = _checked_overrides([str(recipe)], overrides)
    values = merged(given_values(str(recipe)), changes)
    values["run.dir"] = values.get("run.dir") or f"runs/{Path(recipe).stem}"
    return build_settings(with_inherited(values))


def given_values(recipe: str, beside: Path = Path(), extended_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Return what a recipe and those that it extends state, without defaults."""
    known, path = built_in_recipes(), beside / Path(recipe).expanduser()
    if recipe in known:
        bases, values = _parse({key: value for key, value in known[recipe].items() if key != "about"})
    elif not path.exists() or path.is_dir():
        raise SettingsError(
            f"{recipe} is neither a file nor a built-in recipe.{suggestion(recipe, known)} `mome recipes` lists those."
        )
    elif path.resolve() in extended_by:
        raise SettingsError(f"{path} extends itself; remove one of the `extends` lines that lead back to it.")
    else:
        bases, values = _read(path)
    inherited = [given_values(base, path.parent, (*extended_by, path.resolve())) for base in bases]
    # Only now are the plug-ins of the recipes that it extends loaded.
    try:
        return reduce(merged, [*inherited, parse_values(_with_plugins_beside(values, path.parent))], {})
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from error


def _with_plugins_beside(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return a recipe's values with its plug-in files found from its own folder, as the recipes that it extends are."""
    if PLUGINS not in values:
        return values
    named = parse_value(PLUGINS, values[PLUGINS], check_key(PLUGINS))
    placed = [str(folder / Path(name).expanduser()) if is_file_name(name) else name for name in named]
    return values | {PLUGINS: placed}


def _read(path: Path) -> tuple[list[str], dict[str, Any]]:
    try:
        return _parse(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError as error:
        raise SettingsError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(
            f"{path} is not valid TOML: {error}. It must be UTF-8, with text in straight quotes "
            "and Windows paths in 'single quotes'."
        ) from error
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from error


def _parse(content: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """Return the recipes that a recipe extends, and its own values."""
    bases = content.pop("extends", [])
    values = dict(_flatten(content))
    if any(key.endswith(".extends") for key in values):
        raise SettingsError("`extends` is inside a [section]; move it to the first line.")
    if not bases and not values:
        raise SettingsError("it holds no settings. Was it saved?")
    return [str(base) for base in (bases if isinstance(bases, list) else [bases])], values


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the values of nested tables under keys such as `section.key`."""
    for key, value in table.items():
        if isinstance(value, Mapping) and prefix + key != MIX:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
