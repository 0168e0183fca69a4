"""Attention within windows and documents: its numbers, its memory, and that indexers and the bank agree with it."""

from dataclasses import replace

import pytest
import torch

from megatron_mome.model import attend as attention
from megatron_mome.model.boundaries import Boundaries
from mome_launch.run.check import relative_error
from runs import LargestTensor
from variants import BANKS, VARIANTS, random_model


def plain_attention(q, k, v, visible):
    scores = q @ k.repeat_interleave(2, dim=1).mT / q.shape[-1] ** 0.5
    return scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v.repeat_interleave(2, dim=1)


@pytest.mark.parametrize("window", [None, 1, 7, 20, 44, 45])
@pytest.mark.parametrize("cached", [0, 9])
@pytest.mark.parametrize("with_documents", [False, True])
def test_attention_in_blocks_equals_the_definition(monkeypatch, window, cached, with_documents):
    monkeypatch.setattr(attention, "_QUERY_BLOCK", 8)
    monkeypatch.setattr(attention, "_WHOLE_MASK_PAIRS", 0)
    keys = 46
    q = torch.randn(2, 4, keys - cached, 6, dtype=torch.float64, requires_grad=True)
    k, v = (torch.randn(2, 2, keys, 6, dtype=torch.float64, requires_grad=True) for _ in range(2))
    documents = (torch.rand(2, keys) < 0.1 * with_documents).cumsum(1)
    behind = torch.arange(keys)[:, None] - torch.arange(keys)
    visible = (behind >= 0) & (behind <= (window or keys)) & (documents[:, :, None] == documents[:, None])
    expected = plain_attention(q, k, v, visible[:, None, cached:])

    boundaries = Boundaries(keys - cached, keys, q.device, documents if with_documents else None)
    got = attention.attend(None, q, k, v, attention.plan_attention(boundaries, window, q.dtype))

    assert relative_error(got, expected) < 1e-12
    gradients = (torch.autograd.grad(out.square().sum(), (q, k, v)) for out in (got, expected))
    assert max(map(relative_error, *gradients)) < 1e-12


@pytest.mark.parametrize("with_documents", [False, True])
def test_a_windows_memory_is_linear_in_the_length(with_documents):
    def bytes_at(length):
        model = random_model(context=length, windows="S", layers=2, width=16, head_dim=4)
        tokens = torch.randint(100, (1, length))
        boundaries = Boundaries.of(tokens, torch.arange(length)[None] // 700 if with_documents else None)
        saved = {}

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with LargestTensor() as largest, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(tokens, boundaries)
        return torch.tensor([largest.size, sum(saved.values())])

    assert (bytes_at(4096) / bytes_at(1024)).max() < 4.2


@pytest.mark.parametrize(
    "name",
    ["mome", "windows", "experts_bigram_rows", "bigram", "engram_convolution", "ngram_copy_head", "content_bank"],
)
def test_packed_documents_equal_the_documents_alone(name):
    model = random_model(**(VARIANTS | BANKS)[name])
    tokens, lengths = torch.randint(12, (1, 50)), [23, 1, 26]
    documents = torch.arange(3).repeat_interleave(torch.tensor(lengths))[None]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    expected = torch.cat([model(document).logits for document in tokens.split(lengths, dim=1)], dim=1)

    boundaries = Boundaries.of(tokens, documents)
    assert relative_error(model(tokens, boundaries, positions=positions).logits, expected) < 1e-5
    assert relative_error(model(tokens, replace(boundaries, positions=positions)).logits, expected) < 1e-5
    assert relative_error(model(tokens).logits, expected) > 0.1
