"""Batches are read and planned beside a step, and never between steps."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

from megatron_mome.embedding.ranks import Ranks
from megatron_mome.parallel.world import World
from megatron_mome.tables import plan
from megatron_mome.training import batch_thread
from megatron_mome.training.batch_thread import BatchThread
from mome_data.errors import DataError
from runs import CPU, ENV, open_session


def batch_threads():
    return {thread for thread in threading.enumerate() if thread.name == "batches"}


def before_each_read(session, action):
    """Call `action` with the number of each batch that the session reads, from 0."""
    samples = session.samples
    session.samples = lambda numbers: (action(numbers.start // len(numbers)), samples(numbers))[1]


@pytest.mark.parametrize(("place", "ahead"), [("device", 1), ("host", 2)])
def test_a_batch_is_read_during_an_earlier_step_and_by_its_end(data, tmp_path, monkeypatch, place, ahead):
    session = open_session(data, tmp_path, memory__place=place)
    computing, compute, read = threading.Semaphore(ahead), session.trainer.engine.forward_backward, []

    def once_a_step_computes(number):
        assert computing.acquire(timeout=60)
        read.append(number)

    before_each_read(session, once_a_step_computes)
    monkeypatch.setattr(session.trainer.engine, "forward_backward", lambda feed: computing.release() or compute(feed))
    for result in session.steps(3):
        assert read == list(range(min(result.step + ahead, 3)))


def test_the_thread_ends_with_a_loop_that_is_dropped(data, tmp_path):
    others, loop = batch_threads(), open_session(data, tmp_path).steps(5)
    next(loop)
    (thread,) = batch_threads() - others
    del loop
    assert not thread.is_alive()


@pytest.mark.slow
def test_a_program_that_ends_inside_a_loop_exits_quietly(data, tmp_path):
    program = f"import runs; loop = runs.open_session({str(data)!r}, {str(tmp_path)!r}).steps(5); next(loop)"
    env = ENV | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_failed_read_ends_the_loop_with_its_own_error(data, tmp_path):
    def fail_at_the_second(number):
        if number == 1:
            raise DataError("a damaged shard")

    others, session = batch_threads(), open_session(data, tmp_path)
    before_each_read(session, fail_at_the_second)
    with pytest.raises(DataError, match="a damaged shard"):
        list(session.steps(5))
    assert batch_threads() <= others


def test_a_failed_step_is_not_held_up_by_a_read_that_hangs(data, tmp_path, monkeypatch):
    session, released = open_session(data, tmp_path), threading.Event()
    before_each_read(session, lambda number: number == 0 or released.wait())
    monkeypatch.setattr(batch_thread, "_PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(session.trainer.engine, "forward_backward", lambda feed: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        next(session.steps(5))
    released.set()


def test_on_a_cpu_the_thread_takes_one_core_and_leaves_the_others_their_count():
    torch.set_num_threads(2)
    try:
        with BatchThread(lambda _: torch.get_num_threads(), CPU.device) as thread:
            thread.begin(0)
            assert (thread.take(), torch.get_num_threads()) == (1, 2)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("device_sorts", [False, True])
@pytest.mark.parametrize("rows", [range(7, 8), range(1000, 1200), range(2**31, 2**32)], ids=["one", "dense", "sparse"])
def test_a_plan_has_each_row_once_and_tokens_stably_sorted(monkeypatch, rows, device_sorts):
    monkeypatch.setattr(plan, "_device_sorts", lambda *_: device_sorts)
    random = np.random.default_rng(0)
    some = random.integers(rows.start, rows.stop, 150)
    reads = [random.choice(some, 300), some[:0], np.unique(some[:20])]
    planned = plan.plan_rows([{(0,): each} for each in reads], rows.stop, [(0,)], Ranks(World()), CPU)
    np.testing.assert_array_equal(planned.wanted, np.unique(np.concatenate(reads)))
    for read, (distinct, of_token, order) in zip(reads, planned.micro_batches[(0,)], strict=True):
        np.testing.assert_array_equal(planned.wanted[distinct.numpy()], np.unique(read))
        np.testing.assert_array_equal(planned.wanted[distinct[of_token].numpy()], read)
        np.testing.assert_array_equal(order, read.argsort(kind="stable"))
