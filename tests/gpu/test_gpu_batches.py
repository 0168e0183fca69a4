"""The thread that makes batches uploads them, and has the GPU sort many reads, ahead of the step that uses them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from megatron_mome.embedding.ranks import Ranks
from megatron_mome.parallel.world import World
from megatron_mome.tables.plan import plan_rows
from megatron_mome.training.batch_thread import BatchThread
from runs import CPU

pytestmark = pytest.mark.gpu


def test_a_plan_that_the_thread_makes_on_the_callers_stream_equals_the_hosts():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    reads = [{(0,): np.random.default_rng(0).integers(0, 10**6, 2**20)}]

    def planned(backend):
        (rows,) = plan_rows(reads, 10**6, [(0,)], Ranks(World()), backend).micro_batches[(0,)]
        return rows

    def on_the_gpu(_):
        return planned(replace(CPU, device=device)), torch.cuda.current_stream()

    with torch.cuda.stream(stream := torch.cuda.Stream(device)), BatchThread(on_the_gpu, device) as thread:
        thread.begin(0)
        got, used = thread.take()
        assert used == stream
        torch.testing.assert_close([tensor.cpu() for tensor in got], list(planned(CPU)), rtol=0, atol=0)
