"""A squared-ReLU feed-forward whose activation rides on its matrix products. Tuned for Hopper, in bf16."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mome_kernels.launching import ceil_div, on_device_of

_BLOCK_ROWS, _BLOCK_COLUMNS, _WARPS = 128, 256, 8
# Depth of a block, stages, and parts of the epilogue. The backward pass needs shared memory for the activations.
_FORWARD, _BACKWARD = (64, 3, 1), (32, 6, 2)


@triton.jit
def _finish(
    total: tl.tensor, hidden: tl.tensor, out: tl.tensor, row: tl.int32, column: tl.int32, BACKWARD: tl.constexpr
) -> None:
    if BACKWARD:
        # The slope of relu(x)^2 is twice the root of its value, so x itself need not be kept.
        total *= 2 * tl.sqrt(hidden.load([row, column]).to(tl.float32))
    else:
        total = tl.maximum(total, 0, propagate_nan=tl.PropagateNan.ALL)
        total *= total
    out.store([row, column], total.to(out.dtype))


@triton.jit
def _product_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    hidden: tl.tensor,
    out: tl.tensor,
    tiles: tl.int32,
    PROGRAMS: tl.constexpr,
    ACROSS: tl.constexpr,
    DEPTH: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    # A counter of its own for the epilogue lets the compiler overlap it with the next tile's loads.
    finished = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=True):
        total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        for block in range(tl.cdiv(DEPTH, BLOCK_DEPTH)):
            left = x.load([tile // ACROSS * BLOCK_ROWS, block * BLOCK_DEPTH])
            total = tl.dot(left, weight.load([tile % ACROSS * BLOCK_COLUMNS, block * BLOCK_DEPTH]).T, total)
        finished += PROGRAMS
        row, column = finished // ACROSS * BLOCK_ROWS, finished % ACROSS * BLOCK_COLUMNS
        if PARTS == 1:
            _finish(total, hidden, out, row, column, BACKWARD)
        else:
            first, second = total.reshape(BLOCK_ROWS, 2, BLOCK_COLUMNS // 2).permute(0, 2, 1).split()
            _finish(first, hidden, out, row, column, BACKWARD)
            _finish(second, hidden, out, row, column + BLOCK_COLUMNS // 2, BACKWARD)


def activated_product(x: Tensor, weight: Tensor, hidden: Tensor | None) -> Tensor:
    """relu(x @ weight.T)^2; or, given that as `hidden`, x @ weight.T times its slope."""
    out = x.new_empty(len(x), len(weight))
    depth, stages, parts = _FORWARD if hidden is None else _BACKWARD
    across = ceil_div(len(weight), _BLOCK_COLUMNS)
    programs = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
    out_block = [_BLOCK_ROWS, _BLOCK_COLUMNS // parts]
    with on_device_of(x, weight):
        _product_kernel[(programs,)](
            TensorDescriptor.from_tensor(x.contiguous(), [_BLOCK_ROWS, depth]),
            TensorDescriptor.from_tensor(weight.contiguous(), [_BLOCK_COLUMNS, depth]),
            TensorDescriptor.from_tensor(out if hidden is None else hidden, out_block),
            TensorDescriptor.from_tensor(out, out_block),
            ceil_div(len(x), _BLOCK_ROWS) * across,
            *(programs, across, x.shape[1], hidden is not None, _BLOCK_ROWS, _BLOCK_COLUMNS, depth, parts),
            num_warps=_WARPS,
            num_stages=stages,
        )
    return out


_product_op = torch.library.custom_op("mome::activated_product", activated_product, mutates_args=())
_product_op.register_fake(lambda x, weight, _: x.new_empty(x.shape[0], weight.shape[0]))


class _FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        hidden = _product_op(x, up, None)
        ctx.save_for_backward(x, up, down, hidden)
        return hidden @ down.T

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, up, down, hidden = ctx.saved_tensors
        grad = _product_op(out_grad, down.T, hidden)
        return grad @ up, grad.T @ x, out_grad.T @ hidden


def feed_forward(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """relu(x @ up.T)^2 @ down.T, for at least one token and widths that are multiples of 8."""
    return _FeedForward.apply(x.flatten(0, -2), up, down).view(x.shape)
