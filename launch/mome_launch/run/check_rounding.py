"""Measures how far rounding alone moves each tensor of a step, which bounds a step in bf16 or in compiled code.

No constant could: rounding sends a few tokens to other slots or experts, and a scale's gradient is a sum that nearly
cancels, so one tensor is off by 0.3% and another by 30%. So one process takes the step in plain PyTorch, first in fp32
and then several times in the run's type, with the weights rounded another way each time.
"""

import gc
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from megatron_mome.backend import Backend, torch_kernels
from megatron_mome.parallel.shard import Shard
from megatron_mome.settings.schema import Settings
from megatron_mome.training.trainer import Trainer
from mome_checkpoints.store.manifest import Checkpoint
from mome_data.mixture import Corpus
from mome_launch.run.check import LIMITS, Difference, open_alone, plainest, relative_error, stored_errors, take_step

# A tensor may be MARGIN times as far off as in the worst of so many trials. The error of a single number is one draw
# from a bell curve, which passes that limit less than once in 3,000 times if it is as wide as the trials'.
TRIALS = 8
MARGIN = 4
# The most by which a trial moves a weight, as a share of it. In bf16 that is as much as rounding does. In fp32 it is
# far more, so that the trials send some tokens elsewhere whenever the run is likely to.
_JITTER = {torch.bfloat16: 2**-8, torch.float32: 2**-16}

Groups = dict[str, dict[str, Tensor]]  # tensors by group of `LIMITS`, and then by name


@dataclass(frozen=True)
class Rounding:
    """A step's results in plain fp32, and the relative error that each may have by rounding."""

    expected: Groups
    limits: dict[str, float]

    def compare(self, after: Checkpoint) -> list[Difference]:
        """Compare the results that `record_step` has stored for the same step."""
        return [
            Difference(group, name, error, self.limits[name])
            for group, tensors in self.expected.items()
            for name, error in stored_errors(after, tensors).items()
        ]


def measure_rounding(before: Checkpoint, settings: Settings, dataset: Corpus, backend: Backend) -> Rounding:
    """Take the step after a checkpoint in this process alone, and measure what the backend's type does to it."""
    plain = replace(backend, kernels=torch_kernels(), compile=False)
    settings = plainest(settings)
    # Plain PyTorch keeps much more for the backward pass than the kernels do, for which the micro-batch was chosen.
    settings = replace(settings, train=replace(settings.train, recompute=backend.device.type == "cuda"))

    def results(dtype: torch.dtype, jitter_seed: int | None = None) -> Groups:
        gc.collect()  # The last model's modules refer to each other.
        session = open_alone(before, settings, dataset, replace(plain, dtype=dtype))
        if jitter_seed is not None:
            _jitter(session.trainer, jitter_seed)
        return _compared(take_step(session))

    expected = results(torch.float32)
    worst = {name: 0.0 for tensors in expected.values() for name in tensors}
    for trial in range(TRIALS):
        for group, tensors in results(backend.dtype, jitter_seed=trial).items():
            for name, tensor in tensors.items():
                worst[name] = max(worst[name], relative_error(tensor, expected[group][name]))

    # Errors of a large batch average out, but a kernel may round all of its results to the same side.
    last_place = torch.finfo(backend.dtype).eps
    limits = {
        name: MARGIN * worst[name] + max(last_place, LIMITS[group])
        for group, tensors in expected.items()
        for name in tensors
    }
    return Rounding(expected, limits)


@torch.no_grad()
def _jitter(trainer: Trainer, seed: int) -> None:
    """Move at random the weights that the model holds in the compute type, so that all that follows rounds anew."""
    backend, weights = trainer.backend, trainer.weights()
    generator = torch.Generator(backend.device).manual_seed(seed)
    most = _JITTER[backend.dtype]
    for name, copy in trainer.engine.parameters.items():
        if copy.dtype == backend.dtype:
            weight = weights[name].tensor
            copy.copy_(weight * torch.empty_like(weight).uniform_(1 - most, 1 + most, generator=generator))


def _compared(step: dict[str, dict[str, Shard]]) -> Groups:
    """Return the totals, the gradients and the trained weights of a step, in host memory.

    The moments only repeat the gradients. The experts' biases and a bank's entries move by whole jumps at near ties.
    """
    trained = {name: shard for name, shard in step["weights"].items() if f"{name}:grad" in step["gradients"]}
    groups = {"totals": step["totals"], "gradients": step["gradients"], "weights": trained}
    return {group: {name: shard.tensor.cpu() for name, shard in shards.items()} for group, shards in groups.items()}
