"""train.document_mask on a GPU, where FlashAttention takes the documents in bf16."""

import pytest
import torch

from megatron_mome.model.attend import attend, plan_attention
from megatron_mome.model.boundaries import Boundaries
from megatron_mome.packed_attention import attend_packed, plan_packed
from mome_launch.run.check import relative_error
from runs import open_session
from test_gpu_training import DEFAULTS, MODELS, beyond_bf16_rounding, step_beside_the_cpu

pytestmark = pytest.mark.gpu
MASK = {"train__document_mask": True}
KINDS = ["windows", "llama", "engram", "bank"]


@pytest.fixture(scope="module")
def long_documents(make_documents):
    """The sequences are too long for one whole mask."""
    return make_documents(seq_len=768, characters=40_000)


@pytest.mark.parametrize("window", [None, 1, 300])
@pytest.mark.parametrize(("kv_heads", "head_dim"), [(4, 128), (1, 64), (2, 20)])
def test_packed_attention_equals_the_masked_one(window, kv_heads, head_dim):
    tokens = torch.ones(3, 1000, dtype=torch.int32)
    tokens[0, [0, 1, 2, 130, 999]] = tokens[1, 517] = 0
    q, k, v, grad = (torch.randn(3, heads, 1000, head_dim).bfloat16() for heads in (4, kv_heads, kv_heads, 4))

    def results(device, dtype, plan, attention):
        inputs = [each.to(device, dtype).requires_grad_() for each in (q, k, v)]
        out = attention(None, *inputs, plan(Boundaries.of_packed(tokens.to(device), 0), window, dtype))
        return [out.detach(), *torch.autograd.grad(out, inputs, grad.to(out))]

    def plan_for_flash(*arguments):
        plan = plan_packed(*arguments, flash=True)
        assert plan.flash
        return plan

    got = results("cuda", torch.bfloat16, plan_for_flash, attend_packed)
    expected = results("cpu", torch.float32, plan_attention, attend)
    assert max(relative_error(each.float(), exact) for each, exact in zip(got, expected, strict=True)) < 2e-2


@pytest.mark.parametrize("model", KINDS)
def test_an_fp32_step_equals_the_cpus(long_documents, tmp_path, model):
    _, differences = step_beside_the_cpu(long_documents, tmp_path, MODELS[model] | MASK, run__device="cuda")
    assert [difference for difference in differences if not difference.equal] == []


@pytest.mark.parametrize("model", KINDS)
def test_a_compiled_bf16_step_is_close_to_the_cpus(long_documents, tmp_path, model):
    _, differences = step_beside_the_cpu(long_documents, tmp_path, MODELS[model] | MASK, **DEFAULTS)
    assert beyond_bf16_rounding(differences, others=0.05) == []


@pytest.mark.parametrize("recompute", [False, True])
def test_blocks_compile_once_while_the_documents_change(long_documents, tmp_path, recompute):
    session = open_session(long_documents, tmp_path, train__recompute=recompute, **MODELS["windows"] | MASK | DEFAULTS)
    list(session.steps(1))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert [result.skipped for result in session.steps(6)] == [False] * 5
