"""Training on a CPU stops spinning at barriers while another program wants its cores."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from mome_launch.cluster.shared_cores import spinning_only_on_free_cores
from processes import wait_until
from runs import assert_same_bits, stored_tensors, train

pytestmark = pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux's scheduler statistics")


@pytest.fixture(autouse=True)
def two_threads_and_no_choice_of_the_user():
    torch.set_num_threads(2)
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        os.environ.pop(name, None)


@contextmanager
def beside_a_busy_loop():
    """Confine this thread to one core, on which another process then never rests."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as loop:
        try:
            yield
        finally:
            loop.kill()
            os.sched_setaffinity(0, cores)


def thread_ids():
    return {int(entry.name) for entry in Path("/proc/self/task").iterdir()}


def work_until_openmp_has_more_threads():
    """Keep this thread busy, and return the new threads that are not Python's."""
    before = thread_ids()

    def new_threads():
        sum(range(100_000))
        return thread_ids() - before - {thread.native_id for thread in threading.enumerate()}

    return wait_until(new_threads, pause=0)


def test_a_busy_loop_brings_an_idle_team_that_ends_with_the_block():
    with spinning_only_on_free_cores(), beside_a_busy_loop():
        team = work_until_openmp_has_more_threads()
    wait_until(lambda: not team & thread_ids())
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize(("name", "value"), [("GOMP_SPINCOUNT", "5"), ("OMP_WAIT_POLICY", "active")])
def test_the_users_choice_is_left_alone(name, value):
    os.environ[name] = value
    before = set(threading.enumerate())
    with spinning_only_on_free_cores():
        assert set(threading.enumerate()) <= before


@pytest.mark.slow
def test_a_run_gives_the_same_bits_beside_a_busy_loop(data, tmp_path):
    changes = {"train__steps": 3, "model__layers": 2, "model__width": 256, "train__micro_rows": 11}
    train(data, tmp_path / "quiet", **changes)
    with spinning_only_on_free_cores(), beside_a_busy_loop():
        work_until_openmp_has_more_threads()
        train(data, tmp_path / "busy", **changes)
    assert_same_bits(stored_tensors(tmp_path / "busy"), stored_tensors(tmp_path / "quiet"))
