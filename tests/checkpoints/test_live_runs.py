"""Which checkpoints a run keeps, and reading one while the run goes on."""

import io
import json
import os
import pickle
import resource
import shutil
from pathlib import Path

import pytest
import torch

from megatron_mome.bank.entries import Fact
from megatron_mome.settings.schema import CheckpointSettings
from mome_checkpoints.bank_store import StoredBank
from mome_checkpoints.bank_writes import writable_bank
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.formats.export import export_model
from mome_checkpoints.load_model import load_model
from mome_checkpoints.open_model import open_model
from mome_checkpoints.store import shards as store
from mome_checkpoints.store.manifest import Checkpoint
from mome_checkpoints.store.run_folder import RunFolder, find_checkpoint
from mome_data.bpe import leading_bos, special_token
from mome_data.cache import ShardCache
from mome_data.dataset import cached_tokenizer
from mome_data.errors import DataError
from mome_data.tokenizer import Tokenizer
from mome_launch.inference import scoring
from mome_launch.recipes.files import load_recipe
from mome_launch.reports.ending import next_commands
from mome_launch.run import training as run
from mome_launch.run.data import locate_tokenizer
from mome_launch.run.preflight import find_start, preflight
from mome_launch.run.session import Session
from runs import CPU, assert_same_bits, open_session, run_ranks, train, values_for

STORED = Path(__file__).parents[1] / "stored"
SMALL = {"model__layers": 2, "checkpoint__every": 1, "checkpoint__keep": 1}


@pytest.fixture(scope="module")
def stopped(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    train(data, folder, run__stop_after=2, **SMALL)
    return folder


@pytest.fixture
def live(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "live")


def weights_of(source):
    return load_model(source, CPU).state_dict()


def save_a_newer_one(folder):
    """Do to the folder what a run that keeps one checkpoint does."""
    folder = RunFolder(folder)
    newest = folder.steps()[-1]
    shutil.copytree(folder.complete(newest), folder.complete(newest + 1))
    folder.prune(CheckpointSettings(keep=1))


def test_each_finished_model_outlasts_the_extensions_of_its_run(data, tmp_path):
    step_tokens = 11 * 23
    train(data, tmp_path, train__steps=2, **SMALL)
    train(data, tmp_path, train__tokens=5 * step_tokens, **SMALL)
    train(data, tmp_path, train__steps=100, run__stop_after=7, **SMALL)
    train(data, tmp_path, train__steps=100, run__stop_after=9, **SMALL)
    assert RunFolder(tmp_path).steps() == [1, 2, 3, 5, 9]  # their rates started to fall after steps 1 and 3


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_model_that_an_earlier_release_finished_is_kept(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / version, tmp_path / version))
    # The stored run stopped at step 4 of 6. That release would have finished a run of 4 steps with these files.
    checkpoint = Checkpoint.open(Path("run/checkpoints/step-4"))
    path = checkpoint.folder / "settings.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"train.steps": 4}))
    checkpoint.files["settings.json"]["xxh3_128"] = store.file_checksum(path)
    checkpoint.write()
    settings = load_recipe("recipe.toml", {"checkpoint.keep": 1, "checkpoint.every": 1})
    run.train(settings, *preflight(settings, 1), io.StringIO())
    assert RunFolder(Path("run")).steps() == [4, 6]


def test_a_run_puts_off_pruning_a_checkpoint_until_its_reader_is_done(data, stopped, live, tmp_path):
    source = open_model(str(live))
    train(data, live, run__stop_after=4, **SMALL)
    assert RunFolder(live).steps() == [2, 4]
    export_model(source, tmp_path / "hf", torch.float32, 10**9)
    exported, expected = weights_of(open_model(str(tmp_path / "hf"))), weights_of(open_model(str(stopped)))
    for weights in (exported, expected):  # An export leaves out the rows that pad the vocabulary.
        weights.update({name: weights[name][:331] for name in ("embedding.weight", "head.weight")})
    assert_same_bits(exported, expected)
    del source
    train(data, live, run__stop_after=5, **SMALL)
    assert RunFolder(live).steps() == [5]


def test_a_run_lets_go_of_the_checkpoint_that_it_started_from(data, live, tmp_path):
    settings = load_recipe("tiny", values_for(data, tmp_path / "new", run__init_from=str(live), **SMALL))
    folder, dataset = preflight(settings, 1)
    start = find_start(settings, folder, dataset)
    Session(settings, dataset, start, *run.join(settings))
    save_a_newer_one(live)
    assert RunFolder(live).steps() == [3]


def test_a_reader_goes_on_where_its_lock_does_not_reach_the_run(stopped, live):
    source = open_model(str(live))
    shutil.rmtree(live / "checkpoints")
    assert_same_bits(weights_of(source), weights_of(open_model(str(stopped))))
    assert source.tokenizer().vocab_size == 331 and source.checkpoint.settings()["run.stop_after"] == 2


def test_a_reader_writes_nothing_in_the_run(live):
    def changes():
        return {path: path.stat().st_ctime_ns for path in [live, *live.rglob("*")]}

    before = changes()
    weights_of(open_model(str(live)))
    assert changes() == before


def test_a_rank_that_is_sent_a_source_holds_it_until_it_releases_it(stopped, live):
    received = pickle.loads(pickle.dumps(open_model(str(live))))
    save_a_newer_one(live)
    assert_same_bits(weights_of(received), weights_of(open_model(str(stopped))))
    received.release()
    save_a_newer_one(live)
    assert RunFolder(live).steps() == [4]


@pytest.mark.parametrize("method", ["open", "holding_its_model"])
def test_a_checkpoint_that_is_pruned_while_it_is_opened_gives_way_to_the_next(live, monkeypatch, method):
    original = getattr(Checkpoint, method)

    def prune_first(*arguments):
        monkeypatch.undo()
        save_a_newer_one(live)
        return original(*arguments)

    monkeypatch.setattr(Checkpoint, method, prune_first)
    assert find_checkpoint(live).folder.name == "step-3"


def test_a_pruned_checkpoint_is_not_called_altered(live):
    checkpoint = RunFolder(live).latest()
    save_a_newer_one(live)
    with pytest.raises(CheckpointError, match="its run has just removed it"):
        checkpoint.settings()


def test_the_tokenizer_of_a_run_is_checked_and_outlasts_its_checkpoint(data, live):
    located = [locate_tokenizer(str(path)) for path in (live, live / "checkpoints/step-2")]
    save_a_newer_one(live)
    assert {Tokenizer.find(path).fingerprint for path in located} == {Tokenizer.find(data).fingerprint}
    with (live / "checkpoints/step-3/tokenizer.json").open("a") as file:
        file.write(" ")
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is missing, truncated or altered"):
        locate_tokenizer(str(live))


def test_a_copy_of_a_stored_tokenizer_keeps_its_bos(data, tmp_path):
    spec = json.loads(Tokenizer.find(data).json)
    spec["added_tokens"].append(special_token("<|other|>", 331))
    stored = json.dumps(spec | {"post_processor": leading_bos(331, "<|other|>")})
    assert Tokenizer.find(cached_tokenizer(stored.encode(), ShardCache(tmp_path))).json == Tokenizer(stored).json


def test_a_reader_keeps_the_bank_that_it_opened_through_an_edit(tmp_path):
    folder = str(shutil.copytree(STORED / "v2/run", tmp_path / "run"))
    before, source = weights_of(open_model(folder)), open_model(folder)
    with writable_bank(folder) as stored:
        first = next(iter(stored.editor.listing()))[1].text(stored.editor.tokenizer)
        stored.commit(stored.editor.delete(first.subject, first.relation), "a test")
    assert first not in [
        Fact(*entry.text(source.tokenizer())) for _, entry in StoredBank(open_model(folder)).editor.listing()
    ]
    assert_same_bits(weights_of(source), before)


def test_a_model_may_have_more_files_than_a_process_may_open_by_default(data, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "FILE_BYTES", 5000)
    train(data, tmp_path, run__stop_after=1, **SMALL)
    expected, limits = weights_of(open_model(str(tmp_path))), resource.getrlimit(resource.RLIMIT_NOFILE)
    assert len(list(tmp_path.rglob("weights-*"))) > 30
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 10, limits[1]))  # noqa: PTH208
    try:
        source = open_model(str(tmp_path))
        shutil.rmtree(tmp_path / "checkpoints")
        assert_same_bits(weights_of(source), expected)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_finished_run_ends_well_though_its_facts_are_gone(tmp_path):
    settings = load_recipe("explicitlm_demo", {"bank.path": str(tmp_path / "deleted.csv")})
    assert next_commands("r", settings)[0].startswith("mome generate r")


def start_and_load_while_the_run_saves(joined, folder, data_sets):
    world, backend = joined
    with pytest.raises(DataError, match="ranks have opened different data"):
        open_session(data_sets[world.rank], folder.parent / "new", joined)
    load_any = scoring.load_any

    def load_in_turn(*arguments):
        model = load_any(*arguments) if world.rank == 0 else None
        if model:
            save_a_newer_one(folder)
        world.gather(None)
        return model or load_any(*arguments)

    scoring.load_any = load_in_turn
    model = scoring._load_on_every_rank(str(folder), backend, world, "device")
    return Path(model.source.name).name


@pytest.mark.slow
def test_all_ranks_read_one_data_set_and_score_one_checkpoint(data, make_data, live):
    assert run_ranks(start_and_load_while_the_run_saves, 2, live, [data, make_data(2100)]) == ["step-2", "step-2"]
