import pytest
import torch

from megatron_mome.model.quantise import Quantiser
from megatron_mome.model.table import Table

TYPES = pytest.mark.parametrize("table_dtype", ["int8", "int4"])


@TYPES
@pytest.mark.parametrize("channels", [1, 2, 5, 31, 32, 33, 67, 128])
def test_a_vector_of_any_size_comes_back_within_a_step(table_dtype, channels):
    quantiser = Quantiser.of(table_dtype, channels)
    sizes = torch.tensor([1e-30, 1e-8, 1, 7e4, 1e30])[:, None]  # also beyond fp16's range
    vectors = torch.randn(200, 5, channels) * sizes
    stored = quantiser.quantise(vectors)
    assert stored.shape == (200, 5, quantiser.vector_bytes)
    restored = quantiser.dequantise(stored)
    steps = (restored - vectors).abs() / vectors.abs().amax(-1, keepdim=True) * 2 ** (quantiser.bits - 1)
    assert steps.max() < 1.5 and steps.mean() < 0.27
    assert torch.equal(quantiser.dequantise(quantiser.quantise(restored)), restored)


@TYPES
def test_zeros_stay_zero_and_an_outlier_harms_only_its_group(table_dtype):
    quantiser = Quantiser.of(table_dtype, 64)
    vectors = torch.randn(3, 64)
    vectors[0], vectors[1, 0], vectors[2, ::2] = 0, 1e6, 0
    restored = quantiser.dequantise(quantiser.quantise(vectors))
    assert not restored[vectors == 0].any()
    assert (restored - vectors)[1, 32:].abs().max() < 0.5


def test_the_stored_bytes_stay_as_export_3_has_them():
    """33 channels make two groups of 18. Each is its bf16 scale, then its first half in the high bits."""
    vector = torch.zeros(33)
    vector[[0, 1, 9, 18, 32]] = torch.tensor([-8, 3, -1, 4, -2.0])
    stored = Quantiser.of("int4", 33).quantise(vector)
    assert stored.numpy().tobytes().hex() == "803f" + "8f3000000000000000" + "00bf" + "800000000004000000"


@pytest.mark.parametrize("table_dtype", [None, "int8", "int4"])
def test_a_table_grows_by_rows_of_zeros_and_can_be_asked_for_none(table_dtype):
    table, values = Table((3, 2, 5), torch.empty(0), table_dtype), torch.randn(3, 2, 5)
    table.weight.data = table.quantiser.quantise(values) if table_dtype else values
    before = table(torch.arange(3))
    table.resize(5)
    assert torch.equal(table(torch.arange(5)), torch.cat([before, torch.zeros(2, 2, 5)]))
    assert table(torch.arange(0)).shape == (0, 2, 5)
