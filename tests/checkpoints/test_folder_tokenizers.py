"""A folder's tokenizer and generation settings are those that transformers builds from all of its files."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from folders import SPECIALS, TOKENIZER_SIZE, edit, old_release, save_folder
from megatron_mome.generation.sampling import Sampling
from megatron_mome.settings.fields import SettingsError
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.formats.export import export_model
from mome_checkpoints.formats.importing import import_model
from mome_checkpoints.open_model import open_model
from mome_data.bpe import leading_bos, special_token
from mome_data.cache import ShardCache
from mome_data.dataset import Dataset, cached_tokenizer
from mome_data.errors import DataError
from mome_data.files import fingerprint
from mome_data.prepare import prepare
from mome_data.tokenizer import Tokenizer
from mome_launch.inference.models import OwnModel, load_any
from mome_launch.run.continuation import continue_text
from runs import CPU, ENV, train
from tokenizer_report import TEXT, report

SETTINGS, SPEC, GENERATION = "tokenizer_config.json", "tokenizer.json", "generation_config.json"
NO_ROLES = {"bos_token": ..., "eos_token": ...}
NO_IDS = {"config.json": {"bos_token_id": None, "eos_token_id": None}, GENERATION: "{}"}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
DIGITS = {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL]}
NFC = {"type": "NFC"}


def added(*contents, special=False):
    """`added_tokens_decoder` for tokens that follow those of tokenizer.json."""
    flags = {"special": special, "normalized": False}
    return {str(TOKENIZER_SIZE + place): {"content": content, **flags} for place, content in enumerate(contents)}


CASES = {
    "plain": {},
    "only tokenizer.json": {SETTINGS: None},
    "tokens and limits in the settings": {
        SETTINGS: {
            "added_tokens_decoder": added("<plan>", "<tool>"),
            "padding_side": "left",
            "truncation_side": "left",
            "model_max_length": 48,
        }
    },
    "an id with a gap": {SETTINGS: {"added_tokens_decoder": {"305": {"content": "<plan>", "special": False}}}},
    "the older files": {
        "added_tokens.json": {"<plan>": TOKENIZER_SIZE},
        "special_tokens_map.json": {"eos_token": {"content": "<|im_end|>", "lstrip": True}, "pad_token": "[PAD]"},
    },
    "an older file that no longer counts": {
        SETTINGS: {"added_tokens_decoder": {}},
        "special_tokens_map.json": {"pad_token": "<|im_end|>"},
    },
    "more roles": {
        SETTINGS: {
            "additional_special_tokens": ["<plan>"],
            "extra_special_tokens": {"tool_token": "<tool>"},
            "mask_token": "<|im_start|>",
            "chat_template": "{{ tool_token }}{{ mask_token }}{{ messages[0].content }}",
        }
    },
    "the list of release 5": {SETTINGS: {"extra_special_tokens": ["<plan>"]}},
    "named templates": {
        SETTINGS: {"chat_template": "stale"},
        "chat_template.jinja": "{{ bos_token }}{{ messages[0].content }}\n",
        "additional_chat_templates/tool_use.jinja": "tools: {{ messages[0].content }}",
    },
    "a class with its own steps": {
        SPEC: {"pre_tokenizer": DIGITS},
        SETTINGS: {"tokenizer_class": "Qwen2Tokenizer", "pad_token": "<|im_start|>"},
    },
    "Llama's class": {SETTINGS: {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True, "unk_token": None}},
    "steps in sequences": {
        SPEC: {
            "normalizer": {"type": "Sequence", "normalizers": [{"type": "Sequence", "normalizers": [NFC]}]},
            "decoder": {"type": "Sequence", "decoders": [BYTE_LEVEL]},
        }
    },
    "another start": {SPEC: {"post_processor": BYTE_LEVEL}, SETTINGS: {"bos_token": "<|im_start|>"}},
    "a padding token without a row": {
        SETTINGS: {"added_tokens_decoder": added(*(f"<{n}>" for n in range(10)), special=True), "pad_token": "[PAD]"}
    },
    "generation settings": {
        GENERATION: {
            "bos_token_id": ...,
            "eos_token_id": [2, 7],
            "max_new_tokens": 9,
            "no_repeat_ngram_size": 2,
            "suppress_tokens": [5],
            "forced_eos_token_id": 2,
            "num_beams": 2,
        }
    },
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_folder(tmp_path_factory.mktemp("original"))


@pytest.fixture
def source(original, tmp_path):
    return shutil.copytree(original, tmp_path / "source")


@pytest.fixture(scope="module")
def converted(original, tmp_path_factory):
    """Gives the source, the import and the export of a case."""
    root = tmp_path_factory.mktemp("cases")

    def convert(case):
        source, run, export = (root / case / name for name in ("source", "run", "export"))
        if not export.exists():
            import_model(open_model(str(edit(shutil.copytree(original, source), CASES[case]))), run)
            export_model(open_model(str(run)), export, torch.float32, 10**9)
        return source, run, export

    return convert


def plain_ids(folder, text):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)


def prepare_with(tokenizer, folder):
    (folder / "text.txt").write_text(f"{TEXT} and so on, " * 20, encoding="utf-8")
    prepare([folder / "text.txt"], folder / "data", tokenizer=tokenizer, seq_len=16, held_out_bytes=0)
    return folder / "data"


@pytest.mark.parametrize("case", CASES)
def test_every_command_and_the_export_have_the_tokenizer_that_transformers_builds(converted, case):
    source, run, export = converted(case)
    assert report(export) == report(source)
    assert Tokenizer.find(source).encode(TEXT) == plain_ids(source, TEXT)
    assert Tokenizer.find(source).agrees_with(open_model(str(run)).tokenizer())
    for place in (source, run, export):
        model = load_any(str(place), CPU)
        assert isinstance(model, OwnModel)
        assert model.codec.encode(TEXT + "e\u0301") == plain_ids(source, TEXT + "e\u0301")


@pytest.mark.slow
def test_the_exports_read_the_same_under_transformers_4(converted):
    exports = [converted(case)[2] for case in CASES]
    command = [sys.executable, Path(__file__).with_name("tokenizer_report.py"), *exports]
    done = subprocess.run(command, env=ENV | {"PYTHONPATH": old_release()}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for case, export, old in zip(CASES, exports, json.loads(done.stdout), strict=True):
        new = report(export)
        # Each release leaves out the settings that equal its own defaults.
        assert old.pop("generation").items() <= new.pop("generation").items(), case
        assert old == new, case


@pytest.mark.parametrize(
    ("files", "start"),
    [
        ({}, 0),
        ({SETTINGS: {"bos_token": "<|im_start|>"}}, 1),
        ({SPEC: {"post_processor": leading_bos(2, "<|im_end|>")}}, 2),
        ({SETTINGS: {"bos_token": None, "eos_token": "<|im_end|>"}}, 0),  # as Qwen3
        ({SETTINGS: NO_ROLES, GENERATION: {"bos_token_id": 1}}, 1),
        (NO_IDS | {SETTINGS: {"bos_token": None, "eos_token": "<|im_end|>"}}, 2),
        (NO_IDS | {SETTINGS: NO_ROLES, GENERATION: {"bos_token_id": 50, "eos_token_id": [2, 1]}}, 2),
        ({SETTINGS: {"bos_token": "<new>"}}, TOKENIZER_SIZE),
    ],
)
def test_documents_begin_with_the_token_that_the_model_declares(source, tmp_path, files, start):
    edit(source, files)
    import_model(open_model(str(source)), tmp_path / "run")
    export_model(open_model(str(tmp_path / "run")), tmp_path / "export", torch.float32, 10**9)
    data = prepare_with(source, tmp_path)
    assert Dataset(data).train.rows(torch.arange(1).numpy())[0, 0] == Tokenizer.find(data).bos_id == start
    # Our code cannot compute this one, so transformers does.
    left_to_transformers = edit(shutil.copytree(source, tmp_path / "gelu"), {"config.json": {"hidden_act": "gelu"}})
    for place in (source, tmp_path / "run", tmp_path / "export", left_to_transformers):
        assert load_any(str(place), CPU).start_of("") == [start]


def test_a_start_token_of_any_name_gives_transformers_continuation(tmp_path):
    folder = save_folder(tmp_path, specials=["[GO]"])
    # With a generation config, config.json's end token does not count.
    edit(folder, {"config.json": {"eos_token_id": list(range(TOKENIZER_SIZE))}, GENERATION: {"eos_token_id": ...}})
    ids = torch.tensor([[0, *plain_ids(folder, "The")]])
    generated = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(ids, max_new_tokens=6)
    model = load_any(str(folder), CPU)
    expected = model.codec.decode(generated[0, ids.shape[1] :].tolist())
    assert "".join(continue_text(model, "The", Sampling(6, temperature=0))) == expected != ""


def test_everything_outlasts_training_and_reaches_the_export(source, tmp_path):
    for case in ("tokens and limits in the settings", "named templates", "another start", "generation settings"):
        edit(source, CASES[case])
    data, expected = prepare_with(source, tmp_path), report(source)
    settings = {"recipe": "add_memory", "run__init_from": str(source), "train__steps": 2}
    train(data, tmp_path / "run", run__stop_after=1, **settings)
    shutil.rmtree(source)
    train(data, tmp_path / "run", **settings)
    export_model(open_model(str(tmp_path / "run")), tmp_path / "export", torch.float32, 10**9)
    assert report(tmp_path / "export") == expected
    assert [load_any(str(tmp_path / name), CPU).codec.bos_id for name in ("run", "export")] == [1, 1]


def test_data_with_another_start_token_is_refused(source, tmp_path):
    data = prepare_with(source, tmp_path)
    with pytest.raises(SettingsError, match="tokenizer differs"):
        train(data, tmp_path / "run", recipe="add_memory", run__init_from=str(edit(source, CASES["another start"])))


def test_the_export_has_the_models_names_for_special_tokens_and_not_the_datas(source, tmp_path):
    data = prepare_with(source, tmp_path)
    edit(source, {SPEC: (source / SPEC).read_text("utf-8").replace("<|im_end|>", "<tool>")})
    train(data, tmp_path / "run", recipe="add_memory", run__init_from=str(source), train__steps=1)
    export_model(open_model(str(tmp_path / "run")), tmp_path / "export", torch.float32, 10**9)
    assert report(tmp_path / "export") == report(source)


@pytest.mark.parametrize("changes", [{}, {"tokenizer_class": "GPT2Tokenizer", "padding_side": "left"}])
def test_a_file_that_needs_no_change_keeps_its_fingerprint(source, changes):
    edit(source, {SETTINGS: changes})
    assert Tokenizer.find(source).fingerprint == fingerprint((source / SPEC).read_bytes())


def test_a_file_alone_declares_its_start_unless_we_stored_it(original, tmp_path):
    file = Path(shutil.copy(original / SPEC, tmp_path))
    edit(tmp_path, {SPEC: {"post_processor": leading_bos(1, SPECIALS[1])}})
    assert Tokenizer.find(file).bos_id == Tokenizer(Tokenizer.find(tmp_path).json).bos_id == 1
    cached = Tokenizer.find(cached_tokenizer(file.read_bytes(), ShardCache(tmp_path / "cache")))
    edit(tmp_path, {"dataset.json": "{}"})
    for stored in (Tokenizer.load(file), Tokenizer.find(file), Tokenizer.find(tmp_path), cached):
        assert (stored.bos_id, stored.fingerprint) == (0, fingerprint(file.read_bytes()))


def test_an_export_that_names_no_start_token_keeps_the_one_that_it_was_trained_with(tmp_path):
    export = shutil.copytree(Path(__file__).parents[1] / "stored/v2/export", tmp_path / "export")
    tokenizer = open_model(str(edit(export, {SETTINGS: {"bos_token": "<|user_start|>"}}))).tokenizer()
    assert (tokenizer.bos_id, tokenizer.fingerprint) == (281, fingerprint((export / SPEC).read_bytes()))


def test_a_stock_export_that_names_no_start_token_does_so_too(converted, tmp_path):
    export = shutil.copytree(converted("another start")[2], tmp_path / "export")
    tokenizer = open_model(str(edit(export, {"config.json": {"document_start_id": ...}}))).tokenizer()
    assert (tokenizer.bos_id, tokenizer.fingerprint) == (0, fingerprint((export / SPEC).read_bytes()))


def test_a_vocabulary_and_merges_serve_without_a_tokenizer_json(source):
    model = json.loads((source / SPEC).read_text("utf-8"))["model"]
    merges = "#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in model["merges"])
    edit(source, {SPEC: None, "vocab.json": model["vocab"], "merges.txt": merges})
    edit(source, {SETTINGS: {"tokenizer_class": "GPT2Tokenizer"}})
    assert open_model(str(source)).tokenizer().encode(TEXT) == plain_ids(source, TEXT)


def two_leading_tokens():
    processor = leading_bos(0, SPECIALS[0])
    return processor | {"single": [processor["single"][0], *processor["single"]]}


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({SETTINGS: {"added_tokens_decoder": added(*(f"<{n}>" for n in range(11)))}}, "311 tokens, and .* only 310"),
        ({SPEC: {"post_processor": two_leading_tokens()}}, "begins every text with"),
        ({SETTINGS: {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}}, "would lose or change text"),
        ({SETTINGS: {"padding_side": "middle"}}, "middle"),
        ({SETTINGS: {"model_max_length": "48"}}, "model_max_length='48'"),
        ({GENERATION: {"eos_token_id": "2"}}, "the token id '2'"),
        ({SETTINGS: "{"}, r"tokenizer_config\.json is not valid JSON"),
        ({SPEC: None}, r"has no tokenizer\.json"),
    ],
)
def test_a_tokenizer_that_we_cannot_follow_is_refused(source, files, reason):
    with pytest.raises(CheckpointError, match=reason):
        open_model(str(edit(source, files)))


def test_a_model_that_declares_no_start_is_not_given_an_untrained_one(tmp_path):
    folder = edit(save_folder(tmp_path, specials=["[X]"]), NO_IDS | {SETTINGS: NO_ROLES})
    with pytest.raises(CheckpointError, match="declares no start or end token"):
        open_model(str(folder))
    assert json.loads(Tokenizer.find(folder).json)["added_tokens"][-1] == special_token("<|bos|>", TOKENIZER_SIZE)


@pytest.mark.parametrize("tokenizer_class", ["Theirs", "AutoConfig"])
def test_no_code_of_the_folder_runs_even_for_a_user_who_would_agree(source, tmp_path, monkeypatch, tokenizer_class):
    monkeypatch.setattr("builtins.input", lambda question: pytest.fail(question))
    code = {"AutoTokenizer": ["theirs.Theirs"] * 2, "AutoConfig": "theirs.Theirs", "AutoModelForCausalLM": "theirs.M"}
    edit(source, {"theirs.py": f"open({str(tmp_path / 'ran')!r}, 'w')", "config.json": {"auto_map": code}})
    edit(source, {SETTINGS: {"tokenizer_class": tokenizer_class, "auto_map": code, "trust_remote_code": True}})
    for read in (Tokenizer.find, lambda folder: load_any(str(folder), CPU)):
        with pytest.raises(DataError, match=r"custom code|not a tokenizer"):
            read(source)
    assert not (tmp_path / "ran").exists()
