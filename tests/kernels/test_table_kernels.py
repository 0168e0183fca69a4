"""The table's update against stock AdamW, and moving rows against indexing."""

import pytest
import torch

from kernel_cases import DEVICE, assert_near, quiet_numpy, run_python, untouched
from megatron_mome.backend import torch_kernels
from mome_kernels import add_rows, gather_rows, table_update
from mome_kernels.rows import sum_segments

pytestmark = quiet_numpy
ADAMW = {"betas": (0.8, 0.995), "eps": 1e-10, "weight_decay": 0.001}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def indices(rows, dtype=torch.int64):
    return torch.tensor(rows, dtype=dtype, device=DEVICE)


def with_moments(weight):
    return weight, torch.zeros_like(weight), torch.zeros_like(weight)


@pytest.mark.parametrize("shape", [(13, 6, 128), (13, 5, 23), (1300,), (13, 3000)], ids=str)
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
def test_update_equals_stock_adamw_on_the_dense_gradient(shape, index_type):
    """Row 12 is seen only in step 1 and keeps coasting; rows 1, 2 and others are never seen and only decay."""
    state = with_moments(normal(*shape))
    expected = state[0].double().requires_grad_()
    stock = torch.optim.AdamW([expected], **ADAMW)
    for step, rows in enumerate([[0, 4, 12], [4], [], [0, 3, 4, 5, 11]], 1):
        rows, grad, lr = indices(rows, index_type), normal(len(rows), *shape[1:]), 0.2 / step
        grad[:1] *= 1e-10  # where eps counts
        expected.grad = torch.zeros_like(expected).index_add_(0, rows, grad.double(), alpha=0.25)
        stock.param_groups[0]["lr"] = lr
        stock.step()
        table_update(*state, grad, rows, lr=lr, step=step, grad_scale=0.25, **ADAMW)
        moments = stock.state[expected]
        for result, wanted in zip(state, (expected, moments["exp_avg"], moments["exp_avg_sq"]), strict=True):
            torch.testing.assert_close(result, wanted.detach().float(), rtol=1e-5, atol=1e-6)
            assert_near(result, wanted.detach(), 1e-6)


@pytest.mark.slow
def test_idle_rows_decay():
    state = with_moments(torch.ones(1, 4, device=DEVICE))
    for step in range(1, 1001):
        table_update(*state, normal(0, 4), indices([]), lr=0.2, step=step, **ADAMW)
    assert state[0].tolist() == [[pytest.approx(0.819, abs=5e-4)] * 4]


def test_a_rank_may_own_no_rows():
    state = with_moments(normal(0, 6, 8))
    table_update(*state, normal(0, 6, 8), indices([]), lr=0.2, step=1, **ADAMW)
    gather_rows(state[0], indices([]), normal(0, 6, 8))
    add_rows(state[0], indices([]), normal(0, 6, 8))
    assert state[0].shape == (0, 6, 8)


@pytest.mark.parametrize("shape", [(6, 128), (5, 23), ()], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gather_and_add(shape, dtype):
    table = normal(50, *shape, dtype=dtype).float()
    rows = torch.randperm(50, device=DEVICE)[:37]
    out = torch.full((38, *shape), torch.nan, dtype=dtype, device=DEVICE)
    gather_rows(table, rows.int(), out[:37])
    assert torch.equal(out[:37], table[rows].to(dtype)) and out[37].isnan().all()

    source = normal(37, *shape, dtype=dtype)
    expected = table.index_add(0, rows, source.float())
    add_rows(table, rows, source)
    assert torch.equal(table, expected)


def test_rows_of_tables_that_lie_side_by_side_are_gathered():
    tables, rows = normal(9, 3, 5, 23), indices([8, 0, 3])
    out = torch.full((3, 2, 5, 23), torch.nan, device=DEVICE)
    gather_rows(tables[:, 2], rows, out[:, 1])
    assert torch.equal(out[:, 1], tables[rows, 2]) and out[:, 0].isnan().all()


@pytest.mark.parametrize("function", [sum_segments, torch_kernels().sum_segments], ids=["kernel", "twin"])
@pytest.mark.parametrize(
    ("lengths", "shape", "dtype"),
    [
        ([1, 0, 17, 2, 3, 0], (2, 5, 23), torch.float32),
        ([3, 1], (3, 6, 128), torch.bfloat16),
        ([2, 9, 1] * 12, (1, 16), torch.float32),
        ([0, 0], (2, 8), torch.float32),
        ([], (2, 8), torch.float32),
    ],
)
def test_segments_are_summed_in_order_in_fp32(function, lengths, shape, dtype):
    source = normal(sum(lengths), *shape, dtype=dtype)
    order = torch.randperm(len(source), device=DEVICE).int()
    expected = torch.zeros(shape[0], len(lengths), *shape[1:], device=DEVICE)
    for index, segment in enumerate(order.split(lengths) if lengths else []):
        for row in segment:
            expected[:, index] += source[row]
    out = torch.full_like(expected, torch.nan)
    function(source, order, indices([0, *lengths]).cumsum(0).int(), out)
    assert torch.equal(out, expected)


def test_segments_past_2_to_the_31_elements_are_summed():
    source = untouched(2**22 + 2, 2, 256, dtype=torch.bfloat16)
    source[-1] = source[0] = row = normal(2, 256, dtype=torch.bfloat16)
    order, out = torch.zeros(len(source), dtype=torch.int32, device=DEVICE), normal(2, 1, 256)
    order[0] = len(source) - 1
    sum_segments(source, order, indices([0, 2], torch.int32), out)
    assert torch.equal(out[:, 0], 2 * row.float())


@pytest.mark.gpu
def test_gather_rounds_as_pytorch_does():
    table, out = normal(50, 6, 128), normal(50, 6, 128, dtype=torch.bfloat16)
    gather_rows(table, indices(range(50), torch.int32), out)
    assert torch.equal(out, table.bfloat16())


def test_rows_past_2_to_the_31_elements_are_moved():
    table = untouched(2**24 + 2, 128, dtype=torch.bfloat16)
    rows, out = indices([len(table) - 1, 1], torch.int32), normal(2, 128)
    table[rows] = source = normal(2, 128, dtype=torch.bfloat16)
    add_rows(table, rows, source)
    gather_rows(table, rows, out)
    assert torch.equal(table[rows], 2 * source) and torch.equal(out, 2 * source.float())


@pytest.mark.gpu
def test_a_table_past_2_to_the_31_elements_is_updated():
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of GPU memory")
    state = with_moments(torch.ones(2**31 // 768 + 3, 6, 128, device=DEVICE))
    grad = torch.ones(1, 6, 128, device=DEVICE)
    table_update(*state, grad, indices([len(state[0]) - 1], torch.int32), lr=0.2, step=1, **ADAMW)
    assert [x.item() for x in state[0][:-1].aminmax()] == pytest.approx([0.9998] * 2)
    assert [x.item() for x in state[0][-1].aminmax()] == pytest.approx([0.7998] * 2)


@pytest.mark.parametrize("stray", [-1, 5])
def test_a_row_out_of_range_is_an_error(stray):
    if DEVICE == "cuda":  # the failed assertion ends the CUDA context, so it needs a process of its own
        call = f"add_rows(ones(5, 8).cuda(), tensor([{stray}]).cuda(), ones(1, 8).cuda()); cuda.synchronize()"
        done = run_python("-c", f"from torch import cuda, ones, tensor; from mome_kernels import add_rows; {call}")
        assert done.returncode and "out of range" in done.stderr + done.stdout
        return
    table, rows, compact = normal(5, 8), indices([stray]), normal(1, 8)
    for move in (gather_rows, add_rows):
        with pytest.raises(IndexError, match="out of range"):
            move(table, rows, compact)
    for order, starts in ([stray], [0, 1]), ([0], [0, stray]):
        with pytest.raises(IndexError, match="out of range"):
            sum_segments(compact[None], indices(order), indices(starts), normal(1, 1, 8))
    with pytest.raises(IndexError, match="out of range"):
        table_update(*with_moments(table), compact, rows, lr=0.2, step=1, **ADAMW)


def test_refusals():
    table, rows, compact = normal(5, 8), indices([1, 2]), normal(2, 8)
    with pytest.raises(ValueError, match=r"out must have shape \[2, 8\]"):
        gather_rows(table, rows, normal(3, 8))
    with pytest.raises(ValueError, match="each row of source must be contiguous"):
        gather_rows(normal(8, 5).T, rows, compact)
    with pytest.raises(ValueError, match=r"out must have shape \[1, 1, 8\]"):
        sum_segments(compact[:, None], rows - 1, rows, normal(1, 2, 8))
    with pytest.raises(ValueError, match="target must be contiguous"):
        add_rows(normal(8, 5).T, rows, compact)
    with pytest.raises(TypeError, match=r"weight must be torch\.float32"):
        table_update(*with_moments(table.bfloat16()), compact, rows, lr=0.2, step=1, **ADAMW)
    with pytest.raises(ValueError, match="exp_avg_sq must have shape"):
        table_update(table, table, table[1:], compact, rows, lr=0.2, step=1, **ADAMW)
    with pytest.raises(ValueError, match="step counts from 1"):
        table_update(*with_moments(table), compact, rows, lr=0.2, step=0, **ADAMW)
