"""The router's mathematics on a tile of (token, head) pairs, shared by the forward and backward kernels."""

import math

import triton
import triton.language as tl
from torch import Tensor

INF = tl.constexpr(math.inf)
FP32_MAX = tl.constexpr(3.4028234663852886e38)
NORM_EPS = tl.constexpr(1e-10)


def logit_alignment(router_logits: Tensor) -> int:
    """How many of a head's logits can be loaded at once. Triton by itself sees only multiples of 16."""
    return math.gcd(*router_logits.stride()[:2], 8)


@triton.jit
def pair_offsets(token: tl.tensor, head: tl.tensor, strides: tl.tuple) -> tl.tensor:
    return token.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]


@triton.jit
def load_logits(
    logits: tl.tensor,
    strides: tl.tuple,
    token: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    SLOTS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> tl.tensor:
    """fp32 [pairs, BLOCK_SLOTS], with 0 in the padding and for pairs that are not live."""
    slot = tl.arange(0, BLOCK_SLOTS)[None, :]
    # Rounding changes neither stride; it shows the compiler that they are aligned.
    token_stride, head_stride = strides[0] // ALIGNMENT * ALIGNMENT, strides[1] // ALIGNMENT * ALIGNMENT
    first = token.to(tl.int64) * token_stride + head.to(tl.int64) * head_stride
    offsets = first[:, None] + slot.to(tl.int64) * strides[2]
    return tl.load(logits + offsets, live[:, None] & (slot < SLOTS), other=0).to(tl.float32)


@triton.jit
def load_gate(gates: tl.tensor, strides: tl.tuple, token: tl.tensor, head: tl.tensor, live: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(tl.load(gates + pair_offsets(token, head, strides), live, other=0).to(tl.float32))


@triton.jit
def ranking_keys(logit: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    """Logits made finite, which frees +inf for NaN (picked first, so that it spreads) and -inf for no candidate."""
    key = tl.where(logit != logit, INF, tl.minimum(tl.maximum(logit, -FP32_MAX), FP32_MAX))
    return tl.where(tl.arange(0, logit.shape[1])[None, :] < SLOTS, key, -INF)


@triton.jit
def take_best(key: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each pair's best slot (the lowest among ties), its logit, and the keys with that slot struck out."""
    slot = tl.arange(0, key.shape[1])[None, :]
    best = tl.max(key, 1)
    winner = tl.min(tl.where(key == best[:, None], slot, key.shape[1]), 1)
    return winner, tl.where(best == INF, float("nan"), best), tl.where(slot == winner[:, None], -INF, key)


@triton.jit
def softmax_terms(logit: tl.tensor, best: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    """The softmax's numerators, given each pair's largest logit; 0 in the padding."""
    return tl.where(tl.arange(0, logit.shape[1])[None, :] < SLOTS, tl.exp(logit - best[:, None]), 0)
