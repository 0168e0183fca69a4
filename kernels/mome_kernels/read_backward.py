"""The routed read's backward pass: every gradient from one pass over the tokens, sorted by row.

All tokens of a program read the same row, so both heavy steps are small matrix products on the tensor cores:
dy times the row gives what the logits need, and dy transposed times the slot weights gives the row's gradient.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from mome_kernels.launching import INTERPRETED, on_device_of, padded
from mome_kernels.pieces import find_runs, join_pieces, load_run
from mome_kernels.routing import (
    INF,
    NORM_EPS,
    load_gate,
    load_logits,
    logit_alignment,
    pair_offsets,
    ranking_keys,
    take_best,
)

_WIDEN_PRODUCTS = tl.constexpr(INTERPRETED)  # the interpreter cannot multiply bf16 matrices


@triton.jit
def _product(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    if _WIDEN_PRODUCTS:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="tf32x3")


@triton.jit
def _route_backward(
    logit: tl.tensor, dots: tl.tensor, SLOTS: tl.constexpr, TOP_K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Given dy . slot for all slots: their weights, dy . mix, and its gradient with respect to the logits."""
    key = ranking_keys(logit, SLOTS)
    total = tl.zeros((logit.shape[0],), tl.float32)
    for _ in tl.static_range(TOP_K):
        _slot, best, key = take_best(key)
        total += tl.sigmoid(best)
    picked = (key == -INF) & (tl.arange(0, logit.shape[1])[None, :] < SLOTS)
    if TOP_K == 1:
        score = tl.exp(logit - best[:, None])
        total = tl.sum(score, 1)
    else:
        score = tl.sigmoid(logit)
    share = score * (1 / (total + NORM_EPS))[:, None]
    weight = tl.where(picked, share, 0)
    terms = tl.where(picked, share * dots, 0)
    mixed = tl.sum(terms, 1)
    if TOP_K == 1:
        return weight, mixed, terms - share * mixed[:, None]
    else:  # noqa: RET505 (Triton compiles what follows a return)
        return weight, mixed, tl.where(picked, (terms - share * mixed[:, None]) * (1 - score), 0)


@triton.jit(
    do_not_specialize=["token_count", "piece_count", "row_count"], do_not_specialize_on_alignment=["order", "gates"]
)
def _read_backward_kernel(
    logit_grad: tl.tensor,
    gate_grad: tl.tensor,
    table_grad: tl.tensor,
    partials: tl.tensor,
    out_grad: tl.tensor,
    logits: tl.tensor,
    gates: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    spans: tl.tensor,
    piece_runs: tl.tensor,
    out_strides: tl.tuple,
    logit_strides: tl.tuple,
    gate_strides: tl.tuple,
    table_strides: tl.tuple,
    token_count: tl.int32,
    piece_count: tl.int32,
    row_count: tl.int32,
    HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    LOGIT_ALIGNMENT: tl.constexpr,
    TABLE_GRAD: tl.constexpr,
    PIECE: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    # Full pieces are the longest jobs, so they start first; then comes one program for the rest of each run.
    program = tl.program_id(0)
    is_piece = program < piece_count
    run = program - piece_count
    if is_piece:
        run = tl.load(piece_runs + program)
    known = (run > 0) & (run <= row_count)
    row = (run - 1).to(tl.int64)
    start, end, first, full = load_run(spans, run, PIECE)
    nth = tl.where(is_piece, program - first, full)
    if is_piece & ((nth < 0) | (nth >= full)):
        return
    start += nth * PIECE
    pair_count = tl.minimum(end - start, PIECE) * HEADS

    slot = tl.arange(0, BLOCK_SLOTS)
    channel = tl.arange(0, BLOCK_WIDTH).to(tl.int64)
    in_row = (channel[:, None] < WIDTH) & (slot[None, :] < tl.where(known, SLOTS, 0))
    offsets = pair_offsets(row, slot, table_strides)[None, :] + channel[:, None] * table_strides[2]
    is_read = tl.full((1, 1), pair_count, tl.int32) > 0
    vectors = tl.load(table + offsets, in_row & is_read, other=0).to(out_grad.dtype.element_ty)
    row_grad = tl.zeros((BLOCK_WIDTH, BLOCK_SLOTS), tl.float32)

    for done in range(0, pair_count, BLOCK_PAIRS):
        nth_pair = done + tl.arange(0, BLOCK_PAIRS)
        head = nth_pair % HEADS
        token = tl.load(order + start + nth_pair // HEADS, nth_pair < pair_count, other=-1).to(tl.int32)
        live = token.to(tl.uint32) < token_count.to(tl.uint32)
        dy_offsets = pair_offsets(token, head, out_strides)[:, None] + channel[None, :] * out_strides[2]
        dy = tl.load(out_grad + dy_offsets, live[:, None] & (channel[None, :] < WIDTH), other=0)
        gate = tl.where(known, load_gate(gates, gate_strides, token, head, live), float("nan"))
        logit = load_logits(logits, logit_strides, token, head, live, SLOTS, BLOCK_SLOTS, LOGIT_ALIGNMENT)

        dots = _product(dy, vectors, tl.zeros((BLOCK_PAIRS, BLOCK_SLOTS), tl.float32))
        weight, mixed, mixed_grad = _route_backward(logit, dots, SLOTS, TOP_K)
        pair = (token * HEADS + head).to(tl.int64)
        tl.store(gate_grad + pair, mixed * gate * (1 - gate / 2), live)
        in_logits = live[:, None] & (slot[None, :] < SLOTS)
        tl.store(logit_grad + pair[:, None] * SLOTS + slot[None, :], gate[:, None] * mixed_grad, in_logits)
        if TABLE_GRAD:
            row_grad = _product(tl.trans(dy), (gate[:, None] * weight).to(dy.dtype), row_grad)

    if TABLE_GRAD:
        within = slot[None, :] * WIDTH + channel[:, None]
        if full == 0:
            tl.store(table_grad + row * (SLOTS * WIDTH) + within, row_grad, in_row)
        else:
            partial = tl.where(is_piece, program, piece_count + first).to(tl.int64)
            tl.store(partials + partial * (SLOTS * WIDTH) + within, row_grad, in_row)


@functools.cache
def _tiling(heads: int, slots: int, width: int, element_size: int) -> dict[str, int]:
    block_slots, block_width = max(8, padded(slots)), max(16, padded(width))
    return {
        "PIECE": 32,
        "BLOCK_PAIRS": 16,
        "BLOCK_SLOTS": block_slots,
        "BLOCK_WIDTH": block_width,
        "num_warps": max(1, min(8, block_slots * block_width * element_size // 4096)),
        "num_stages": 1,
    }


def read_backward(
    out_grad: Tensor,
    router_logits: Tensor,
    gate_logits: Tensor,
    table: Tensor,
    rows: Tensor,
    top_k: int,
    order: Tensor | None,
    needs_table_grad: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of the router logits, the gate logits and the table; the last has no rows unless it is needed."""
    tokens, heads, width = out_grad.shape
    row_count, slots, _ = table.shape
    tiling = _tiling(heads, slots, width, out_grad.element_size())
    logit_grad, gate_grad, table_grad = empty_gradients(router_logits, gate_logits, table, needs_table_grad)
    order = _sort_by_row(rows, row_count) if order is None else order.contiguous()
    with on_device_of(out_grad, router_logits, gate_logits, table, rows, order):
        spans, piece_runs = find_runs(rows.contiguous(), order, row_count, tiling["PIECE"])
        pieces = len(piece_runs)
        partials = table.new_empty((2 * pieces if needs_table_grad else 0, slots, width), dtype=torch.float32)
        _read_backward_kernel[(pieces + len(spans),)](
            logit_grad,
            gate_grad,
            table_grad,
            partials,
            out_grad,
            router_logits,
            gate_logits,
            table,
            order,
            spans,
            piece_runs,
            out_grad.stride(),
            router_logits.stride(),
            gate_logits.stride(),
            table.stride(),
            tokens,
            pieces,
            row_count,
            heads,
            slots,
            width,
            top_k,
            logit_alignment(router_logits),
            needs_table_grad,
            **tiling,
        )
        if needs_table_grad:
            join_pieces(table_grad, partials, spans, piece_runs, tiling["PIECE"])
    return logit_grad, gate_grad, table_grad


def empty_gradients(
    router_logits: Tensor, gate_logits: Tensor, table: Tensor, needs_table_grad: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        router_logits.new_empty(router_logits.shape),
        gate_logits.new_empty(gate_logits.shape),
        table.new_empty(table.shape if needs_table_grad else (0, *table.shape[1:])),
    )


def _sort_by_row(rows: Tensor, row_count: int) -> Tensor:
    # A radix sort takes a pass for each byte of the key, and a stray row must not wrap into range.
    keys = rows if rows.dtype == torch.int32 else rows.clamp(-1, row_count).int()
    return keys.argsort(stable=True)
