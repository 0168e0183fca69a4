"""The kernels build for A100, H100 and B200 without spills, and changing sizes do not build them again."""

import pytest
import torch

from ahead_of_time import SHARED_MEMORY_LIMIT, compile_launches
from mome_kernels import add_rows, gather_rows, table_update
from mome_kernels.read_backward import read_backward
from mome_kernels.read_forward import read_forward
from mome_kernels.rows import sum_segments
from mome_kernels.whole_rows import sum_rows

# (heads, slots, width, top_k): d12 with its four table widths, d24, Llama 125M and 350M, Qwen3.
PAPER_SHAPES = [
    *[(6, slots, 128, 2) for slots in (6, 12, 24, 48)],
    (12, 12, 128, 2),
    (3, 3, 64, 1),
    (3, 6, 64, 2),
    (5, 5, 64, 2),
    (5, 10, 64, 2),
    (8, 8, 128, 2),
]
# A router with its own rule takes another branch of both kernels: the usual shape, the widest, and the narrowest.
WEIGHTED_SHAPES = [(6, 6, 128, 2), (6, 48, 128, 2), (3, 3, 64, 1)]
# Engram's rows in small models, its demo and the released models, and a bigram row of d12.
ROW_WIDTHS = [16, 64, 160, 256, 768]


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_read(heads, slots, width, top_k, tokens=65_536, row_count=10_000, weighted=False):
    """As in training: values and gates are columns of one wide product."""
    product = meta(tokens, 4096)
    values, gates = product[:, : heads * width].view(tokens, heads, width), product[:, -heads:]
    inputs = (meta(tokens, heads, slots), gates, meta(row_count, slots, width), meta(tokens, dtype=torch.int32), top_k)
    read_forward(values, *inputs, weighted=weighted)
    order = meta(tokens, dtype=torch.int32)
    read_backward(meta(tokens, heads, width), *inputs, order, weighted=weighted, needs_table_grad=True)


def launch_whole_rows(width, reads=2**20, row_count=600_000):
    rows = meta(reads, dtype=torch.int32)
    gather_rows(meta(row_count, width), rows, meta(reads, width))
    sum_rows(meta(reads, width), rows, rows, row_count)


def launch_segments(width, tables=6, asked=30_000, touched=500):
    order, starts = meta(asked, dtype=torch.int32), meta(touched + 1, dtype=torch.int32)
    sum_segments(meta(asked, tables, width), order, starts, meta(tables, touched, width, dtype=torch.float32))


def launch_table_kernels(row_count=32_768, touched=10_000, step=1):
    table, grad = (meta(count, 6, 128, dtype=torch.float32) for count in (row_count, touched))
    rows, compact = meta(touched, dtype=torch.int32), meta(touched, 6, 128)
    table_update(table, table, table, grad, rows, lr=step - 1, betas=(0.8, 0.995), eps=1e-10, weight_decay=0, step=step)
    gather_rows(table, rows, meta(touched, 6, 6, 128)[:, 1])
    add_rows(table, rows, compact)


def paper_launches():
    for shape in PAPER_SHAPES:
        launch_read(*shape)
    for shape in WEIGHTED_SHAPES:
        launch_read(*shape, weighted=True)
    for width in ROW_WIDTHS:
        launch_whole_rows(width)
        launch_segments(width)
    launch_table_kernels()


def launches_of_many_sizes():
    for size in (1, 16, 17, 4096):
        launch_read(*PAPER_SHAPES[0], tokens=size + 1, row_count=size)
        launch_table_kernels(size, size, size)
        launch_whole_rows(64, reads=size + 1, row_count=size)
        launch_segments(64, asked=size, touched=size)


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY_LIMIT)
def test_no_spills_at_the_papers_shapes(capability):
    kernels = compile_launches(paper_launches, capability)
    assert sum(kernel.name == "_read_backward_kernel" for kernel in kernels) == len(PAPER_SHAPES + WEIGHTED_SHAPES)
    assert sum(kernel.name == "_sum_rows_kernel" for kernel in kernels) == len(ROW_WIDTHS)
    assert sum(kernel.name == "_sum_segments_kernel" for kernel in kernels) == len(ROW_WIDTHS)
    assert [kernel for kernel in kernels if kernel.spill_bytes] == []
    assert max(kernel.shared_bytes for kernel in kernels) <= SHARED_MEMORY_LIMIT[capability]
    # Rows of values and tables must travel 16 bytes at a time, or the bandwidth is out of reach.
    moving_rows = ("_read_forward_kernel", "_read_backward_kernel", "_table_update_kernel", "_move_rows_kernel")
    moving_rows += ("_sum_rows_kernel", "_sum_segments_kernel")
    assert [kernel for kernel in kernels if kernel.name in moving_rows and max(kernel.load_bits) < 128] == []


@pytest.mark.slow
def test_sizes_and_rates_cause_no_recompilation():
    assert [kernel.name for kernel in compile_launches(launches_of_many_sizes, 90)] == [
        "_read_forward_kernel",
        "_find_runs_kernel",
        "_read_backward_kernel",
        "_join_pieces_kernel",
        "_invert_rows_kernel",
        "_table_update_kernel",
        "_move_rows_kernel",
        "_move_rows_kernel",
        "_move_rows_kernel",
        "_find_runs_kernel",
        "_sum_rows_kernel",
        "_join_pieces_kernel",
        "_sum_segments_kernel",
    ]
