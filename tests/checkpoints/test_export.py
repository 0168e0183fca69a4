import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from folders import old_release
from megatron_mome.model.indexer_bigram import BigramIndexer
from megatron_mome.optim.sparse import catch_up
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.formats import streamed
from mome_checkpoints.formats.export import export_model
from mome_checkpoints.formats.importing import import_model
from mome_checkpoints.load_model import load_model
from mome_checkpoints.open_model import open_model
from mome_checkpoints.store.manifest import HISTORY
from mome_data.tokenizer import Tokenizer
from mome_launch.run.check import relative_error
from runs import CPU, ENV, LargestTensor, assert_same_bits, mome, slow_cases, stored_tensors, train
from sources import random_source
from variants import BANKS, VARIANTS

TEXT = "café <|bos|> 12345\r\n  x"
TOKENS = torch.randint(330, (2, 46), generator=torch.manual_seed(1))
TOKENS[:, 20:] %= 12  # the tokens of the banks' entries


@pytest.fixture(scope="module")
def exports(data, tmp_path_factory):
    """By variant: the source and its export, in several files."""
    folder = tmp_path_factory.mktemp("exports")
    sources = {name: random_source(data, **changes) for name, changes in (VARIANTS | BANKS).items()}
    for name, source in sources.items():
        export_model(source, folder / name, torch.float32, 100_000, with_text=True)
    return {name: (source, folder / name) for name, source in sources.items()}


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("private-place")
    train(data, folder / "run", memory__rows="bigram", moe__experts=3, train__steps=6)
    assert mome("export", folder / "run", "--out", folder / "hf").returncode == 0
    return folder


@pytest.fixture(scope="module", params=["installed", *slow_cases("4.57")])
def checked_alone(request, exports, trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    env = ENV | {"HF_MODULES_CACHE": str(folder), "HF_HUB_OFFLINE": "1"}
    if request.param == "4.57":
        env["PYTHONPATH"] = old_release()
    models = {name: (source.model, path) for name, (source, path) in exports.items()}
    models["trained"] = load_model(open_model(str(trained / "run")), CPU), trained / "hf"
    cases = {name: (str(path), TOKENS, model(TOKENS).logits) for name, (model, path) in models.items()}
    torch.save(cases, folder / "cases")
    command = [sys.executable, Path(__file__).parents[1] / "export_alone.py", folder / "cases", trained / "hf", TEXT]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "newly initialized" not in done.stderr and "MISSING" not in done.stderr
    results = json.loads(done.stdout.splitlines()[-1])
    assert results["version"].startswith(transformers.__version__ if request.param == "installed" else "4.57")
    return results | {"card": done.stdout}


@pytest.mark.parametrize("name", [*VARIANTS, *BANKS, "trained"])
def test_transformers_alone_gives_our_logits_in_every_way_of_decoding(checked_alone, name):
    errors = dict(checked_alone[name])
    stock = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}
    assert errors.pop("class") == stock.get(name, "MomeForCausalLM")
    assert {way: error for way, error in errors.items() if not error < 1e-5} == {}


def test_the_tokenizer_and_the_cards_snippet_work_alone(checked_alone, data):
    tokenizer = Tokenizer.load(data / "tokenizer.json")
    before, after = ([tokenizer.bos_id, *tokenizer.encode(part)] for part in TEXT.split("<|bos|>"))
    assert checked_alone["ids"] == before + after
    assert checked_alone["card"].startswith("The")


@pytest.mark.parametrize("name", VARIANTS | BANKS)
def test_an_export_imports_to_the_same_model_and_runs_none_of_its_code(exports, name, tmp_path):
    source, export = exports[name]
    hostile = tmp_path / "hostile"
    hostile.mkdir()
    for file in export.iterdir():
        (hostile / file.name).write_bytes(b"raise SystemExit" if file.suffix == ".py" else file.read_bytes())
    import_model(open_model(str(hostile)), tmp_path / "run")
    model = load_model(open_model(str(tmp_path / "run")), CPU)
    assert torch.equal(model(TOKENS).logits, source.model(TOKENS).logits)
    export_model(open_model(str(hostile)), tmp_path / "again", torch.float32, 100_000)
    assert not any(b"SystemExit" in file.read_bytes() for file in (tmp_path / "again").iterdir())


def test_an_export_holds_the_runs_weights_and_none_of_its_paths(trained, data):
    raw = stored_tensors(trained / "run")
    catch_up(*(raw[f"table{ending}"] for ending in ("", ":exp_avg", ":exp_avg_sq", ":updated")), raw.pop(HISTORY))
    stored = {name: tensor for name, tensor in raw.items() if ":" not in name}
    stored |= {name: stored[name][:331] for name in ("embedding", "head")}  # without the rows that pad the vocabulary
    exported = {
        key.removeprefix("model.transformer.").removeprefix("lm_").removesuffix(".weight"): tensor
        for key, tensor in load_file(trained / "hf/model.safetensors").items()
    }
    exported["embedding"] = exported.pop("embed_tokens")
    assert_same_bits(exported, stored)
    for file in (trained / "hf").iterdir():
        assert not any(place.encode() in file.read_bytes() for place in (trained.name, data.parent.name, sys.prefix))


def test_a_tied_embedding_is_read_under_the_key_that_it_has_in_export_2(data, tmp_path):
    source = random_source(data, tied=True)
    export_model(source, tmp_path, torch.float32, 10**9)
    weights = load_file(tmp_path / "model.safetensors")
    embedding = weights.pop("model.transformer.embed_tokens.weight")
    weights |= {"model.transformer.tied_embedding.weight": embedding, "lm_head.weight": embedding.clone()}
    save_file({key: weight.clone() for key, weight in weights.items()}, tmp_path / "model.safetensors")
    assert torch.equal(load_model(open_model(str(tmp_path)), CPU)(TOKENS).logits, source.model(TOKENS).logits)


def test_no_table_is_ever_whole_in_memory(data, tmp_path, monkeypatch):
    monkeypatch.setattr(streamed, "BLOCK_ELEMENTS", 10_000)
    source = random_source(data, indexer=BigramIndexer(bigram_factor=40))
    import_model(source, tmp_path / "run")
    with LargestTensor(views=False) as largest:
        export_model(open_model(str(tmp_path / "run")), tmp_path / "hf", torch.bfloat16, 10**9)
    stored = load_file(tmp_path / "hf/model.safetensors")
    assert largest.size <= 40_000 < source.model.table.weight.nbytes / 50
    assert torch.equal(stored["model.transformer.table.weight"], source.model.table.weight.bfloat16())
    assert stored["model.transformer.blocks.0.skip_scale"].dtype == torch.float32


def test_a_failed_export_leaves_nothing_and_no_folder_is_overwritten(data, tmp_path):
    source = random_source(data)
    source.model.head.weight[5, 5] = 1e6
    with pytest.raises(CheckpointError, match=r"head is not finite in torch\.float16"):
        export_model(source, tmp_path / "hf", torch.float16, 10**9)
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(CheckpointError, match="not an empty folder"):
        export_model(source, tmp_path, torch.float32, 10**9)


@pytest.mark.parametrize("name", ["mome", "qwen3_mome", "windows"])
def test_an_export_is_an_ordinary_transformers_model(exports, name):
    source, folder = exports[name]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    headless = transformers.AutoModel.from_pretrained(folder, trust_remote_code=True)
    config, embedding, head = model.config, model.get_input_embeddings(), model.get_output_embeddings()
    assert (config.hidden_size, config.num_key_value_heads, config.head_dim) == (48, source.config.kv_heads, 12)
    assert embedding.weight.shape == head.weight.shape == (config.vocab_size, 48)
    assert (embedding.weight is head.weight) == config.tie_word_embeddings == source.config.tied

    # Adapters and quantisers replace linear layers, so each must be called.
    layers, called = [module for module in model.modules() if isinstance(module, torch.nn.Linear)], set()
    for layer in layers:
        layer.register_forward_hook(lambda module, *_: called.add(module))
    states = model(TOKENS, output_hidden_states=True).hidden_states
    assert called == set(layers) and len(layers) > 6 * 3
    assert len(states) == config.num_hidden_layers + 1
    assert torch.equal(states[-1], headless(TOKENS).last_hidden_state)


def test_an_export_works_in_a_pipeline_and_in_bf16(exports):
    source, export = exports["experts_bigram_rows"]
    generate = transformers.pipeline("text-generation", str(export), trust_remote_code=True, device="cpu")
    ids = torch.tensor([generate.tokenizer("The").input_ids])
    following = generate.tokenizer.decode(source.model(ids).logits[0, -1].argmax())
    assert generate("The", max_new_tokens=1, do_sample=False)[0]["generated_text"] == "The" + following
    for source, export in (exports["llama_mome"], exports["engram_convolution"]):
        halved = transformers.AutoModelForCausalLM.from_pretrained(export, trust_remote_code=True, dtype=torch.bfloat16)
        assert 1e-4 < relative_error(halved(TOKENS).logits, source.model(TOKENS).logits) < 0.1


@pytest.mark.parametrize("name", ["grouped", "experts_bigram_rows", *slow_cases("engram_convolution"), "content_bank"])
def test_transformers_trainer_tunes_an_export_and_we_read_the_result(exports, name, tmp_path):
    source, export = exports[name]
    model = transformers.AutoModelForCausalLM.from_pretrained(export, trust_remote_code=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export, trust_remote_code=True)
    before = model(TOKENS, labels=TOKENS).loss
    expected = torch.nn.functional.cross_entropy(source.model(TOKENS).logits[:, :-1].mT, TOKENS[:, 1:])
    assert before.item() == pytest.approx(expected.item(), rel=1e-5)
    options = {"max_steps": 2, "learning_rate": 1e-3, "gradient_checkpointing": True, "report_to": [], "use_cpu": True}
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments(tmp_path, **options), train_dataset=rows, processing_class=tokenizer
    )
    trainer.train()
    trainer.save_model(tmp_path / "tuned")
    assert model.eval()(TOKENS, labels=TOKENS).loss < before - 0.01
    tuned = load_model(open_model(str(tmp_path / "tuned")), CPU)
    assert relative_error(tuned(TOKENS).logits, model(TOKENS).logits) < 1e-5
    table = f"{next(iter(source.config.table_layers))}.weight"
    assert not torch.equal(tuned.get_parameter(table), source.model.get_parameter(table))


def test_lm_evaluation_harness_scores_an_export(exports, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    import lm_eval.tasks

    source, export = exports["mome"]
    (tmp_path / "items.jsonl").write_text(json.dumps({"question": "A name is", "choices": ["bound", "a class"]}))
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "items.jsonl")}}
    task |= {"test_split": "train", "output_type": "multiple_choice", "doc_to_text": "question"}
    task |= {"doc_to_choice": "choices", "doc_to_target": 0, "metric_list": [{"metric": "acc"}]}
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    arguments = {"pretrained": str(export), "trust_remote_code": True}
    result = lm_eval.simple_evaluate("hf", arguments, [task], device="cpu", task_manager=manager, bootstrap_iters=0)
    tokenizer = source.tokenizer()
    ids = torch.tensor([[tokenizer.bos_id, *tokenizer.encode("A name is bound")]])
    scores = source.model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
    expected = scores[len(tokenizer.encode("A name is")) :].sum()
    assert float(result["samples"]["local"][0]["filtered_resps"][0][0]) == pytest.approx(float(expected), rel=1e-4)
