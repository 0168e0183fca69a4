"""Plans against what four real ranks hold and send, and profiles against the steps that they split."""

import gzip
import json
import time
from dataclasses import replace
from pathlib import Path

import pytest

from measuring import measure_layouts
from megatron_mome.planning.cluster import Cluster
from megatron_mome.planning.gpus import GPUS, gpu_called
from megatron_mome.planning.memory import certain_bytes, memory_bytes
from megatron_mome.planning.plan import make_estimator, make_plan
from megatron_mome.planning.rows import RowCounter
from megatron_mome.planning.shape import planned_config
from mome_data.dataset import Dataset
from mome_launch.bench.stopwatch import Stopwatch
from mome_launch.recipes.files import load_recipe
from mome_launch.run import training as run
from mome_launch.run.plan import plan_run
from runs import arguments_for, mome, open_session, run_ranks, values_for

SHAPE = {"memory__slots": 24, "train__batch_rows": 14, "train__micro_rows": 2}
ENGRAM = {"memory__kind": "engram", "memory__layers": [0, 1, 3], "memory__hash_heads": 3, "memory__row_width": 192}
LAYOUTS = {
    "data parallel": {"train__dtype": "bf16"},
    "two copies of a bigram table": {"memory__rows": "bigram", "parallel__table": 2, "parallel__zero": 0},
    "engram in a pipeline": ENGRAM | {"parallel__pipeline": 2, "optim__table": "rowwise"},
    "pipeline and experts": {"moe__experts": 4, "parallel__pipeline": 2, "parallel__expert": 2},
}


def cluster_of(gpus, name="h100"):
    return Cluster(gpus, GPUS[name], 0.45, 400)


@pytest.fixture(scope="module")
def text(make_data):
    return make_data(150_000, vocab_size=997, seq_len=41)


@pytest.fixture(scope="module")
def measured(text, tmp_path_factory):
    layouts = [SHAPE | changes for changes in LAYOUTS.values()]
    return run_ranks(measure_layouts, 4, text, tmp_path_factory.mktemp("measured"), layouts)


@pytest.mark.slow
@pytest.mark.parametrize(("index", "name"), list(enumerate(LAYOUTS)))
def test_state_and_exchange_are_within_a_tenth_of_the_measured_bytes(measured, text, index, name):
    settings = load_recipe("tiny", values_for(text, "unused", **SHAPE, **LAYOUTS[name]))
    estimate = make_estimator(settings, Dataset(text), cluster_of(4))
    ranks = [each["layouts"][index] for each in measured]
    for stage in estimate.stages(settings):
        planned = memory_bytes(stage)
        for kind in ranks[0]["held"]:
            most = max(rank["held"][kind] for rank in ranks[stage.stage * stage.data_size :][: stage.data_size])
            assert planned[kind] == pytest.approx(most, rel=0.1), (stage.stage, kind)
    assert estimate(settings)["sent_bytes"]["total"] == pytest.approx(sum(rank["sent"] for rank in ranks) / 4, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("index", "name"), list(enumerate(LAYOUTS)))
def test_the_state_that_a_refusal_counts_is_really_held(measured, text, index, name):
    settings = load_recipe("tiny", values_for(text, "unused", **SHAPE, **LAYOUTS[name]))
    kinds = ("weights", "gradients", "optimizer", "table_shards")
    held = [sum(each["layouts"][index]["held"][kind] for kind in kinds) for each in measured]
    for stage in make_estimator(settings, Dataset(text), cluster_of(4)).stages(settings):
        of_stage = held[stage.stage * stage.data_size :][: stage.data_size]
        for dense, real in ((stage.dense, max(of_stage)), (stage.dense.of_mean_rank(), sum(of_stage) / len(of_stage))):
            assert sum(certain_bytes(stage, dense)[kind] for kind in kinds) == pytest.approx(real, rel=0.03)


@pytest.mark.slow
def test_each_rank_of_a_pipeline_has_parts_that_add_up_to_its_step(measured):
    profile = measured[0]["profile"]
    assert [rank["stage"] for rank in profile["ranks"]] == [0, 0, 1, 1]
    for rank in profile["ranks"]:
        assert all(rank["parts_ms"].values())
        assert sum(rank["parts_ms"].values()) == pytest.approx(rank["step_ms"], rel=0.05)


@pytest.mark.slow
def test_no_collective_outlasts_the_trace(measured):
    """It would write its end to the profiler's freed memory, and the rank would crash at some later time."""
    assert [rank["late_gathers"] for rank in measured] == [[0]] * 4


@pytest.mark.slow
def test_ranks_of_a_machine_share_its_room_for_copies_and_agree(measured):
    assert [rank["copies_fit"] for rank in measured] == [[True, False, False]] * 4


def test_time_goes_to_the_part_that_spent_it(data, tmp_path, monkeypatch):
    """On a clock that moves only when the test says so."""
    session, now = open_session(data, tmp_path), [0]

    def spend(seconds):
        now[0] += seconds

    monkeypatch.setattr(time, "perf_counter", lambda: spend(1e-9) or now[0])
    block = session.trainer.engine.stages[0].blocks["1"]
    block.register_forward_hook(lambda *_: spend(1))
    block.attention.output.weight.register_hook(lambda _: spend(10))
    loop, stopwatch = session.steps(5), Stopwatch(session.trainer)
    with stopwatch.running():
        next(loop)
    next(loop)
    assert {part: round(spent) for part, spent in stopwatch.seconds().items() if round(spent)} == {
        "forward": 3,
        "backward": 30,
    }


def test_the_profile_command_compares_with_no_memory_and_writes_only_a_trace(data, tmp_path):
    arguments = ["profile", *arguments_for(data, tmp_path / "run"), "--steps", 1, "--out", tmp_path / "traces"]
    done = mome(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["memory_cost"] == pytest.approx(result["without_memory"]["tokens_per_s"] / result["tokens_per_s"] - 1)
    trace = Path(result["ranks"][0]["trace"])
    assert "mome/fetch" in {event["name"] for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]}
    assert sorted(tmp_path.rglob("*")) == [trace.parent, trace]
    assert "name a new or empty folder" in mome(*arguments).stderr


def test_engram_of_51b_parameters_fits_one_node_by_either_way():
    rowwise = plan_run("d24_engram_51b", gpus=8)
    assert rowwise["table_parameters"] == 320_001_446 * 160
    assert rowwise["estimates"]["fits"]
    assert rowwise["estimates"]["memory_bytes"]["table_shards"] == pytest.approx(320e6 * 648 / 8, rel=1e-4)

    adamw = plan_run("d24_engram_51b", {"optim.table": "adamw"}, gpus=8, host_memory=1000)
    assert not adamw["estimates"]["fits"]
    in_host = adamw["layouts"][0]
    assert in_host["options"]["memory.place"] == "host"
    assert in_host["host_bytes"]["table_shards"] == pytest.approx(320e6 * 1924, rel=1e-4)
    # There is no room for a second copy of the table, so training waits while the node writes at 2 GB/s.
    assert in_host["save"] == {
        "bytes": pytest.approx(626e9, 0.01),
        "streams": True,
        "pause_s": pytest.approx(313, 0.01),
    }


def test_the_planned_host_link_carries_the_rows_that_are_really_staged(text, tmp_path):
    session = open_session(text, tmp_path, memory__place="host", memory__kind="engram", memory__rows_per_head=20_000)
    staged = [
        sum(tensor.nbytes for tensor in session.trainer.tables["table"].store._staged.state.tensors())
        for _ in session.steps(5)
    ]
    planned = make_estimator(session.settings, Dataset(text), cluster_of(1))(session.settings)
    assert planned["host_link_bytes"] == pytest.approx(2 * sum(staged) / 5, rel=0.1)


def test_a_plan_without_data_has_the_papers_counts_and_says_what_it_assumes(tmp_path):
    done = mome("plan", "d24_mome_100b", "--gpus", 8, "--data.path", "not/yet", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    expected = ["1,386,780,912 parameters", "5,300,786,304 per token", "200,000 steps", "Estimates, not measurements"]
    assert [
        words for words in [*expected, "32,768 and sequences of 2,048", "not/yet"] if words not in done.stdout
    ] == []
    assert not list(tmp_path.iterdir())


def test_a_plan_counts_as_the_run_does(data, tmp_path):
    settings = load_recipe("tiny", values_for(data, tmp_path, train__tokens=1000))
    plan = plan_run("tiny", values_for(data, tmp_path, train__tokens=1000))
    with (tmp_path / "output").open("w") as stream:
        summary = run.train(settings, run.RunFolder(tmp_path), Dataset(data), stream)[1]
    assert all(plan[key] == summary[key] for key in ("parameters", "steps", "epochs"))


def test_a_listed_layout_fits_when_its_options_are_given():
    plan = make_plan(load_recipe("d24_moe_mome_100b", {}), None, cluster_of(2, "a100-40gb"))
    assert not plan["estimates"]["fits"]
    assert len(plan["layouts"]) > 1
    for layout in plan["layouts"]:
        settings = load_recipe("d24_moe_mome_100b", layout["options"])
        assert make_estimator(settings, None, cluster_of(2))(settings)["memory_bytes"] == layout["memory_bytes"]
        assert layout["memory_bytes"]["total"] < 40e9


def test_random_tokens_read_as_many_rows_as_english_did():
    config = make_estimator(load_recipe("d12_mome_c1_m6", {}), None, cluster_of(1)).config
    counter = RowCounter(config, 256, None)
    shares = [counter.distinct(rows, config.memory_layers) / 32_768 for rows in (4, 32, 256)]
    assert shares == pytest.approx([0.08, 0.32, 0.81], rel=0.03)


def test_counting_some_of_engrams_rows_gives_the_count_of_all(monkeypatch):
    settings = load_recipe("small", {"memory.kind": "engram", "memory.layers": [1, 2], "model.vocab_size": 1000})
    config = replace(planned_config(settings, None), context=64)

    def counts():
        counter = RowCounter(config, 32, None)
        return [counter.distinct(4, [1]), *counter.by_owner(32, [1, 2], 4)]

    exact = counts()
    monkeypatch.setattr("megatron_mome.planning.rows._KEPT_READS", 2**16)
    assert counts() != exact
    assert counts() == pytest.approx(exact, rel=0.03)


def test_cards_are_known_by_their_drivers_names():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-40GB", "NVIDIA A100 80GB PCIe"]
    assert [gpu_called(name).name for name in names] == ["h100", "h100-pcie", "a100-40gb", "a100"]
    assert gpu_called("NVIDIA B200").memory == 180e9
    assert gpu_called("NVIDIA RTX A1000") is None


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--gpu", "z9"], "h100, h100-nvl"), (["--gpus", 3, "--parallel.pipeline", 2], "does not divide the 3 ranks")],
)
def test_an_impossible_plan_is_refused(options, message):
    done = mome("plan", "tiny", *options)
    assert done.returncode == 1
    assert message in done.stderr
