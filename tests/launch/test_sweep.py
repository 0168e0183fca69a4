"""`--sweep` without SLURM."""

import json
import signal
import subprocess

import pytest

from mome_launch.run.local_sweep import sweep_here
from processes import steps_recorded, wait_until
from runs import ENV, MOME, arguments_for, losses, mome, train

# It keeps a run at its third step until the test has sent its signal, and the run has received it.
WAITING_PLUGIN = """
import os
import signal
import time
from pathlib import Path

import torch

records = Path(os.environ["RECORDS"])


def wait_for_signal(module, arguments):
    if records.exists() and records.read_text().count("\\n") >= 2:
        hook.remove()
        received = []
        handler = signal.signal(signal.SIGTERM, lambda *details: received.append(handler(*details)))
        records.with_name("waiting").touch()
        while not received:
            time.sleep(0.01)


hook = torch.nn.modules.module.register_module_forward_pre_hook(wait_for_signal)
"""


@pytest.mark.slow
def test_a_sweep_stops_on_a_signal_and_the_same_command_finishes_it(data, tmp_path):
    folders = [tmp_path / "sweep" / f"memory.slots={slots}" for slots in (2, 3, 4)]
    train(data, folders[0], memory__slots=2)
    first_records = (folders[0] / "metrics.jsonl").read_bytes()
    arguments = ["train", *arguments_for(data, tmp_path / "sweep"), "--sweep", "memory.slots=2,3,4"]

    plugin = tmp_path / "waiting.py"
    plugin.write_text(WAITING_PLUGIN)
    env = ENV | {"RECORDS": str(folders[1] / "metrics.jsonl")}
    with subprocess.Popen([*MOME, *arguments, "--plugin", plugin, "--json"], env=env, stdout=subprocess.PIPE) as job:
        wait_until((folders[1] / "waiting").exists, job, pause=0.05)
        job.send_signal(signal.SIGTERM)
        assert json.loads(job.stdout.read()) == {"state": "preempted"}
    assert job.returncode == 75
    assert (folders[1] / "checkpoints/step-3").is_dir() and steps_recorded(folders[2]) == 0

    done = mome(*arguments)
    assert done.returncode == 0, done.stderr
    assert f"{folders[0]} is done" in done.stdout and f"resuming {folders[1]}" in done.stdout
    assert (folders[0] / "metrics.jsonl").read_bytes() == first_records
    train(data, tmp_path / "alone", memory__slots=3)
    assert losses(folders[1]) == losses(tmp_path / "alone")
    assert done.stdout.endswith(mome("compare", *folders).stdout)


@pytest.mark.slow
def test_a_run_that_diverges_is_named_and_the_others_are_compared(data, tmp_path, capsys):
    arguments = arguments_for(data, tmp_path, optim__max_skips=1)
    train(data, tmp_path / "optim.skip_lr=0.01", optim__max_skips=1)
    assert sweep_here(arguments, ["optim.skip_lr=1e38,0.01"], ranks=None, as_json=True) == 1
    printed = capsys.readouterr()
    result, diverged = json.loads(printed.out), str(tmp_path / "optim.skip_lr=1e38")
    assert (result["state"], list(result["failed"]), len(result["groups"])) == ("failed", [diverged], 1)
    assert printed.err.splitlines()[-1].startswith(f"error: {diverged} failed")


@pytest.mark.slow
def test_every_run_is_checked_before_the_first_trains(data, tmp_path):
    done = mome("launch", *arguments_for(data, tmp_path / "sweep"), "--nproc=2", "--sweep=parallel.pipeline=1,3")
    assert done.returncode == 1 and "parallel.pipeline=3" in done.stderr
    assert not (tmp_path / "sweep").exists()
