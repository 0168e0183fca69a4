"""What `mome recipes` does: it lists the built-in recipes, or all settings of one."""

import json
from collections.abc import Mapping
from dataclasses import Field
from itertools import groupby
from typing import Any, Literal, get_args, get_origin

from megatron_mome.settings.build import all_fields, merged, parse_values, with_implied
from megatron_mome.settings.schema import Settings
from mome_data.named_corpora import PAPER_SEQ_LEN, PAPER_VOCAB_SIZE
from mome_launch.recipes.files import built_in_recipes, given_values, load_recipe

_COMMENT_COLUMN = 24


def list_recipes() -> dict[str, str]:
    """Return the description of each built-in recipe. One without a description is only there to be extended."""
    return {name: recipe["about"] for name, recipe in built_in_recipes().items() if "about" in recipe}


def recipe_settings(recipe: str, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return every setting of a recipe by key. For a recipe on the paper's data, the steps are worked out too."""
    settings = load_recipe(recipe, dict(overrides or {}))
    if not settings.train.steps and settings.data.corpus != "any":
        from megatron_mome.training.build import with_steps  # Imports torch.

        settings = with_steps(settings, PAPER_VOCAB_SIZE, PAPER_SEQ_LEN)
    return settings.flat()


def recipe_toml(recipe: str, overrides: Mapping[str, Any] | None = None) -> str:
    """Return every setting of a recipe as commented TOML.

    Values stand as they were given, so that in an edited copy the folder and the sizes left at 0 are worked out anew.
    """
    load_recipe(recipe, dict(overrides or {}))  # refuses settings that do not go together
    given = merged(given_values(recipe), parse_values(overrides or {}))
    values = Settings().flat() | with_implied(given)
    fields = all_fields()
    sections = []
    for section, keys in groupby(values, key=lambda key: key.partition(".")[0]):
        sections.append("\n".join([f"[{section}]", *(_commented(fields[key], values[key]) for key in keys)]))
    return "\n\n".join(sections)


def _commented(field: Field, value: object) -> str:
    # With these separators, JSON's objects are TOML's inline tables.
    assignment = f"{field.name} = {json.dumps(value, ensure_ascii=False, separators=(', ', ' = '))}"
    choices = f" ({', '.join(map(str, get_args(field.type)))})" if get_origin(field.type) is Literal else ""
    return f"{assignment.ljust(_COMMENT_COLUMN)} # {field.metadata['meaning']}{choices}"
