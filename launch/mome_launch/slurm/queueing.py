"""Checks the runs of a batch job, writes its script and submits it."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from megatron_mome.model.config import ModelConfig
from megatron_mome.planning.shape import planned_config
from megatron_mome.settings.layout import check_layout
from mome_launch.recipes.files import one_recipe
from mome_launch.run.sweep import Run, check_start, runs_of
from mome_launch.slurm import scripts, submit
from mome_launch.slurm.node_memory import node_gibibytes
from mome_launch.slurm.request import Request
from mome_launch.trackers.requirements import require_trackers

_ALL_MEMORY = "0"  # as sbatch's --mem reads it


def queue_training(
    request: Request,
    arguments: Sequence[str],
    sweeps: Sequence[str],
    *,
    nodes: int,
    ranks: int,
    gpu: str | None,
    dry_run: bool,
) -> dict[str, Any]:
    """Submit `mome train ARGUMENTS` with `ranks` ranks on each node. Return the job's id, runs and script."""
    runs = runs_of(arguments, sweeps)
    for run in runs:
        check_layout(run.settings, nodes * ranks)
        # With these options the job has other packages or variables than this process, and checks them itself.
        if not (dry_run or request.container or request.python or request.setup):
            require_trackers(run.settings)
    models = [_checked_model(run, request, nodes * ranks, dry_run) for run in runs]

    recipe, _ = one_recipe(arguments)
    script_with = partial(
        scripts.training_script, request, arguments, runs, name=Path(recipe).stem, nodes=nodes, ranks=ranks, gpu=gpu
    )
    if request.names_memory:
        choices = [script_with(memory=None)]
    else:
        needed = max(node_gibibytes(run.settings, model, nodes, ranks) for run, model in zip(runs, models, strict=True))
        # The figure is generous, so a smaller node gives all it has. Some clusters do not take the option at all.
        choices = [script_with(memory=memory) for memory in (f"{needed}G", _ALL_MEMORY, None)]

    folders = [str(run.folder) for run in runs]
    if dry_run:
        return {"job": None, "runs": folders, "scripts": [choices[0]]}
    script = submit.first_accepted(choices)
    if script != choices[0]:
        print(f"sbatch refused --mem={needed}G, so the job takes the memory that a node gives it.", file=sys.stderr)
    return {"job": submit.submit_training(script, runs), "runs": folders, "scripts": [script]}


def queue_prepare(request: Request, arguments: Sequence[str], parts: int, dry_run: bool) -> dict[str, Any]:
    """Submit `mome prepare ARGUMENTS` as an array of `parts` jobs, and one more that merges their output."""
    parts_script = scripts.parts_script(request, arguments, parts)
    merge_script = scripts.merge_script(request, arguments, parts)
    parts_job, merge_job = (None, None) if dry_run else submit.submit_with_merge(parts_script, merge_script)
    return {"job": merge_job, "parts_job": parts_job, "scripts": [parts_script, merge_script]}


def _checked_model(run: Run, request: Request, ranks: int, dry_run: bool) -> ModelConfig:
    """Refuse a run that could not start, and return its model, as far as its data is known yet."""
    from mome_checkpoints.store.run_folder import RunFolder
    from mome_checkpoints.store.trunk import link_trunk, open_trunk
    from mome_data.manifest import MANIFEST_NAME, Manifest

    settings = run.settings
    # The job that this one waits for may still be making its data.
    if dry_run or (request.after and settings.data.paths):
        if settings.run.branch_from and not dry_run and not (folder := RunFolder(run.folder)).steps():
            link_trunk(folder, open_trunk(folder, settings.run.branch_from))  # before the trunk can prune it
        data = Path(next(iter(settings.data.paths), "")).expanduser()
        return planned_config(settings, Manifest.read(data) if (data / MANIFEST_NAME).is_file() else None)
    _, dataset, _ = check_start(run, ranks)
    return planned_config(settings, dataset)
