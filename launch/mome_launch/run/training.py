"""A training run from start to end, as one rank sees it."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TextIO

from megatron_mome.backend import Backend, choose_backend
from megatron_mome.engines.deepspeed import import_deepspeed
from megatron_mome.parallel.world import World, join_world
from megatron_mome.settings.layout import engine_name
from megatron_mome.settings.schema import Settings
from megatron_mome.training.build import with_steps
from mome_checkpoints.store.lock import DEAD_AFTER_SECONDS, RunLock
from mome_checkpoints.store.run_folder import RunFolder
from mome_data.mixture import Corpus
from mome_launch.cluster.failure import USER_ERRORS, waking_peers_on_error
from mome_launch.cluster.fit import require_room_to_train
from mome_launch.cluster.hardware import peak_memory
from mome_launch.cluster.shared_cores import spinning_only_on_free_cores
from mome_launch.cluster.watchdog import Watchdog
from mome_launch.reports.run import RunReport
from mome_launch.run.callbacks import Callbacks
from mome_launch.run.course import Course, stop_if_asked
from mome_launch.run.preflight import find_start, job_size, refuse_stale_results
from mome_launch.run.session import Session


def backend_of_this_rank(settings: Settings) -> Backend:
    return choose_backend(settings, int(os.environ.get("LOCAL_RANK", 0)))


def join(settings: Settings, clean_up: ExitStack | None = None) -> tuple[World, Backend]:
    """Choose this rank's device and join the other ranks. `clean_up` is as for `join_world`."""
    backend = backend_of_this_rank(settings)
    engine = engine_name(settings, job_size())
    if engine == "single":
        return World(), backend
    if engine == "deepspeed":
        import_deepspeed(backend.device)
    # Ranks wait for each other for half of run.timeout. The other half is for ending the job.
    return join_world(backend.device, timedelta(seconds=settings.run.timeout / 2), clean_up), backend


def train(
    settings: Settings,
    run: RunFolder,
    dataset: Corpus,
    stream: TextIO,
    wants_stop: Callable[[], bool] = lambda: False,
    *,
    watchdog: Watchdog | None = None,
    on_started: Callable[[], object] = lambda: None,
    callbacks: Callbacks | None = None,
    clean_up: ExitStack | None = None,
) -> tuple[str, dict[str, Any]]:
    """Return how the run ended, and its summary. Every rank must call it, and only rank 0 writes to `stream`.

    A request to stop during start-up raises `StopRequested`. `on_started` is called as start-up ends.
    """
    world, backend = join(settings, clean_up)
    require_room_to_train(settings, dataset, world.size, backend)
    settings = with_steps(settings, dataset.vocab_size, dataset.seq_len)
    watchdog, callbacks = watchdog or Watchdog(), callbacks or Callbacks()
    with waking_peers_on_error(world), ExitStack() as stack:
        if backend.device.type == "cpu":
            stack.enter_context(spinning_only_on_free_cores())

        # Start-up: rank 0 takes the folder and finds the starting point, which all ranks then load.
        with _sharing_refusals(world):
            lock = start = None
            if world.rank == 0:
                lock = stack.enter_context(_take_folder(run, watchdog))
                start = find_start(settings, run, dataset)
                refuse_stale_results(settings, start, dataset)
                start = start.linked(run)
        start = world.gather(start)[0]
        assert start is not None
        settings = start.settled(settings)
        stop_if_asked(world, wants_stop)
        session = Session(settings, dataset, start, world, backend)
        callbacks.begin(settings, run, world)
        on_started()
        stop_if_asked(world, wants_stop)  # also, no record is cut back before every rank has found its files whole
        report = stack.enter_context(RunReport(session, run, start, stream)) if lock else None

        course = Course(
            session=session,
            run=run,
            lock=lock,
            report=report,
            callbacks=callbacks,
            wants_stop=wants_stop,
            watchdog=watchdog,
        )
        state = course.follow()
        peak_bytes = world.gather(peak_memory(backend.device))
        summary = report.finish(state) if report else {}
    # No rank returns before the records are closed and the folder is free.
    summary = world.gather(summary)[0] | {"peak_bytes": peak_bytes}
    world.leave()
    return state, summary


@contextmanager
def _sharing_refusals(world: World) -> Iterator[None]:
    """Raise on all ranks a user's error that rank 0 meets in the block, which must hold no collective."""
    try:
        yield
    except USER_ERRORS as error:
        world.gather(error)
        raise
    if refusal := world.gather(None)[0]:
        raise refusal


@contextmanager
def _take_folder(run: RunFolder, watchdog: Watchdog) -> Iterator[RunLock]:
    """Hold the folder's lock, and clear away what a killed job left half written."""
    run.path.mkdir(parents=True, exist_ok=True)
    # The lock of a job on another host has to be watched for that long.
    watchdog.expect_long_work(waiting_seconds=2 * DEAD_AFTER_SECONDS)
    with RunLock(run.path) as lock:
        watchdog.expect_long_work()
        run.remove_partial()
        yield lock
