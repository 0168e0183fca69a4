"""Causal attention with rotary positions, and the place where memory joins the values."""

from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .baselines import ValueEmbedding
from .config import ModelConfig
from .memory import Lookup, Memory, join, memory_for, weight
from .ops import Ops, cut_heads, norm
from .rotary import rotate


class Cache(Protocol):
    def update(self, keys: Tensor, values: Tensor, layer: int, /) -> tuple[Tensor, Tensor]:
        """Store new keys and values [batch, heads, seq, head_dim], and return all that are held."""


class Context(NamedTuple):
    """What the blocks of one forward pass share."""

    cos: Tensor  # [..., seq, 1, head_dim / 2]
    sin: Tensor
    mask: Tensor | None  # true where a query sees a key; None is causal
    cache: Cache | None
    counted: Tensor | None  # [batch, seq]: the tokens that count towards the experts' load; None is all


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int, ops: Ops) -> None:
        super().__init__()
        self.layer, self.heads, self.kv_heads, self.eps = layer, config.heads, config.kv_heads, config.norm_eps
        self.split_heads = ops.split_heads if config.backbone == "nanochat" else self._split_heads
        self._joined: Tensor | None = None
        self.query = weight(config.heads * config.head_dim, config.width)
        self.key = weight(config.kv_heads * config.head_dim, config.width)
        self.value = weight(config.kv_heads * config.head_dim, config.width)
        self.output = weight(config.width, config.heads * config.head_dim)
        self.query_gain = weight(config.head_dim) if config.backbone == "qwen3" else None
        self.key_gain = weight(config.head_dim) if config.backbone == "qwen3" else None
        self.memory: Memory | ValueEmbedding | None = None
        if layer in config.memory_layers and config.memory_site == "value":
            self.memory = memory_for(config, ops.read) if config.slots else ValueEmbedding(config)

    def matrices(self) -> list[Tensor]:
        return [self.query, self.key, self.value, *(self.memory.matrices() if self.memory else [])]

    def join_in_place(self) -> None:
        """Make the matrices views of one, so that a pass without gradients need not copy them."""
        self._joined, start = join(self.matrices()).detach(), 0
        for matrix in self.matrices():
            matrix.data = self._joined[start : start + len(matrix), : matrix.shape[1]]
            start += len(matrix)

    def forward(self, x: Tensor, embedded: Tensor | None, context: Context, lookup: Lookup | None) -> Tensor:
        product = self._project(x)
        q, k, v, rest = self.split_heads(product, context.cos, context.sin, self.heads, self.kv_heads, self.eps)
        if self.memory is not None:
            assert lookup is not None
            v = self.memory.inject(v, rest, lookup, embedded)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        if context.cache is not None:
            k, v = context.cache.update(k, v, self.layer)
        causal = context.mask is None and q.shape[2] > 1
        attended = F.scaled_dot_product_attention(
            q, k, v, context.mask, is_causal=causal, enable_gqa=k.shape[1] != q.shape[1]
        )
        return F.linear(attended.transpose(1, 2).flatten(2), self.output)

    def _project(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            if self._joined is not None and self._joined.data_ptr() == self.query.data_ptr():
                return F.linear(x, self._joined)
            if x.shape[:-1].numel() < x.shape[-1]:  # the results are smaller than the matrices, so join those
                return torch.cat([F.linear(x[..., : matrix.shape[1]], matrix) for matrix in self.matrices()], -1)
        return F.linear(x, join(self.matrices()))

    def _split_heads(
        self, product: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int, eps: float
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Llama has no QK norm, and Qwen3 has it before the rotation."""
        q, k, v, rest = cut_heads(product, heads, kv_heads, 2 * cos.shape[-1])
        if self.query_gain is not None:
            q, k = norm(q, self.query_gain, eps), norm(k, self.key_gain, eps)
        return rotate(q, cos, sin), rotate(k, cos, sin), v, rest
