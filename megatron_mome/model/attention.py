"""Causal attention with rotary positions, and the place where memory joins the values."""

from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import ModelConfig
from .memory import Lookup, Memory, join, weight
from .ops import NORM_EPS, Ops

ROTARY_BASE = 10_000


class Cache(Protocol):
    def update(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        """Store new keys and values [batch, heads, seq, head_dim], and return all that are held."""


class Context(NamedTuple):
    """What every block of one forward pass shares."""

    cos: Tensor  # [..., seq, 1, head_dim / 2]
    sin: Tensor
    mask: Tensor | None  # true where a query sees a key; None is causal
    cache: Cache | None
    counted: Tensor | None  # [batch, seq]: the tokens that count towards the experts' load; None is all


def rotary_table(positions: Tensor, head_dim: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32, device=positions.device) / head_dim
    angles = positions[..., None, None] * (1 / ROTARY_BASE**exponents)
    # The paper's models round the table to bf16 on every device.
    return angles.cos().bfloat16().to(dtype), angles.sin().bfloat16().to(dtype)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int, ops: Ops) -> None:
        super().__init__()
        self.layer, self.heads, self.kv_heads = layer, config.heads, config.kv_heads
        self.split_heads = ops.split_heads
        self._joined: Tensor | None = None
        self.query = weight(config.width, config.width)
        self.key = weight(config.kv_heads * config.head_dim, config.width)
        self.value = weight(config.kv_heads * config.head_dim, config.width)
        self.output = weight(config.width, config.width)
        has_memory = layer in config.memory_layers
        self.memory = (
            Memory(config.width, config.kv_heads, config.slots, config.top_k, ops.read) if has_memory else None
        )

    def matrices(self) -> list[Tensor]:
        return [self.query, self.key, self.value, *(self.memory.matrices() if self.memory else [])]

    def join_in_place(self) -> None:
        """Make the matrices views of one, so that a pass without gradients need not copy them."""
        self._joined, start = join(self.matrices()).detach(), 0
        for matrix in self.matrices():
            matrix.data = self._joined[start : start + len(matrix), : matrix.shape[1]]
            start += len(matrix)

    def forward(self, x: Tensor, context: Context, lookup: Lookup | None) -> Tensor:
        joined = self._joined
        if joined is None or torch.is_grad_enabled() or joined.data_ptr() != self.query.data_ptr():
            joined = join(self.matrices())
        product = F.linear(x, joined)
        q, k, v, rest = self.split_heads(product, context.cos, context.sin, self.heads, self.kv_heads, NORM_EPS)
        if self.memory is not None:
            assert lookup is not None
            v = self.memory.inject(v, rest, lookup)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        if context.cache is not None:
            k, v = context.cache.update(k, v, self.layer)
        attended = F.scaled_dot_product_attention(
            q, k, v, context.mask, is_causal=context.mask is None, enable_gqa=k.shape[1] != q.shape[1]
        )
        return F.linear(attended.transpose(1, 2).flatten(2), self.output)
