"""Whole runs on a GPU, against the same work on a CPU."""

import json

import pytest
import torch

from megatron_mome.backend import triton_kernels
from megatron_mome.generation.decoder import Decoder
from runs import arguments_for, losses, mome, open_session, relative_error, train
from test_layouts import differences, one_step
from test_model import random_model

pytestmark = pytest.mark.gpu
SHAPE = {"model__layers": 2, "model__width": 256, "model__head_dim": 128, "train__micro_rows": 6}


@pytest.fixture(scope="module")
def data(make_data):
    return make_data(20_000, seq_len=384)


@pytest.fixture
def cpu_step(data, tmp_path):
    train(data, tmp_path, run__stop_after=4, **SHAPE)
    return one_step(open_session(data, tmp_path, **SHAPE))


def test_an_fp32_step_equals_the_cpus(data, tmp_path, cpu_step):
    assert differences([one_step(open_session(data, tmp_path, run__device="cuda", **SHAPE))], cpu_step) == []


def test_a_compiled_bf16_step_is_close_to_the_cpus(data, tmp_path, cpu_step):
    defaults = {"run__device": "auto", "train__dtype": "auto", "train__compile": "auto"}
    session = open_session(data, tmp_path, **defaults, **SHAPE)
    backend = session.trainer.backend
    assert (backend.dtype, backend.kernels.name, backend.compile) == (torch.bfloat16, "triton", True)
    got = one_step(session)
    assert got["loss"] == pytest.approx(cpu_step["loss"], rel=1e-3)
    assert got["validation"][0].bpb == pytest.approx(cpu_step["validation"][0].bpb, rel=2e-3)
    for name, grad in got["grads"].items():
        # Rounding sends a few tokens to other slots.
        assert relative_error(grad.tensor, cpu_step["grads"][name].tensor) < (0.2 if "memory" in name else 0.05), name


def test_the_megatron_engine_runs_over_nccl_and_resumes(data, tmp_path):
    changes = {"run__device": "cuda", "train__dtype": "bf16", "train__steps": 6, **SHAPE}
    train(data, tmp_path / "single", **changes)
    train(data, tmp_path / "nccl", run__stop_after=3, **changes)
    arguments = arguments_for(data, tmp_path / "nccl", parallel__engine="megatron", run__sample_prompt="The", **changes)
    done = mome("launch", *arguments, "--nproc", 1, "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["sample"].startswith("The")
    assert losses(tmp_path / "nccl") == pytest.approx(losses(tmp_path / "single"), rel=2e-3)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
def test_decoding_from_a_cuda_graph_equals_a_full_pass(dtype, limit):
    model, tokens = random_model(width=64, head_dim=16), torch.randint(101, (70,), generator=torch.manual_seed(2))
    expected = model.logits(model(tokens[None]))[0, 8:]
    model = random_model(triton_kernels(torch.device("cuda")).ops, width=64, head_dim=16).cuda()
    model.compute_in(dtype)
    decoder, tokens = Decoder(model, len(tokens)), tokens.cuda()
    got = torch.stack([decoder.feed(part).clone() for part in [tokens[:9], *tokens[9:].split(1)]])
    assert relative_error(got, expected) < limit
