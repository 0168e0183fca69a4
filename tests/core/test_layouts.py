"""Every layout equals one process, by the code of `mome check`."""

import functools
import json

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

from collectives import stuck_calls
from core_bundle import TASKS
from layout_cases import CASES, GENTLE, MODELS, QUICK_CASES, changes_of, data_of, run_cases, state_of, uses_deepspeed
from megatron_mome.evaluation.core import score_core
from megatron_mome.parallel.world import World
from mome_launch.commands.groups import groups
from mome_launch.inference.models import load_any
from mome_launch.run.check import compare_with_one_process
from runs import (
    arguments_for,
    assert_same_bits,
    mome,
    needs_deepspeed,
    open_session,
    run_ranks,
    slow_cases,
    stored_tensors,
    train,
)

# These start from a checkpoint that another engine wrote on two ranks.
HANDED_OVER = {"all zero3 recompute *": "all pipeline2", "all pipeline2 expert2 *": "all deepspeed *"}


def is_quick(ranks, case):
    return ranks == 2 and case in [*QUICK_CASES, "largest"]


def over_cases(ending=""):
    """Run a test for each case that has this ending."""

    def marked(ranks, case):
        marks = [] if is_quick(ranks, case) else [pytest.mark.slow]
        if uses_deepspeed(case):
            marks.append(needs_deepspeed)
        return pytest.param(ranks, case, marks=marks)

    chosen = [marked(ranks, case) for ranks, cases in CASES.items() for case in cases if case.endswith(ending)]
    return pytest.mark.parametrize(("ranks", "case"), chosen)


@pytest.fixture(scope="module")
def starts(data, documents, few_facts, tmp_path_factory):
    """Return a function that gives the folder in which each of the models that it is given has a checkpoint.

    One process writes them, at a step that leaves the next one to cross the end of an epoch.
    """
    folder = tmp_path_factory.mktemp("starts")
    epoch = len(open_session(data, folder).dataset.train)
    step = next(step for step in range(3, 12) if step * 11 % epoch + 11 > epoch)
    train(data, folder / "base", train__steps=3, memory__kind="none", model__backbone="llama", model__tied=True)
    groups(str(folder / "base"), data, folder / "groups.json")
    only_at_first = {
        "grouped": {"memory__groups": folder / "groups.json"},
        "frozen": {"run__init_from": folder / "base"},
    }

    def with_checkpoints(names):
        for name in names:
            if not (folder / name).exists():
                more = {key: str(path) for key, path in only_at_first.get(name, {}).items()}
                train(data_of(name, data), folder / name, run__stop_after=step, **MODELS[name], **more)
        return folder

    return with_checkpoints


@pytest.fixture(scope="module")
def results(data, starts, tmp_path_factory):
    """results(ranks, case) is each rank's result. results.out(ranks) is where they wrote."""
    out = functools.cache(lambda ranks: tmp_path_factory.mktemp(f"ranks{ranks}"))

    @functools.cache
    def launched(ranks, quick):
        cases = [case for case in CASES[ranks] if is_quick(ranks, case) == quick]
        earlier = launched(2, False)[0] if ranks > 2 else {}
        resumed = {
            case: earlier[by]["step"].after.folder.parents[1] for case, by in HANDED_OVER.items() if by in earlier
        }
        folder = starts(case.split()[0] for case in cases)
        place = tmp_path_factory.mktemp("quick") if quick else out(ranks)
        return run_ranks(run_cases, ranks, data, folder, place, cases, resumed)

    def of(ranks, case):
        return [result[case] for result in launched(ranks, is_quick(ranks, case))]

    of.out = out
    return of


@pytest.fixture
def alone(data, tmp_path):
    """One process with a case's model, taking each step in one micro-batch."""

    def opened(case, folder=tmp_path, **more):
        return open_session(data_of(case, data), folder, **MODELS[case.split()[0]], **{"train__micro_rows": 11} | more)

    return opened


def unequal(step, session):
    differences = compare_with_one_process(step, session.settings, session.dataset, session.trainer.backend)
    return [difference for difference in differences if not difference.equal]


@over_cases()
def test_a_step_equals_one_process(results, alone, ranks, case):
    got = results(ranks, case)[0]
    assert unequal(got["step"], alone(case, got["start"])) == []


@over_cases()
def test_resuming_restores_the_bits_and_samples(results, alone, ranks, case):
    got = results(ranks, case)
    session = alone(case, got[0]["start"])
    assert_same_bits(stored_tensors(got[0]["step"].before.folder), state_of(session))
    expected = session.samples(session.trainer.batcher.samples(session.trainer.steps_done))
    samples = [rank["samples"] for rank in got if rank["stage"] == 0]
    np.testing.assert_equal(tree_map(lambda *parts: np.concatenate(parts), *samples), expected)


@over_cases()
def test_validation_and_expert_loads_equal_one_process(results, alone, ranks, case):
    got = results(ranks, case)
    session = alone(case, got[0]["start"])
    score, usage, _ = session.validate()
    (step,) = session.steps(session.trainer.steps_done + 1)
    for rank in got:
        assert rank["validation"].score == pytest.approx(score, rel=1e-5)
        assert rank["validation"].usage.keys() == usage.keys()
        for layer, used in rank["validation"].usage.items():
            assert [used.gate, *used.slot_shares] == pytest.approx([usage[layer].gate, *usage[layer].slot_shares], 1e-2)
        assert [load for load in rank["loads"] if load] == step.expert_loads


@over_cases()
def test_core_during_training_equals_that_of_the_checkpoint(results, alone, ranks, case):
    got = results(ranks, case)
    model = load_any(str(got[0]["step"].before.folder), alone(case, got[0]["start"]).trainer.backend)
    assert [rank["core"] for rank in got] == [score_core(TASKS, model.scorer(World()), model.codec)] * ranks


@over_cases()
def test_collectives_come_in_an_order_that_is_safe_under_nccl(results, ranks, case):
    calls = [rank["calls"] for rank in results(ranks, case)]
    assert any(call[0] == "transfer" for call in calls[0]) == ("pipeline" in case)
    assert stuck_calls(calls) == {}


@pytest.mark.slow
def test_two_swapped_collectives_are_found(results):
    calls = [list(rank["calls"]) for rank in results(4, "all pipeline2 expert2 *")]
    place = next(
        place
        for place in range(50, 500)
        if calls[1][place][1] != calls[1][place + 1][1]
        and calls[1][place][2] == calls[1][place + 1][2]
        and len(calls[1][place][2]) > 1
    )
    calls[1][place : place + 2] = calls[1][place + 1], calls[1][place]
    assert stuck_calls(calls)


@over_cases("*")
def test_all_ranks_skip_a_step_that_one_spoils_and_go_on(results, ranks, case):
    assert [(rank["skip"], rank["skipped_after"]) for rank in results(ranks, case)] == [
        ((True, []), [False] * 2)
    ] * ranks


@over_cases("*")
def test_a_background_save_resumes_to_the_bits_of_an_unbroken_run(results, ranks, case):
    assert [rank["changed_by_resuming"] for rank in results(ranks, case)] == [[]] * ranks


@over_cases("*")
def test_runs_from_the_start_have_the_same_weights_and_losses(results, alone, ranks, case):
    got, session = results(ranks, case), alone(case, **GENTLE)
    weights = session.trainer.weights()
    for name, shard in (item for rank in got for item in rank["initial"].items()):
        assert torch.equal(shard.tensor, weights[name].tensor[shard.first_row :][: len(shard.tensor)]), name
    assert got[0]["losses"] == pytest.approx([result.loss for result in session.steps(20)], rel=1e-3)


@over_cases("*")
def test_bf16_gradients_are_summed_in_fp32(results, alone, ranks, case):
    """With micro-batches of one row, each is rounded alike under every layout. A bf16 sum would be off by 2e-3."""
    step = results(ranks, case)[0]["bf16"]
    session = alone(case, train__dtype="bf16", train__micro_rows=1)
    differences = compare_with_one_process(step, session.settings, session.dataset, session.trainer.backend)
    errors = {each.name: each.error for each in differences if each.group == "gradients"}
    # Tables, experts and what crosses a stage are rounded after sums that depend on the layout.
    loose = "pipeline" in case or "expert" in case
    limits = {name: 5e-2 if loose else 1e-2 if "table" in name else 5e-4 for name in errors}
    assert {name: error for name, error in errors.items() if not error < limits[name]} == {}


@pytest.mark.slow
def test_an_error_of_one_percent_in_one_table_is_found(results, alone):
    names = [difference.name for difference in unequal(results(3, "faulty")[0], alone("top2"))]
    assert "blocks.1.attention.memory.table:grad" in names


@pytest.mark.parametrize("ranks", [2, *slow_cases(1, 3, 4)])
def test_no_rank_ever_holds_more_than_its_share_of_a_table(results, ranks):
    assert max(results(ranks, "largest")) == pytest.approx(1 / ranks)


@pytest.mark.slow
def test_zero_shards_the_dense_state_and_each_rank_saves_its_share(results, alone):
    whole = sum(tensor.nbytes for name, tensor in state_of(alone("dense")).items())
    got = results(3, "dense plain")
    assert sum(rank["saved_bytes"] for rank in got) == whole
    assert max(rank["state_bytes"] for rank in got) < 0.4 * whole
    assert len(list(got[0]["step"].before.folder.glob("optimizer-*"))) == 3


@pytest.mark.slow
def test_the_norm_counts_replicas_once_and_shards_in_full(results):
    assert results(3, "norm") == [[13, 3]] * 3


@pytest.mark.slow
def test_ranks_that_own_or_want_no_rows_finish_the_step_and_the_save(results):
    assert results(3, "idle") == [([20, 10, 20], []), ([20], [1]), ([], [3])]
    assert stored_tensors(results.out(3) / "idle")["table"][:, 0, 0].tolist() == pytest.approx([9, 19])


@pytest.mark.slow
def test_ranks_whose_experts_get_no_tokens_finish_the_step_and_the_save(results, alone):
    step, loads = results(3, "starved")[0]
    assert not any(any(load[2:]) for load in loads)
    assert unequal(step, alone("moe")) == []


def test_the_check_command_passes_and_leaves_nothing(data, tmp_path):
    done = mome("check", *arguments_for(data, tmp_path / "run", **changes_of("all pipeline2")), "--nproc", 2, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["equal"], report["ranks"]) == (0, True, 2)
    assert {"loss", "table:grad", "table:exp_avg", "blocks.3.moe.balance"} <= report["errors"].keys()
    assert list(tmp_path.iterdir()) == []
