"""Cross-entropy on plain or softly capped logits, with its gradient written over them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mome_kernels.launching import FLOAT_TYPES, on_device_of, padded, require_contiguous, require_dtype, require_shape

_LOG2_E = tl.constexpr(1.4426950408889634)
_BLOCK, _WARPS = 2048, 4


@triton.jit
def _capped(logits: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """CAP * tanh(logits / CAP), in two special-function instructions. A CAP of 0 leaves them as they are."""
    wide = logits.to(tl.float32)
    if CAP > 0:
        wide = (2 * CAP) / (1 + tl.exp2(wide * (-2 * _LOG2_E / CAP))) - CAP
    return wide


@triton.jit
def _cross_entropy_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    VOCAB: tl.constexpr,
    COLUMNS: tl.constexpr,
    CAP: tl.constexpr,
    WITH_GRAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * COLUMNS
    target = tl.load(targets + token).to(tl.int32)
    scored = target >= 0
    # A target past the vocabulary gives NaN.
    chosen = _capped(tl.load(row + target, scored & (target < VOCAB), other=float("nan")), CAP)

    # A cap bounds the exponent. Without one, each lane subtracts the largest logit that it has seen.
    sums = tl.zeros([BLOCK], tl.float32)
    peaks = tl.full([BLOCK], 0 if CAP > 0 else -1e30, tl.float32)
    for start in range(0, VOCAB, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = _capped(tl.load(row + column, column < COLUMNS, other=0), CAP)
        if CAP == 0:
            higher = tl.where(column < VOCAB, tl.maximum(peaks, values), peaks)
            sums *= tl.exp2((peaks - higher) * _LOG2_E)
            peaks = higher
            values = tl.minimum(values - peaks, 0)
        sums += tl.where(column < VOCAB, tl.exp2(values * _LOG2_E), 0)
    peak = 0.0
    if CAP == 0:
        peak = tl.max(peaks)
        sums *= tl.exp2((peaks - peak) * _LOG2_E)
    total = tl.sum(sums)
    tl.store(losses + token, tl.where(scored, tl.log(total) + (peak - chosen), 0))

    if WITH_GRAD:
        tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
        scale = tl.where(scored, 1 / total, 0)
        for start in range(0, COLUMNS, BLOCK):
            column = start + tl.arange(0, BLOCK)
            values = _capped(tl.load(row + column, column < COLUMNS, other=0, eviction_policy="evict_first"), CAP)
            error = tl.exp2((values - peak) * _LOG2_E) * scale - tl.where(column == target, 1.0, 0.0)
            if CAP > 0:
                error *= 1 - values * values * (1 / (CAP * CAP))
            tl.store(row + column, tl.where(column < VOCAB, error, 0), column < COLUMNS)


def capped_cross_entropy(logits: Tensor, targets: Tensor, vocab_size: int, cap: float, with_grad: bool) -> Tensor:
    """Each token's loss in fp32 on cap * tanh(logits / cap), or on the logits if cap is 0. A negative target has none.

    Columns of logits [tokens, columns] from `vocab_size` on are padding. If `with_grad`, the gradient of the summed
    loss replaces the logits.
    """
    tokens, columns = logits.shape
    require_dtype(FLOAT_TYPES, logits=logits)
    require_shape((tokens,), targets=targets)
    require_contiguous(logits=logits, targets=targets)
    if not 0 < vocab_size <= columns:
        raise ValueError(f"vocab_size must be from 1 to the logits' {columns} columns, got {vocab_size}")
    losses = logits.new_empty(tokens, dtype=torch.float32)
    with on_device_of(logits, targets):
        _cross_entropy_kernel[(tokens,)](
            logits, targets, losses, vocab_size, columns, cap, with_grad, min(_BLOCK, padded(columns)), num_warps=_WARPS
        )
    return losses
