"""From the joint projection to attention's inputs: rotary positions and QK norm, in one pass each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mome_kernels.launching import FLOAT_TYPES, ceil_div, on_device_of, padded, require_contiguous, require_dtype

_TILE, _WARPS = 2048, 4


@triton.jit
def _head_tile(PARTS: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_HALF: tl.constexpr) -> tuple:
    """This program's head-wide part of the product, its tokens [BLOCK_TOKENS, 1] and channels [1, BLOCK_HALF]."""
    token = (tl.program_id(0) // PARTS).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    return tl.program_id(0) % PARTS, token[:, None], tl.arange(0, BLOCK_HALF)[None, :]


@triton.jit
def _load_halves(first: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> tuple:
    return tl.load(first, inside, other=0).to(tl.float32), tl.load(first + HALF, inside, other=0).to(tl.float32)


@triton.jit
def _rotated(
    head: tl.tensor, cos: tl.tensor, sin: tl.tensor, inside: tl.tensor, HALF: tl.constexpr, EPS: tl.constexpr
) -> tuple:
    """Both halves after rotation and norm, then the norm's factor and the angles' cos and sin."""
    a, b = _load_halves(head, inside, HALF)
    c, s = tl.load(cos, inside, other=0).to(tl.float32), tl.load(sin, inside, other=0).to(tl.float32)
    x, y = a * c + b * s, b * c - a * s
    scale = tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / (2 * HALF) + EPS)
    return x * scale, y * scale, scale, c, s


@triton.jit
def _rotary_forward_kernel(
    product: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    tokens: tl.int32,
    positions: tl.int32,
    COLUMNS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    part, token, channel = _head_tile(HEADS + KV_HEADS, BLOCK_TOKENS, BLOCK_HALF)
    inside = (token < tokens) & (channel < HALF)
    angle = token.to(tl.int32) % positions * HALF + channel
    x, y, _, _, _ = _rotated(
        product + token * COLUMNS + part * 2 * HALF + channel, cos + angle, sin + angle, inside, HALF, EPS
    )
    if part < HEADS:
        out = q + (token * HEADS + part) * 2 * HALF + channel
    else:
        out = k + (token * KV_HEADS + part - HEADS) * 2 * HALF + channel
    tl.store(out, x, inside)
    tl.store(out + HALF, y, inside)


@triton.jit
def _rotary_backward_kernel(
    product: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_grad: tl.tensor,
    k_grad: tl.tensor,
    v_grad: tl.tensor,
    rest_grad: tl.tensor,
    product_grad: tl.tensor,
    tokens: tl.int32,
    positions: tl.int32,
    COLUMNS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    part, token, channel = _head_tile(tl.cdiv(COLUMNS, 2 * HALF), BLOCK_TOKENS, BLOCK_HALF)
    inside = (token < tokens) & (channel < HALF)
    column = part * 2 * HALF + channel
    place = token * COLUMNS + column
    if part < HEADS + KV_HEADS:
        if part < HEADS:
            grad = q_grad + token * (HEADS * 2 * HALF) + column
        else:
            grad = k_grad + token * (KV_HEADS * 2 * HALF) + (column - HEADS * 2 * HALF)
        dx, dy = _load_halves(grad, inside, HALF)
        angle = token.to(tl.int32) % positions * HALF + channel
        x, y, scale, c, s = _rotated(product + place, cos + angle, sin + angle, inside, HALF, EPS)
        along = tl.sum(dx * x + dy * y, 1, keep_dims=True) / (2 * HALF)
        dx, dy = (dx - x * along) * scale, (dy - y * along) * scale
        tl.store(product_grad + place, dx * c - dy * s, inside)
        tl.store(product_grad + place + HALF, dx * s + dy * c, inside)
    else:
        # The other columns' gradients are only put in their place.
        VALUES: tl.constexpr = (HEADS + KV_HEADS) * 2 * HALF
        REST: tl.constexpr = VALUES + KV_HEADS * 2 * HALF
        if part < HEADS + 2 * KV_HEADS:
            grad = v_grad + token * (REST - VALUES) + (column - VALUES)
        else:
            grad = rest_grad + token * (COLUMNS - REST) + (column - REST)
        for half in tl.static_range(2):
            live = inside & (column + half * HALF < COLUMNS)
            tl.store(product_grad + place + half * HALF, tl.load(grad + half * HALF, live), live)


def _launch(kernel: Any, tensors: tuple[Tensor, ...], parts: int, heads: int, kv_heads: int, eps: float) -> None:
    product, cos = tensors[:2]
    columns, half = product.shape[-1], cos.shape[-1]
    tokens, block_half = product.numel() // columns, padded(half)
    block_tokens = max(1, _TILE // block_half)
    constants = columns, heads, kv_heads, half, eps, block_tokens, block_half
    with on_device_of(*tensors):
        kernel[(ceil_div(tokens, block_tokens) * parts,)](
            *tensors, tokens, cos.numel() // half, *constants, num_warps=_WARPS
        )


def _empty_heads(product: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int, eps: float) -> list[Tensor]:
    return [product.new_empty(*product.shape[:-1], count, 2 * cos.shape[-1]) for count in (heads, kv_heads)]


def rotary_forward(product: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int, eps: float) -> list[Tensor]:
    require_dtype(FLOAT_TYPES, product=product)
    require_contiguous(product=product, cos=cos, sin=sin)
    out = _empty_heads(product, cos, sin, heads, kv_heads, eps)
    _launch(_rotary_forward_kernel, (product, cos, sin, *out), heads + kv_heads, heads, kv_heads, eps)
    return out


def rotary_backward(product: Tensor, cos: Tensor, sin: Tensor, grads: list[Tensor], eps: float) -> Tensor:
    product_grad = torch.empty_like(product)
    tensors = product, cos, sin, *(grad.contiguous() for grad in grads), product_grad
    parts = ceil_div(product.shape[-1], 2 * cos.shape[-1])
    _launch(_rotary_backward_kernel, tensors, parts, grads[0].shape[-2], grads[1].shape[-2], eps)
    return product_grad


_forward_op = torch.library.custom_op("mome::rotary", rotary_forward, mutates_args=())
_forward_op.register_fake(_empty_heads)
_backward_op = torch.library.custom_op("mome::rotary_backward", rotary_backward, mutates_args=())
_backward_op.register_fake(lambda product, *_: torch.empty_like(product))


class _SplitHeads(torch.autograd.Function):
    # A function around the operators, since an operator may not return views of its input.
    @staticmethod
    def forward(ctx: Any, product: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int, eps: float) -> tuple:
        ctx.save_for_backward(product, cos, sin)
        ctx.eps = eps
        q, k = _forward_op(product, cos, sin, heads, kv_heads, eps)
        values, rest = (heads + kv_heads) * q.shape[-1], (heads + 2 * kv_heads) * q.shape[-1]
        return q, k, product[..., values:rest].view(k.shape), product[..., rest:]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple:
        return _backward_op(*ctx.saved_tensors, list(grads), ctx.eps), None, None, None, None, None


def split_heads(
    product: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Cut product [batch, seq, columns] into q, k, v [batch, seq, heads, d] and the columns that are left.

    q and k are turned by minus the angles cos and sin [seq, 1, d / 2], then RMS-normed. The other two are views.
    """
    return _SplitHeads.apply(product, cos, sin, heads, kv_heads, eps)
