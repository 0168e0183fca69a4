"""AdamW in PyTorch: for dense weights, and for a table whose gradient covers only some rows."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

# A block's weights, moments and gradient stay in a CPU's cache together.
_BLOCK_ELEMENTS = 2**19
# Smaller moments are nothing beside eps. They become zero before they are denormal, which slows a CPU by a third.
_LEAST_MOMENT = 1e-32
# It takes more updates than this to decay from there into the denormals.
_FLUSH_EVERY = 16


def dense_update(
    weights: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    grads: list[Tensor],
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    step: int,
) -> None:
    """Take one fused step in place. `step` counts from 1."""
    done = torch.full((len(weights),), step - 1.0, dtype=torch.float32, device=weights[0].device).unbind()
    adamw(
        weights,
        grads,
        exp_avgs,
        exp_avg_sqs,
        [],
        list(done),
        fused=True,
        amsgrad=False,
        beta1=betas[0],
        beta2=betas[1],
        lr=lr,
        weight_decay=weight_decay,
        eps=eps,
        maximize=False,
    )


def apex_update(
    weights: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    grads: list[Tensor],
    *,
    step: int,
    **rule: Any,
) -> None:
    """Do what `dense_update` does with NVIDIA apex's FusedAdam, which works on our state."""
    from apex.optimizers import FusedAdam

    aliases = [weight.detach() for weight in weights]
    optimizer = FusedAdam(aliases, adam_w_mode=True, **rule)
    optimizer.param_groups[0]["step"] = step - 1
    for alias, exp_avg, exp_avg_sq, grad in zip(aliases, exp_avgs, exp_avg_sqs, grads, strict=True):
        alias.grad = grad
        optimizer.state[alias] = {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    optimizer.step()


def table_update(
    weight: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    grad: Tensor,
    rows: Tensor,
    *,
    step: int,
    grad_scale: float = 1.0,
    **rule: Any,
) -> None:
    """Update a table as `mome_kernels.table_update` does. Rows outside the sorted `rows` have a zero gradient."""
    block_rows = max(1, _BLOCK_ELEMENTS // math.prod(weight.shape[1:]))
    starts = range(0, len(weight), block_rows)
    bounds = torch.searchsorted(rows, rows.new_tensor([*starts, len(weight)])).tolist()
    scratch = torch.empty_like(weight[:block_rows])
    for start, low, high in zip(starts, bounds, bounds[1:], strict=False):
        block = slice(start, start + block_rows)
        dense = scratch[: len(weight[block])].zero_()
        dense.index_add_(0, rows[low:high] - start, grad[low:high], alpha=grad_scale)
        dense_update([weight[block]], [exp_avg[block]], [exp_avg_sq[block]], [dense], step=step, **rule)
        if step % _FLUSH_EVERY == 0:
            flush_moments(exp_avg[block], exp_avg_sq[block])


def flush_moments(*moments: Tensor) -> None:
    """Set to zero, in place, the values that have all but died away."""
    for moment in moments:
        torch.hardshrink(moment, _LEAST_MOMENT, out=moment)
