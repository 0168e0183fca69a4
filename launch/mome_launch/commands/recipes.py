"""`mome recipes`."""

from typing import Annotated

import typer

from mome_launch.recipes.files import one_recipe
from mome_launch.recipes.listing import list_recipes, recipe_settings, recipe_toml
from mome_launch.reports.output import JsonFlag, print_json, report
from mome_launch.reports.sheets import Sheet, print_sheets


def recipes(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RECIPE [--section.key VALUE ...]]", help="The recipe to print, and settings to change."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the built-in recipes, or print all settings of one as commented TOML."""
    if not arguments:
        report(list_recipes(), as_json, _print_list)
    elif as_json:
        print_json(recipe_settings(*one_recipe(arguments)))
    else:
        print(recipe_toml(*one_recipe(arguments)))


def _print_list(descriptions: dict[str, str]) -> None:
    print_sheets([Sheet("", ["", ""], list(descriptions.items()), text_columns=(0, 1))])
