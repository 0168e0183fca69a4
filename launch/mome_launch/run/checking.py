"""`mome check` from start to end, as one rank sees it."""

import gc
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from megatron_mome.backend import Backend
from megatron_mome.parallel.world import World
from megatron_mome.settings.schema import Settings
from megatron_mome.training.build import with_steps
from mome_checkpoints.store.run_folder import RunFolder
from mome_data.mixture import Corpus
from mome_launch.cluster.failure import waking_peers_on_error
from mome_launch.cluster.fit import require_room_to_train
from mome_launch.run.check import Difference, compare_with_one_process, plainest, record_step
from mome_launch.run.check_published import record_step_and_copies
from mome_launch.run.check_rounding import measure_rounding
from mome_launch.run.preflight import find_start
from mome_launch.run.session import Session
from mome_launch.run.training import backend_of_this_rank, join

# Some weights start at zero, so the first steps leave others without a gradient.
STEPS_BEFORE = 3


@dataclass(frozen=True)
class RealStep:
    """How far a step in the run's own type, compilation and kernels is from a plain one in fp32."""

    dtype: str
    compiled: bool
    kernels: str
    differences: list[Difference]

    @property
    def beyond_rounding(self) -> list[Difference]:
        return [difference for difference in self.differences if not difference.equal]

    def summary(self) -> dict[str, Any]:
        """Return it as JSON can hold it."""
        return {
            "dtype": self.dtype,
            "compiled": self.compiled,
            "kernels": self.kernels,
            "beyond_rounding": [each.name for each in self.beyond_rounding],
            "errors": _for_json({each.name: each.error for each in self.differences}),
            "limits": _for_json({each.name: each.limit for each in self.differences}),
        }


@dataclass(frozen=True)
class Verdict:
    """The result of checking a layout of `ranks` ranks."""

    ranks: int
    differences: list[Difference]  # of the step in fp32
    real_step: RealStep | None  # None if the run itself is plain fp32

    @property
    def unequal(self) -> list[Difference]:
        return [difference for difference in self.differences if not difference.equal]

    @property
    def passed(self) -> bool:
        return not self.unequal and not (self.real_step and self.real_step.beyond_rounding)

    def summary(self) -> dict[str, Any]:
        """Return it as JSON can hold it."""
        return {
            "passed": self.passed,
            "equal": not self.unequal,
            "ranks": self.ranks,
            "unequal": [each.name for each in self.unequal],
            "errors": _for_json({each.name: each.error for each in self.differences}),
            "real_step": self.real_step.summary() if self.real_step else None,
        }


def check(settings: Settings, run: RunFolder, dataset: Corpus, clean_up: ExitStack | None = None) -> Verdict | None:
    """Return the verdict on rank 0. Every rank must call it. It leaves the run's checkpoints and records alone."""
    settings = with_steps(settings, dataset.vocab_size, dataset.seq_len)
    # A branch is checked as a new run from its trunk's weights.
    # FP8's rounding is so coarse that it would hide the faults that the check looks for.
    train = replace(settings.train, steps=max(settings.train.steps, STEPS_BEFORE + 1), cooldown=0, fp8=False)
    init_from = settings.run.init_from or settings.run.branch_from
    real = replace(
        settings,
        run=replace(settings.run, branch_from="", init_from=init_from),
        train=train,
        checkpoint=replace(settings.checkpoint, keep=0),
    )
    exact = replace(real, train=replace(train, dtype="fp32", compile="false"))
    world, real_backend = join(real, clean_up)
    exact_backend = backend_of_this_rank(exact)
    require_room_to_train(exact, dataset, world.size, exact_backend)
    # One process then takes the step again, with the whole model.
    require_room_to_train(plainest(exact), dataset, 1, exact_backend, backward=False)

    with waking_peers_on_error(world), _scratch_folder(run, world) as scratch:
        # All ranks record a step in fp32, and then one as the run will take it.
        folder = RunFolder(scratch / "exact")
        session = _after_first_steps(exact, folder, dataset, world, exact_backend)
        exact_step = record_step(session, folder)
        # Products of another shape may round differently, and send a token near a tie to another slot or expert.
        alone = replace(exact, train=replace(exact.train, micro_rows=session.trainer.layout.micro_rows))
        del session
        recorded = None
        if not _is_plain_fp32(real_backend):
            gc.collect()  # A model's modules refer to each other.
            folder = RunFolder(scratch / "real")
            recorded = record_step_and_copies(_after_first_steps(real, folder, dataset, world, real_backend), folder)
        world.leave()
        if world.rank != 0:
            return None

        # The first rank takes both again by itself.
        gc.collect()
        differences = compare_with_one_process(exact_step, alone, dataset, exact_backend)
        if recorded is None:
            return Verdict(world.size, differences, real_step=None)
        step, copies = recorded
        rounding = measure_rounding(step.before, alone, dataset, real_backend)
        real_step = RealStep(
            dtype="fp32" if real_backend.dtype == torch.float32 else "bf16",
            compiled=real_backend.compile,
            kernels=real_backend.kernels.name,
            differences=copies + rounding.compare(step.after),
        )
        return Verdict(world.size, differences, real_step)


@contextmanager
def _scratch_folder(run: RunFolder, world: World) -> Iterator[Path]:
    """Yield a new folder beside the run, where all ranks can reach it. The first rank removes it."""
    run.path.parent.mkdir(parents=True, exist_ok=True)
    made = tempfile.mkdtemp(".check", dir=run.path.parent) if world.rank == 0 else ""
    try:
        yield Path(world.gather(made)[0])
    finally:
        if made:
            shutil.rmtree(made)


def _after_first_steps(
    settings: Settings, folder: RunFolder, dataset: Corpus, world: World, backend: Backend
) -> Session:
    session = Session(settings, dataset, find_start(settings, folder, dataset), world, backend)
    # The loop stops short of its last step, whose rows it has then staged as a run would.
    list(islice(session.steps(STEPS_BEFORE + 1), STEPS_BEFORE))
    return session


def _is_plain_fp32(backend: Backend) -> bool:
    return backend.dtype == torch.float32 and not backend.compile and backend.kernels.name == "torch"


def _for_json(values: Mapping[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in values.items()}
