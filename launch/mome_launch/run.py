"""A training run from start to end, as one rank sees it."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from typing import Any, TextIO

from megatron_mome.backend import Backend, choose_backend
from megatron_mome.errors import DivergedError
from megatron_mome.parallel.world import World, join_world
from megatron_mome.settings.layout import engine_name
from megatron_mome.settings.schema import Settings
from megatron_mome.training.build import with_steps
from megatron_mome.training.loop import StepResult
from mome_checkpoints.lock import RunLock
from mome_checkpoints.run_folder import RunFolder
from mome_data.dataset import Dataset
from mome_launch.failure import waking_peers_on_error
from mome_launch.hardware import peak_memory
from mome_launch.preflight import find_start, job_size
from mome_launch.report import RunReport
from mome_launch.session import Scores, Session


def join(settings: Settings) -> tuple[World, Backend]:
    backend = choose_backend(settings, int(os.environ.get("LOCAL_RANK", 0)))
    if engine_name(settings, job_size()) == "single":
        return World(), backend
    # The other half is for ending the job.
    return join_world(backend.device, timedelta(seconds=settings.run.timeout / 2)), backend


def train(
    settings: Settings, run: RunFolder, dataset: Dataset, stream: TextIO, wants_stop: Callable[[], bool] = lambda: False
) -> tuple[str, dict[str, Any] | None]:
    """Returns how the run ended and, on rank 0, which alone reports, its summary."""
    settings = with_steps(settings, dataset.vocab_size, dataset.seq_len)
    world, backend = join(settings)
    with waking_peers_on_error(world), ExitStack() as stack:
        lock = None
        if world.rank == 0:
            run.path.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(RunLock(run.path))
            run.remove_partial()
        start = world.gather(find_start(settings, run, dataset) if lock else None)[0]
        assert start is not None
        if start.checkpoint:
            origin = start.checkpoint.settings()["run.init_from"]
            settings = replace(settings, run=replace(settings.run, init_from=origin))
        session = Session(settings, dataset, start, world, backend)
        world.gather(None)  # no record is cut back before every rank has found its files whole
        last_step = min(settings.train.steps, settings.run.stop_after or settings.train.steps)
        report = stack.enter_context(RunReport(session, run, start, last_step, stream)) if lock else None

        try:
            _record(session.steps(last_step, wants_stop), last_step, session, run, lock, report)
        except DivergedError:
            session.wait_for_save()  # every rank is here, and that checkpoint may be the one to go back to
            raise
        peak_bytes = world.gather(peak_memory(backend.device))
        world.leave()
        done = session.trainer.steps_done
        state = "finished" if done >= settings.train.steps else "stopped" if done >= last_step else "preempted"
        return state, report.finish(state) | {"peak_bytes": peak_bytes} if report else None


def _record(
    results: Iterator[StepResult],
    last_step: int,
    session: Session,
    run: RunFolder,
    lock: RunLock | None,
    report: RunReport | None,
) -> None:
    """Validate, log and save as each step's turn comes."""
    settings = session.settings
    for result in results:
        last = result.preempted or result.step == last_step
        scores = Scores() if result.preempted else _score(session, result.step)
        saves = last or (_is_due(result.step, settings.checkpoint.every) and not result.skipped)
        if lock and report:
            lock.check()
            report.step(result, scores, durable=saves)
        if not saves:
            session.wait_for_save(only_if_done=True)
        elif settings.checkpoint.background and not last:
            session.save_in_background(run)
        else:
            session.save(run)


def _score(session: Session, step: int) -> Scores:
    settings = session.settings
    validates, scores_core = (
        step == settings.train.steps or _is_due(step, every)
        for every in (settings.eval.every, settings.eval.core_every)
    )
    return Scores(
        session.validate() if validates and session.has_text and session.dataset.val else None,
        session.score_core() if scores_core and settings.eval.core else None,
        session.score_facts() if validates and session.facts else None,
    )


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
