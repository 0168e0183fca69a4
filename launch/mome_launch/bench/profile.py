"""Runs a recipe's real loop from fresh weights, with and without its memory. It touches no checkpoint."""

import gc
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from megatron_mome.backend import Backend
from megatron_mome.model.config import NO_MEMORY
from megatron_mome.model.size import flops_per_token
from megatron_mome.parallel.world import World
from megatron_mome.settings.schema import Settings
from megatron_mome.training.build import with_steps
from megatron_mome.training.loop import StepResult
from mome_data.mixture import Corpus
from mome_launch.bench.stopwatch import Stopwatch
from mome_launch.cluster.failure import waking_peers_on_error
from mome_launch.cluster.fit import require_room_to_train
from mome_launch.cluster.hardware import device_name, peak_flops, peak_memory, reset_peak_memory
from mome_launch.run.preflight import Start
from mome_launch.run.session import Session
from mome_launch.run.training import join

_WARM_UP = 3


def profile_job(settings: Settings, dataset: Corpus, steps: int, out: Path | None) -> dict[str, Any] | None:
    """Join the job's ranks and profile them. Every rank must call it, and all but rank 0 get None."""
    world, backend = join(settings)
    with waking_peers_on_error(world):
        made = _make_trace_folder(out, Path(settings.run.dir).expanduser()) if world.rank == 0 else Path()
        traces = world.gather(made)[0]
        result = profile_run(settings, dataset, steps, traces, world, backend)
        world.leave()
    return result if world.rank == 0 else None


def _make_trace_folder(out: Path | None, run: Path) -> Path:
    if out:
        out.expanduser().mkdir(parents=True, exist_ok=True)
        return out.expanduser()
    (run / "profiles").mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=run / "profiles"))


def profile_run(
    settings: Settings, dataset: Corpus, steps: int, traces: Path, world: World, backend: Backend
) -> dict[str, Any]:
    """Time whole steps, then steps by part, and write a trace of one more. Every rank must call it."""
    require_room_to_train(settings, dataset, world.size, backend)
    without_memory = None
    # First, because a CPU rank does not give memory back. A frozen backbone alone has nothing to train.
    if settings.memory.kind != NO_MEMORY and settings.train.freeze == "none":
        without = replace(settings, memory=replace(settings.memory, kind=NO_MEMORY))
        without_memory = _speed(*_warmed_up(without, dataset, steps, world, backend), steps)
    session, loop = _warmed_up(settings, dataset, steps, world, backend)
    speed = _speed(session, loop, steps)
    split = _split(session, loop, steps)
    trace = _trace(session, loop, traces)
    ranks = world.gather(split | {"trace": str(trace)})
    return {
        "device": device_name(backend.device),
        "torch": torch.__version__,
        "steps": steps,
        **speed,
        "ranks": ranks,
        "without_memory": without_memory,
        "memory_cost": speed["step_ms"] / without_memory["step_ms"] - 1 if without_memory else None,
    }


def _warmed_up(
    settings: Settings, dataset: Corpus, steps: int, world: World, backend: Backend
) -> tuple[Session, Iterator[StepResult]]:
    gc.collect()  # frees the session before this one
    reset_peak_memory(backend.device)
    settings = with_steps(settings, dataset.vocab_size, dataset.seq_len)
    # One step is traced, and the last has no next step to prepare.
    enough = max(settings.train.steps, _WARM_UP + 2 * steps + 2)
    settings = replace(settings, train=replace(settings.train, steps=enough))
    session = Session(settings, dataset, Start(None, resumes=False), world, backend)
    loop = session.steps(enough)
    _time(session, loop, _WARM_UP)
    return session, loop


def _time(session: Session, loop: Iterator[StepResult], steps: int) -> list[float]:
    """Return each step's milliseconds, with all ranks starting together."""
    session.world.gather(None)
    device, spent = session.trainer.backend.device, []
    for _ in range(steps):
        started = time.perf_counter()
        next(loop)
        torch.get_device_module(device).synchronize()
        spent.append(1000 * (time.perf_counter() - started))
    return spent


def _speed(session: Session, loop: Iterator[StepResult], steps: int) -> dict[str, Any]:
    """Measure undisturbed steps: the time of the slowest rank, and the memory of the fullest."""
    trainer, world = session.trainer, session.world
    step_ms = max(world.gather(statistics.median(_time(session, loop, steps))))
    peak_bytes = max(world.gather(peak_memory(trainer.backend.device)))
    tokens_per_s = 1000 * session.settings.train.batch_rows * trainer.config.context / step_ms
    mfu = tokens_per_s * flops_per_token(trainer.config) / sum(world.gather(peak_flops(trainer.backend)))
    return {"step_ms": step_ms, "tokens_per_s": tokens_per_s, "mfu": mfu, "peak_bytes": peak_bytes}


def _split(session: Session, loop: Iterator[StepResult], steps: int) -> dict[str, Any]:
    """Time this rank's mean step, as a whole and by part."""
    trainer = session.trainer
    stopwatch = Stopwatch(trainer)
    with stopwatch.running():
        step_ms = statistics.mean(_time(session, loop, steps))
    return {
        "rank": session.world.rank,
        "stage": trainer.layout.stage,
        "peak_bytes": peak_memory(trainer.backend.device),
        "step_ms": step_ms,
        "parts_ms": {part: 1000 * seconds / steps for part, seconds in stopwatch.seconds().items()},
    }


def _trace(session: Session, loop: Iterator[StepResult], folder: Path) -> Path:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it announces each start and stop on standard error
    with torch.profiler.profile(acc_events=True) as profiler:
        next(loop)
        # A step leaves its new weights on their way. A collective that outlasts the profiler writes to freed memory.
        session.trainer.engine.wait_for_weights()
    path = folder / f"rank-{session.world.rank}.json.gz"
    profiler.export_chrome_trace(str(path))
    return path
