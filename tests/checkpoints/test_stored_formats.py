"""What users stored opens in every later release. Add a folder to stored/ for each new version; never change one."""

import io
import json
import shutil
from pathlib import Path

import pytest
import torch

from megatron_mome import ShardedEmbedding
from megatron_mome.bank.fact_set import FactSet
from mome_checkpoints.bank_store import StoredBank
from mome_checkpoints.open_model import open_model
from mome_launch.inference import bank
from mome_launch.inference.scoring import TextChoice, score_model
from mome_launch.recipes.files import load_recipe
from mome_launch.run import training as run
from mome_launch.run.preflight import preflight
from runs import CPU, mome

STORED = Path(__file__).parents[1] / "stored"


def test_version_1_data_and_checkpoint_resume_to_the_same_end(tmp_path):
    folder = shutil.copytree(STORED / "v1", tmp_path / "v1")
    done = mome("train", "recipe.toml", "--json", cwd=folder)
    assert "resuming run/checkpoints/step-4" in done.stderr
    summary = json.loads(done.stdout)
    assert (summary["loss"], summary["val_bpb"]) == pytest.approx((5.569111, 7.305306), rel=1e-5)


@pytest.mark.parametrize(
    ("version", "stored_bpb", "final_loss", "final_bpb"),
    [
        ("v2", 4.437814, 5.029840, 4.346696),  # data 2, checkpoint 2, facts 1, export 1
        ("v3", 5.980648, 5.472834, 5.834630),  # data 3, checkpoint 3, facts 1, export 2
    ],
)
def test_a_run_with_facts_and_its_export_give_the_same_numbers(
    tmp_path, monkeypatch, version, stored_bpb, final_loss, final_bpb
):
    """The export's code is left out, since we never run it."""
    monkeypatch.chdir(shutil.copytree(STORED / version, tmp_path / version))
    text = TextChoice(["data"], "text", None, 0)
    assert [score_model(name, CPU, text, [])["bpb"] for name in ("run", "export")] == pytest.approx(
        [stored_bpb] * 2, rel=1e-5
    )
    assert StoredBank(open_model("run")).described(0, FactSet.load(Path("facts")).entries[0])["source"] == "facts.csv:1"
    settings = load_recipe("recipe.toml", {})
    summary = run.train(settings, *preflight(settings, 1), io.StringIO())[1]
    assert (summary["loss"], summary["val_bpb"]) == pytest.approx((final_loss, final_bpb), rel=1e-5)


def test_a_run_whose_engram_rows_lag_and_its_export_give_the_same_numbers(tmp_path, monkeypatch):
    """Checkpoint 4, on the data of v3."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored") / "v4")
    text = TextChoice(["../v3/data"], "text", None, 0)
    scores = [score_model(name, CPU, text, [])["bpb"] for name in ("run", "export")]
    assert scores == pytest.approx([5.904596] * 2, rel=1e-6)
    settings = load_recipe("recipe.toml", {})
    summary = run.train(settings, *preflight(settings, 1), io.StringIO())[1]
    assert (summary["loss"], summary["val_bpb"]) == pytest.approx((5.583745, 5.860910), rel=1e-5)


def test_a_cooldown_on_a_changed_mixture_resumes_to_the_same_end(tmp_path, monkeypatch):
    """Checkpoint 5. Its trunk is gone, and had other weights and a falling rate."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored") / "v5")
    settings = load_recipe("recipe.toml", {})
    summary = run.train(settings, *preflight(settings, 1), io.StringIO())[1]
    assert (summary["step"], summary["loss"], summary["val_bpb"]) == pytest.approx((12, 5.450745, 6.531749), rel=1e-5)


def test_version_1_of_a_sharded_embeddings_state_gives_the_same_rows():
    """Row 0 has missed two updates, row 1 is current, and row 2 was never read."""
    table = ShardedEmbedding(40, 2)
    table.load_state_dict(torch.load(STORED / "v4/embedding.pt"))
    expected = [0.218147, -0.191147, 1.486347, -1.318664, 0.984748, 0.328135]
    assert table(torch.arange(3)).flatten().tolist() == pytest.approx(expected, abs=2e-6)


def test_a_bank_log_from_before_checkpoint_6_is_kept_to(tmp_path, monkeypatch):
    """Checkpoint 5. An edit and a deletion went to a later checkpoint, which is gone. The tokenizer learned names."""
    monkeypatch.chdir(shutil.copytree(STORED / "v5_edits", tmp_path / "v5_edits"))
    assert values_in("run") == ["12", "15", "6741"]
    settings = load_recipe("recipe.toml", {})
    run.train(settings, *preflight(settings, 1), io.StringIO())
    assert values_in("run") == ["12", "15", "6741"]
    assert [each["file"] for each in bank.diff_facts("run", ["staff.csv"])["edited"]] == [["5193"], ["14"]]
    bank.undo_write("run")
    assert values_in("run") == ["12", "5193", "15", "6741"]

    assert "Quixby" not in bank.delete_entries("run", "Quixby", "desk")["remaining_tokens"]
    assert "Quixby" in bank.delete_entries("run", "Quixby", "phone")["remaining_tokens"]


def test_a_checkpoint_behind_its_bank_log_and_an_edited_export_keep_their_edits(tmp_path, monkeypatch):
    """Checkpoint 6, with an exact match. It has an edit, and only the log has the deletion that came later."""
    monkeypatch.chdir(shutil.copytree(STORED / "v6", tmp_path / "v6"))
    settings = load_recipe("recipe.toml", {})
    summary = run.train(settings, *preflight(settings, 1), io.StringIO())[1]
    assert summary["loss"] == pytest.approx(1.930407, rel=1e-5)
    for model in ("run", "export"):
        assert values_in(model) == ["12", "15", "6741"]
        assert bank.ask(model, "What is the desk of marlow?", device="cpu")["answer"] == "15"
        assert len(bank.diff_facts(model, ["staff.csv"])["edited"]) == 2
        bank.undo_write(model)
        assert values_in(model) == ["12", "5193", "15", "6741"]


def values_in(model):
    return [entry["value"] for entry in bank.list_entries(model)["entries"]]
