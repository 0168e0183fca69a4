"""Causal attention with rotary positions, and the place where memory joins the values."""

from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import ModelConfig
from .memory import Lookup, Memory, Read, project, weight

ROTARY_BASE = 10_000
NORM_EPS = torch.finfo(torch.float32).eps


class Cache(Protocol):
    def update(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        """Store new keys and values [batch, heads, seq, head_dim], and return all that are held."""


class Context(NamedTuple):
    """What every attention layer of one forward pass shares."""

    cos: Tensor  # [..., seq, 1, head_dim / 2]
    sin: Tensor
    mask: Tensor | None  # true where a query sees a key; None is causal
    cache: Cache | None


def norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=NORM_EPS)


def rotary_table(positions: Tensor, head_dim: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32, device=positions.device) / head_dim
    angles = positions[..., None, None] * (1 / ROTARY_BASE**exponents)
    # The paper's models round the table to bf16 on every device.
    return angles.cos().bfloat16().to(dtype), angles.sin().bfloat16().to(dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn channels i and i + head_dim / 2 by minus the angle, as nanochat does."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos + second * sin, second * cos - first * sin], dim=-1)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int, read: Read) -> None:
        super().__init__()
        self.layer, self.head_dim = layer, config.head_dim
        self.query = weight(config.width, config.width)
        self.key = weight(config.kv_heads * config.head_dim, config.width)
        self.value = weight(config.kv_heads * config.head_dim, config.width)
        self.output = weight(config.width, config.width)
        has_memory = layer in config.memory_layers
        self.memory = Memory(config.width, config.kv_heads, config.slots, config.top_k, read) if has_memory else None

    def forward(self, x: Tensor, context: Context, lookup: Lookup | None) -> Tensor:
        projected = project(x, [self.query, self.key, self.value, *(self.memory.matrices() if self.memory else [])])
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)) for part in projected[:3])
        if self.memory is not None:
            assert lookup is not None
            v = self.memory.inject(v, projected[3:], lookup)
        q, k = (norm(rotate(part, context.cos, context.sin)) for part in (q, k))
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        if context.cache is not None:
            k, v = context.cache.update(k, v, self.layer)
        attended = F.scaled_dot_product_attention(
            q, k, v, context.mask, is_causal=context.mask is None, enable_gqa=k.shape[1] != q.shape[1]
        )
        return F.linear(attended.transpose(1, 2).flatten(2), self.output)
