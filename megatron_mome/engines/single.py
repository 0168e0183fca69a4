"""The engine for one device, which the others extend."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_mome.backend import Backend
from megatron_mome.model.loss import SummedLoss, token_losses
from megatron_mome.model.memory import Lookup
from megatron_mome.model.transformer import Transformer
from megatron_mome.optim.dense import Owned


class MicroBatch(NamedTuple):
    inputs: Tensor  # [rows, seq]
    targets: Tensor  # [rows * seq]
    lookups: dict[int, Lookup]


class Engine:
    """Keeps fp32 weights and gradients beside a model that computes in the backend's type."""

    def __init__(self, model: Transformer, backend: Backend) -> None:
        self.model, self.backend = model, backend
        weights = {name: parameter.data for name, parameter in model.named_parameters()}
        model.compute_in(backend.dtype)
        grads = self._allocate_grads()
        self.owned = [Owned(name, weight, grad) for (name, weight), grad in zip(weights.items(), grads, strict=True)]
        if backend.compile:
            for block in model.blocks:
                block.compile(fullgraph=True, dynamic=False)

    def forward_backward(self, micro_batches: Iterable[MicroBatch], scored_tokens: int) -> Tensor:
        """Leave the step's whole gradients in `owned`, and return this rank's part of the mean loss."""
        self._zero_grads()
        losses = []
        for batch in micro_batches:
            loss = SummedLoss.apply(*self._loss_arguments(batch)) / max(scored_tokens, 1)
            loss.backward()
            losses.append(loss.detach())
        self._reduce_grads()
        return torch.stack(losses).sum()

    @torch.no_grad()
    def evaluate(self, micro_batches: Iterable[MicroBatch]) -> Tensor:
        """Each token's loss, flat."""
        return torch.cat([token_losses(*self._loss_arguments(batch)) for batch in micro_batches])

    def publish(self) -> None:
        """Give the model the current fp32 weights."""
        pairs = zip(self.model.parameters(), self.owned, strict=True)
        cast = [(parameter.data, item.weight) for parameter, item in pairs if parameter.dtype != item.weight.dtype]
        if cast:
            torch._foreach_copy_([copy for copy, _ in cast], [weight for _, weight in cast])

    def _loss_arguments(self, batch: MicroBatch) -> tuple:
        hidden = self.model(batch.inputs, batch.lookups).flatten(0, 1)
        return hidden, self.model.head, batch.targets, self.model.config.vocab_size, self.backend.kernels.cross_entropy

    def _allocate_grads(self) -> list[Tensor]:
        """An fp32 tensor for each parameter, into which backward passes add."""
        return [_accumulate_in_fp32(parameter) for parameter in self.model.parameters()]

    def _zero_grads(self) -> None:
        torch._foreach_zero_([item.grad for item in self.owned])

    def _reduce_grads(self) -> None:
        """Sum the gradients over ranks, of which this engine has one."""


def _accumulate_in_fp32(parameter: Tensor) -> Tensor:
    total = torch.zeros_like(parameter, dtype=torch.float32)

    def collect(leaf: Tensor) -> None:
        assert leaf.grad is not None
        total.add_(leaf.grad)
        leaf.grad = None

    parameter.register_post_accumulate_grad_hook(collect)
    return total
