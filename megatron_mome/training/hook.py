"""How a part with state of its own, which no optimizer trains, takes part in a run."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor

from megatron_mome.parallel.shard import Shard
from megatron_mome.training.batches import AnnotatedSequences, Batch

if TYPE_CHECKING:
    from megatron_mome.training.trainer import Trainer

# Maps sample numbers to their sequences of text [n, seq + 1], and to those sequences' indices in the data [n].
Text = Callable[[range], tuple[np.ndarray, np.ndarray]]


class StoredState(NamedTuple):
    """The tensors that a run starts from. A run that starts from nothing has none."""

    shapes: Mapping[str, Sequence[int]]  # by stored name
    fill: Callable[[Mapping[str, Shard]], None]  # copies in any of those tensors
    resumes: bool  # whether they are the run's own, and not another model's


class Hook:
    """The hook of a plain run, which adds nothing. Every rank makes the same calls, so they may be collectives."""

    def sequences(self, numbers: range, text: Text) -> np.ndarray | AnnotatedSequences:
        """Return what is trained on for some sample numbers. It must depend on nothing but them and the seed.

        Another thread calls it while an earlier step computes, so it must make no collective.
        """
        sequences, _ = text(numbers)
        return sequences

    def model_arguments(self, annotations: Mapping[str, Tensor], loss_scale: float) -> dict[str, Any]:
        """Return further keywords for the model's forward pass over one micro-batch.

        `annotations` are that micro-batch's share of those from `sequences`, and are empty for other text.
        `loss_scale` is one over the step's scored tokens, and 0 in evaluation.
        """
        return {}

    def after_step(self, trainer: "Trainer", batch: Batch) -> None:
        """Act on the batch that has just changed the weights. A skipped step makes no call."""

    def state(self) -> dict[str, dict[str, Shard]]:
        """Return the tensors that a checkpoint must hold, in groups that each get files of their own."""
        return {}

    def restore(self, stored: StoredState) -> None:
        """Set the state before the first step, from whatever part of it is stored."""
