"""What real ranks hold and send, read off their tensors and collectives, to hold a plan against."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from collectives import BytesSent
from megatron_mome.parallel.world import World
from mome_launch.bench.profile import profile_run
from mome_launch.cluster import fit
from runs import open_session

STEPS = 4


class OperatorClock(TorchDispatchMode):
    """A clock on which each operator takes one second, so that a profile does not depend on the machine's load."""

    seconds = 0.0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seconds += 1
        return function(*args, **kwargs or {})

    def read(self):
        self.seconds += 1e-6  # A part that runs no operator still takes some time.
        return self.seconds


def held_bytes(trainer):
    """Memory that two tensors share counts once, under the first kind."""
    parameters, tables = trainer.engine.parameters.values(), trainer.tables.values()
    moments = [tensor for state in trainer.optimizer.state.values() for tensor in state.values()]
    kinds = {
        "weights": list(parameters),
        "gradients": [item.grad for item in trainer.engine.owned],
        "optimizer": [item.weight.tensor for item in trainer.engine.owned] + moments,
        "table_shards": [tensor for table in tables for tensor in table.store.state().tensors()],
        "working_set": [tensor for each in trainer.working_sets for tensor in (each._rows, each._grad)],
    }
    kinds["gradients"] += [gradients.buffer for gradients in getattr(trainer.engine, "_sums", ())]
    seen, held = {}, {}
    for kind, tensors in kinds.items():
        before = sum(seen.values())
        seen |= {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
        held[kind] = sum(seen.values()) - before
    return held


def copies_that_fit(world):
    """Four ranks each copy 100 bytes: with room for all, with room for three, and with one rank short of room."""
    answers = []
    for free in (600, 400, 400 if world.rank == 2 else 600):
        with mock.patch.object(fit, "free_memory", return_value=free):
            answers.append(fit.copy_fits_in_host_memory(100, world))
    return answers


@contextmanager
def gathers_that_outlast_a_trace():
    """Yield a list that gets, each time that a profiler stops, how many of its all-gathers nobody has waited for."""
    start_gather, stop_profiler = World.start_all_gather, torch.profiler.profile.stop
    under_way, counts = set(), []

    def start(world, tensor):
        wait = start_gather(world, tensor)
        if torch.autograd._profiler_enabled():
            under_way.add(wait)
        return lambda: (wait(), under_way.discard(wait))

    def stop(profiler):
        counts.append(len(under_way))
        stop_profiler(profiler)

    with mock.patch.object(World, "start_all_gather", start), mock.patch.object(torch.profiler.profile, "stop", stop):
        yield counts


def measure_layouts(joined, data, folder, layouts):
    """Return this rank's figures for each layout, a profile of the last, and its answers on copies for a save."""
    figures = []
    for changes in layouts:
        session = open_session(data, folder, joined, **changes)
        loop = session.steps(STEPS + 2)
        next(loop)
        with BytesSent() as sent:
            for _ in range(STEPS):
                next(loop)
        figures.append({"held": held_bytes(session.trainer), "sent": sent.total / STEPS})
    with OperatorClock() as clock, mock.patch("time.perf_counter", clock.read), gathers_that_outlast_a_trace() as late:
        profile = profile_run(session.settings, session.dataset, 2, folder, joined[0], session.trainer.backend)
    return {"layouts": figures, "profile": profile, "late_gathers": late, "copies_fit": copies_that_fit(joined[0])}
