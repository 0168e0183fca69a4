"""Checkpoints, resuming and the run's folder, in one process."""

import io
import json
import os
import shutil
import stat

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_mome.errors import DivergedError
from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.schema import CheckpointSettings
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.store import shards as store
from mome_checkpoints.store.manifest import VERSION, _checksum
from mome_checkpoints.store.run_folder import RunFolder, find_checkpoint
from runs import assert_same_bits, losses, metrics, open_session, stored_tensors, train

SHORT = {"train__steps": 9, "checkpoint__every": 3, "eval__every": 4}


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(data, folder, **SHORT)
    return folder


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "run.lock"}


def test_a_stopped_and_moved_run_gives_the_bits_of_an_unbroken_one(data, unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "FILE_BYTES", 70_001)  # tensors span files
    assert train(data, tmp_path / "here", run__stop_after=5, **SHORT)["state"] == "stopped"
    moved_data = shutil.copytree(data, tmp_path / "data")
    assert train(moved_data, (tmp_path / "here").rename(tmp_path / "there"), **SHORT)["state"] == "finished"
    assert losses(tmp_path / "there") == losses(unbroken)
    assert_same_bits(stored_tensors(tmp_path / "there"), stored_tensors(unbroken))
    assert max(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) < 75_000


def test_steps_past_the_last_checkpoint_are_recorded_once(data, unbroken, copy):
    (copy / "checkpoints/step-9").rename(copy / "checkpoints/step-9.partial")
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1')
    train(data, copy, **SHORT)
    assert [record["step"] for record in metrics(copy)] == list(range(1, 10))
    assert losses(copy) == losses(unbroken)
    assert [event.step for event in EventAccumulator(str(copy)).Reload().Scalars("train/loss")] == list(range(1, 10))


def test_a_finished_run_is_left_as_it_is(data, copy):
    before = contents(copy / "checkpoints"), metrics(copy)
    assert train(data, copy, **SHORT)["val_bpb"] == metrics(copy)[-1]["val_bpb"]
    assert (contents(copy / "checkpoints"), metrics(copy)) == before


@pytest.mark.parametrize(
    "change", [{"eval__tokens": 50}, {"optim__matrix_lr": 0.05}, {"train__dtype": "bf16"}, {"eval__core": "a.zip"}]
)
def test_a_finished_run_refuses_settings_that_its_results_are_not_from(data, copy, change):
    before = contents(copy)
    with pytest.raises(SettingsError, match="has taken its 9 steps.*" + next(iter(change)).replace("__", ".")):
        train(data, copy, **SHORT, **change)
    assert contents(copy) == before


def test_a_finished_run_takes_settings_that_leave_its_results_true(data, copy):
    same_steps = {"train__tokens": 9 * 11 * 23, "train__micro_rows": 2, "run__timeout": 99, "eval__every": 1}
    assert train(data, copy, **same_steps)["val_bpb"] == metrics(copy)[-1]["val_bpb"]


def test_every_setting_that_changes_on_a_resume_is_printed_or_refused(data, few_facts, tmp_path):
    bank = {"bank__mode": "content", "bank__entries": 900, "bank__questions": 0.4, "train__steps": 3}
    train(data, tmp_path, run__stop_after=1, **bank)
    with pytest.raises(SettingsError, match=r"bank.questions is 0.9 but was 0.4"):
        train(data, tmp_path, **bank | {"bank__questions": 0.9})
    output = io.StringIO()
    train(data, tmp_path, output, bank__swap=0, memory__fetch="slots", run__timeout=99, **bank)
    assert [line for line in output.getvalue().splitlines() if " changes from " in line] == [
        "run.stop_after changes from 1 to 0",
        "run.timeout changes from 1800.0 to 99.0",
        "memory.fetch changes from 'rows' to 'slots'",
        "bank.swap changes from 0.5 to 0.0",
    ]
    assert [record.get("changed_from") for record in metrics(tmp_path)] == [None, {"bank.swap": 0.5}, None]


def test_records_hold_validation_and_memory_use(unbroken):
    assert [record["step"] for record in metrics(unbroken) if "val_bpb" in record] == [4, 8, 9]
    board = EventAccumulator(str(unbroken)).Reload()
    assert board.Scalars("val/bpb")[-1].value == pytest.approx(metrics(unbroken)[-1]["val_bpb"])
    for layer in (1, 3):
        assert 0.5 < board.Scalars(f"gate_strength/layer_{layer}")[-1].value < 1.5
        assert 2 <= board.Scalars(f"effective_slots/layer_{layer}")[-1].value <= 4
        shares = [board.Scalars(f"slot_usage_layer_{layer}/slot_{slot}")[-1].value for slot in range(4)]
        assert sum(shares) == pytest.approx(1)


@pytest.mark.parametrize(
    ("keep", "keep_every", "kept"), [(1, 0, [4, 7]), (2, 3, [3, 4, 6, 7]), (0, 0, [1, 2, 3, 4, 5, 6, 7])]
)
def test_retention(data, tmp_path, keep, keep_every, kept):
    """The rates start to fall after step 4."""
    train(data, tmp_path, train__steps=7, checkpoint__every=1, checkpoint__keep=keep, checkpoint__keep_every=keep_every)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [f"step-{step}" for step in kept]


def test_pruning_spares_a_checkpoint_that_other_ranks_are_writing(copy):
    folder = RunFolder(copy)
    folder.partial(12).mkdir()
    folder.prune(CheckpointSettings(keep=1))
    assert sorted(path.name for path in folder.checkpoints.iterdir()) == ["step-12.partial", "step-5", "step-9"]


def test_a_run_may_lie_in_a_folder_named_checkpoints(unbroken, tmp_path):
    assert find_checkpoint(shutil.copytree(unbroken, tmp_path / "checkpoints/mine")).provenance.step == 9


def test_stopping_on_a_skipped_step_keeps_the_checkpoint_before(data, tmp_path):
    train(data, tmp_path, run__stop_after=3)
    train(data, tmp_path, optim__residual_lr=1e38, run__stop_after=6, checkpoint__keep=1)
    assert RunFolder(tmp_path).steps() == [3, 6]


def test_checkpoint_files_follow_the_umask(unbroken):
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (unbroken / "checkpoints/step-9").iterdir()}
    assert modes == {stat.S_IMODE((unbroken / "metrics.jsonl").stat().st_mode)}


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: os.truncate(path, 100), os.remove])
@pytest.mark.parametrize("name", ["weights-*", "optimizer-*", "manifest.json", "settings.json", "tokenizer.json"])
def test_a_damaged_file_is_named_and_nothing_is_lost(data, copy, name, damage):
    (path,) = (copy / "checkpoints/step-9").glob(name)
    damage(path)
    before = contents(copy)
    with pytest.raises(CheckpointError, match=path.name):
        train(data, copy, **SHORT | {"train__steps": 12})
    assert contents(copy) == before


def test_a_checkpoint_from_a_later_release_is_refused(data, copy):
    path = copy / "checkpoints/step-9/manifest.json"
    content = json.loads(path.read_text()) | {"version": VERSION + 1}
    del content["checksum"]
    path.write_text(json.dumps(content | {"checksum": _checksum(content)}))
    with pytest.raises(CheckpointError, match=f"format version {VERSION + 1}"):
        train(data, copy, **SHORT)


@pytest.mark.parametrize(
    "change",
    [{"model__layers": 2}, {"memory__top_k": 1}, {"memory__kind": "none"}, {"run__seed": 1}, {"train__batch_rows": 5}],
)
def test_resuming_another_run_is_refused(data, copy, change):
    with pytest.raises(SettingsError, match=next(iter(change)).replace("__", ".") + ".*run.init_from"):
        train(data, copy, **SHORT, **change)


def test_resuming_on_other_data_is_refused(make_data, copy):
    with pytest.raises(SettingsError, match=r"another tokenizer.*another data set.*run.init_from"):
        train(make_data(3000), copy, **SHORT)


def test_init_from_takes_the_weights_and_nothing_else(data, unbroken, tmp_path):
    source = unbroken / "checkpoints/step-6"
    trainer = open_session(data, tmp_path, run__init_from=str(source), run__seed=7).trainer
    stored = stored_tensors(source)
    assert all(torch.equal(shard.tensor, stored[name]) for name, shard in trainer.weights().items())
    assert not any(shard.tensor.any() for shard in trainer.optimizer_state().values())

    train(data, tmp_path, run__init_from=str(unbroken), run__stop_after=1)
    train(data, tmp_path, run__stop_after=2)
    train(data, tmp_path, run__init_from=str(unbroken), run__stop_after=3)
    assert [record["step"] for record in metrics(tmp_path)] == [1, 2, 3]
    assert losses(tmp_path)[0] < losses(unbroken)[0] - 0.5


def test_init_from_refuses_what_does_not_fit(data, unbroken, copy, tmp_path):
    with pytest.raises(SettingsError, match=r"memory.slots is 5 but was 4"):
        train(data, tmp_path / "new", run__init_from=str(unbroken), memory__slots=5)
    with pytest.raises(CheckpointError, match="does not exist"):
        train(data, tmp_path / "new", run__init_from=str(tmp_path / "nowhere"))
    with pytest.raises(SettingsError, match=r"run.init_from is"):
        train(data, copy, run__init_from=str(unbroken))


def test_a_users_own_files_are_not_overwritten(data, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(CheckpointError, match=r"metrics.jsonl"):
        train(data, tmp_path)
    assert contents(tmp_path) == {tmp_path / "metrics.jsonl": b"mine"}


def test_repeated_skips_end_the_run_and_keep_its_good_checkpoint(data, tmp_path):
    train(data, tmp_path, run__stop_after=3)
    output = io.StringIO()
    with pytest.raises(DivergedError, match="steps 5 to 8"):
        train(data, tmp_path, output, optim__residual_lr=1e38, optim__max_skips=4, checkpoint__every=1)
    assert "step 5 skipped" in output.getvalue()
    assert metrics(tmp_path)[4]["grad_norm"] is None
    assert RunFolder(tmp_path).steps() == [3, 4]


def test_a_run_that_ends_diverged_is_an_error(data, tmp_path):
    with pytest.raises(DivergedError, match="last step"):
        train(data, tmp_path, optim__residual_lr=1e38, train__steps=4)


def test_checkpoints_saved_for_good_outlast_a_change_of_retention(data, tmp_path):
    train(data, tmp_path, run__stop_after=2, checkpoint__every=1, checkpoint__keep=0)
    train(data, tmp_path, run__stop_after=5, checkpoint__every=1, checkpoint__keep_every=4)
    train(data, tmp_path, run__stop_after=7, checkpoint__every=1, checkpoint__keep=1)
    assert RunFolder(tmp_path).steps() == [1, 2, 4, 7]


def test_slips_that_would_cost_a_runs_records_are_refused(data, copy):
    before = metrics(copy)
    with pytest.raises(SettingsError, match="9 are done"):
        train(data, copy, train__steps=5)
    with pytest.raises(SettingsError, match="is a checkpoint"):
        train(data, copy / "checkpoints/step-9")
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(CheckpointError, match="would erase"):
        train(data, copy, **SHORT)
    assert metrics(copy) == before


def test_an_edited_metrics_file_is_read_or_named(data, copy):
    path = copy / "metrics.jsonl"
    path.write_text("\n" + path.read_text())
    assert train(data, copy, **SHORT)["loss"] > 0
    path.write_text("a note\n" + path.read_text())
    with pytest.raises(CheckpointError, match="Line 1 of"):
        train(data, copy, **SHORT)
