"""The largest recipe, shrunken, from text to export on two nodes of a real SLURM."""

import json
import os
import pydoc_data.topics
import signal
import sys
import time
from pathlib import Path

import pytest

from private_slurm import needs_slurm
from processes import is_stopped, pausing_plugin, ranks_of, wait_until
from runs import assert_same_bits, losses, metrics, mome, stored_tensors

pytestmark = needs_slurm
STEPS = 24
SHRUNKEN = f"""
    d24_moe_mome_100b_64gpu_pipelined --data.corpus any --run.device cpu
    --model.layers 4 --model.width 32 --model.head_dim 16
    --train.steps {STEPS} --train.batch_rows 7 --train.micro_rows 2 --eval.tokens 100
    --parallel.table 4 --parallel.expert 2
""".split()


def submitted(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["job"]


def submit_example(slurm, run, arguments):
    options = ["--parsable", "--nodes=2", "--gres=gpu:1", "--cpus-per-task=2", f"--output={run}.out"]
    options += [f"--export=ALL,NPROC=2,PATH={Path(sys.executable).parent}:{slurm.env['PATH']}"]
    clone = Path(__file__).parents[2]
    return slurm.call("sbatch", *options, "launch/examples/train.sbatch", run, *arguments, cwd=clone).strip()


@pytest.mark.slow
def test_a_job_that_is_signalled_saves_is_requeued_and_ends_like_an_unbroken_run(slurm, tmp_path):
    text, data, run = tmp_path / "text", tmp_path / "the $data", tmp_path / """a "run" of ${local_rank}'s"""
    text.mkdir()
    for name, page in list(pydoc_data.topics.topics.items())[:9]:
        (text / f"{name}.txt").write_text(page, encoding="utf-8")
    sizes = ["--vocab-size", 331, "--seq-len", 23]
    merge = submitted(
        slurm.launch("--parts", 2, "--cpus", 1, "prepare", text, "--out", data, *sizes, "--json", cwd=tmp_path)
    )
    arguments = [*SHRUNKEN, "--data.path", data]
    options = ["--nodes", 2, "--nproc", 2, "--time", 60, "--save-seconds", 900, "--retries", 0, "--after", merge]
    options += ["--plugin", pausing_plugin(tmp_path / "pause.py", run, rank=3, step=3)]
    job = submitted(slurm.launch(*arguments, "--run.dir", run, *options, "--json", cwd=tmp_path))

    # One rank is held up, so that the save takes longer than the 30 s that torchrun would allow.
    slow = wait_until(lambda: ranks_of(f"--run.dir={run}").get(3), pause=0.3)
    wait_until(lambda: is_stopped(slow))
    unbroken = submit_example(slurm, tmp_path / "unbroken", arguments)
    slurm.call("scontrol", "update", f"JobId={job}", "TimeLimit=14")  # so that SLURM's warning is due
    wait_until((run / f"logs/{job}.0/stop").exists)
    slurm.call("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    slurm.call("scancel", "--full", "--signal=TERM", job)  # the batch script's process group
    slurm.call("scancel", "--signal=TERM", job)  # both launchers and every rank
    time.sleep(32)
    os.kill(slow, signal.SIGCONT)
    assert slurm.wait_for_end(job) == "COMPLETED"

    output = (tmp_path / f"slurm-{job}.out").read_text()
    saved = int(output.partition("Saved and stopped at step ")[2].split()[0])
    assert 3 <= saved < STEPS
    assert f"resuming {run}/checkpoints/step-{saved}" in output
    assert "data 2 x pipeline 2" in output
    assert [record["step"] for record in metrics(run)] == list(range(1, STEPS + 1))
    assert len(list(run.glob("logs/*/rank-*.log"))) == 2 * 4

    assert slurm.wait_for_end(unbroken) == "COMPLETED", (tmp_path / "unbroken.out").read_text()
    assert losses(run) == losses(tmp_path / "unbroken")
    assert_same_bits(stored_tensors(run), stored_tensors(tmp_path / "unbroken"))

    done = mome("export", run, "--out", tmp_path / "export")
    assert done.returncode == 0, done.stderr
    assert list((tmp_path / "export").glob("*.safetensors"))
