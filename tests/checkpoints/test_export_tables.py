"""Exports whose tables are quantised, or are held on the host or on disk."""

import json
import math
import os
import subprocess
import sys
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mome_launch
import tables_alone
from folders import old_release
from megatron_mome.model.indexer_bigram import BigramIndexer
from megatron_mome.model.quantise import Quantiser
from megatron_mome.parallel.shard import Shard
from megatron_mome.settings.fields import SettingsError
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.formats import hub_format, streamed
from mome_checkpoints.formats.export import export_model
from mome_checkpoints.formats.importing import import_model
from mome_checkpoints.load_model import load_model
from mome_checkpoints.open_model import open_model
from mome_launch.bench.table_places import time_table_places
from mome_launch.inference.convert import export_folder
from mome_launch.inference.evaluate import Scores, evaluate_model
from mome_launch.run.check import relative_error
from runs import CPU, ENV, LargestTensor
from sources import random_source
from variants import VARIANTS

TOKENS = torch.randint(330, (2, 20), generator=torch.manual_seed(1))
KINDS = ["mome", "value", "bigram", "engram", "ngram_copy_head", "ple", "llama_stem", "grouped"]
STORED = Path(__file__).parents[1] / "stored"
SHARD_BYTES = 20_000  # less than a table


def exported(source, folder, table_dtype):
    export_model(source, folder, torch.float32, SHARD_BYTES, table_dtype=table_dtype)
    return str(folder)


def rounded_logits(model, table_dtype):
    """Return the logits of a plain model whose tables hold the values that quantising leaves."""
    model = deepcopy(model)
    if table_dtype:
        quantiser = Quantiser.of(table_dtype, model.config.table_shape[-1])
        for table in model.tables().values():
            table.weight.copy_(quantiser.dequantise(quantiser.quantise(table.weight)))
    return model(TOKENS).logits


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(("kind", "table_dtype"), [("mome", None), ("engram", "int8"), *((k, "int4") for k in KINDS)])
def test_an_export_gives_the_same_logits_in_every_place_and_after_import(data, tmp_path, kind, table_dtype):
    source = random_source(data, **VARIANTS[kind])
    expected = rounded_logits(source.model, table_dtype)
    export = open_model(exported(source, tmp_path / "hf", table_dtype))
    for place in ("device", "host", "disk"):
        model = load_model(export, CPU, place)
        assert torch.equal(model(TOKENS).logits, expected)
        for table in model.tables().values():
            assert table.weight.dtype == (torch.uint8 if table_dtype else torch.float32)
            assert table.stays_on_host == (place != "device")

    import_model(export, tmp_path / "run")
    run = open_model(str(tmp_path / "run"))
    assert torch.equal(load_model(run, CPU, "host")(TOKENS).logits, expected)
    with pytest.raises(CheckpointError, match="Only an export's tables can stay on disk"):
        load_model(run, CPU, "disk")


@pytest.mark.slow
@pytest.mark.parametrize("release", ["installed", "4.57"])
def test_transformers_holds_casts_and_saves_tables_in_every_place(data, tmp_path, release):
    cases = []
    for kind, table_dtype, place in [("mome", "int4", "device"), ("engram", "int8", "disk"), ("mome", None, "host")]:
        source = random_source(data, **VARIANTS[kind])
        dtype = torch.uint8 if table_dtype else torch.float32
        folder = exported(source, tmp_path / place, table_dtype)
        cases.append((folder, place, dtype, TOKENS, rounded_logits(source.model, table_dtype)))
    if release == "installed":
        tables_alone.check_all(cases)
        return
    torch.save(cases, tmp_path / "cases")
    env = ENV | {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1", "PYTHONPATH": old_release()}
    command = [sys.executable, tables_alone.__file__, tmp_path / "cases"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and release in done.stdout, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("place", ["device", "disk"])
def test_lora_trains_and_merges_beside_a_quantised_table_which_cannot_train(data, tmp_path, place):
    folder = exported(random_source(data), tmp_path / "hf", "int4")
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, table_place=place)
    with_tables = peft.LoraConfig(target_modules="all-linear", modules_to_save=["table"])
    with pytest.raises((ValueError, RuntimeError), match=r"cannot be trained|floating point dtype"):
        peft.get_peft_model(deepcopy(model), with_tables)(TOKENS)

    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    before = tuned(TOKENS, labels=TOKENS).loss
    before.backward()
    torch.optim.SGD(tuned.parameters(), lr=0.05).step()
    after = tuned(TOKENS, labels=TOKENS)
    assert after.loss < before - 0.01
    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")
    AutoTokenizer.from_pretrained(folder, trust_remote_code=True).save_pretrained(tmp_path / "merged")
    merged = open_model(str(tmp_path / "merged"))
    assert merged.table_dtype == "int4"
    torch.testing.assert_close(load_model(merged, CPU, "disk")(TOKENS).logits, after.logits, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_table_far_larger_than_memory_is_read_from_disk(data, tmp_path):
    """The table is stretched to over 200 GB by a hole in its file. The stored hash still reads only its first rows."""
    source = random_source(data, **VARIANTS["engram"])
    folder = tmp_path / "hf"
    export_model(source, folder, torch.float32, shard_bytes=1)
    huge = replace(source.config, indexer=replace(source.config.indexer, rows_per_head=2**31))
    edit_config(folder, shape=huge.to_stored())
    table = open_model(str(folder)).tensors["model.transformer.table.weight"]
    size = math.prod(huge.table_shape) * 4
    header = json.dumps({table.key: {"dtype": "F32", "shape": huge.table_shape, "data_offsets": [0, size]}}).ljust(256)
    table.path.write_bytes((256).to_bytes(8, "little") + header.encode() + source.model.table.weight.numpy().tobytes())
    os.truncate(table.path, 8 + 256 + size)
    try:
        with pytest.raises(SettingsError, match=r"cannot fit.*--table-place disk"):
            mome_launch.load_model(folder)
        ours = mome_launch.load_model(folder, table_place="disk")
        theirs = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, table_place="disk")
        for model in (ours, theirs, deepcopy(theirs)):
            torch.testing.assert_close(model(TOKENS).logits, source.model(TOKENS).logits)
    finally:
        table.path.unlink()


def test_the_benchmark_reports_each_place(data, tmp_path):
    disk, *_, device = time_table_places(exported(random_source(data), tmp_path, "int8"), rounds=1)["results"]
    assert (disk["place"], device["place"]) == ("disk", "device")
    assert disk["speedup"] == pytest.approx(disk["tokens_per_s"] / device["tokens_per_s"])


@pytest.mark.parametrize(("table_dtype", "origin", "bpb"), [("int8", "v4", 5.904581), ("int4", "v3", 5.980649)])
def test_export_3_gives_the_tables_that_it_was_made_from(table_dtype, origin, bpb):
    """Its code is left out, since we never run it."""
    folder = STORED / "export3" / table_dtype
    scores = Scores(bpb=[str(STORED / "v3/data")])
    assert evaluate_model(folder, scores, device="cpu", table_place="disk")["bpb"] == pytest.approx(bpb, rel=1e-6)
    (table,) = load_model(open_model(str(folder)), CPU).tables().values()
    (exact,) = load_model(open_model(str(STORED / origin / "export")), CPU).tables().values()
    rows = torch.arange(len(exact.weight))
    assert 0 < relative_error(table(rows), exact(rows)) < 2 ** (1 - table.quantiser.bits)


def test_a_quantised_table_is_never_whole_as_floats(data, tmp_path, monkeypatch):
    monkeypatch.setattr(streamed, "BLOCK_ELEMENTS", 10_000)
    monkeypatch.setattr(hub_format, "_VALUES_DEQUANTISED_AT_ONCE", 10_000)
    source = random_source(data, indexer=BigramIndexer(bigram_factor=10))
    with LargestTensor(views=False) as largest:
        export = open_model(exported(source, tmp_path / "hf", "int8"))
        load_model(export, CPU, "disk")(TOKENS)
        export.fill({"table": Shard.whole(source.model.table.weight)})
    assert largest.size <= 80_000 < source.model.table.weight.nbytes / 10


def test_what_cannot_be_quantised_is_refused_and_leaves_nothing(data, tmp_path):
    source = random_source(data)
    next(iter(source.model.tables().values())).weight[7, 1, 2] = torch.nan
    with pytest.raises(CheckpointError, match="table is not finite"):
        exported(source, tmp_path / "hf", "int4")
    plain = exported(random_source(data, memory=None), tmp_path / "plain", None)
    with pytest.raises(SettingsError, match="no table to quantise"):
        export_folder(plain, tmp_path / "hf", table_dtype="int8")
    with pytest.raises(SettingsError, match="table_dtype must be one of int8, int4, not 'int2'"):
        export_folder(plain, tmp_path / "hf", table_dtype="int2")
    assert not (tmp_path / "hf").exists()


@pytest.mark.parametrize(("stored", "stated"), [("int4", None), ("int4", "int8"), (None, "int4"), ("int4", "int3")])
def test_a_config_that_misstates_the_tables_is_refused(data, tmp_path, stored, stated):
    # A vector of 4 channels takes 4 bytes, so the shapes alone would agree.
    folder = exported(random_source(data, head_dim=4), tmp_path / "hf", stored)
    edit_config(folder, table_dtype=stated)
    for place in ("device", "disk"):
        with pytest.raises(CheckpointError, match="table_dtype"):
            load_model(open_model(folder), CPU, place)
