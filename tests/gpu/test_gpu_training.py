"""Whole runs on a GPU, against the same work on a CPU."""

import json

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron_mome.backend import triton_kernels
from megatron_mome.generation.decoder import Decoder
from mome_checkpoints.store.run_folder import RunFolder
from mome_launch.run.check import compare_with_one_process, record_step, relative_error
from mome_launch.run.check_rounding import measure_rounding
from runs import arguments_for, losses, metrics, mome, needs_deepspeed, open_session, run_ranks, stored_tensors, train
from shared_gpu import steps_on_one_gpu
from table_rules import RARE_ROWS
from variants import BANKS, BIGRAM_ROWS, EVERYTHING, EXAMPLE_PLUGIN, QWEN3, VARIANTS, random_model

pytestmark = pytest.mark.gpu
SHAPE = {"model__layers": 2, "model__width": 256, "model__head_dim": 128, "train__micro_rows": 6}
MODELS = {"mome": SHAPE, "moe": SHAPE | {"moe__experts": 4, "memory__rows": "bigram", "model__tied": True}}
MODELS["llama"] = SHAPE | {"model__backbone": "llama", "model__kv_heads": 1, "memory__router": "value"}
MODELS["stem"] = SHAPE | {"model__backbone": "qwen3", "memory__kind": "stem"}
MODELS |= {kind: SHAPE | {"memory__kind": kind} for kind in ("value", "bigram", "ple")}
MODELS["engram"] = SHAPE | {"memory__kind": "engram", "memory__layers": "0,1", "memory__convolution": True}
MODELS["windows"] = SHAPE | {"model__windows": "SL", "model__kv_heads": 1}
MODELS["rare rows"] = SHAPE | {"memory__rows": "bigram", "memory__bigram_factor": 100}
MODELS["rowwise"] = SHAPE | {"optim__table": "rowwise"}
MODELS["plugin"] = SHAPE | EXAMPLE_PLUGIN
MODELS["bank"] = SHAPE | {"bank__mode": "content", "bank__entries": 900, "bank__every": 1, "bank__layers": "0"}
DEFAULTS = {"run__device": "auto", "train__dtype": "auto", "train__compile": "auto"}


@pytest.fixture(scope="module")
def data(make_data):
    return make_data(20_000, seq_len=384)


def step_beside_the_cpu(data, folder, model, starve=False, **changes):
    train(data, folder / "run", run__stop_after=4, **model)
    session, cpu = (open_session(data, folder / "run", **model, **more) for more in (changes, {}))
    for mixture in session.trainer.engine.stages[0].mixtures().values() if starve else ():
        mixture.balance[1:3] = 10  # the first and last experts get no tokens
    step = record_step(session, RunFolder(folder / "step"))
    return session, compare_with_one_process(step, cpu.settings, cpu.dataset, cpu.trainer.backend)


def beyond_bf16_rounding(differences, others):
    """Rounding sends a few tokens to other slots or experts, and a scale's gradient is a sum that nearly cancels."""
    limits = {"loss": 1e-3, "norm": 2e-2, "memory": 0.2, "table": 0.2, "bank": 0.5, "_scale": 0.5, "": others}
    compared = [each for each in differences if each.group in ("totals", "gradients")]
    return [each for each in compared if not each.error < next(limits[k] for k in limits if k in each.name)]


@pytest.mark.parametrize("model", MODELS)
def test_an_fp32_step_equals_the_cpus(data, tmp_path, model):
    _, differences = step_beside_the_cpu(data, tmp_path, MODELS[model], run__device="cuda")
    assert [difference for difference in differences if not difference.equal] == []


@pytest.mark.parametrize(
    ("model", "starve"),
    [
        ("mome", False),
        ("moe", False),
        ("moe", True),
        ("llama", False),
        ("stem", False),
        ("value", False),
        ("engram", False),
        ("windows", False),
        ("plugin", False),
        ("bank", False),
    ],
)
def test_a_compiled_bf16_step_is_close_to_the_cpus(data, tmp_path, model, starve):
    session, differences = step_beside_the_cpu(data, tmp_path, MODELS[model], starve, **DEFAULTS)
    backend = session.trainer.backend
    assert (backend.dtype, backend.kernels.name, backend.compile) == (torch.bfloat16, "triton", True)
    assert beyond_bf16_rounding(differences, others=0.2 if model == "moe" and not starve else 0.05) == []


@pytest.mark.parametrize("model", ["mome", "moe", "llama", "engram", "bank"])
def test_the_check_passes_a_run_as_it_will_really_go(data, tmp_path, model):
    changes = MODELS[model] | DEFAULTS | {"parallel__engine": "megatron"}
    done = mome("check", *arguments_for(data, tmp_path / "run", **changes), "--nproc", 1, "--json")
    assert done.returncode == 0, done.stderr
    real = json.loads(done.stdout)["real_step"]
    assert (real["dtype"], real["kernels"], real["compiled"], real["beyond_rounding"]) == ("bf16", "triton", True, [])


def test_the_check_finds_a_doubled_gradient_of_compiled_experts(data, tmp_path):
    train(data, tmp_path / "run", run__stop_after=3, **MODELS["moe"])
    session = open_session(data, tmp_path / "run", **MODELS["moe"], **DEFAULTS)
    session.trainer.engine.parameters["blocks.1.moe.expert_up"].register_hook(lambda grad: grad * 2)
    step = record_step(session, RunFolder(tmp_path / "step"))
    rounding = measure_rounding(step.before, session.settings, session.dataset, session.trainer.backend)
    failing = [each.name for each in rounding.compare(step.after) if each.group == "gradients" and not each.equal]
    assert failing == ["blocks.1.moe.expert_up:grad"]


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("mome", {"train__recompute": True}),
        ("mome", {"memory__fetch": "slots"}),
        ("mome", {"parallel__pipeline": 2}),
        ("moe", {"parallel__expert": 2}),
        ("bank", {"parallel__table": 1}),
        ("engram", {"parallel__pipeline": 2}),
        pytest.param("mome", {"parallel__zero": 2}, marks=needs_deepspeed),
        pytest.param("llama", {"parallel__zero": 3}, marks=needs_deepspeed),
    ],
    ids=["recompute", "slots", "pipeline", "experts", "replicated", "engram", "zero2", "zero3"],
)
def test_two_ranks_on_one_gpu_equal_one_process(data, tmp_path, model, layout):
    train(data, tmp_path / "run", run__stop_after=4, **MODELS[model])
    variants = {"fp32": MODELS[model] | {"run__device": "cuda"}, "bf16": MODELS[model] | DEFAULTS}
    spread = {name: changes | layout for name, changes in variants.items()}
    steps, _ = run_ranks(steps_on_one_gpu, 2, data, tmp_path / "run", tmp_path, spread)

    differences = {}
    for name, changes in variants.items():
        alone = open_session(data, tmp_path / "run", **changes)
        differences[name] = compare_with_one_process(steps[name], alone.settings, alone.dataset, alone.trainer.backend)
    assert [difference for difference in differences["fp32"] if not difference.equal] == []
    assert beyond_bf16_rounding(differences["bf16"], others=0.05) == []


@pytest.mark.parametrize(
    "layout",
    [
        {"parallel__engine": "megatron", "train__compile": "auto", "train__recompute": True},
        {"parallel__engine": "megatron", "memory__fetch": "slots", "train__compile": "auto"},
        pytest.param({"parallel__engine": "deepspeed"}, marks=needs_deepspeed),
        pytest.param({"parallel__zero": 2, "train__compile": "auto"}, marks=needs_deepspeed),
        pytest.param({"parallel__zero": 3, "train__compile": "auto"}, marks=needs_deepspeed),
    ],
    ids=["megatron", "slots", "zero1", "zero2", "zero3"],
)
def test_each_engine_resumes_and_trains_over_nccl(data, tmp_path, layout):
    changes = {"run__device": "cuda", "train__dtype": "bf16", "train__steps": 7, **SHAPE}
    whole = train(data, tmp_path / "single", **changes)
    train(data, tmp_path / "nccl", run__stop_after=3, **changes)
    arguments = arguments_for(data, tmp_path / "nccl", run__sample_prompt="The", **changes, **layout)
    done = mome("launch", *arguments, "--nproc", 1, "--json")
    assert done.returncode == 0, done.stderr
    summary = json.loads(done.stdout)
    assert summary["sample"].startswith("The")
    assert summary["val_bpb"] == pytest.approx(whole["val_bpb"], rel=3e-3)
    assert losses(tmp_path / "nccl") == pytest.approx(losses(tmp_path / "single"), rel=3e-3)
    # The optimizers all but ignore a gradient's scale, so losses alone would miss a wrong one.
    assert metrics(tmp_path / "nccl")[3]["grad_norm"] == pytest.approx(
        metrics(tmp_path / "single")[3]["grad_norm"], 0.02
    )


@pytest.mark.parametrize(
    "changes",
    [RARE_ROWS, RARE_ROWS | {"optim__table": "rowwise"}, MODELS["engram"], {"train__batch_rows": 60}],
    ids=str,
)
def test_tables_in_host_memory_train_as_on_the_gpu(data, tmp_path, changes):
    """Only attention's sums are not deterministic, and PyTorch's plainest kernel for it has none of those."""
    changes = SHAPE | changes | {"run__device": "cuda", "train__steps": 9, "eval__every": 4, "checkpoint__every": 3}
    with sdpa_kernel(SDPBackend.MATH):
        for place in ("device", "host"):
            train(data, tmp_path / place, memory__place=place, **changes)
    on_device, on_host = stored_tensors(tmp_path / "device"), stored_tensors(tmp_path / "host")
    assert [name for name in on_device if not relative_error(on_host[name], on_device[name]) < 1e-5] == []


def test_the_expert_dispatcher_permutes_on_a_gpu(data, tmp_path, monkeypatch):
    """On one GPU a run never needs it, so it is put in by hand. With one rank it makes no collective."""
    from megatron_mome.engines.megatron import ExpertExchange, MegatronEngine

    def with_exchange(engine):
        return engine.backend.kernels.ops._replace(dispatch=ExpertExchange(engine.config, engine.backend))

    monkeypatch.setattr(MegatronEngine, "_ops", with_exchange)
    changes = MODELS["moe"] | DEFAULTS | {"train__steps": 5}
    train(data, tmp_path / "local", **changes | {"train__compile": False})
    train(data, tmp_path / "exchanged", parallel__engine="megatron", **changes)
    assert losses(tmp_path / "exchanged") == pytest.approx(losses(tmp_path / "local"), rel=3e-3)


@pytest.mark.parametrize(
    "changes",
    [BIGRAM_ROWS, EVERYTHING, QWEN3, VARIANTS["engram"], VARIANTS["engram_convolution"], BANKS["content_bank"]],
)
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-4), (torch.bfloat16, 0.2)])
def test_decoding_equals_a_full_pass(dtype, limit, changes):
    model, tokens = (
        random_model(width=64, head_dim=16, **changes),
        torch.randint(101, (70,), generator=torch.manual_seed(2)),
    )
    expected = model(tokens[None]).logits[0, 8:]
    model = random_model(triton_kernels(torch.device("cuda")).ops, width=64, head_dim=16, **changes).cuda()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype if parameter.ndim > 1 else torch.float32)
    decoder, tokens = Decoder(model, len(tokens)), tokens.cuda()
    got = torch.stack([decoder.feed(part).clone() for part in [tokens[:9], *tokens[9:].split(1)]])
    assert relative_error(got, expected) < limit
