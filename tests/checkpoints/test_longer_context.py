"""A run from trained weights may take longer sequences and other rotary positions, which its export then has."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers

from folders import edit, save_folder
from megatron_mome.model.hf import MomeForCausalLM
from megatron_mome.settings.fields import SettingsError
from mome_checkpoints.formats.export import export_model
from mome_checkpoints.load_model import load_model
from mome_checkpoints.open_model import open_model
from mome_data.prepare import prepare
from mome_launch.run.check import relative_error
from runs import CPU, open_session, slow_cases, train

LONGER = 96  # the folders' models read 64 tokens, and ours 23
SHORT = {"train__steps": 2, "train__batch_rows": 2}
ROTARY = {
    "base": {"model__rope_base": 500_000},
    "linear": {"model__rope_scaling": "4,1,2,1"},
    "llama3": {"model__rope_base": 300, "model__rope_scaling": "8,1,4,20"},
}


def prepared(data, tokenizer, out, seq_len=LONGER):
    prepare([data.parent / "train.txt"], out, val=[data.parent / "val.txt"], tokenizer=tokenizer, seq_len=seq_len)
    return out


def extended(source, text, folder, **changes):
    """Train on from `source` and export. Return the errors of the export's logits, and of its losses."""
    changes = SHORT | {"run__init_from": str(source), "train__freeze": "none", "memory__kind": "none"} | changes
    train(text, folder / "run", recipe="add_memory", **changes)
    export_model(open_model(str(folder / "run")), folder / "export", torch.float32, 10**9)
    loader = transformers.AutoModelForCausalLM if changes["memory__kind"] == "none" else MomeForCausalLM
    export = loader.from_pretrained(folder / "export")
    assert export.config.max_position_embeddings == LONGER

    session = open_session(text, folder / "run", recipe="add_memory", **changes)
    sequences = session.dataset.train.rows(torch.arange(2).numpy())
    tokens = torch.from_numpy(sequences).long()
    logits = export(tokens[:, :-1]).logits
    losses = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
    ours = load_model(open_model(str(folder / "run")), CPU)(tokens[:, :-1]).logits
    trainers = session.trainer.evaluate(session.trainer.batcher.prepare(sequences))
    return relative_error(logits, ours), relative_error(losses, trainers)


def assert_carried(folder, changes):
    scaling = tuple(float(number) for number in changes.get("model__rope_scaling", "").split(",") if number)
    for name in ("run", "export"):
        config = open_model(str(folder / name)).config
        assert (config.rope_base, config.rope_scaling) == (changes.get("model__rope_base", 10_000), scaling)
        assert config.longest_input == LONGER


@pytest.fixture(scope="module")
def own(data, tmp_path_factory):
    """Return a run with windows and a memory, and its text in longer sequences."""
    folder = tmp_path_factory.mktemp("own")
    train(data, folder / "run", model__layers=2, model__windows="SL", **SHORT)
    return folder / "run", prepared(data, data, folder / "text")


@pytest.fixture(scope="module")
def llama(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    limits = {"tokenizer_config.json": {"model_max_length": 64}, "generation_config.json": {"max_length": 64}}
    source = edit(save_folder(folder / "source"), limits)
    return source, prepared(data, source, folder / "text")


def test_our_own_run_is_extended(own, tmp_path):
    assert max(extended(*own, tmp_path, memory__kind="mome", memory__slots=4, **ROTARY["llama3"])) < 1e-5
    assert_carried(tmp_path, ROTARY["llama3"])


@pytest.mark.parametrize("rotary", ["base", *slow_cases("linear", "llama3")])
def test_a_llama_folder_is_extended_with_its_limits(llama, tmp_path, rotary):
    assert max(extended(*llama, tmp_path, **ROTARY[rotary])) < 1e-5
    assert_carried(tmp_path, ROTARY[rotary])
    assert json.loads((tmp_path / "export/tokenizer_config.json").read_text())["model_max_length"] == LONGER
    assert json.loads((tmp_path / "export/generation_config.json").read_text())["max_length"] == LONGER


@pytest.mark.slow
def test_a_later_run_on_short_sequences_keeps_the_new_length(data, llama, tmp_path):
    extended(*llama, tmp_path, **ROTARY["base"])
    short = prepared(data, llama[0], tmp_path / "short", seq_len=23)
    session = open_session(short, tmp_path / "later", recipe="add_memory", run__init_from=str(tmp_path / "run"))
    assert (session.trainer.config.longest_input, session.trainer.config.rope_base) == (LONGER, 500_000)


def test_a_resume_refuses_all_of_it_and_names_the_way(data, own):
    run, longer = own
    same = {"model__layers": 2, "model__windows": "SL", **SHORT}
    for key, value in ROTARY["llama3"].items():
        with pytest.raises(SettingsError, match=key.replace("__", ".") + " is .*run.init_from can start it"):
            train(data, run, **same, **{key: value})
    with pytest.raises(SettingsError, match=r"another data set.*run\.init_from can start it"):
        train(longer, run, **same)
