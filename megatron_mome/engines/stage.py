"""A part of the model as an engine runs it: from a micro-batch to the next part's input, or to the loss."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from megatron_mome.backend import Backend
from megatron_mome.model.bank_read import BankUse, copy_odds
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
    use: BankUse | None = None
    few_targets: bool = False  # so that the head is worth running on the scored tokens alone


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
            use=batch.use,
        )
        if not self.part.has_head:
            return hidden
        if batch.gaps is not None:
            return judge(self.logits, hidden.flatten(0, 1), batch.targets)
        hidden, targets = hidden.flatten(0, 1), batch.targets
        if batch.few_targets and torch.is_grad_enabled():
            scored = (targets >= 0).nonzero().flatten()
            hidden, targets = hidden.index_select(0, scored), targets[scored]
        hidden, copies = self.head_input(hidden)
        rival, cost = (None, None) if copies is None else copy_odds(copies, targets)
        arguments = hidden, self.output_matrix, targets, self.config.vocab_size, self.logit_cap, self._cross_entropy
        if not torch.is_grad_enabled():
            losses = token_losses(*arguments, rival=rival)
            return losses if cost is None else losses + cost
        total = SummedLoss.apply(*arguments, rival)
        return (total if cost is None else total + cost.sum()) / max(batch.scored_tokens, 1)
