"""The operations that fused kernels or other ranks may take over, in plain PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from .config import GAINLESS_EPS
from .dispatch import dispatch_locally
from .read import memory_read
from .rotary import rotate


def norm(x: Tensor, gain: Tensor | None = None, eps: float = GAINLESS_EPS) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], None if gain is None else gain.to(x.dtype), eps)


def cut_heads(product: Tensor, heads: int, kv_heads: int, head_dim: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Cut the joint projection into q, k, v [..., heads, head_dim] and the rest."""
    sizes = [count * head_dim for count in (heads, kv_heads, kv_heads)]
    *parts, rest = product.split([*sizes, product.shape[-1] - sum(sizes)], dim=-1)
    q, k, v = (part.unflatten(-1, (-1, head_dim)) for part in parts)
    return q, k, v, rest


def split_heads(
    product: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`cut_heads`, with q and k rotated and then normed, as nanochat does."""
    q, k, v, rest = cut_heads(product, heads, kv_heads, 2 * cos.shape[-1])
    return norm(rotate(q, cos, sin), eps=eps), norm(rotate(k, cos, sin), eps=eps), v, rest


def feed_forward(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.linear(x, up).relu().square(), down)


class Ops(NamedTuple):
    read: Callable[..., Tensor] = memory_read
    split_heads: Callable[..., tuple[Tensor, Tensor, Tensor, Tensor]] = split_heads
    feed_forward: Callable[[Tensor, Tensor, Tensor], Tensor] = feed_forward
    # Takes tokens to their experts and back: see `dispatch_locally`.
    dispatch: Callable[..., Tensor] = dispatch_locally


PLAIN_OPS = Ops()
