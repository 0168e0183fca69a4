"""The Python interface on several processes. Run as a script, this file is the program that torchrun starts."""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from itertools import count
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mome_launch
from megatron_mome.settings.fields import SettingsError
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.store.run_folder import RunFolder
from mome_data.dataset import Split
from mome_data.errors import DataError
from processes import steps_recorded, wait_until
from runs import ENV, TORCHRUN, assert_same_bits, needs_deepspeed, stored_tensors, values_for
from variants import EXAMPLE_PLUGIN

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds gloo's threads in /proc")


class AtStep(mome_launch.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, run, metrics):
        if metrics["step"] == self.step:
            self.action(run)


def gloo_threads():
    """Count them. One that is still there when the interpreter shuts down may abort the process."""
    return sum("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))


def rank_program(data, folder, layout):
    rank = int(os.environ["RANK"])
    atexit.register((folder / f"cleaned-up-{rank}").touch)

    def train(name, *callbacks, **changes):
        values = values_for(data, folder / name, train__steps=4, model__layers=2, **layout, **changes)
        return mome_launch.train("tiny", values, callbacks if rank == 1 else [])

    excepthook = sys.excepthook
    summary = train("broken", AtStep(1, lambda run: run.stop()))
    assert (summary["state"], summary["step"]) == ("stopped", 1)
    assert (gloo_threads(), dist.is_initialized(), sys.excepthook) == (0, False, excepthook)

    with pytest.raises(ZeroDivisionError if rank == 1 else mome_launch.CallbackError):
        train("broken", AtStep(2, lambda run: 1 / 0))
    assert RunFolder(folder / "broken").steps() == [1, 2]
    with pytest.raises(SettingsError, match=r"run\.seed is 1"):  # only rank 0 looks
        train("broken", run__seed=1)

    # Only rank 1 reads this file. Rank 0 must not be left waiting for it.
    file = folder / "broken/checkpoints/step-2/optimizer-00001-00000.safetensors"
    if rank == 1:
        file.rename(folder / "away")
    with pytest.raises(CheckpointError if rank == 1 else RuntimeError):
        train("broken")
    if rank == 1:
        (folder / "away").rename(file)

    # Rank 1 cannot read the batch that it plans during step 3, for which rank 0's thread is already waiting.
    read, reads = Split.fill, count()

    def damaged_on_rank_1(split, *where):
        if next(reads) == 1 and rank == 1:
            raise DataError("a damaged shard")
        return read(split, *where)

    with mock.patch.object(Split, "fill", damaged_on_rank_1), pytest.raises(DataError if rank == 1 else RuntimeError):
        train("broken")
    assert gloo_threads() == 0
    assert train("broken")["state"] == "finished"

    dist.init_process_group("gloo")
    train("unbroken")
    dist.all_reduce(total := torch.ones(()))
    dist.destroy_process_group()
    assert (total, gloo_threads()) == (2, 0)


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({"parallel__zero": 3}, id="zero 3", marks=needs_deepspeed),
        pytest.param({"parallel__zero": 2}, id="zero 2", marks=[needs_deepspeed, pytest.mark.slow]),
        pytest.param({"parallel__pipeline": 2}, id="megatron", marks=pytest.mark.slow),
    ],
)
def test_ranks_stop_fail_and_train_again_in_one_program(data, tmp_path, layout):
    command = [*TORCHRUN, "--local-addr=127.0.0.1", "--nproc-per-node=2", __file__, data, tmp_path, json.dumps(layout)]
    done = subprocess.run(command, env=ENV | {"PYTHONPATH": os.pathsep.join(sys.path)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(list(tmp_path.glob("cleaned-up-*"))) == 2
    assert_same_bits(stored_tensors(tmp_path / "broken"), stored_tensors(tmp_path / "unbroken"))


@pytest.mark.slow
def test_ctrl_c_saves_a_launched_job_that_has_a_plugin(data, tmp_path):
    def interrupt():
        wait_until(lambda: steps_recorded(tmp_path))
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        mome_launch.launch("tiny", values_for(data, tmp_path, train__steps=100_000, **EXAMPLE_PLUGIN), nproc=2)
    assert RunFolder(tmp_path).steps()[-1] == steps_recorded(tmp_path)


@pytest.mark.slow
def test_a_launched_job_returns_its_result_or_raises_its_cause(data, tmp_path):
    values = values_for(data, tmp_path / "run", **EXAMPLE_PLUGIN)
    assert mome_launch.check("tiny", values, nproc=2)["passed"]
    with pytest.raises(mome_launch.JobError, match=r"^A run with .* cannot fit"):
        mome_launch.launch("tiny", values | {"model.width": 2**20}, nproc=1)


if __name__ == "__main__":
    rank_program(Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]))
