"""Table updates that touch only the rows read, and the read of rows that have missed some updates.

`updated` [N] holds the update through which each row is current. `history` has a line for each update so far and one
for the start, in float64: the logarithms of three decays, the sizes and then the offsets of the terms by which an idle
weight has coasted since, and one more number. `megatron_mome.optim.history` writes it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mome_kernels.launching import ceil_div, on_device_of, require_contiguous, require_dtype, require_shape
from mome_kernels.rows import WITH_ASSERTS, check_gather, check_rows, load_rows, row_tile, row_tiling
from mome_kernels.update import UPDATE_TILE, adamw_scalars, adamw_step, check_state, flushed

_DECAYS = tl.constexpr(3)
_SIZES = {"do_not_specialize": ["count", "row_count", "now"], "do_not_specialize_on_alignment": ["rows"]}


@triton.jit
def _kept(history: tl.tensor, since: tl.tensor, now: tl.int32, DECAY: tl.constexpr, LINE: tl.constexpr) -> tl.tensor:
    """The factor by which a weight (0) or a moment (1, 2) has shrunk from update `since` to update `now`."""
    logarithm = tl.load(history + now * LINE + DECAY) - tl.load(history + since * LINE + DECAY)
    return tl.exp(logarithm.to(tl.float32))


@triton.jit
def _coasted(
    weight: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    history: tl.tensor,
    since: tl.tensor,
    now: tl.int32,
    LINE: tl.constexpr,
) -> tl.tensor:
    """The weight after the idle updates from `since` to `now`."""
    terms: tl.constexpr = (LINE - _DECAYS - 1) // 2
    sizes = history + since * LINE + _DECAYS
    root = tl.sqrt(exp_avg_sq)
    distance = tl.zeros_like(root)
    for term in tl.static_range(terms):
        distance += tl.load(sizes + term).to(tl.float32) / (root + tl.load(sizes + terms + term).to(tl.float32))
    return (weight - exp_avg * distance) * _kept(history, since, now, 0, LINE)


@triton.jit(**_SIZES)
def _gather_current_kernel(
    weights: tl.tensor,
    exp_avgs: tl.tensor,
    exp_avg_sqs: tl.tensor,
    updated: tl.tensor,
    history: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    row_count: tl.int32,
    now: tl.int32,
    LINE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    index, column = row_tile(COLUMNS, BLOCK_ROWS, BLOCK_COLUMNS)
    row, live = load_rows(rows, index, count, row_count)
    inside, offsets = live & (column < COLUMNS), row * COLUMNS + column
    since = tl.load(updated + row, live, other=0)

    # A current row has not coasted, and one that was never updated has no momentum.
    coasts = inside & (since > 0) & (since < now)
    weight = tl.load(weights + offsets, inside)
    exp_avg = tl.load(exp_avgs + offsets, coasts, other=0)
    exp_avg_sq = tl.load(exp_avg_sqs + offsets, coasts, other=0)
    current = _coasted(weight, exp_avg, exp_avg_sq, history, since, now, LINE)
    tl.store(out + index * OUT_STRIDE + column, current, inside)


@triton.jit(**_SIZES)
def _adamw_rows_kernel(
    weights: tl.tensor,
    exp_avgs: tl.tensor,
    exp_avg_sqs: tl.tensor,
    updated: tl.tensor,
    history: tl.tensor,
    rows: tl.tensor,
    grads: tl.tensor,
    count: tl.int32,
    row_count: tl.int32,
    now: tl.int32,
    scalars: tl.tuple,
    LINE: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    index, column = row_tile(COLUMNS, BLOCK_ROWS, BLOCK_COLUMNS)
    row, live = load_rows(rows, index, count, row_count)
    inside, offsets = live & (column < COLUMNS), row * COLUMNS + column
    since = tl.load(updated + row, live, other=0)
    weight = tl.load(weights + offsets, inside)
    exp_avg = tl.load(exp_avgs + offsets, inside)
    exp_avg_sq = tl.load(exp_avg_sqs + offsets, inside)
    grad = tl.load(grads + index * COLUMNS + column, inside)

    weight = _coasted(weight, exp_avg, exp_avg_sq, history, since, now, LINE)
    exp_avg *= _kept(history, since, now, 1, LINE)
    exp_avg_sq *= _kept(history, since, now, 2, LINE)
    weight, exp_avg, exp_avg_sq = adamw_step(weight, exp_avg, exp_avg_sq, grad, scalars)
    tl.store(weights + offsets, weight, inside)
    tl.store(exp_avgs + offsets, exp_avg, inside)
    tl.store(exp_avg_sqs + offsets, exp_avg_sq, inside)


@triton.jit(**_SIZES)
def _rowwise_rows_kernel(
    weights: tl.tensor,
    mean_squares: tl.tensor,
    updated: tl.tensor,
    history: tl.tensor,
    rows: tl.tensor,
    grads: tl.tensor,
    count: tl.int32,
    row_count: tl.int32,
    now: tl.int32,
    scalars: tl.tuple,
    shrink: tl.float32,
    LINE: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    grad_scale, _, _, beta2, rate2, step_size, root_correction, eps = scalars
    index = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    row, live = load_rows(rows, index, count, row_count)

    # A program has whole rows. It goes over their gradients twice, and finds them in the cache the second time.
    squares = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for start in range(0, COLUMNS, BLOCK_COLUMNS):
        column = start + tl.arange(0, BLOCK_COLUMNS)[None, :]
        grad = tl.load(grads + index * COLUMNS + column, live & (column < COLUMNS), other=0) * grad_scale
        squares += grad * grad
    since = tl.load(updated + row, live, other=0)
    earlier = tl.load(mean_squares + row, live, other=0) * _kept(history, since, now, 2, LINE)
    mean_square = flushed(beta2 * earlier + rate2 * tl.sum(squares, 1, keep_dims=True) / COLUMNS)
    rate = step_size * grad_scale / (tl.sqrt(mean_square) * root_correction + eps)

    for start in range(0, COLUMNS, BLOCK_COLUMNS):
        column = start + tl.arange(0, BLOCK_COLUMNS)[None, :]
        inside = live & (column < COLUMNS)
        weight = tl.load(weights + row * COLUMNS + column, inside)
        change = rate * tl.load(grads + index * COLUMNS + column, inside)
        change += tl.where(change * weight > 0, shrink * weight, 0.0)
        tl.store(weights + row * COLUMNS + column, weight - change, inside)

    tl.debug_barrier()  # Each warp that shares a row has read these two by now.
    tl.store(mean_squares + row, mean_square, live)
    tl.store(updated + row, now + 1, live)


def gather_current(
    weight: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, updated: Tensor, history: Tensor, rows: Tensor, out: Tensor
) -> None:
    """Set out[i] to row rows[i] as it would be after the updates that it has missed. No state changes."""
    check_state(weight=weight, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq)
    check_gather(weight, rows, out)
    tensors = weight, exp_avg, exp_avg_sq, updated, history, rows, out
    sizes = _checked_sizes(weight, updated, history, rows)
    grid, tiling = row_tiling(weight, len(rows), UPDATE_TILE)
    with on_device_of(*tensors):
        _gather_current_kernel[grid](*tensors, *sizes, history.shape[1], out.stride(0), **tiling, **WITH_ASSERTS)


def adamw_rows(
    weight: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    updated: Tensor,
    history: Tensor,
    grad: Tensor,
    rows: Tensor,
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    grad_scale: float = 1.0,
) -> None:
    """Catch up the distinct `rows`, and take the next AdamW step on them with grad_scale * grad."""
    check_state(weight=weight, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq)
    check_rows(weight, rows, grad=grad)
    require_dtype((torch.float32,), grad=grad)
    tensors = weight, exp_avg, exp_avg_sq, updated, history, rows, grad
    sizes = _checked_sizes(weight, updated, history, rows)
    scalars = adamw_scalars(lr, betas, eps, weight_decay, len(history), grad_scale)
    grid, tiling = row_tiling(weight, len(rows), UPDATE_TILE)
    with on_device_of(*tensors):
        _adamw_rows_kernel[grid](*tensors, *sizes, scalars, history.shape[1], **tiling, **WITH_ASSERTS)
    # Several programs may share a row, so none of them could safely write this.
    updated.index_fill_(0, rows.long(), len(history))


def rowwise_rows(
    weight: Tensor,
    mean_square: Tensor,
    updated: Tensor,
    history: Tensor,
    grad: Tensor,
    rows: Tensor,
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    grad_scale: float = 1.0,
) -> None:
    """Take the next row-wise step on the distinct `rows`. `mean_square` [N] is each row's one second moment."""
    check_state(weight=weight)
    check_rows(weight, rows, grad=grad)
    require_shape((len(weight),), mean_square=mean_square)
    require_contiguous(mean_square=mean_square)
    require_dtype((torch.float32,), grad=grad, mean_square=mean_square)
    tensors = weight, mean_square, updated, history, rows, grad
    sizes = _checked_sizes(weight, updated, history, rows)
    scalars = adamw_scalars(lr, (0, betas[1]), eps, weight_decay, len(history), grad_scale)
    _, tiling = row_tiling(weight, len(rows), UPDATE_TILE)
    grid = (ceil_div(len(rows), tiling["BLOCK_ROWS"]),)
    with on_device_of(*tensors):
        shrink = float(lr * weight_decay)
        _rowwise_rows_kernel[grid](*tensors, *sizes, scalars, shrink, history.shape[1], **tiling, **WITH_ASSERTS)


def _checked_sizes(weight: Tensor, updated: Tensor, history: Tensor, rows: Tensor) -> tuple[int, int, int]:
    """Return the counts of the rows in the call, of the rows in the table, and of the updates so far."""
    require_shape((len(weight),), updated=updated)
    require_dtype((torch.int32,), updated=updated)
    require_dtype((torch.float64,), history=history)
    require_contiguous(updated=updated, history=history)
    return len(rows), len(weight), len(history) - 1
