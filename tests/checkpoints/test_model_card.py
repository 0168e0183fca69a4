"""The model card says where a model came from, and its commands work."""

import json
import re
import shlex

import pytest
import torch
import transformers
from huggingface_hub import ModelCard

from folders import edit, save_folder
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.formats import hub_format
from mome_checkpoints.formats.export import export_model
from mome_checkpoints.formats.importing import import_model
from mome_checkpoints.open_model import open_model
from mome_data import pretrained
from mome_launch.inference.convert import export_folder
from sources import random_source
from variants import VARIANTS

BASE = "someone/small-model"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = save_folder(tmp_path_factory.mktemp("private-place"))
    return edit(folder, {"chat_template.jinja": "Asked: {{ messages[0].content }}"})


def snippet(folder, language):
    return re.search(rf"```{language}\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]


def test_the_base_models_name_outlasts_a_run_and_tuning(base, tmp_path, monkeypatch):
    load_tokenizer = pretrained.load_auto_tokenizer
    with monkeypatch.context() as hub:
        hub.setattr(hub_format, "download", lambda name: base)
        hub.setattr(pretrained, "load_auto_tokenizer", lambda folder, name: load_tokenizer(folder))
        import_model(open_model(BASE), tmp_path / "run")
    export_folder(tmp_path / "run", tmp_path / "first", license="Apache-2.0")
    card = ModelCard.load(tmp_path / "first/README.md")
    assert (card.data.base_model, card.data.license) == (BASE, "apache-2.0") and BASE in card.text

    for auto in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
        auto.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "tuned")
    export_folder(tmp_path / "tuned", tmp_path / "second")
    card = ModelCard.load(tmp_path / "second/README.md")
    assert (card.data.base_model, card.data.license) == (BASE, None)


def test_a_local_base_model_is_named_only_by_its_user(base, tmp_path, monkeypatch):
    monkeypatch.chdir(base.parent)
    export_folder(base.name, tmp_path / "unnamed")  # Its path looks like a name on the Hub.
    assert not any(base.name.encode() in file.read_bytes() for file in (tmp_path / "unnamed").iterdir())
    export_folder(base, tmp_path / "named", base_model=BASE)
    assert ModelCard.load(tmp_path / "named/README.md").data.base_model == BASE
    for options in ({"base_model": base.name}, {"base_model": str(base)}, {"license": "a\nb: c"}, {"license": "./A"}):
        with pytest.raises(CheckpointError, match="takes a"):
            export_folder(base, tmp_path / "refused", **options)
    assert not (tmp_path / "refused").exists()


def test_the_example_of_a_chat_model_runs(base, tmp_path, monkeypatch, capsys):
    export_folder(base, tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(snippet(tmp_path, "python"))
    assert capsys.readouterr().out.startswith("Asked: What is a river?")


@pytest.mark.slow
def test_the_cards_command_gives_a_rolling_likelihood_one_start_token(data, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    import lm_eval.tasks

    source, text = random_source(data, **VARIANTS["engram_convolution"]), "A name is bound to a class."
    export_model(source, tmp_path / "export", torch.float32, 10**9)
    (tmp_path / "items.jsonl").write_text(json.dumps({"text": text}))
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "items.jsonl")}}
    task |= {"test_split": "train", "output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    task |= {"metric_list": [{"metric": "bits_per_byte"}]}
    command = shlex.split(snippet(tmp_path / "export", "bash"))
    arguments = command[command.index("--model_args") + 1]
    monkeypatch.chdir(tmp_path / "export")

    def bits_per_byte(arguments):
        manager = lm_eval.tasks.TaskManager(include_defaults=False)
        result = lm_eval.simple_evaluate("hf", arguments, [task], device="cpu", task_manager=manager, bootstrap_iters=0)
        return result["results"]["local"]["bits_per_byte,none"]

    ids = torch.tensor([source.tokenizer().bos_id, *source.tokenizer().encode(text)])
    nats = torch.nn.functional.cross_entropy(source.model(ids[None]).logits[0, :-1], ids[1:], reduction="sum")
    expected = pytest.approx(float(nats / torch.tensor(2).log()) / len(text), rel=1e-5)
    assert bits_per_byte(arguments) == expected
    assert bits_per_byte(arguments.replace(",add_bos_token=False", "")) != expected
