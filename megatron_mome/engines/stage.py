"""A part of the model as an engine runs it: from a micro-batch to the next part's input, or to the loss."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from megatron_mome.backend import Backend
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.loss import SummedLoss, judge, token_losses
from megatron_mome.model.memory import Lookup
from megatron_mome.model.ops import Ops
from megatron_mome.model.transformer import Part, Transformer


class MicroBatch(NamedTuple):
    inputs: Tensor  # [rows, seq]
    targets: Tensor  # [rows * seq]
    lookups: dict[int, Lookup]
    scored_tokens: int  # of the whole step, over all ranks
    loads: Tensor | None  # [layers, experts], where the step's load adds up
    # Of rows that hold several branches of a prompt: see `Transformer.forward`.
    positions: Tensor | None = None
    gaps: Tensor | None = None


# This rank's micro-batches, with lookups for the given layers.
Feed = Callable[[range], Iterator[MicroBatch]]


class Stage(Transformer):
    def __init__(self, config: ModelConfig, ops: Ops, part: Part, backend: Backend) -> None:
        with torch.device("meta"):
            super().__init__(config, ops, part)
        self.allocate(backend.device, backend.dtype)
        self._cross_entropy = backend.kernels.cross_entropy
        self._received: Tensor | None = None

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        """How a pipeline schedule hands over the previous part's output."""
        self._received = tensors[0]

    @record_function("mome/forward")
    def forward(self, batch: MicroBatch) -> Tensor:  # type: ignore[override]
        """With the head: this micro-batch's part of the step's mean loss or, without gradients, each token's loss.

        For branched rows it gives `judge`'s verdicts instead.
        """
        received, self._received = self._received, None
        counted = batch.targets >= 0 if self.config.experts else None
        hidden = super().forward(
            batch.inputs,
            batch.lookups,
            batch.positions,
            batch.gaps,
            received=received,
            counted=counted,
            loads=batch.loads,
        )
        if not self.part.has_head:
            return hidden
        if batch.gaps is not None:
            return judge(self.logits, hidden.flatten(0, 1), batch.targets)
        head = self.output_matrix, batch.targets, self.config.vocab_size, self.logit_cap, self._cross_entropy
        arguments = hidden.flatten(0, 1), *head
        if not torch.is_grad_enabled():
            return token_losses(*arguments)
        return SummedLoss.apply(*arguments) / max(batch.scored_tokens, 1)
