"""`mome check` passes a sound step in bf16 or compiled, and finds faults that fp32 cannot show."""

import json
from itertools import count

import pytest
import torch

from megatron_mome.model.block import FeedForward
from megatron_mome.model.experts import MixtureOfExperts
from mome_checkpoints.store.run_folder import RunFolder
from mome_launch.recipes.files import load_recipe
from mome_launch.reports.check import describe_faults, verdict_sheets
from mome_launch.run.check import record_step
from mome_launch.run.check_published import record_step_and_copies
from mome_launch.run.check_rounding import measure_rounding
from mome_launch.run.checking import check
from mome_launch.run.preflight import preflight
from runs import arguments_for, mome, open_session, slow_cases, train, values_for

BF16 = {"model__layers": 2, "model__width": 32, "model__head_dim": 16, "train__dtype": "bf16"}
MODELS = {
    "dense": BF16 | {"memory__kind": "none"},
    "mome": BF16,
    "moe": BF16 | {"moe__experts": 4},
    "engram": BF16 | {"memory__kind": "engram", "memory__hash_heads": 2, "memory__row_width": 8},
}
# In bf16, the second rank keeps its first copy of each query matrix, and adds nothing to the head's gradient.
FAULTY_RANK = """
import os

import torch

first_copies = {}


def spoil(module, arguments):
    kind = type(module).__name__
    if kind == "Attention" and module.query.weight.dtype == torch.bfloat16:
        copy = module.query.weight.data
        copy.copy_(first_copies.setdefault(module, copy.clone()))
    if kind == "Stage" and module.head.weight.dtype == torch.bfloat16:
        module.head.weight.register_hook(torch.zeros_like)


if os.environ.get("RANK") == "1":
    torch.nn.modules.module.register_module_forward_pre_hook(spoil)
"""


def checked(data, folder, **changes):
    settings = load_recipe("tiny", values_for(data, folder / "run", **changes))
    return check(settings, *preflight(settings, 1))


def failing(differences):
    return [each.name for each in differences if not each.equal]


def with_gradient_times(tensor, factor):
    return tensor.detach() + (tensor - tensor.detach()) * factor


@pytest.fixture(scope="module")
def start(data, tmp_path_factory):
    """Return a run of a model with memory and experts, after three steps."""
    folder = tmp_path_factory.mktemp("start")
    train(data, folder, run__stop_after=3, **MODELS["moe"])
    return folder


@pytest.fixture
def session(data, start):
    return open_session(data, start, **MODELS["moe"])


@pytest.fixture(scope="module")
def rounding(data, start):
    alone = open_session(data, start, train__micro_rows=11, **MODELS["moe"])
    return measure_rounding(RunFolder(start).latest(), alone.settings, alone.dataset, alone.trainer.backend)


@pytest.fixture
def beyond_rounding(rounding, tmp_path):
    """Return a function that takes a session's step, and names the tensors that are too far off."""
    return lambda session: failing(rounding.compare(record_step(session, RunFolder(tmp_path)).after))


@pytest.mark.parametrize("model", slow_cases(*MODELS))
def test_a_sound_bf16_run_passes(data, tmp_path, model):
    verdict = checked(data, tmp_path, **MODELS[model])
    report = json.loads(json.dumps(verdict.summary(), allow_nan=False))
    real = report["real_step"]
    assert (report["passed"], real["dtype"], real["beyond_rounding"]) == (True, "bf16", [])
    assert real["errors"]["head:grad"] > 100 * report["errors"]["head:grad"]
    assert real["errors"]["head:grad"] > 1e-4
    assert real["limits"]["norm"] < 0.05
    assert verdict_sheets(verdict)[1].notes == ["One step on 1 rank(s) differs only by rounding."]
    assert list(tmp_path.iterdir()) == []


def test_a_sound_step_is_within_rounding(session, beyond_rounding):
    assert beyond_rounding(session) == []


@pytest.mark.parametrize("factor", [2900, 2, 0.5, torch.nan])
def test_one_wrong_gradient_is_found(session, beyond_rounding, factor):
    session.trainer.engine.parameters["blocks.1.moe.expert_up"].register_hook(lambda grad: grad * factor)
    assert "blocks.1.moe.expert_up:grad" in beyond_rounding(session)


def test_a_dropped_micro_batch_is_found(session, beyond_rounding):
    def drop_the_second(stage, arguments, loss):
        return with_gradient_times(loss, 0 if next(micro_batches) == 1 else 1)

    micro_batches = count()
    session.trainer.engine.stages[0].register_forward_hook(drop_the_second)
    assert {"norm", "head:grad", "blocks.1.attention.memory.table:grad"} <= set(beyond_rounding(session))


def test_an_update_that_is_left_out_is_found(session, beyond_rounding):
    session.trainer.optimizer.step = lambda *steps: None
    found = beyond_rounding(session)
    assert {"head", "blocks.0.attention.output"} <= set(found)
    assert not any(name.endswith(":grad") for name in found)


def test_weights_that_are_a_step_old_are_found(session, tmp_path):
    session.trainer.engine.publish = lambda: None
    _, fresh = record_step_and_copies(session, RunFolder(tmp_path / "fresh"))
    _, stale = record_step_and_copies(session, RunFolder(tmp_path / "stale"))
    assert failing(fresh) == []
    assert {"head:copy", "blocks.1.moe.expert_up:copy"} <= set(failing(stale))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["moe", "mome in fp32"])
def test_a_gradient_that_is_wrong_only_when_compiled_is_found(data, tmp_path, monkeypatch, model):
    owner, method = (MixtureOfExperts, "run_experts") if model == "moe" else (FeedForward, "forward")
    sound = getattr(owner, method)

    def doubled_when_compiled(*arguments):
        return with_gradient_times(sound(*arguments), 2 if torch.compiler.is_compiling() else 1)

    changes = MODELS["moe"] if model == "moe" else BF16 | {"train__dtype": "fp32"}
    changes = changes | {"model__layers": 1, "train__compile": True, "train__micro_rows": 11}
    # The graphs are traced as ever, but not turned into C++, which takes minutes.
    with torch.compiler.set_stance(force_backend="aot_eager"):
        assert checked(data, tmp_path, **changes).passed
        torch.compiler.reset()
        monkeypatch.setattr(owner, method, doubled_when_compiled)
        verdict = checked(data, tmp_path, **changes)
    assert (verdict.summary()["equal"], verdict.passed) == (True, False)
    assert "compiled, torch kernels" in describe_faults(verdict)


@pytest.mark.slow
def test_the_command_fails_if_one_rank_has_old_weights_or_is_left_out(data, tmp_path):
    plugin = tmp_path / "faulty.py"
    plugin.write_text(FAULTY_RANK)
    changes = MODELS["moe"] | {"parallel__expert": 2, "run__plugins": plugin}
    done = mome("check", *arguments_for(data, tmp_path / "run", **changes), "--nproc", 2, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["equal"], report["passed"]) == (1, True, False)
    stale = [name for name in report["real_step"]["beyond_rounding"] if name.endswith(":copy")]
    assert stale == ["blocks.0.attention.query:copy", "blocks.1.attention.query:copy"]
    assert "head:grad" in report["real_step"]["beyond_rounding"]
    assert "blocks.0.attention.query:copy" in done.stderr.splitlines()[-1]
