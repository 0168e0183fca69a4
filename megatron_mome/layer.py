"""MoME as a layer for a model of your own."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from megatron_mome.backend import triton_runs_on
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.init import initialise
from megatron_mome.model.memory import Lookup, Memory, join, weight
from megatron_mome.model.read import memory_read


class MoME(Memory):
    """Adds a gated mix of `top_k` of a token's `slots` vectors to each of `heads` attention values.

    `table` [vocab_size, slots, head_dim] is an ordinary parameter with a dense gradient, indexed by token id.
    """

    def __init__(self, vocab_size: int, width: int, heads: int, head_dim: int, slots: int = 6, top_k: int = 2) -> None:
        if not 1 <= top_k <= slots:
            raise ValueError(f"top_k={top_k} must be from 1 to slots={slots}")
        super().__init__(width, heads, head_dim, slots, top_k, _read_on_any_device)
        self.table = weight(vocab_size, slots, head_dim)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        rows, slots, head_dim = self.table.shape
        config = ModelConfig(rows, 1, 1, self.router.shape[1], head_dim, len(self.gate), slots)
        for name, parameter in self.named_parameters():
            initialise(parameter, name, config)

    def forward(self, tokens: Tensor, hidden: Tensor, values: Tensor) -> Tensor:
        """tokens [...], the attention's normed input [..., width] and values [..., heads, head_dim] to new values."""
        hidden_shape = (*tokens.shape, self.router.shape[1])
        values_shape = (*tokens.shape, self.gate.shape[0], self.table.shape[2])
        if hidden.shape != hidden_shape or values.shape != values_shape:
            raise ValueError(
                f"tokens {tuple(tokens.shape)} need hidden {hidden_shape} and values {values_shape}, "
                f"not {tuple(hidden.shape)} and {tuple(values.shape)}"
            )
        return self.inject(values, F.linear(hidden, join(self.matrices())), Lookup(self.table, tokens.flatten()))


def _read_on_any_device(values: Tensor, *arguments: Any) -> Tensor:
    if not triton_runs_on(values.device):
        return memory_read(values, *arguments)
    import mome_kernels  # Triton is absent on some platforms

    return mome_kernels.memory_read(values, *arguments)
