"""A model that was trained on facts, through the commands."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from typer.testing import CliRunner

from megatron_mome.bank.editor import BankEditor
from megatron_mome.bank.entries import Fact
from megatron_mome.bank.fact_set import FactSet
from megatron_mome.settings.fields import SettingsError
from mome_checkpoints import bank_store
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.formats.export import export_model
from mome_checkpoints.open_model import open_model
from mome_checkpoints.store.lock import RunLock
from mome_data.errors import DataError
from mome_launch.commands.bank import bank as bank_commands
from mome_launch.inference.scoring import FactChoice, score_model
from runs import CPU, metrics, mome, train


def bank(*arguments):
    done = CliRunner().invoke(bank_commands, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(done.stdout)


@pytest.fixture
def run(taught, tmp_path):
    return shutil.copytree(taught, tmp_path / "run")


@pytest.fixture
def export(taught, tmp_path):
    export_model(open_model(str(taught)), tmp_path / "hf", torch.float32, 10**9)
    return tmp_path / "hf"


def test_unseen_edited_inserted_and_deleted_facts_are_answered_from_the_bank(taught, towns):
    scores = score_model(str(taught), CPU, None, [], FactChoice(towns, 100))["facts"]
    high = [scores["exact"], scores["object"], scores["hit_rate"]["1"]["all"], scores["oracle"]["exact"]]
    high += [scores["edit"][kind] for kind in ("to_related", "to_unrelated", "paraphrase")]
    assert (
        min(*high, scores["insert"]["after"], *scores["locality"].values(), metrics(taught)[-1]["fact_accuracy"]) > 0.85
    )
    assert max(scores["insert"]["before"], scores["delete"]["old_value"]) < 0.1 < 0.6 < scores["delete"]["unknown"]
    # The scores above come from the exact match. This one is the learned reader's.
    assert scores["no_exact_match"]["exact"] > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["none", "slot", "prompt"])
def test_the_controls_learn_and_are_scored(towns, tmp_path, mode):
    changes = {"bank__path": str(towns), "bank__entries": 8100, "bank__tasks": "object,relation,verification"}
    train("", tmp_path, recipe="explicitlm_demo", bank__mode=mode, train__steps=25, **changes)
    scores = score_model(str(tmp_path), CPU, None, [], FactChoice(towns, 12))["facts"]
    assert metrics(tmp_path)[-1]["loss"] < 0.6 * metrics(tmp_path)[0]["loss"]
    assert ("oracle" in scores, "edit" in scores, scores["items"]) == (mode != "none", mode == "slot", 12)


@pytest.mark.parametrize("stored", ["run", "export"])
def test_writes_take_effect_at_once_and_are_logged(stored, request, tmp_path):
    model = request.getfixturevalue(stored)
    assert bank("ask", model, "Kalo", "export")["answers"] == ["Salt", "Zinvalo"]
    bank("add", model, "Mimi Vale", "river", "Torbel", "--source", "an atlas")
    asked = bank("ask", model, " Mimi  Vale", "river")
    assert (asked["answer"], asked["reads"]["1"]["source"]) == ("Torbel", "an atlas" if stored == "run" else None)
    bank("edit", model, "Mimi Vale", "river", "-Sufi")
    assert bank("show", model, "Mimi Vale")["entries"][0]["value"] == "-Sufi"
    bank("edit", model, "Kalo", "export", "Gonren", "--old", "Salt")
    traced = bank("trace", model, "Kalo | export =")
    assert traced["text"] == " Gonren" and {step["reads"]["1"]["id"] for step in traced["tokens"]} == {0}
    assert len(bank("delete", model, "Kalo", "export")["changes"]) == 2
    assert bank("ask", model, "Kalo", "export")["answer"] == "unknown"
    assert [entry["subject"] for entry in bank("search", model, "VALE", "river")["entries"]] == ["Mimi Vale"]
    log = tmp_path / ("run/bank-log.jsonl" if stored == "run" else "hf.bank-log.jsonl")
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert [(record["new"] or {}).get("value") for record in records] == ["Torbel", "-Sufi", "Gonren", None, None]


@pytest.mark.slow
def test_transformers_follows_an_edit_and_the_export_keeps_no_trace_of_the_old_fact(export):
    before = {file.name for file in export.iterdir()}
    bank("delete", export, "Kalo", "export", "Zinvalo")
    assert mome("bank", "edit", export, "Kalo", "export", "Belfi").returncode == 0
    generate = transformers.pipeline("text-generation", str(export), trust_remote_code=True, device="cpu")
    assert generate(" Kalo | export =", do_sample=False)[0]["generated_text"] == " Kalo | export = Belfi"
    BankEditor(generate.model, generate.tokenizer).edit(Fact("Kalo", "export", "Gonren"))
    assert generate(" Kalo | export =", do_sample=False)[0]["generated_text"] == " Kalo | export = Gonren"
    entries = next(
        tensors["model.transformer.bank.entries"]
        for file in export.glob("*.safetensors")
        if "model.transformer.bank.entries" in (tensors := load_file(file))
    )
    assert not entries[1].any() and {file.name for file in export.iterdir()} == before
    assert not any(b"towns.csv" in file.read_bytes() for file in export.iterdir())


def test_a_write_that_cannot_be_made_changes_nothing(run, monkeypatch):
    before = bank("show", run)
    for arguments, message in [
        (["edit", "Kalo", "export", "Fi"], "has 2 values"),
        (["edit", "Nowhere", "river", "Fi"], "no fact Nowhere"),
        (["add", "Kalo", "river", "long " * 20], "an entry holds 40"),
        (["add", "Kalo", " ", "Fi"], "relation is empty"),
    ]:
        with pytest.raises(DataError, match=message):
            bank(arguments[0], run, *arguments[1:])
    with RunLock(run), pytest.raises(CheckpointError, match="in use"):
        bank("add", run, "Kalo", "river", "Fi")

    def full_disk(checkpoint):
        raise OSError("No space left")

    monkeypatch.setattr("mome_checkpoints.store.manifest.Checkpoint.write", full_disk)
    with pytest.raises(OSError, match="No space"):
        bank("add", run, "Kalo", "river", "Fi")
    assert bank("show", run) == before and not (run / bank_store.LOG).read_text()


def test_an_edit_outlasts_more_training_and_a_new_run(run, towns, tmp_path):
    bank("edit", run, "Kalo", "export", "Gonren", "--old", "Salt", "--source", "a letter")
    changes = {"recipe": "explicitlm_demo", "bank__path": str(towns), "bank__entries": 8192, "train__batch_rows": 12}
    train("", run, train__steps=221, **changes)
    train("", tmp_path / "next", run__init_from=str(run), train__steps=1, **changes)
    assert bank("show", tmp_path / "next", "Kalo")["entries"] == bank("show", run, "Kalo")["entries"]
    assert bank("show", run, "Kalo")["entries"][0]["source"] == "a letter"


def test_a_three_column_file_is_enough_to_train(towns, tmp_path):
    file = shutil.copy(towns.parent / "towns.csv", tmp_path)
    changes = {"recipe": "explicitlm_demo", "bank__path": str(file), "train__steps": 2}
    with pytest.raises(SettingsError, match=r"bank\.frozen=0\.2 of bank\.entries=100"):
        train("", tmp_path / "run", bank__entries=100, **changes)
    train("", tmp_path / "run", bank__entries=8192, **changes)
    assert bank("show", tmp_path / "run")["count"] == len(FactSet.load(towns).statements)
    (tmp_path / "towns.csv").write_text("a,b,c")
    with pytest.raises(SettingsError, match="other facts"):
        train("", tmp_path / "run", bank__entries=8192, **changes)


def test_a_new_run_adds_other_facts_to_the_bank_that_it_starts_with(run, tmp_path):
    (tmp_path / "more.csv").write_text("Kalo,export,Fi\nMimi Vale,river,Torbel")
    changes = {"recipe": "explicitlm_demo", "bank__path": str(tmp_path / "more.csv"), "train__steps": 1}
    with pytest.raises(SettingsError, match=r"run\.init_from"):  # and that leaves facts with another tokenizer behind
        train("", tmp_path / "next", train__freeze="backbone", **changes)
    train("", tmp_path / "next", run__init_from=str(run), **changes)
    before, after = (
        {(entry["subject"], entry["value"], entry["source"]) for entry in bank("show", model)["entries"]}
        for model in (run, tmp_path / "next")
    )
    assert after - before == {("Kalo", "Fi", "more.csv:1"), ("Mimi Vale", "Torbel", "more.csv:2")}
    assert {value for _, value, _ in before - after} == {"Salt", "Zinvalo"}


def test_any_entry_can_be_deleted_by_its_id(export):
    assert bank("delete", export, "--id", 0)["changes"][0]["old"]["value"] == "Salt"
    assert bank("ask", export, "Kalo", "export")["answers"] == ["Zinvalo"]


@pytest.mark.slow
def test_a_crowd_of_near_namesakes_changes_no_answer(taught, towns):
    scores = score_model(str(taught), CPU, None, [], FactChoice(towns, 40, crowd=True))["facts"]
    assert scores["entries"] > 8000 and scores["exact"] > 0.9 and scores["delete"]["unknown"] > 0.6


def test_a_deleted_fact_stays_deleted_in_a_run_that_starts_from_an_export(export, towns, tmp_path):
    bank("delete", export, "Kalo", "export")
    changes = {"bank__path": str(towns), "run__init_from": str(export), "train__steps": 1}
    train("", tmp_path / "next", recipe="explicitlm_demo", **changes)
    assert bank("show", tmp_path / "next", "Kalo")["entries"] == []
