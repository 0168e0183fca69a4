import math

import pytest
import torch

import reference
from megatron_mome.optim import adamw
from megatron_mome.optim.schedule import Schedule
from megatron_mome.settings.architecture import model_config
from mome_launch.recipes.files import load_recipe
from mome_launch.run.check import relative_error
from runs import open_session


def schedule_of(recipe, **values):
    settings = load_recipe(recipe, values)
    return Schedule(settings, model_config(settings, 32768, 2048))


def test_rates_scale_with_width_batch_and_depth():
    schedule = schedule_of("d24_mome_100b", **{"train.batch_rows": 1024})
    rates = {role: schedule.adam(role, 0)["lr"] for role in schedule.adam_groups}
    wide = 2 * math.sqrt(0.5)
    assert rates == pytest.approx(
        {"embedding": 0.3 * wide, "head": 0.004 * wide, "table": 0.2 * wide, "bank": 0.01 * wide, "vector": 0.02 * wide}
        | {"residual": 0.01, "skip": 1.0}
    )
    assert schedule.muon(0) == pytest.approx({"lr": 0.04, "momentum": 0.85, "decay": 0.05})
    assert schedule.muon(150_000) == pytest.approx({"lr": 0.04 * 0.625, "momentum": 0.95, "decay": 0.0125})


def test_rates_warm_up_hold_and_fall():
    schedule = schedule_of("d12_base", **{"train.steps": 10, "optim.warmup": 0.2})
    assert [schedule.timeline.rate(step) for step in range(10)] == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize(("clip", "experts"), [(0, 0), (0.05, 3)])
def test_steps_match_stock_adamw_and_the_definition_of_muon(data, tmp_path, clip, experts):
    """The same gradients go to both sides. Most table rows are idle in most steps."""
    session = open_session(
        data,
        tmp_path,
        optim__clip=clip,
        moe__experts=experts,
        optim__warmdown=0,
        optim__table_decay=0.1,
        optim__matrix_decay=0.5,
    )
    trainer = session.trainer
    weights = {name: shard.tensor.double() for name, shard in trainer.weights().items() if "balance" not in name}
    groups = {
        "embedding": {"lr": 0.05},
        "head": {"lr": 0.004},
        "table": {"lr": 0.02, "betas": (0.8, 0.995), "weight_decay": 0.1},
        "router_bias": {"lr": 0.005},
        "residual_scale": {"lr": 0.001},
        "skip_scale": {"lr": 0.01, "betas": (0.96, 0.95)},
    }
    adam = [
        {"params": [value], **groups[kind]}
        for name, value in weights.items()
        if (kind := name.split(".")[-1]) in groups
    ]
    stock = torch.optim.AdamW(adam, betas=(0.8, 0.95), eps=1e-10, weight_decay=0)
    muon = {name: [{}, {}, {}] for name in weights if name.split(".")[-1] not in groups}

    for step in range(5):
        batch = trainer.batcher.prepare(session.samples(trainer.batcher.samples(step)))
        norm = float(trainer.compute_gradients(batch)[0])
        grads = {name.removesuffix(":grad"): grad.tensor.double() for name, grad in trainer.gradients().items()}
        assert norm == pytest.approx(math.hypot(*(float(grad.norm()) for grad in grads.values())), rel=1e-6)
        assert norm > clip
        trainer.apply_gradients(norm)
        for name, weight in weights.items():
            weight.grad = grads[name] * (clip / norm if clip else 1)
            if name in muon:
                rule = 0.01, 0.85 + 0.1 * step / 300, 0.5 * (1 - step / 20)
                matrices = (tensor.view(-1, *weight.shape[-2:]) for tensor in (weight, weight.grad))
                for matrix, grad, state in zip(*matrices, muon[name], strict=False):
                    matrix.copy_(reference.muon_step(matrix, grad, state, *rule))
        stock.step()

    trainer.catch_up_tables()
    for name, weight in weights.items():
        assert relative_error(trainer.weights()[name].tensor, weight) < (1e-3 if name in muon else 1e-5), name


def test_idle_rows_decay_in_fp32(monkeypatch):
    monkeypatch.setattr(adamw, "_BLOCK_ELEMENTS", 20)
    weight, moments = torch.ones(7, 2, 4), torch.zeros(2, 7, 2, 4)
    rule = {"lr": 0.2, "betas": (0.8, 0.995), "eps": 1e-10, "weight_decay": 0.001}
    for step in range(1, 1001):
        adamw.table_update(weight, *moments, torch.empty(0, 2, 4), torch.empty(0, dtype=torch.int64), step=step, **rule)
    assert weight.flatten().tolist() == pytest.approx([0.8187] * 56, abs=1e-4)


def test_bf16_computes_over_fp32_weights(data, tmp_path):
    sessions = [open_session(data, tmp_path, train__dtype=dtype, train__batch_rows=3) for dtype in ("bf16", "fp32")]
    curves = [[result.loss for result in session.steps(4)] for session in sessions]
    assert curves[0] == pytest.approx(curves[1], rel=2e-3)
    assert curves[0] != curves[1]
    trainer = sessions[0].trainer
    state = [shard.tensor for shard in (trainer.weights() | trainer.optimizer_state()).values()]
    assert {tensor.dtype for tensor in state if tensor.is_floating_point()} == {torch.float32}
    assert torch.equal(trainer.engine.parameters["head"], trainer.weights()["head"].tensor.bfloat16())
