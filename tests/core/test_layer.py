"""Layers by themselves: `MoME` in a user's own model, and the experts."""

import runpy
from pathlib import Path

import pytest
import torch

import reference
from megatron_mome import MoME
from megatron_mome.model.experts import MixtureOfExperts
from megatron_mome.model.ops import PLAIN_OPS
from mome_launch.run.check import relative_error
from variants import random_model

ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize("device", ["cpu", ON_GPU])
@pytest.mark.parametrize(("autocast", "limit"), [(False, 1e-5), (True, 0.15)])
def test_the_layer_matches_the_definition(device, autocast, limit):
    layer = reference.randomise(MoME(vocab_size=50, width=40, heads=3, head_dim=10, slots=5))
    tokens = torch.randint(50, (2, 31), generator=torch.manual_seed(0))
    hidden, values = torch.randn(2, 31, 40), torch.randn(2, 31, 3, 10)
    weights = {name: value.detach().double().requires_grad_() for name, value in layer.named_parameters()}
    config = random_model().config
    flat = hidden.flatten(0, 1).double()
    read = torch.stack(
        [reference.memory(weights, "", flat, None, None, head, tokens.flatten(), config) for head in range(3)], 1
    )
    expected = values + read.view(values.shape)
    expected.square().sum().backward()

    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        got = layer.to(device)(tokens.to(device), hidden.to(device), values.to(device))
    got.square().sum().backward()

    assert relative_error(got, expected) < limit
    for name, parameter in layer.named_parameters():
        assert relative_error(parameter.grad, weights[name].grad) < 2 * limit, name


@pytest.mark.parametrize("device", ["cpu", ON_GPU])
@pytest.mark.parametrize("counts", [[0, 5, 0, 30, 0], [0] * 5])
def test_experts_without_rows_get_zero_gradients(device, counts):
    config = random_model(width=64, experts=5, expert_width=32).config
    layer = reference.randomise(MixtureOfExperts(config, PLAIN_OPS, 5)).to(device, torch.bfloat16)
    rows = torch.randn(sum(counts), 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    for _ in range(2):  # the second pass gets memory that is not fresh
        layer.zero_grad()
        out = layer.run_experts(rows, torch.ones(len(rows), device=device), torch.tensor(counts, device=device))
        out.backward(torch.ones_like(out))
    assert rows.grad.shape == rows.shape
    for matrices in (layer.expert_up, layer.expert_down):
        assert matrices.grad.flatten(1).any(1).tolist() == [count > 0 for count in counts]


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="top_k=7"):
        MoME(50, 40, 3, 10, top_k=7)
    with pytest.raises(ValueError, match=r"values \(2, 9, 3, 10\)"):
        MoME(50, 40, 3, 10)(torch.zeros(2, 9, dtype=torch.int64), torch.zeros(2, 9, 40), torch.zeros(2, 3, 9, 10))


def test_the_example_trains_the_rows_of_its_tokens():
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples/mome_layer.py"))
    assert names["rows_with_gradient"] == len(names["tokens"].unique())
