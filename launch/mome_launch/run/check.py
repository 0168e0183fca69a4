"""Compares one step of a layout with the same step in one process, tensor by tensor."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from megatron_mome.backend import Backend
from megatron_mome.parallel.shard import Shard
from megatron_mome.parallel.world import World
from megatron_mome.settings.schema import ParallelSettings, Settings
from mome_checkpoints.store.manifest import Checkpoint
from mome_checkpoints.store.run_folder import RunFolder
from mome_checkpoints.store.shards import load_shards
from mome_data.mixture import Corpus
from mome_launch.run.preflight import Start
from mome_launch.run.session import Session

# In relative L2 norm.
LIMITS = {"totals": 1e-5, "gradients": 1e-4, "optimizer": 1e-4, "weights": 1e-3, "bank": 1e-4}
_SMALLEST_NORM = 1e-30  # so that two tensors of zeros are equal


@dataclass(frozen=True)
class Difference:
    """How far one tensor of a layout is from that of one process."""

    group: str
    name: str
    error: float
    limit: float

    @property
    def equal(self) -> bool:
        return math.isfinite(self.error) and self.error <= self.limit


class Step(NamedTuple):
    """A layout's step, on disk: the state before it, and the state, gradients and totals after it."""

    before: Checkpoint
    after: Checkpoint


def record_step(session: Session, folder: RunFolder, before_update: Callable[[], None] = lambda: None) -> Step:
    """Take one step, with a checkpoint before and after it. Every rank must call it."""
    session.save(folder)
    session.save(folder, take_step(session, before_update))
    done = session.trainer.steps_done
    return Step(Checkpoint.open(folder.complete(done - 1)), Checkpoint.open(folder.complete(done)))


def compare_with_one_process(step: Step, settings: Settings, dataset: Corpus, backend: Backend) -> list[Difference]:
    """Take a recorded step again in this process alone, in the plainest way, and compare each tensor."""
    session = open_alone(step.before, plainest(settings), dataset, backend)
    differences = []
    for group, expected in take_step(session).items():
        errors = stored_errors(step.after, {name: shard.tensor for name, shard in expected.items()})
        differences += [Difference(group, name, error, LIMITS[group]) for name, error in errors.items()]
    return differences


def open_alone(checkpoint: Checkpoint, settings: Settings, dataset: Corpus, backend: Backend) -> Session:
    """Resume from a checkpoint in this process alone, with tables that update all their rows in each step."""
    every_row = replace(backend, kernels=replace(backend.kernels, whole_update_from=0.0))
    return Session(settings, dataset, Start(checkpoint, resumes=True), World(), every_row)


def stored_errors(checkpoint: Checkpoint, expected: Mapping[str, torch.Tensor]) -> dict[str, float]:
    """Return the relative error of each of a checkpoint's tensors that `expected` names."""
    got = {name: Shard.whole(torch.empty_like(tensor, device="cpu")) for name, tensor in expected.items()}
    load_shards(checkpoint, got)
    return {name: relative_error(got.pop(name).tensor, tensor) for name, tensor in expected.items()}


def relative_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the L2 norm of the difference, over that of `expected`."""
    difference = got.to(expected.device) - expected
    return float(_norm(difference) / _norm(expected).clamp(min=_SMALLEST_NORM))


def plainest(settings: Settings) -> Settings:
    """Return the settings of the same run in one process, with no option that should leave the numbers alone."""
    return replace(
        settings,
        parallel=ParallelSettings(),
        memory=replace(settings.memory, fetch="rows", place="device"),
        train=replace(settings.train, recompute=False),
        optim=replace(settings.optim, adam="torch"),
    )


def take_step(session: Session, before_update: Callable[[], None] = lambda: None) -> dict[str, dict[str, Shard]]:
    """Take a step, and return its totals, its gradients and the new state, by the groups of `LIMITS`."""
    trainer = session.trainer
    batch = trainer.batcher.prepare(session.samples(trainer.batcher.samples(trainer.steps_done)))
    totals = trainer.compute_gradients(batch)
    gradients = trainer.gradients()
    before_update()
    trainer.apply_gradients(float(totals[0]))
    trainer.after_step(batch)
    trainer.catch_up_tables()  # Which rows lag depends on the layout.
    scalars = {
        name: Shard.whole(value, session.world.rank == 0)
        for name, value in zip(("norm", "loss"), totals[:2].split(1), strict=True)
    }
    return {"totals": scalars, "gradients": gradients, **session.state()}


def _norm(tensor: torch.Tensor) -> torch.Tensor:
    """Return the L2 norm in float64. Only the rows' norms are widened, which spares a wide copy of a large table."""
    floats = torch.atleast_1d(tensor.detach()) * 1.0  # a bank's entries are integers
    return torch.linalg.vector_norm(floats, dim=-1).double().norm()
