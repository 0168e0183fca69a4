"""`mome launch`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from megatron_mome.planning.gpus import GPUS_PER_NODE
from megatron_mome.settings.fields import SettingsError
from mome_data.network import is_url, refuse_credentials
from mome_launch.cluster.failure import end_with_launcher
from mome_launch.cluster.preemption import exit_before_training, on_stop_signal
from mome_launch.cluster.watchdog import Watchdog
from mome_launch.commands.options import split_sources
from mome_launch.commands.prepare import prepare
from mome_launch.commands.train import RecipeArguments, Sweeps
from mome_launch.recipes.files import load_recipe, settings_from, timeout_from
from mome_launch.reports.output import JsonFlag, print_json
from mome_launch.slurm.queueing import queue_prepare, queue_training
from mome_launch.slurm.request import Request

_WITHOUT_SLURM = {"arguments", "nproc", "sweep", "as_json"}
_NOT_FOR_PREPARE = {"nproc", "nodes", "gpu", "sweep"}


def _option(metavar: str, meaning: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=meaning, **more)


def launch(
    context: typer.Context,
    arguments: RecipeArguments,
    nproc: Annotated[
        int | None, _option("N", "Processes on each machine: one for each GPU. With --slurm, 8 by default.", min=1)
    ] = None,
    sweep: Sweeps = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit a batch job. The options below need it.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the batch script and submit nothing.")] = False,
    nodes: Annotated[int, _option("N", "The number of machines.", min=1)] = 1,
    gpu: Annotated[str | None, _option("TYPE", "The GPUs' type, by the cluster's name for it.")] = None,
    cpus: Annotated[
        int | None,
        _option("N", "Cores on each machine; by default 8 for each GPU, or 16 for a job that prepares.", min=1),
    ] = None,
    partition: Annotated[str | None, _option("NAME", "The SLURM partition to submit to.")] = None,
    account: Annotated[str | None, _option("NAME", "Whom the job is charged to.")] = None,
    time: Annotated[str | None, _option("HH:MM:SS", "The limit of one attempt; the job is then requeued.")] = None,
    save_seconds: Annotated[int, _option("S", "Save this long before the time limit.", min=1, max=65535)] = 300,
    retries: Annotated[int, _option("N", "Most requeues after failures without a new checkpoint.", min=0)] = 2,
    name: Annotated[str | None, _option("TEXT", "The job's name; by default the recipe's.")] = None,
    after: Annotated[int | None, _option("JOB", "Wait for this job, which may make the data.", min=1)] = None,
    directive: Annotated[list[str] | None, _option("KEY[=VALUE]", "Another sbatch option; may be repeated.")] = None,
    setup: Annotated[list[str] | None, _option("LINE", "Shell code that the job runs first; may be repeated.")] = None,
    container: Annotated[
        str | None,
        _option("WORDS", "The command that runs Python in a container, such as `apptainer exec --nv IMAGE`."),
    ] = None,
    python: Annotated[
        str | None, _option("PATH", "The Python that the job runs; by default this one, or a container's python3.")
    ] = None,
    parts: Annotated[
        int | None,
        _option("N", "With `prepare ...` in place of RECIPE: the number of jobs that share the files.", min=1),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Train on several processes: on this machine under torchrun, or with --slurm on a cluster."""
    given = {key for key in context.params if getattr(context.get_parameter_source(key), "name", "") == "COMMANDLINE"}
    if not slurm:
        _refuse(given - _WITHOUT_SLURM, "needs --slurm")
        if not nproc:
            raise SettingsError("mome launch needs --nproc N for this machine, or --slurm --nodes N for a cluster.")
        if sweep:
            from mome_launch.run.local_sweep import sweep_here

            raise typer.Exit(sweep_here(arguments, sweep, nproc, as_json))
        raise typer.Exit(_launch_here(arguments, nproc, as_json))
    request = Request(
        partition=partition,
        account=account,
        time=time,
        name=name,
        cpus=cpus,
        after=after,
        save_seconds=save_seconds,
        retries=retries,
        directives=directive or (),
        setup=setup or (),
        container=container,
        python=python,
    )
    if arguments[0] == "prepare":
        _refuse(given & _NOT_FOR_PREPARE, "is for training, not for prepare")
        _check_prepare(arguments[1:], files_exist=not (dry_run or after))
        result = queue_prepare(request, arguments[1:], parts or 1, dry_run)
    else:
        _refuse(given & {"parts"}, "is for `mome launch --slurm --parts N prepare ...`")
        ranks = nproc or GPUS_PER_NODE
        result = queue_training(request, arguments, sweep or (), nodes=nodes, ranks=ranks, gpu=gpu, dry_run=dry_run)
    if as_json:
        print_json(result)
    else:
        print("\n".join(result["scripts"]) if dry_run else _describe(result), end="")


def _refuse(options: set[str], reason: str) -> None:
    if options:
        raise SettingsError(f"--{min(options).replace('_', '-')} {reason}.")


def _launch_here(arguments: Sequence[str], ranks: int, as_json: bool) -> int:
    """Train on `ranks` processes of this machine, and return the exit status."""
    end_with_launcher()
    on_stop_signal(lambda: exit_before_training(as_json))  # until there are ranks to pass a signal on to
    with Watchdog().watching(timeout_from(arguments)):
        settings = settings_from(arguments)
        from mome_launch.run.jobs import require_startable

        require_startable(settings, ranks)
        from mome_launch.cluster.torchrun import launch_ranks

    return launch_ranks(["train", *arguments], ranks, as_json)


def _check_prepare(arguments: Sequence[str], files_exist: bool) -> None:
    """Check prepare's options, recipe and local sources. Addresses are left to the job, which may reach other hosts."""
    for argument in arguments:
        refuse_credentials("prepare in a batch script", argument)
    parser = typer.Typer(add_completion=False, rich_markup_mode=None)
    parser.command(context_settings={"ignore_unknown_options": True})(prepare)
    given = typer.main.get_command(parser).make_context("mome prepare", list(arguments)).params
    if given["part"] is not None or given["merge"]:
        raise SettingsError("--part and --merge are for the jobs to set; give only --parts N.")
    sources, overrides = split_sources(given["arguments"] or (), given["recipe"])
    if given["recipe"]:
        load_recipe(given["recipe"], overrides)
    elif overrides or not sources:
        raise SettingsError("prepare needs a SOURCE, or --for RECIPE; settings need the latter.")
    if files_exist:
        from mome_data.named_corpora import CORPORA
        from mome_data.sources import find_files

        local = [each for each in (*sources, *(given["val"] or ())) if each not in CORPORA and not is_url(each)]
        find_files(local, Path(given["out"]).expanduser())


def _describe(result: dict[str, Any]) -> str:
    job = result["job"]
    if "parts_job" in result:
        return (
            f"Submitted job {result['parts_job']} for the parts, and job {job}, which merges them.\n"
            f"To train once the data is ready, add --after {job} to `mome launch RECIPE --slurm`.\n"
        )
    output = f"slurm-{job}.out" if len(result["runs"]) == 1 else f"slurm-{job}_*.out"
    folders = "".join(f"  {folder}\n" for folder in result["runs"])
    return (
        f"Submitted job {job}, which trains\n{folders}Watch it with `tail -F {output}`; end it with `scancel {job}`.\n"
    )
