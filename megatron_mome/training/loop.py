"""The training loop."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from megatron_mome.errors import DivergedError
from megatron_mome.training.batch_thread import BatchThread
from megatron_mome.training.batches import AnnotatedSequences, Batch, Batcher
from megatron_mome.training.trainer import Trainer

# Maps sample numbers to their sequences, as `Batcher.prepare` takes them.
Samples = Callable[[range], np.ndarray | AnnotatedSequences]

_WAY_BACK = "Resume from an earlier checkpoint with lower rates or with optim.clip."


@dataclass(frozen=True)
class StepResult:
    """What one step measured. All but the speed and the stall are the same on every rank."""

    step: int  # from 1
    loss: float
    grad_norm: float
    lr_scale: float
    tokens_per_s: float
    skipped: bool  # because the gradient was not finite
    preempted: bool  # whether it is the last step, because a rank wanted to stop
    expert_loads: list[list[float]]  # the tokens that chose each expert, by layer
    extra_loss: float = 0.0  # what the model's parts add to `loss` in training
    table_stall_s: float = 0.0  # that this rank waited for rows from host memory


def run_steps(
    trainer: Trainer, samples: Samples, last_step: int, wants_stop: Callable[[], bool]
) -> Iterator[StepResult]:
    """Train up to `last_step`, or until any rank wants to stop.

    The caller logs, evaluates and saves between steps, off the steps' clock. No batch is under way then, so ranks have
    planned the same batches wherever they stop, and the data and the planning's process groups are free to use.
    """
    with BatchThread(partial(_make_batch, trainer.batcher, samples), trainer.backend.device) as thread:
        yield from _take_steps(trainer, thread, last_step, wants_stop)


def _make_batch(batcher: Batcher, samples: Samples, number: int) -> Batch:
    # As a closure it would stay in the traceback of a failed read, and hold the job's process groups open.
    return batcher.prepare(samples(batcher.samples(number)))


def _take_steps(
    trainer: Trainer, thread: BatchThread, last_step: int, wants_stop: Callable[[], bool]
) -> Iterator[StepResult]:
    # Rows in host memory travel during the step before their own, so their plan is needed a step sooner.
    ahead = 2 if trainer.settings.memory.place == "host" else 1
    ready: deque[Batch] = deque()
    for number in range(trainer.steps_done, last_step)[:ahead]:
        thread.begin(number)
        ready.append(thread.take())

    skips_in_a_row = 0
    for step in range(trainer.steps_done + 1, last_step + 1):
        started, stalled_before = time.perf_counter(), trainer.table_stall_seconds
        batch = ready.popleft()
        makes_a_batch = step + ahead <= last_step
        if makes_a_batch:
            thread.begin(step - 1 + ahead)  # batches count from 0
        totals = trainer.compute_gradients(batch, wants_stop, next_batch=ready[0] if ready else None)

        # Reading the totals waits for the GPU.
        norm, loss, stopping_ranks = totals.tolist()
        loads = trainer.loads.tolist() if trainer.config.experts else []
        extra_loss = trainer.extra_loss.item()

        updated = trainer.apply_gradients(norm)
        if makes_a_batch:
            ready.append(thread.take())
        if updated:
            skips_in_a_row = 0
            trainer.after_step(batch)
        else:
            skips_in_a_row += 1
        _refuse_divergence(trainer, loss, skips_in_a_row)

        preempted = stopping_ranks > 0 and step < last_step
        yield StepResult(
            step=step,
            loss=loss,
            grad_norm=norm,
            lr_scale=trainer.schedule.timeline.rate(step - 1),
            tokens_per_s=_tokens_of(trainer, batch) / (time.perf_counter() - started),
            skipped=skips_in_a_row > 0,
            preempted=preempted,
            expert_loads=loads,
            extra_loss=extra_loss,
            table_stall_s=trainer.table_stall_seconds - stalled_before,
        )
        if preempted:
            return


def _refuse_divergence(trainer: Trainer, loss: float, skips_in_a_row: int) -> None:
    """End a run that keeps skipping steps, or whose finished model would give no finite loss."""
    step = trainer.steps_done
    if skips_in_a_row >= trainer.settings.optim.max_skips:
        raise DivergedError(
            f"The gradient was not finite in steps {step - skips_in_a_row + 1} to {step} "
            f"(optim.max_skips={skips_in_a_row}). {_WAY_BACK}"
        )
    if step == trainer.settings.train.steps and not math.isfinite(loss):
        raise DivergedError(f"The loss of the last step is not finite. {_WAY_BACK}")


def _tokens_of(trainer: Trainer, batch: Batch) -> int:
    """Return the tokens that count towards a step's speed. A hook's sequences count whole, scored or not."""
    if batch.annotations:
        return trainer.batcher.batch_rows * trainer.config.context
    return batch.scored_tokens
