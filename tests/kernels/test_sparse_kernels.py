"""The kernels that update only the rows read, against the optimizers' dense definitions."""

from dataclasses import replace

import pytest
import torch

from ahead_of_time import SHARED_MEMORY_LIMIT, compile_launches
from kernel_cases import DEVICE, quiet_numpy, untouched
from megatron_mome.backend import triton_kernels
from megatron_mome.optim.history import COLUMNS, History
from mome_kernels.sparse import adamw_rows, gather_current, rowwise_rows
from runs import CPU
from table_rules import RATES, worst_error

pytestmark = quiet_numpy
# Row 12 coasts from the first step on, and rows 1 and 2 are never read.
READS = [[0, 4, 12], [4], [], [0, 3, 4, 5, 11], [3], [0, 5, 12]]


@pytest.fixture
def backend():
    return replace(CPU, device=torch.device(DEVICE), kernels=triton_kernels(torch.device(DEVICE)))


@pytest.mark.parametrize("kind", ["adamw", "rowwise"])
@pytest.mark.parametrize("shape", [(13, 1, 32), (13, 5, 23), (13, 12, 128)], ids=str)
def test_a_kernel_equals_the_dense_definition(backend, kind, shape):
    assert worst_error(kind, backend, shape, READS, lambda step: RATES._replace(lr=0.2 / (1 + step))) < 3e-6


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["adamw", "rowwise"])
def test_a_long_run_equals_the_dense_definition(backend, kind):
    generator = torch.Generator().manual_seed(0)
    reads = [(3000 * torch.rand(60, generator=generator) ** 6).long().unique() for _ in range(500)]
    assert worst_error(kind, backend, (3000, 1, 64), reads, whole_at=(3, 200)) < 1e-5


def test_current_rows_are_gathered_beside_those_of_another_table():
    weight, rows = torch.randn(9, 5, 23, device=DEVICE), torch.tensor([8, 0, 3], device=DEVICE)
    moment, updated = torch.zeros_like(weight), torch.zeros(9, dtype=torch.int32, device=DEVICE)
    out = torch.full((3, 2, 5, 23), torch.nan, device=DEVICE)
    gather_current(weight, moment, moment, updated, History().lines.to(DEVICE), rows, out[:, 1])
    assert torch.equal(out[:, 1], weight[rows]) and out[:, 0].isnan().all()


def test_rows_past_2_to_the_31_elements_are_updated():
    if DEVICE == "cuda" and torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of GPU memory")
    weight = untouched(2**21 + 2, 1024, dtype=torch.float32)
    mean_square = torch.zeros(len(weight), device=DEVICE)
    rows, grad = torch.tensor([len(weight) - 1], dtype=torch.int32, device=DEVICE), torch.ones(1, 1024, device=DEVICE)
    weight[-1] = 0
    rowwise_rows(weight, mean_square, mean_square.int(), History().lines.to(DEVICE), grad, rows, **RATES._asdict())
    assert weight[-1].tolist() == pytest.approx([-0.2] * 1024)


def launch(columns, count=10_000, updates=200):
    def meta(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    table, grad, rows = meta(2 * count, columns), meta(count, columns), meta(count, dtype=torch.int64)
    progress = meta(2 * count, dtype=torch.int32), meta(updates + 1, COLUMNS, dtype=torch.float64)
    rates = RATES._replace(lr=updates)._asdict()
    gather_current(table, table, table, *progress, rows, meta(count, 3, columns, dtype=torch.bfloat16)[:, 1])
    adamw_rows(table, table, table, *progress, grad, rows, **rates)
    rowwise_rows(table, meta(2 * count), *progress, grad, rows, **rates)


def launches():
    """Engram's rows and MoME's at d12 and d24. Other counts and rates must not build the kernels again."""
    for columns in (32, 160, 768, 1536):
        launch(columns)
    for size in (1, 16, 17):
        launch(32, count=size, updates=size)


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY_LIMIT)
def test_no_spills_and_no_recompilation(capability):
    kernels = compile_launches(launches, capability)
    assert len(kernels) == 4 * 3
    assert [kernel for kernel in kernels if kernel.spill_bytes or max(kernel.load_bits) < 128] == []
