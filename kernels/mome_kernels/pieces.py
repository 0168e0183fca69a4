"""How the backward pass shares out the tokens, sorted by row, so that no two programs write one address.

A row's run of tokens is cut into full pieces of PIECE tokens and a shorter rest. A full piece holds exactly one sorted
position that is a multiple of PIECE, which gives it a number without any counting. A row with no full piece, as most
are, is finished by one program; the others leave fp32 partial sums that `join_pieces` adds in a fixed order.

Runs are numbered row + 1. Runs 0 and N + 1 collect the tokens whose row is out of range.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mome_kernels.launching import ceil_div

_FIND_BLOCK = 256
_JOIN_TILING = {"BLOCK_PIECES": 16, "BLOCK_COLUMNS": 256, "num_warps": 4}


@triton.jit
def _run_at(
    rows: tl.tensor, order: tl.tensor, position: tl.tensor, token_count: tl.int32, row_count: tl.int32
) -> tl.tensor:
    """The run of each sorted position, or -1 beyond either end."""
    token = tl.load(order + position, (position >= 0) & (position < token_count), other=-1)
    live = (token >= 0) & (token < token_count)
    row = tl.load(rows + token, live, other=0)
    return tl.where(live, tl.minimum(tl.maximum(row, -1), row_count).to(tl.int32) + 1, -1)


@triton.jit(do_not_specialize=["token_count", "row_count"], do_not_specialize_on_alignment=["rows", "order"])
def _find_runs_kernel(
    spans: tl.tensor,
    piece_runs: tl.tensor,
    rows: tl.tensor,
    order: tl.tensor,
    token_count: tl.int32,
    row_count: tl.int32,
    PIECE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    run = _run_at(rows, order, position, token_count, row_count)
    before = _run_at(rows, order, position - 1, token_count, row_count)
    after = _run_at(rows, order, position + 1, token_count, row_count)
    tl.store(spans + 2 * run, position, (run >= 0) & (run != before))
    tl.store(spans + 2 * run + 1, position + 1, (run >= 0) & (run != after))
    tl.store(piece_runs + position // PIECE, tl.maximum(run, 0), (position < token_count) & (position % PIECE == 0))


def find_runs(rows: Tensor, order: Tensor, row_count: int, piece: int) -> tuple[Tensor, Tensor]:
    """Each run's sorted positions as (start, end), [N + 2, 2], and the run at every multiple of `piece`."""
    tokens = len(rows)
    spans = rows.new_zeros((row_count + 2, 2), dtype=torch.int32)
    piece_runs = rows.new_empty(ceil_div(tokens, piece), dtype=torch.int32)
    grid = (ceil_div(tokens, _FIND_BLOCK),)
    _find_runs_kernel[grid](spans, piece_runs, rows, order, tokens, row_count, piece, _FIND_BLOCK)
    return spans, piece_runs


@triton.jit
def load_run(spans: tl.tensor, run: tl.tensor, PIECE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A run's start and end, the number of its first full piece, and how many full pieces it has."""
    start, end = tl.load(spans + 2 * run), tl.load(spans + 2 * run + 1)
    return start, end, tl.cdiv(start, PIECE), tl.maximum(end - start, 0) // PIECE


@triton.jit(do_not_specialize=["piece_count", "row_count"])
def _join_pieces_kernel(
    table_grad: tl.tensor,
    partials: tl.tensor,
    spans: tl.tensor,
    piece_runs: tl.tensor,
    piece_count: tl.int32,
    row_count: tl.int32,
    COLUMNS: tl.constexpr,
    PIECE: tl.constexpr,
    BLOCK_PIECES: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    run = tl.load(piece_runs + tl.program_id(0))
    _, _, first, full = load_run(spans, run, PIECE)
    nth = tl.program_id(0) - first
    if (nth >= 0) & (nth < full) & (run > 0) & (run <= row_count):
        # The programs of a row's pieces share its columns, so a hot row is joined by many of them.
        for block in range(nth, tl.cdiv(COLUMNS, BLOCK_COLUMNS), full):
            column = block * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
            rest = tl.load(partials + (piece_count + first).to(tl.int64) * COLUMNS + column, column < COLUMNS)
            sums = tl.zeros((BLOCK_PIECES, BLOCK_COLUMNS), tl.float32)
            for done in range(0, full, BLOCK_PIECES):
                piece = done + tl.arange(0, BLOCK_PIECES)[:, None]
                offsets = (first + piece).to(tl.int64) * COLUMNS + column[None, :]
                sums += tl.load(partials + offsets, (piece < full) & (column[None, :] < COLUMNS), other=0)
            tl.store(table_grad + (run - 1).to(tl.int64) * COLUMNS + column, rest + tl.sum(sums, 0), column < COLUMNS)


def join_pieces(table_grad: Tensor, partials: Tensor, spans: Tensor, piece_runs: Tensor, piece: int) -> None:
    """Write the rows that have full pieces. `partials` holds each piece's sum, then each rest at its first piece."""
    row_count, slots, width = table_grad.shape
    _join_pieces_kernel[(len(piece_runs),)](
        table_grad, partials, spans, piece_runs, len(piece_runs), row_count, slots * width, piece, **_JOIN_TILING
    )
