"""Checks that every rank computes with the current weights.

A copy that is a step old gives nearly the right gradients, so the copies themselves are compared.
"""

import math

import torch

from megatron_mome.model.experts import RoutedExperts
from megatron_mome.parallel.shard import Shard
from megatron_mome.training.trainer import Trainer
from mome_checkpoints.store.manifest import Checkpoint
from mome_checkpoints.store.run_folder import RunFolder
from mome_checkpoints.store.shards import load_shards
from mome_launch.run.check import Difference, Step, record_step, relative_error
from mome_launch.run.session import Session

# A copy is its fp32 weight rounded. This leaves room for ranks that each update a weight, and differ in its last bits.
_LIMIT = 1e-4


def record_step_and_copies(session: Session, folder: RunFolder) -> tuple[Step, list[Difference]]:
    """Record a step, and return it with the error of each weight's worst copy. Every rank must call it."""
    trainer = session.trainer
    mine: dict[str, float] = {}

    def compare_copies() -> None:
        mine.update(_errors_of_copies(trainer, Checkpoint.open(folder.complete(trainer.steps_done))))

    # After the passes, because weights may still be on their way when a step begins.
    step = record_step(session, folder, before_update=compare_copies)

    worst: dict[str, float] = {}
    for errors in session.world.gather(mine):
        for name, error in errors.items():
            worst[name] = max(worst.get(name, 0.0), math.inf if math.isnan(error) else error)
    return step, [Difference("copies", f"{name}:copy", error, _LIMIT) for name, error in worst.items()]


def _errors_of_copies(trainer: Trainer, checkpoint: Checkpoint) -> dict[str, float]:
    """Compare each weight of this rank's model with the stored fp32 weight, rounded to the same type."""
    errors = {}
    verified: set[str] = set()
    for name, copy in trainer.engine.parameters.items():
        if not copy.numel():  # Under ZeRO 3, a rank has a matrix only while it computes with it.
            continue
        of_experts = isinstance(trainer.engine.declared[name].weight, RoutedExperts)
        stored = Shard(
            torch.empty_like(copy, device="cpu"),
            first_row=trainer.layout.pieces[0].experts.start if of_experts else 0,
            total_rows=checkpoint.shapes[name][0],
            primary=False,
        )
        load_shards(checkpoint, {name: stored}, verified)
        errors[name] = relative_error(copy.detach().float(), stored.tensor.float())
    return errors
