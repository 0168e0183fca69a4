"""Runs on mixtures, and branches and cooldowns from their checkpoints."""

import io
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from megatron_mome.settings.fields import SettingsError
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.formats.importing import import_model
from mome_checkpoints.open_model import open_model
from mome_checkpoints.store.run_folder import RunFolder
from mome_data.errors import DataError
from mome_data.mixture import ROWS_PER_SOURCE
from mome_launch.analysis.comparison import compare_runs
from mome_launch.analysis.records import read_runs
from mome_launch.inference.scoring import TextChoice, score_model
from mome_launch.recipes.files import as_arguments, load_recipe, settings_from
from mome_launch.recipes.listing import recipe_toml
from mome_launch.reports.comparison import print_comparison, write_comparison_page
from mome_launch.run.jobs import require_startable
from mome_launch.run.plan import plan_run
from runs import CPU, assert_same_bits, losses, metrics, mome, open_session, stored_tensors, train, values_for

# The rates rise until step 2, and fall from step 6.
TRUNK = {"model__layers": 1, "train__steps": 10, "optim__warmup": 0.2, "optim__warmdown": 0.4, "eval__tokens": 0}
SAVES = {"checkpoint__every": 4, "checkpoint__keep": 0}


@pytest.fixture(scope="module")
def other(data, make_data, tmp_path_factory):
    made = make_data(4000, tokenizer=data, validation=slice(-4000, -3000))
    return shutil.move(made, tmp_path_factory.mktemp("other") / "other")


@pytest.fixture(scope="module")
def mix(data, other):
    return lambda first, second: {"data__path": "", "data__mix": {data: first, other: second}}


@pytest.fixture(scope="module")
def trunk(data, mix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trunk")
    train(data, folder, **TRUNK | SAVES | mix(0.7, 0.3))
    return folder


def branch(data, trunk, step, folder, **changes):
    """Train a branch with the trunk's model and mixture, and return what it printed."""
    said = io.StringIO()
    origin = {"run__branch_from": trunk / f"checkpoints/step-{step}", "data__path": ""}
    train(data, folder, said, **TRUNK | origin | changes)
    return said.getvalue()


def test_a_mixture_is_scored_by_source_as_eval_scores_its_sets(data, other, trunk):
    scored = score_model(str(trunk), CPU, TextChoice([str(data), str(other)], "text", None, 0), [])["sets"]
    first, second = scored.values()
    last = metrics(trunk)[-1]
    assert [last["val_bpb/set"], last["val_bpb/other"]] == pytest.approx([first["bpb"], second["bpb"]], rel=1e-5)
    # In a text of 70 and 30 tokens from each.
    text_bytes = np.array([70 * first["bytes"] / first["tokens"], 30 * second["bytes"] / second["tokens"]])
    assert last["val_bpb"] == pytest.approx(text_bytes @ [first["bpb"], second["bpb"]] / text_bytes.sum(), rel=1e-5)


def test_plan_and_train_give_each_sources_tokens_and_epochs(data, mix, trunk):
    said = io.StringIO()
    summary = train(data, trunk, said, **TRUNK | SAVES | mix(7, 3))
    planned = plan_run("tiny", values_for(data, trunk, **TRUNK | mix(7, 3)))["sources"]
    assert [source["tokens"] for source in planned] == [77 * 23, 33 * 23]
    assert [source | {"val_bpb": None} for source in summary["sources"]] == [
        each | {"val_bpb": None} for each in planned
    ]
    assert "other: 30.0% of a batch; 759 tokens" in said.getvalue()


def test_a_branch_that_changes_nothing_equals_its_trunk_and_so_does_a_branch_of_that(data, trunk, tmp_path):
    files = {path: path.stat().st_mtime_ns for path in trunk.rglob("*")}
    branch(data, trunk, 4, tmp_path / "first", run__stop_after=7)
    assert "branching from" in branch(data, tmp_path / "first", 7, tmp_path / "second")
    assert losses(tmp_path / "first") + losses(tmp_path / "second") == losses(trunk)[4:]
    assert_same_bits(stored_tensors(tmp_path / "second"), stored_tensors(trunk))
    assert {path: path.stat().st_mtime_ns for path in trunk.rglob("*")} == files


def test_a_branch_keeps_its_trunks_softmax_groups(data, tmp_path):
    groups = {"train__softmax_groups": 4, "train__full_softmax": 0.3}
    train(data, tmp_path / "trunk", **TRUNK | SAVES | groups)
    branch(data, tmp_path / "trunk", 4, tmp_path / "branch")
    assert losses(tmp_path / "branch") == losses(tmp_path / "trunk")[4:]


def test_a_branch_keeps_its_trunks_fp8(data, tmp_path):
    sizes = {"train__batch_rows": 16, "train__micro_rows": 16}  # FP8 takes only multiples of 16
    shared = sizes | {"train__dtype": "bf16", "model__width": 64, "model__head_dim": 16}
    train(data, tmp_path / "trunk", train__fp8=True, **TRUNK | SAVES | shared)
    branch(data, tmp_path / "trunk", 4, tmp_path / "branch", **shared)
    assert losses(tmp_path / "branch") == losses(tmp_path / "trunk")[4:]


def test_each_source_goes_on_where_it_was(data, mix, trunk, tmp_path):
    def rows_read(folder, numbers, **changes):
        return open_session(data, folder, **TRUNK | changes)._order.read(numbers)[1].tolist()

    in_the_trunk = rows_read(trunk, range(400), **mix(7, 3))
    origin = {"run__branch_from": trunk / "checkpoints/step-4"}
    with_branch = in_the_trunk[:44] + rows_read(tmp_path, range(44, 110), **origin | mix(1, 2))
    for source in (0, 1):
        its, next_in_the_trunk = (
            [row for row in rows if row // ROWS_PER_SOURCE == source] for rows in (with_branch, in_the_trunk)
        )
        assert its == next_in_the_trunk[: len(its)]
    assert sorted(Counter(row // ROWS_PER_SOURCE for row in with_branch[44:]).values()) == [22, 44]


@pytest.mark.parametrize(("step", "rate"), [(4, 1.0), (8, 0.5)])
def test_a_cooldown_goes_on_from_the_trunks_values_with_no_jump(data, mix, trunk, tmp_path, step, rate):
    changes = TRUNK | {"run__branch_from": trunk / f"checkpoints/step-{step}", "train__cooldown": 5} | mix(1, 1)
    cooling = open_session(data, tmp_path, **changes).trainer.schedule
    before = open_session(data, trunk, **TRUNK | mix(7, 3)).trainer.schedule
    assert (cooling.muon(step), cooling.adam("head", step)) == (before.muon(step), before.adam("head", step))
    assert cooling.muon(step + 4)["decay"] == pytest.approx(before.muon(step)["decay"] / 5)

    train(data, tmp_path / "whole", **changes)
    train(data, tmp_path / "broken", run__stop_after=step + 2, **changes)
    train(data, tmp_path / "broken", **changes)
    rates = {record["step"]: record["lr_scale"] for record in metrics(tmp_path / "broken")}
    assert rates == pytest.approx({step + 1 + done: rate * (5 - done) / 5 for done in range(5)})
    assert_same_bits(stored_tensors(tmp_path / "broken"), stored_tensors(tmp_path / "whole"))


@pytest.mark.parametrize("can_link", [True, False])
def test_a_branch_outlasts_its_trunk_once_it_is_launched(data, trunk, tmp_path, monkeypatch, can_link):
    copy = shutil.copytree(trunk, tmp_path / "trunk")
    if not can_link:
        monkeypatch.setattr(os, "link", lambda *_: open("/"))  # noqa: PTH123, SIM115
    changes = TRUNK | {"run__branch_from": copy / "checkpoints/step-8", "data__path": ""}
    require_startable(load_recipe("tiny", values_for(data, tmp_path / "branch", **changes)), 1)
    assert (copy / "checkpoints/step-8/settings.json").stat().st_nlink == 1 + can_link
    shutil.rmtree(copy)
    train(data, tmp_path / "branch", **changes)
    assert losses(tmp_path / "branch") == losses(trunk)[8:]


def test_a_finished_run_keeps_the_start_of_its_fall_and_goes_on_from_there_without_a_second_warm_up(data, tmp_path):
    saves = {"checkpoint__every": 4, "checkpoint__keep": 1}
    train(data, tmp_path / "run", **TRUNK | saves)
    assert RunFolder(tmp_path / "run").steps() == [6, 10]
    branch(data, tmp_path / "run", 6, tmp_path / "longer", train__steps=100, run__stop_after=8)
    assert [record["lr_scale"] for record in metrics(tmp_path / "longer")] == [1, 1]

    said = io.StringIO()
    train(data, tmp_path / "run", said, **TRUNK | saves | {"train__steps": 12})
    assert "extending a run that had finished at step 10" in said.getvalue()
    assert f"--run.branch_from {tmp_path}/run/checkpoints/step-6" in said.getvalue()


def test_compare_draws_a_branch_from_where_it_left_and_shows_each_source(data, mix, trunk, tmp_path, capsys):
    said = branch(data, trunk, 4, tmp_path / "cooled", train__cooldown=3, **mix(0, 1))
    assert "data.mix changes from" in said and "train.steps changes from 10 to 7" in said
    result = compare_runs(read_runs([trunk, tmp_path / "cooled"]))
    whole, cooled = result["groups"]
    assert cooled["branch"] == {"origin": str(trunk / "checkpoints/step-4"), "step": 4}
    assert cooled["curves"]["loss"]["tokens"] == whole["curves"]["loss"]["tokens"][4:7]
    assert cooled["bpb_by_source"]["other"]["mean"] == cooled["bpb"]["mean"] != cooled["bpb_by_source"]["set"]["mean"]
    print_comparison(result)
    assert "bpb on each source" in capsys.readouterr().out
    assert cooled["curves_by_source"]["other"]["mean"] == [cooled["bpb"]["mean"]]
    write_comparison_page(tmp_path / "page.html", result)
    assert "On other" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("step", "changes", "message"),
    [
        (4, {"model__layers": 2}, "run.branch_from=.* does not fit this run: model.layers is 2 but was 1"),
        (4, {"run__seed": 1}, "run.seed is 1 but was 42"),
        (4, {"train__batch_rows": 5}, "train.batch_rows is 5 but was 11"),
        (4, {"train__cooldown": 3, "optim__head_lr": 0.5}, "would jump: optim.head_lr is 0.5 but was 0.004"),
        (5, {}, "run.branch_from=.*does not exist.*at steps 4, 6, 8, 10"),
        (10, {}, "is at step 10, and this run would stop at 10. Raise train.steps"),
        (10, {"train__cooldown": 3}, "has cooled down already.*such as .*step-6"),
        (4, {"train__cooldown": 3, "run__branch_from": ""}, "train.cooldown is for a branch"),
        (4, {"data__mix": {"nowhere": 1}}, "data.mix: .*nowhere does not exist"),
    ],
)
def test_a_branch_that_cannot_be_is_refused_by_its_key_and_links_nothing(data, trunk, tmp_path, step, changes, message):
    with pytest.raises((SettingsError, CheckpointError, DataError), match=message):
        branch(data, trunk, step, tmp_path, **changes)
    assert not RunFolder(tmp_path).trunk.exists()


def test_a_branch_refuses_other_data_at_its_trunks_path_and_an_imported_model(data, other, tmp_path):
    train(shutil.copytree(data, tmp_path / "set"), tmp_path / "run", run__stop_after=4, **TRUNK)
    import_model(open_model(str(tmp_path / "run")), tmp_path / "imported")
    with pytest.raises(SettingsError, match=r"run.branch_from=.* has no optimizer state.*run.init_from"):
        train(data, tmp_path / "branch", run__branch_from=tmp_path / "imported", **TRUNK)
    shutil.rmtree(tmp_path / "set")
    shutil.copytree(other, tmp_path / "set")
    with pytest.raises(SettingsError, match=r"data.path: .*set is another data set than the trunk read there"):
        branch(data, tmp_path / "run", 4, tmp_path / "branch")


def test_a_branch_resumes_by_the_same_command_after_its_project_has_moved(data, trunk, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trunk, tmp_path / "project/trunk").parent)
    branch(data, Path("trunk"), 4, "branch", run__stop_after=5)
    monkeypatch.chdir((tmp_path / "project").rename(tmp_path / "moved"))
    assert "resuming" in branch(data, Path("trunk"), 4, "branch", run__stop_after=6)


def test_only_branches_of_like_trunks_are_seeds_of_one_experiment(data, mix, tmp_path):
    for seed, weights in enumerate([(1, 1), (1, 1), (1, 3)]):
        train(data, tmp_path / f"trunk{seed}", run__seed=seed, run__stop_after=4, **TRUNK | mix(*weights))
        branch(data, tmp_path / f"trunk{seed}", 4, tmp_path / f"cooled/{seed}", train__cooldown=1, **mix(1, 0))
    assert [group["seeds"] for group in compare_runs(read_runs([tmp_path / "cooled"]))["groups"]] == [[0, 1], [2]]


def test_a_branch_needs_a_folder_of_its_own_also_to_be_planned(data, trunk):
    with pytest.raises(SettingsError, match=r"give the branch a run.dir of its own"):
        plan_run("tiny", values_for(data, trunk, run__branch_from=trunk / "checkpoints/step-4", **TRUNK))


def test_a_resume_refuses_other_shares_and_points_to_a_branch(data, mix, trunk):
    with pytest.raises(SettingsError, match=r"data.mix=.* has other data sets or shares .* run.branch_from"):
        train(data, trunk, **TRUNK | mix(1, 1))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": -1}, 'data.mix."a"=-1.0 is out of range'),
        ({"a": "much"}, 'data.mix."a"=.much. must be a number'),
        ({"a": float("nan")}, "must be a number"),
        ({"a": True}, "must be a number"),
        ({"a": 0, "b": 0}, "data.mix has only weights of 0"),
        ({"a": {"b": 1}}, "data.mix: a is a table"),
        ("a,b", "data.mix needs a weight for each path"),
        (["a", "b"], "data.mix needs a weight for each path"),
        ("a=1,a=2", "data.mix names 'a' twice"),
        ({"s3://key:secret@bucket/a": 1}, "^(?!.*key:secret).*data.mix"),
        (dict.fromkeys(map(str, range(401)), 1), "the most is 400"),
    ],
)
def test_bad_weights_are_refused_by_their_key(value, message):
    with pytest.raises((SettingsError, DataError), match=message):
        load_recipe("tiny", {"data.mix": value})


def test_a_mixture_is_the_same_from_a_file_the_command_line_and_python(tmp_path):
    weights = {"data/v1.2, new": 0.75, "s3://bucket/lang=é": 0.25}
    (tmp_path / "mine.toml").write_text(recipe_toml("demo", {"data.mix": weights}), encoding="utf-8")
    assert load_recipe(tmp_path / "mine.toml", {}).data == load_recipe("demo", {"data.mix": weights}).data
    assert settings_from(as_arguments("demo", {"data.mix": weights})).data.mix == weights
    assert settings_from(["demo", "--data.mix", "a=3, b/c=d=1"]).data.mix == {"a": 3, "b/c=d": 1}
    assert load_recipe(tmp_path / "mine.toml", {"data.path": "one"}).data.paths == ["one"]


@pytest.mark.slow
def test_a_branch_on_two_ranks_reads_the_same_mixture(data, mix, trunk, other, tmp_path):
    branch(data, trunk, 4, tmp_path / "alone", train__cooldown=3, **mix(1, 3))
    values = TRUNK | {"run__branch_from": trunk / "checkpoints/step-4", "train__cooldown": 3} | mix(1, 3)
    done = mome("launch", *as_arguments("tiny", values_for(data, tmp_path / "two", **values)), "--nproc", 2)
    assert done.returncode == 0, done.stderr
    for key in ("loss", "val_bpb", "val_bpb/other"):
        assert metrics(tmp_path / "two")[-1][key] == pytest.approx(metrics(tmp_path / "alone")[-1][key], rel=1e-4)
