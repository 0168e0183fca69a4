"""A piece of the model as an engine runs it: from a micro-batch to the next piece's input, or to the loss."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from megatron_mome.backend import Backend
from megatron_mome.model.boundaries import Boundaries
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.extra_loss import WithLoss
from megatron_mome.model.loss import SummedLoss, VocabularyGroups, judge, token_losses
from megatron_mome.model.memory_layer import Lookup
from megatron_mome.model.ops import Ops
from megatron_mome.model.output import Output
from megatron_mome.model.transformer import Piece, Transformer


class StepTotals(NamedTuple):
    """What the micro-batches of a training step add up on this rank."""

    loads: Tensor  # [layers, experts]: the tokens that chose each expert
    extra_loss: Tensor  # [1]: the parts' own losses


class MicroBatch(NamedTuple):
    """All that a stage needs for one forward pass."""

    inputs: Tensor  # [sequences, seq]
    targets: Tensor  # [sequences * seq], negative where unscored
    boundaries: Boundaries
    lookups: dict[int, Lookup]  # the table rows, by layer
    model_arguments: Mapping[str, Any]  # further keywords for the model, from the trainer's hook
    # These two count the whole step, over all ranks.
    scored_tokens: int
    sequences: int
    totals: StepTotals | None  # None in evaluation
    few_targets: bool  # whether the head is worth running on the scored tokens alone
    wants_verdicts: bool  # whether to return `judge`'s verdicts in place of losses
    groups: VocabularyGroups | None = None  # within which training scores the targets; None for the whole vocabulary


# Yields this rank's micro-batches, with lookups for the given layers.
Feed = Callable[[range], Iterator[MicroBatch]]


class Stage(Transformer):
    """A piece of the model that takes a micro-batch and returns one tensor, as a pipeline schedule needs."""

    def __init__(self, config: ModelConfig, ops: Ops, piece: Piece, backend: Backend) -> None:
        with torch.device("meta"):
            super().__init__(config, ops, piece)
        self.allocate(backend.device, backend.dtype)
        self._cross_entropy = backend.kernels.cross_entropy
        self._received: Tensor | None = None
        # The loss reads the head's matrix without calling its module, so an engine cannot hook that.
        self.before_head: Callable[[], None] = lambda: None

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        """Take the previous piece's output. A pipeline schedule calls it before each forward pass."""
        self._received = tensors[0]

    @record_function("mome/forward")
    def forward(self, batch: MicroBatch) -> Tensor:  # type: ignore[override]
        """Return the next piece's input or, with the head, this micro-batch's share of the step's mean loss.

        Without gradients the head gives each token's loss, or `judge`'s verdicts if the batch wants them.
        """
        totals = batch.totals
        output = super().forward(
            batch.inputs,
            batch.boundaries,
            lookups=batch.lookups,
            received=self._take_received(),
            counted=None if totals is None else (batch.targets >= 0).view(batch.inputs.shape),
            loads=None if totals is None else totals.loads,
            **batch.model_arguments,
        )
        result = self._loss(output.flat(), batch) if self.piece.has_head else _to_send(output)
        if totals is None or output.extra_loss is None:
            return result

        # The parts' own losses are divided by the whole step's counts, so that no layout changes them.
        of_tokens, of_sequences = output.extra_loss
        extra_loss = of_tokens / max(batch.scored_tokens, 1) + of_sequences / batch.sequences
        totals.extra_loss.add_(extra_loss.detach())
        return WithLoss.apply(result, extra_loss)

    def _take_received(self) -> tuple[Tensor, Tensor | None] | None:
        """Undo `_to_send`: return the state, and the embedding if blocks read it. The first piece receives nothing."""
        received, self._received = self._received, None
        if received is None:
            return None
        state, embedded = received, None
        if self.config.blocks_read_embedding:
            state, embedded = (half.contiguous() for half in received.chunk(2, dim=-1))
        # As a view it shares the compiled code of a first block.
        return state.view_as(state), embedded

    def _loss(self, output: Output, batch: MicroBatch) -> Tensor:
        """Run the head on a flat output, and return what `forward` promises."""
        self.before_head()
        targets, training = batch.targets, torch.is_grad_enabled()
        if batch.wants_verdicts:
            return judge(lambda places: output.at(places).logits, targets)
        if batch.few_targets and training:
            scored = (targets >= 0).nonzero().flatten()
            output, targets = output.at(scored), targets[scored]

        # A model that can copy tokens has a second way to each target, which the head's loss takes into account.
        log_copied, copy_cost = None, None
        if output.copies is not None:
            log_copied, copy_cost = output.copies.loss_terms(targets)

        vocab_size, cap = self.config.vocab_size, self.config.backbone.logit_cap
        arguments = output.hidden, self.output_matrix, targets, vocab_size, cap, self._cross_entropy
        if not training:
            losses = token_losses(*arguments, log_copied=log_copied)  # [tokens]
            return losses if copy_cost is None else losses + copy_cost
        total = SummedLoss.apply(*arguments, log_copied, batch.groups)
        if copy_cost is not None:
            total = total + copy_cost.sum()
        return total / max(batch.scored_tokens, 1)


def _to_send(output: Output) -> Tensor:
    """Return what the next piece needs as [sequences, seq, boundary_width], since a schedule passes one tensor."""
    if output.embedded is None:
        return output.hidden
    return torch.cat([output.hidden, output.embedded], dim=-1)
