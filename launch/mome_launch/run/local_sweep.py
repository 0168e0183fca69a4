"""Trains the runs of a sweep on this machine, one after another, and compares them."""

import sys
from collections.abc import Sequence
from typing import NoReturn

from megatron_mome.settings.fields import SettingsError
from mome_launch.analysis.compare import compare
from mome_launch.cluster.child_command import JobError, run_command
from mome_launch.cluster.failure import end_with_launcher, exit_at_once, under_torchrun
from mome_launch.cluster.preemption import PREEMPTED, on_stop_signal
from mome_launch.cluster.watchdog import Watchdog
from mome_launch.recipes.files import timeout_from
from mome_launch.reports.comparison import print_comparison
from mome_launch.reports.output import print_json, report
from mome_launch.run.preflight import has_ended, job_size
from mome_launch.run.sweep import Run, check_start, runs_of
from mome_launch.trackers.requirements import require_trackers


def sweep_here(arguments: Sequence[str], sweeps: Sequence[str], ranks: int | None, as_json: bool) -> int:
    """Train each run as `mome launch --nproc RANKS` does, or without `ranks` as `mome train`. Return the exit status.

    A run that fails, perhaps because its rate is too high, does not keep the others from training.
    """
    if under_torchrun() or job_size() > 1:
        raise SettingsError("--sweep starts each run's ranks itself; use `mome launch --nproc N` without torchrun.")
    end_with_launcher()
    # While a run trains, `run_command` passes the signal on to it, and calls this once it has saved.
    on_stop_signal(lambda: _stop(as_json))
    with Watchdog().watching(timeout_from(arguments)):
        runs = runs_of(arguments, sweeps)
        for run in runs:
            require_trackers(run.settings)
        waiting = [run for run in runs if _has_work(run, ranks or 1)]

    stream = sys.stderr if as_json else sys.stdout
    failures: dict[str, str] = {}
    for number, run in enumerate(runs, 1):
        title = f"Run {number} of {len(runs)}: {run.folder}"
        if run not in waiting:
            print(f"{title} is done.", file=stream)
            continue
        print(title, file=stream)
        try:
            summary = run_command("launch" if ranks else "train", [*arguments, *run.changes], ranks, stream)
        except JobError as error:
            failures[str(run.folder)] = str(error).splitlines()[-1]
        else:
            if summary["state"] == "preempted":
                _stop(as_json)
        print(file=stream)

    if trained := [run.folder for run in runs if str(run.folder) not in failures]:
        state = "failed" if failures else "finished"
        report({"state": state, "failed": failures, **compare(trained)}, as_json, print_comparison)
    for folder, cause in failures.items():
        print(f"error: {folder} failed, and is left out of the comparison: {cause}", file=sys.stderr)
    return 1 if failures else 0


def _has_work(run: Run, ranks: int) -> bool:
    """Refuse a run that could not start, and tell whether it has steps to take, or perhaps to send to a tracker."""
    folder, dataset, start = check_start(run, ranks)
    if run.settings.run.trackers or not start.resumes or not has_ended(folder):
        return True
    from megatron_mome.training.build import with_steps  # this loads torch

    return folder.steps()[-1] < with_steps(run.settings, dataset.vocab_size, dataset.seq_len).last_step


def _stop(as_json: bool) -> NoReturn:
    try:
        print("The sweep has saved and stopped. Run it again to go on.", file=sys.stderr)
        if as_json:
            print_json({"state": "preempted"})
    finally:
        exit_at_once(PREEMPTED)
