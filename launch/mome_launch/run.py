"""A training run from start to end, as one rank sees it."""

import os
from contextlib import ExitStack
from dataclasses import asdict, replace
from datetime import timedelta
from typing import Any, TextIO

from megatron_mome.backend import Backend, choose_backend
from megatron_mome.evaluation.usage import MemoryUsage
from megatron_mome.parallel.world import World, join_world
from megatron_mome.settings.schema import Settings
from mome_checkpoints.lock import RunLock
from mome_checkpoints.run_folder import RunFolder
from mome_data.dataset import Dataset
from mome_launch.failure import waking_peers_on_error
from mome_launch.preflight import find_start
from mome_launch.report import RunReport
from mome_launch.session import Session


def join(settings: Settings) -> tuple[World, Backend]:
    backend = choose_backend(settings, int(os.environ.get("LOCAL_RANK", 0)))
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 and settings.parallel.engine != "megatron":
        return World(), backend
    # The other half is for ending the job.
    return join_world(backend.device, timedelta(seconds=settings.run.timeout / 2)), backend


def train(settings: Settings, run: RunFolder, dataset: Dataset, stream: TextIO) -> dict[str, Any] | None:
    """Returns the run's summary on rank 0, which alone reports."""
    world, backend = join(settings)
    with waking_peers_on_error(world), ExitStack() as stack:
        lock = None
        if world.rank == 0:
            run.path.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(RunLock(run.path))
            run.remove_partial()
        start = world.gather(find_start(settings, run, dataset) if lock else None)[0]
        assert start is not None
        if start.checkpoint and start.resumes:
            origin = start.checkpoint.settings()["run.init_from"]
            settings = replace(settings, run=replace(settings.run, init_from=origin))
        session = Session(settings, dataset, start, world, backend)
        world.gather(None)  # no record is cut back before every rank has found its files whole
        last_step = min(settings.train.steps, settings.run.stop_after or settings.train.steps)
        report = stack.enter_context(RunReport(session, run, start, last_step, stream)) if lock else None

        for result in session.steps(last_step):
            values = asdict(result)
            usage: dict[int, MemoryUsage] = {}
            if dataset.val and _is_due(result.step, settings.eval.every, settings.train.steps):
                score, usage = session.validate()
                values |= {"val_bpb": score.bpb, "val_tokens": score.tokens}
            # Weights that give no finite gradient must not push the last good checkpoint out.
            saves = _is_due(result.step, 0 if result.skipped else settings.checkpoint.every, last_step)
            if lock and report:
                lock.check()
                report.step(result, values, usage, durable=saves)
            if saves:
                session.save(run)
                if report:
                    report.saved(result.step)
        world.leave()
        return report.summary() if report else None


def _is_due(step: int, every: int, last: int) -> bool:
    return step == last or (every > 0 and step % every == 0)
