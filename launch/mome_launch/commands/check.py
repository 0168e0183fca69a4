"""`mome check`."""

from typing import Annotated

import typer

from mome_launch.cluster.failure import LayoutError, end_with_launcher
from mome_launch.commands.train import RecipeArguments
from mome_launch.recipes.files import settings_from
from mome_launch.reports.check import describe_faults, verdict_sheets
from mome_launch.reports.output import JsonFlag, print_json
from mome_launch.reports.sheets import print_sheets

Ranks = Annotated[int | None, typer.Option(min=1, help="Start this many processes; leave it out under torchrun.")]


def check(arguments: RecipeArguments, nproc: Ranks = None, as_json: JsonFlag = False) -> None:
    """Compare a step of this layout with one process: in fp32, and then as the run will really compute it."""
    end_with_launcher()
    settings = settings_from(arguments)
    from mome_launch.run.jobs import check_as_a_rank
    from mome_launch.run.preflight import preflight

    if nproc:
        preflight(settings, nproc)
        from mome_launch.cluster.torchrun import launch_ranks

        raise typer.Exit(launch_ranks(["check", *arguments], nproc, as_json))
    verdict = check_as_a_rank(settings)
    if verdict is None:  # rank 0 reports
        return
    if as_json:
        print_json(verdict.summary())
    else:
        print_sheets(verdict_sheets(verdict))
    if not verdict.passed:
        raise LayoutError(describe_faults(verdict))
