"""Batch scripts. Each is its `#SBATCH` lines, some quoted variables and a fixed body, in plain bash.

They call no Python of their own, because ours may exist only in a container.
"""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from megatron_mome.compilers import uses_triton_on_gpus
from mome_launch.run.sweep import Run
from mome_launch.slurm.node import TRITON_VARIABLE
from mome_launch.slurm.request import Request

_CORES_PER_GPU, _CORES_PER_PART = 8, 16


def training_script(
    request: Request,
    arguments: Sequence[str],
    runs: Sequence[Run],
    *,
    name: str,
    nodes: int,
    ranks: int,
    gpu: str | None,
    memory: str | None,
) -> str:
    """Return the script of a training job. `ranks` and `memory` are for each node. Several runs make a job array."""
    on_gpus = any(run.settings.run.device != "cpu" for run in runs)
    gpus = f"gpu:{gpu}:{ranks}" if gpu else f"gpu:{ranks}"
    own = {
        "nodes": nodes,
        "gres": gpus if on_gpus else None,
        "mem": memory,
        "array": f"0-{len(runs) - 1}" if len(runs) > 1 else None,
    }
    # These lines set the folder and the arguments of the run that a task of the array trains.
    choices = [f"run={shlex.quote(str(run.folder))}; changes=({shlex.join(run.changes)})" for run in runs]
    if len(runs) > 1:
        cases = [f"    {task}) {line} ;;" for task, line in enumerate(choices)]
        choices = ["case $SLURM_ARRAY_TASK_ID in", *cases, "esac"]
    if all(run.settings.run.device == "auto" for run in runs):
        arguments = [*arguments, "--run.device=cuda"]  # else a node with a broken driver would train on its CPUs
    header = request.header(name, ranks * (_CORES_PER_GPU if on_gpus else 1), own)
    variables = [f"ranks={ranks}", f"arguments=({shlex.join(arguments)})", *choices]
    if any(uses_triton_on_gpus(run.settings) for run in runs):
        variables.append(f"export {TRITON_VARIABLE}=1")
    return _script(request, header, variables, "train.sh")


def parts_script(request: Request, arguments: Sequence[str], parts: int) -> str:
    """Return the script of an array in which each task prepares one part of the data."""
    words = f'{shlex.join(arguments)} --parts {parts} --part "$SLURM_ARRAY_TASK_ID"'
    return _prepare_script(request, "prepare", {"array": f"0-{parts - 1}"}, words)


def merge_script(request: Request, arguments: Sequence[str], parts: int) -> str:
    """Return the script that merges the parts. It is to be submitted with a dependency on them."""
    words = f"{shlex.join(arguments)} --parts {parts} --merge"
    return _prepare_script(replace(request, after=None), "merge", {}, words)


def _prepare_script(request: Request, name: str, own: Mapping[str, object], words: str) -> str:
    header = request.header(name, _CORES_PER_PART, {"nodes": 1, **own})
    return _script(request, header, [f"arguments=({words})"], "prepare.sh")


def _script(request: Request, header: Sequence[str], variables: Sequence[str], body: str) -> str:
    start = [f"cd {shlex.quote(str(Path.cwd()))} || exit 1"]
    if request.setup:
        start += ["set -e", *request.setup, "set +e"]
    common = [f"python=({shlex.join(request.interpreter())})", f"retries={request.retries}"]
    bodies = [(Path(__file__).parent / name).read_text("utf-8").splitlines() for name in ("job.sh", body)]
    sections = [["#!/bin/bash", *header], start, [*common, *variables], *bodies]
    return "\n\n".join("\n".join(lines) for lines in sections) + "\n"
