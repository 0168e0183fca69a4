"""A run saves before it scores, stops in the middle of any score, and takes that score when it resumes."""

import itertools
import json

import pytest

from core_bundle import write_bundle
from megatron_mome.bank.building import BankInputs
from mome_checkpoints.store.run_folder import RunFolder
from mome_launch.cluster.preemption import StopRequested
from mome_launch.run.bank_build import build_bank
from runs import assert_same_bits, metrics, stored_tensors, train

SCORES = ("val_bpb", "fact_accuracy", "core")


@pytest.fixture(scope="module")
def scored(data, tmp_path_factory):
    """Settings under which both steps get all three scores, and only the second is due to be saved."""
    folder = tmp_path_factory.mktemp("scored")
    (folder / "facts.csv").write_text("\n".join(f"a{number},is,b" for number in range(80)))
    build_bank(BankInputs([folder / "facts.csv"], tokenizer=data, length=16, held_out=0.6), folder / "facts")
    bank = {"bank__mode": "content", "bank__entries": 900, "bank__every": 1, "bank__path": str(folder / "facts")}
    core = {"eval__core": str(write_bundle(folder / "core.zip")), "eval__core_every": 1, "eval__core_items": 2}
    return {"train__steps": 2, "model__layers": 1, "eval__every": 1, "eval__tokens": 400} | bank | core


def untimed(folder):
    return [record | {"tokens_per_s": 0, "mfu": 0} for record in metrics(folder)]


@pytest.mark.slow
def test_a_run_that_is_stopped_at_any_point_ends_like_an_unbroken_one(data, scored, tmp_path):
    looks = itertools.count(1)
    summary = train(data, tmp_path / "unbroken", wants_stop=lambda: not next(looks), **scored)
    reached = []
    for last_look in range(1, next(looks)):
        folder, left = tmp_path / str(last_look), itertools.count(last_look - 1, -1)
        try:
            stopped = train(data, folder, wants_stop=lambda left=left: next(left) <= 0, **scored)
        except StopRequested:  # during start-up
            assert not (folder / "metrics.jsonl").exists()
            continue
        last = metrics(folder)[-1]
        assert RunFolder(folder).steps() == list(range(1, last["step"] + 1))  # the rates start to fall after step 1
        assert json.loads((folder / "status.json").read_text()) == {"state": "preempted", "step": stopped["step"]}
        reached.append((last["step"], sum(name in last for name in SCORES)))

        resumed = train(data, folder, **scored)
        assert [resumed[key] for key in ("state", *SCORES)] == [summary[key] for key in ("state", *SCORES)]
        assert untimed(folder) == untimed(tmp_path / "unbroken")
        assert_same_bits(stored_tensors(folder), stored_tensors(tmp_path / "unbroken"))
    # Each score of each step was cut off both before it began and between its batches.
    assert all(reached.count(point) >= 2 for point in itertools.product((1, 2), range(len(SCORES))))


def test_a_job_that_dies_while_it_validates_has_saved_and_recorded_the_step(data, tmp_path):
    changes = {"train__steps": 3, "eval__every": 2, "checkpoint__every": 2, "checkpoint__background": False}
    folder = tmp_path / "died"

    def die_after_the_second_step():
        if (folder / "metrics.jsonl").exists() and len(metrics(folder)) == 2:
            raise MemoryError
        return False

    with pytest.raises(MemoryError):
        train(data, folder, wants_stop=die_after_the_second_step, **changes)
    assert RunFolder(folder).steps() == [2] and "val_bpb" not in metrics(folder)[-1]
    # A tool has rewritten the lines without their spare room.
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in metrics(folder)))
    train(data, folder, **changes)
    train(data, tmp_path / "unbroken", **changes)
    assert untimed(folder) == untimed(tmp_path / "unbroken")
