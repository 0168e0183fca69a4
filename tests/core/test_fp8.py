"""train.fp8. A CPU emulates its products, so the tests run on either device."""

import pytest
import torch
import torch.nn.functional as F

from megatron_mome.fp8 import linear
from megatron_mome.settings.fields import SettingsError
from mome_launch.run.check import relative_error
from runs import open_session, train

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def results(function, x, weight, bias, out_grad):
    inputs = [each.detach().requires_grad_() for each in (x, weight, bias)]
    out = function(*inputs)
    return out, *torch.autograd.grad(out, inputs, out_grad)


def operands(device, tokens=24):
    """Return x, the weight, the bias and the output's gradient. Unscaled, x and that gradient would not fit in FP8."""
    shapes_and_sizes = [((2, tokens, 32), 1e3), ((80, 32), 1e-4), ((80,), 1), ((2, tokens, 80), 1e-9)]
    return [(size * torch.randn(shape, device=device)).bfloat16() for shape, size in shapes_and_sizes]


@on_each_device
def test_a_product_and_its_gradients_are_within_fp8s_rounding(device):
    given = operands(device)
    expected = results(F.linear, *(each.double() for each in given))
    out, x_grad, weight_grad, bias_grad = map(relative_error, results(linear, *given), expected)
    assert 0.01 < out < 0.05
    assert 0.03 < x_grad < 0.08
    assert 0.03 < weight_grad < 0.08
    assert bias_grad < 0.01


@on_each_device
def test_a_weight_of_zeros_gives_zeros_and_gets_its_gradient(device):
    x, weight, bias, out_grad = operands(device)
    out, x_grad, weight_grad, _ = results(linear, x, 0 * weight, 0 * bias, out_grad)
    assert not out.any() and not x_grad.any()
    assert relative_error(weight_grad, out_grad.flatten(0, 1).double().T @ x.flatten(0, 1).double()) < 0.08


@on_each_device
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_is_not_hidden(device, value):
    x, weight, bias, out_grad = operands(device)
    out_grad[0, 0, 0] = value
    _, _, weight_grad, _ = results(linear, x, weight, bias, out_grad)
    assert not weight_grad.isfinite().all()


def test_sizes_that_fp8_cannot_take_stay_in_bf16():
    given = operands("cpu", tokens=23)
    assert all(map(torch.equal, results(linear, *given), results(F.linear, *given)))


@on_each_device
def test_a_run_trains_close_to_bf16_and_scores_in_bf16(data, tmp_path, device):
    changes = {"run__device": device, "train__dtype": "bf16", "model__width": 64, "model__head_dim": 16}
    changes |= {"train__batch_rows": 16, "train__micro_rows": 16}
    train(data, tmp_path, run__stop_after=3, **changes)  # since a block adds nothing at the start
    fp8, bf16 = (open_session(data, tmp_path, train__fp8=choice, **changes) for choice in (True, False))
    assert fp8.validate() == bf16.validate()
    losses, expected = ([result.loss for result in session.steps(7)] for session in (fp8, bf16))
    assert losses != expected
    assert losses == pytest.approx(expected, rel=0.01)


def test_fp8_is_refused_in_fp32(data, tmp_path):
    with pytest.raises(SettingsError, match=r"train\.fp8=true needs train\.dtype=bf16"):
        open_session(data, tmp_path, train__fp8=True)
