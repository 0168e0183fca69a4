"""A pretrained model with the bank of `add_bank`: it follows listed wordings, and takes no near miss for a fact."""

import pytest
import torch

from megatron_mome.bank.building import BankInputs
from megatron_mome.bank.editor import BankEditor
from megatron_mome.bank.entries import WORDING, Fact
from megatron_mome.bank.evaluation.sentences import sentence_scores
from megatron_mome.bank.evaluation.tasks import Examiner
from megatron_mome.bank.fact_set import FactSet
from mome_checkpoints.load_model import load_model
from mome_checkpoints.open_model import open_model
from mome_launch.run.bank_build import build_bank
from runs import CPU, train

RULED, WATERED = "[X] is ruled from [Y].", "[X] is on the [Y]."
SHARED = "[X] is near [Y]."


@pytest.fixture(scope="module")
def folder(data, tmp_path_factory):
    """A model in `base`, and in `run` the same with the facts of `bank`. A land has a capital or a river."""
    folder = tmp_path_factory.mktemp("sentences")
    rows = [f"L{n},{'capital' if n % 2 else 'river'},V{n}" for n in range(20)]
    (folder / "facts.csv").write_text("\n".join(rows))
    patterns = [f"capital\t{RULED}", f"river\t{WATERED}", f"capital\t{SHARED}", f"river\t{SHARED}"]
    (folder / "wordings.tsv").write_text("\n".join(patterns))
    inputs = BankInputs([folder / "facts.csv"], folder / "wordings.tsv", tokenizer=str(data), length=40, held_out=0.5)
    build_bank(inputs, folder / "bank")
    train(data, folder / "base", memory__kind="none", train__steps=2)
    changes = {"run__init_from": str(folder / "base"), "bank__path": str(folder / "bank"), "bank__entries": 256}
    train(data, folder / "run", recipe="add_bank", train__batch_rows=2, eval__tokens=256, **changes)
    return folder


def load(run):
    return load_model(open_model(str(run)), CPU)


@torch.no_grad()
def test_by_default_only_a_listed_wording_of_a_stored_fact_moves_the_prediction(folder):
    base, with_bank, tokenizer = load(folder / "base"), load(folder / "run"), FactSet.load(folder / "bank").tokenizer

    def probability_moved(text):
        tokens = torch.tensor([[tokenizer.bos_id, *tokenizer.encode(text)]])
        before, after = (model(tokens).logits[0, -1].softmax(0) for model in (base, with_bank))
        return (after - before).clamp(min=0).sum()

    assert probability_moved(" L1 is ruled from") > 0.9
    for text in (" L1 is on the", " L1 Junior is ruled from", " The former capital of L1 is", " L2 is ruled from"):
        assert probability_moved(text) < 0.01, text


def test_near_misses_are_counted_where_the_bank_takes_them(folder):
    model, facts = load(folder / "run"), FactSet.load(folder / "bank")

    def caused_by_bank():
        scores = sentence_scores(Examiner(model, facts, items=20))["near_miss"]
        return {kind: score["caused_by_bank"] for kind, score in scores.items()}

    assert caused_by_bank() == {"other_relation": 0, "longer_name": 0, "deleted": 0}

    # With these wordings, the exact match stands in for a reader that goes by the subject alone.
    editor = BankEditor(model.bank, facts.tokenizer)
    editor.add(Fact("capital", WORDING, WATERED))
    editor.add(Fact("river", WORDING, RULED))
    assert caused_by_bank() == {"other_relation": 1, "longer_name": 0, "deleted": 0}
    for relation, pattern, _ in facts.patterns:
        editor.add(Fact(relation, WORDING, pattern.replace("[X]", "[X] Junior")))
    assert caused_by_bank() == {"other_relation": 1, "longer_name": 1, "deleted": 0}
