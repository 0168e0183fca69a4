"""A block's largest matrix products in FP8, for train.fp8. Weights, gradients and activations are stored as in bf16.

Each operand is scaled by its own largest magnitude as it is used, so there is no state to save. The scale depends on
which tokens share a micro-batch, which is why layouts then differ by more than bf16's rounding.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_mome.model.ops import LinearLayer, Ops, join

FIRST_FP8_GPU = 8, 9  # Ada
_ALIGNMENT = 16  # FP8 products take only sizes that are multiples of this
# Gradients span more orders of magnitude than weights and activations, so they get more bits of exponent.
_FOR_VALUES, _FOR_GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
_LEAST_MAGNITUDE = 1e-30  # a matrix that starts at zero needs a scale too


class _Scaled(NamedTuple):
    """The matrix `codes * scale`."""

    codes: Tensor
    scale: Tensor

    @classmethod
    def of(cls, matrix: Tensor, dtype: torch.dtype) -> "_Scaled":
        limit = torch.finfo(dtype).max
        scale = matrix.abs().max().float().clamp(min=_LEAST_MAGNITUDE) / limit
        return cls((matrix.float() * scale.reciprocal()).clamp(-limit, limit).to(dtype), scale)

    def transposed(self) -> "_Scaled":
        return _Scaled(self.codes.T, self.scale)


def _product(left: _Scaled, right: _Scaled, dtype: torch.dtype, fast_sums: bool = False) -> Tensor:
    """Return left @ right.T. The tensor cores need both to be contiguous along the dimension that is summed."""
    codes = left.codes.contiguous(), right.codes.contiguous().T
    return torch._scaled_mm(*codes, left.scale, right.scale, out_dtype=dtype, use_fast_accum=fast_sums)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        scaled_x, scaled_weight = _Scaled.of(x, _FOR_VALUES), _Scaled.of(weight, _FOR_VALUES)
        ctx.save_for_backward(*scaled_x, *scaled_weight)
        return _product(scaled_x, scaled_weight, x.dtype, fast_sums=True)

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, Tensor]:
        saved = ctx.saved_tensors
        x, weight, grad = _Scaled(*saved[:2]), _Scaled(*saved[2:]), _Scaled.of(out_grad, _FOR_GRADIENTS)
        x_grad = _product(grad, weight.transposed(), out_grad.dtype)
        weight_grad = _product(grad.transposed(), x.transposed(), out_grad.dtype)
        return x_grad, weight_grad


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Do what `F.linear` does, in FP8 where the sizes allow it."""
    tokens = x.flatten(0, -2)
    if any(size % _ALIGNMENT for size in (len(tokens), *weight.shape)):
        return F.linear(x, weight, bias)
    product = _Linear.apply(tokens, weight).unflatten(0, x.shape[:-1])
    return product if bias is None else product + bias


def with_fp8(ops: Ops) -> Ops:
    """Return `ops` with the joined QKV product and the squared-ReLU feed-forward in FP8. Scoring stays as it was."""

    def project(x: Tensor, layers: Sequence[LinearLayer]) -> Tensor:
        if not torch.is_grad_enabled():
            return ops.project(x, layers)
        matrix, bias = join(layers, x.dtype)
        return linear(x[..., : matrix.shape[1]], matrix, bias)

    def feed_forward(x: Tensor, up: LinearLayer, down: LinearLayer) -> Tensor:
        if not torch.is_grad_enabled():
            return ops.feed_forward(x, up, down)
        return linear(linear(x, up.weight, up.bias).relu().square(), down.weight, down.bias)

    return ops._replace(project=project, feed_forward=feed_forward)
