"""`mome train`."""

import os
import sys
from typing import Annotated

import typer

from mome_launch.cluster.failure import end_with_launcher
from mome_launch.cluster.preemption import (
    PREEMPTED,
    StopRequested,
    exit_before_training,
    launcher_asks_to_stop,
    listen_for_stop,
    stop_at_once_while_starting,
)
from mome_launch.cluster.watchdog import Watchdog
from mome_launch.recipes.files import settings_from, timeout_from
from mome_launch.reports.output import JsonFlag, print_json

RecipeArguments = Annotated[
    list[str],
    typer.Argument(
        metavar="RECIPE [--section.key VALUE ...]",
        help="A built-in recipe or a TOML file, and settings to change. `mome recipes` lists both.",
    ),
]
Sweeps = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=A,B", help="Train one run for each value of a setting; may be repeated."),
]


def train(arguments: RecipeArguments, sweep: Sweeps = None, as_json: JsonFlag = False) -> None:
    """Train a model. The same command again resumes it."""
    if sweep:
        from mome_launch.run.local_sweep import sweep_here

        raise typer.Exit(sweep_here(arguments, sweep, ranks=None, as_json=as_json))
    end_with_launcher()
    wants_stop, watchdog = listen_for_stop(), Watchdog()
    # One rank of several must not leave on a signal of its own, which is also how torchrun ends a failed job.
    is_alone = os.environ.get("WORLD_SIZE", "1") == "1"
    on_started = stop_at_once_while_starting(wants_stop if is_alone else launcher_asks_to_stop, as_json)
    with watchdog.watching(timeout_from(arguments)):
        settings = settings_from(arguments)
        from mome_launch.reports.ending import describe_ending, next_commands
        from mome_launch.run.jobs import train_as_a_rank
        from mome_launch.run.preflight import job_rank

        stream = sys.stderr if as_json else sys.stdout
        try:
            summary = train_as_a_rank(settings, stream, wants_stop, on_started=on_started, watchdog=watchdog)
        except StopRequested:
            exit_before_training(as_json)

    if job_rank() == 0 and as_json:
        print_json(summary)
    elif job_rank() == 0:
        print(describe_ending(summary, settings))
        if summary["state"] == "finished":
            print("\nTry next:", *next_commands(summary["run"], settings), sep="\n  ")
    if summary["state"] == "preempted":
        raise typer.Exit(PREEMPTED)
