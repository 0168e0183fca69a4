"""`mome launch`."""

from typing import Annotated

import typer

from mome_launch.commands.train import RecipeArguments
from mome_launch.output import JsonFlag
from mome_launch.recipe_files import settings_from


def launch(
    arguments: RecipeArguments,
    nproc: Annotated[int, typer.Option(min=1, help="Processes: one for each GPU, or any number on CPUs.")],
    as_json: JsonFlag = False,
) -> None:
    """Train on several processes of this machine, under torchrun."""
    settings = settings_from(arguments)
    from mome_launch.preflight import find_start, preflight

    find_start(settings, *preflight(settings, nproc))
    from mome_launch.torchrun import launch_ranks

    raise typer.Exit(launch_ranks(["train", *arguments], nproc, as_json))
