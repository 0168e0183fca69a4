"""The operations that fused kernels or other ranks may take over, in plain PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .dispatch import dispatch_locally
from .read import memory_read

NORM_EPS = torch.finfo(torch.float32).eps


def norm(x: Tensor, eps: float = NORM_EPS) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=eps)


def split_heads(
    product: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Cut the joint projection into q, k, v [..., heads, head_dim] and the rest. Rotate and norm q and k."""
    head_dim = 2 * cos.shape[-1]
    sizes = [count * head_dim for count in (heads, kv_heads, kv_heads)]
    *parts, rest = product.split([*sizes, product.shape[-1] - sum(sizes)], dim=-1)
    q, k, v = (part.unflatten(-1, (-1, head_dim)) for part in parts)
    return norm(_rotate(q, cos, sin), eps), norm(_rotate(k, cos, sin), eps), v, rest


def feed_forward(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.linear(x, up).relu().square(), down)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn channels i and i + head_dim / 2 by minus the angle, as nanochat does."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos + second * sin, second * cos - first * sin], dim=-1)


class Ops(NamedTuple):
    read: Callable[..., Tensor] = memory_read
    split_heads: Callable[..., tuple[Tensor, Tensor, Tensor, Tensor]] = split_heads
    feed_forward: Callable[[Tensor, Tensor, Tensor], Tensor] = feed_forward
    # Takes tokens to their experts and back: see `dispatch_locally`.
    dispatch: Callable[..., Tensor] = dispatch_locally


PLAIN_OPS = Ops()
