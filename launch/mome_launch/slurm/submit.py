"""Checks a job as far as a login node can, and hands it to sbatch."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from megatron_mome.settings.fields import SettingsError
from mome_launch.run.sweep import Run

LOGS = "logs"


def submit(script: str, *options: str) -> int:
    """Hand a script to sbatch, and return the job's id."""
    # With several clusters, the answer is ID;CLUSTER.
    return int(_sbatch(script, "--parsable", *options).split()[-1].partition(";")[0])


def submit_with_merge(parts: str, merge: str) -> list[int]:
    """Submit two scripts, of which the second waits for the first, and return both ids."""
    _sbatch(merge, "--test-only")
    array = submit(parts)
    return [array, submit(merge, f"--dependency=afterok:{array}", "--kill-on-invalid-dep=yes")]


def first_accepted(scripts: Sequence[str]) -> str:
    """Return the first script that sbatch would take. If it takes none, the error is its answer to the first."""
    refusals = []
    for script in scripts:
        try:
            _sbatch(script, "--test-only")
            return script
        except SettingsError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def submit_training(script: str, runs: Sequence[Run]) -> int:
    """Submit a training job unless one is queued for any of its runs. Each run keeps a copy of the script."""
    queued = set(_call("squeue", "--me", "--noheader", "--format=%F").split())
    for run in runs:
        if ours := queued & {path.stem for path in (run.folder / LOGS).glob("*.sbatch")}:
            job = min(ours)
            raise SettingsError(f"Job {job} is queued or running for {run.folder}; `scancel {job}` or set run.dir.")
    for run in runs:
        (run.folder / LOGS).mkdir(parents=True, exist_ok=True)
    number = submit(script)
    for run in runs:
        Path(run.folder, LOGS, f"{number}.sbatch").write_text(script, "utf-8")
    return number


def _sbatch(script: str, *options: str) -> str:
    # Variables such as SBATCH_ACCOUNT overrule a script's own lines, but not the command line.
    header = script.partition("\n\n")[0].split("\n")[1:]
    return _call("sbatch", *(shlex.split(line)[1] for line in header), *options, text=script)


def _call(program: str, *arguments: str, text: str = "") -> str:
    if not shutil.which(program):
        raise SettingsError(f"--slurm needs {program}, which is not on the PATH; use a login node, or add --dry-run.")
    # Submitted from inside another job, ours would inherit its way of counting memory, and srun refuses two ways.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_MEM_PER_")}
    command = [program, *arguments]
    done = subprocess.run(command, input=text, env=env, capture_output=True, encoding="utf-8", check=False)
    if done.returncode:
        raise SettingsError(f"{program} refused: {done.stderr.strip()}\n--dry-run shows what the job asks for.")
    return done.stdout
