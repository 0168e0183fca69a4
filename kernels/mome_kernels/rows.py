"""Copy, add and sum whole rows of a table by index."""

import math

import triton
import triton.language as tl
from torch import Tensor

from mome_kernels.launching import (
    FLOAT_TYPES,
    INDEX_TYPES,
    ceil_div,
    on_device_of,
    padded,
    require_contiguous,
    require_contiguous_rows,
    require_dtype,
    require_shape,
)

# Launch options that keep tl.device_assert in a kernel, without Triton's overflow checks.
WITH_ASSERTS = {"debug": True, "sanitize_overflow": False}
_TILE = 2048
# A program takes as long as the longest segment in its tile, so tiles are small.
_SEGMENT_TILE, _SEGMENT_WARPS = 512, 1


def check_rows(table: Tensor, rows: Tensor, **compact: Tensor) -> None:
    """Check that each tensor in `compact` is contiguous and holds one row of `table` for each of `rows`."""
    if table.ndim == 0 or rows.ndim != 1:
        raise ValueError(f"expected a table [N, ...] and rows [R], got {list(table.shape)} and {list(rows.shape)}")
    require_dtype(INDEX_TYPES, rows=rows)
    require_shape((len(rows), *table.shape[1:]), **compact)
    require_contiguous(rows=rows, **compact)
    # On a GPU the kernels assert this, which spares a host sync; the interpreter drops their assertions.
    if rows.is_cpu and ((rows < 0) | (rows >= len(table))).any():
        raise IndexError(f"a row is out of range for a table of {len(table)} rows")


def check_gather(source: Tensor, rows: Tensor, out: Tensor) -> None:
    """Check that `out` holds one row of `source` for each of `rows`. Both may have gaps between their rows."""
    check_rows(source, rows)
    require_shape((len(rows), *source.shape[1:]), out=out)
    require_contiguous_rows(source=source, out=out)
    require_dtype(FLOAT_TYPES, source=source, out=out)


def row_tiling(table: Tensor, row_count: int, tile: int = _TILE) -> tuple[tuple[int], dict[str, int]]:
    """The grid and the constants with which `row_tile` covers `row_count` rows as wide as those of `table`."""
    columns = math.prod(table.shape[1:])
    # The largest power of two that divides the row wastes no lane; odd rows are padded instead.
    block_columns = min(tile, max(columns & -columns, min(128, padded(columns))))
    block_rows = tile // block_columns
    grid = (ceil_div(row_count, block_rows) * ceil_div(columns, block_columns),)
    return grid, {"COLUMNS": columns, "BLOCK_ROWS": block_rows, "BLOCK_COLUMNS": block_columns}


@triton.jit
def row_tile(
    COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows [BLOCK_ROWS, 1], in 64 bits, and columns [1, BLOCK_COLUMNS]."""
    across = tl.cdiv(COLUMNS, BLOCK_COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.program_id(0) % across * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    return row[:, None], column[None, :]


@triton.jit
def load_rows(rows: tl.tensor, index: tl.tensor, count: tl.int32, row_count: tl.int32) -> tuple[tl.tensor, tl.tensor]:
    """rows[index] in 64 bits, and where that may be used. A row out of range stops the kernel, as in PyTorch."""
    row = tl.load(rows + index, index < count, other=0).to(tl.int64)
    known = (row >= 0) & (row < row_count)
    tl.device_assert(known | (index >= count), "a row is out of range for the table")
    return row, known & (index < count)


@triton.jit(do_not_specialize=["count", "row_count"], do_not_specialize_on_alignment=["rows"])
def _move_rows_kernel(
    table: tl.tensor,
    rows: tl.tensor,
    compact: tl.tensor,
    count: tl.int32,
    row_count: tl.int32,
    ADD: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    COMPACT_STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    index, column = row_tile(COLUMNS, BLOCK_ROWS, BLOCK_COLUMNS)
    row, live = load_rows(rows, index, count, row_count)
    inside = live & (column < COLUMNS)
    in_table, in_compact = table + row * TABLE_STRIDE + column, compact + index * COMPACT_STRIDE + column
    if ADD:
        tl.store(
            in_table, tl.load(in_table, inside).to(tl.float32) + tl.load(in_compact, inside).to(tl.float32), inside
        )
    else:
        tl.store(in_compact, tl.load(in_table, inside), inside)


def _move_rows(table: Tensor, rows: Tensor, compact: Tensor, add: bool) -> None:
    grid, tiling = row_tiling(table, len(rows))
    strides = table.stride(0), compact.stride(0)
    with on_device_of(table, rows, compact):
        _move_rows_kernel[grid](table, rows, compact, len(rows), len(table), add, *strides, **tiling, **WITH_ASSERTS)


def gather_rows(source: Tensor, rows: Tensor, out: Tensor) -> None:
    """out[i] = source[rows[i]], in the dtype of `out`. Rows of source [N, ...] and out [R, ...] are contiguous."""
    check_gather(source, rows, out)
    _move_rows(source, rows, out, add=False)


def add_rows(target: Tensor, rows: Tensor, source: Tensor) -> None:
    """target[rows[i]] += source[i], for distinct rows. target [N, ...] and source [R, ...] are contiguous."""
    check_rows(target, rows, source=source)
    require_contiguous(target=target)
    require_dtype(FLOAT_TYPES, target=target, source=source)
    _move_rows(target, rows, source, add=True)


@triton.jit(do_not_specialize=["count", "source_count"], do_not_specialize_on_alignment=["order", "starts"])
def _sum_segments_kernel(
    source: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    source_count: tl.int32,
    TABLES: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    segment, column = row_tile(COLUMNS, BLOCK_ROWS, BLOCK_COLUMNS)
    table = tl.program_id(1).to(tl.int64)
    start = tl.load(starts + segment, segment < count, other=0)
    stop = tl.load(starts + segment + 1, segment < count, other=0)
    tl.device_assert((start >= 0) & (stop <= source_count), "a segment is out of range for the order")

    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for done in range(tl.max(stop - start)):
        row, live = load_rows(order, start + done, stop, source_count)
        term = tl.load(source + (row * TABLES + table) * COLUMNS + column, live & (column < COLUMNS), other=0)
        total += term.to(tl.float32)
    tl.store(out + (table * count + segment) * COLUMNS + column, total, (segment < count) & (column < COLUMNS))


def sum_segments(source: Tensor, order: Tensor, starts: Tensor, out: Tensor) -> None:
    """out[t, i] = the sum of source[order[starts[i] : starts[i + 1]], t], added in that order in fp32.

    source is [R, tables, ...], order [R], starts [N + 1] and out [tables, N, ...]. All are contiguous.
    """
    if source.ndim < 2 or starts.ndim != 1:
        raise ValueError(
            f"expected source [R, tables, ...] and starts [N + 1], got {list(source.shape)} and {list(starts.shape)}"
        )
    tables, count = source.shape[1], len(starts) - 1
    check_rows(source, order, source=source)
    require_shape((tables, count, *source.shape[2:]), out=out)
    require_contiguous(starts=starts, out=out)
    require_dtype(FLOAT_TYPES, source=source, out=out)
    require_dtype(INDEX_TYPES, starts=starts)
    if starts.is_cpu and ((starts < 0) | (starts > len(order))).any():
        raise IndexError(f"a segment is out of range for an order of {len(order)} rows")
    (tiles,), tiling = row_tiling(out[0], count, _SEGMENT_TILE)
    with on_device_of(source, order, starts, out):
        _sum_segments_kernel[tiles, tables](
            source, order, starts, out, count, len(source), tables, **tiling, **WITH_ASSERTS, num_warps=_SEGMENT_WARPS
        )
