import json
import math
import random
import shutil

import numpy as np
import pytest
import torch
import transformers

from core_bundle import TASKS, write_bundle
from megatron_mome.evaluation import core
from megatron_mome.evaluation.core_tasks import Task, read_tasks
from megatron_mome.evaluation.scorers import ModelScorer, TransformersScorer
from megatron_mome.generation.sampling import Sampling
from megatron_mome.parallel.world import World
from mome_data.errors import DataError
from mome_data.tokenizer import Tokenizer
from mome_launch.inference.models import load_any
from mome_launch.inference.scoring import TextChoice, score_model
from mome_launch.run.continuation import continue_text
from runs import CPU, metrics, mome, train
from variants import BANKS, VARIANTS, random_model

SHAPE = {"vocab_size": 331, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SHAPE |= {"max_position_embeddings": 48, "initializer_range": 0.3, "bos_token_id": 330, "eos_token_id": 330}
FOREIGN = {
    "gpt2": transformers.GPT2Config(**SHAPE),
    "llama": transformers.LlamaConfig(**SHAPE, intermediate_size=40),
    "mistral": transformers.MistralConfig(**SHAPE, intermediate_size=40, num_key_value_heads=1, sliding_window=9),
}


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    bundle = write_bundle(folder / "bundle.zip")
    train(data, folder / "run", train__steps=30, eval__core=str(bundle), eval__core_every=20)
    return folder / "run", bundle


def foreign(name):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(FOREIGN[name]).eval()


def test_prompts_are_nanochats():
    items = [{"query": f"q{n}", "choices": [f"a{n}", f"b{n}"], "gold": n % 2} for n in range(30)]
    first, second = random.Random(1234 + 7).sample([n for n in range(30) if n != 7], 2)
    shots = "".join(f"q{n}\nA: {'ab'[n % 2]}{n}\n\n" for n in (first, second))
    assert Task("", "multiple_choice", 2, "\nA: ", 0, items).prompts(7) == [shots + "q7\nA: a7", shots + "q7\nA: b7"]
    items = [{"context_options": ["x", "y"], "continuation": "z", "gold": 1}] * 2
    assert Task("", "schema", 1, " ", 0, items).prompts(0) == ["y z\n\nx z", "y z\n\ny z"]
    items = [{"context": " one \n", "continuation": "1"}, {"context": "two ", "continuation": "2"}]
    assert Task("", "language_modeling", 1, " ", 0, items).prompts(1) == ["one 1\n\ntwo", "one 1\n\ntwo 2"]


@torch.no_grad()
def one_at_a_time(task, index, tokenizer, logits_of, longest):
    """Each candidate's mean loss and share of missed targets, from a pass of its own."""
    prompts = [[tokenizer.bos_id, *tokenizer.encode(prompt)] for prompt in task.prompts(index)]
    order = -1 if task.kind == "schema" else 1
    same = [len(set(tokens)) == 1 for tokens in zip(*(prompt[::order] for prompt in prompts), strict=False)]
    shared = [*same, False].index(False)
    means = []
    for prompt in prompts[task.kind == "language_modeling" :]:
        scored = min(len(prompt) - 1, shared if task.kind == "schema" else len(prompt) - shared)
        tokens = torch.tensor(prompt[-(longest or len(prompt)) :])
        logits, targets = logits_of(tokens[None])[0, -scored - 1 : -1], tokens[-scored:]
        means.append([torch.nn.functional.cross_entropy(logits, targets), (logits.argmax(1) != targets).float().mean()])
    return np.array(means)


@pytest.mark.parametrize(
    "name",
    ["experts_bigram_rows", "windows", "qwen3_mome", "engram_convolution", "ngram_copy_head", "content_bank", *FOREIGN],
)
def test_batches_with_shared_prompts_score_as_single_passes_do(name, data):
    tokenizer = Tokenizer.load(data / "tokenizer.json")
    if name in FOREIGN:
        model = foreign(name)
        scorer, logits_of = TransformersScorer(model, World()), lambda tokens: model(tokens).logits
    else:
        model = random_model(vocab_size=331, **(VARIANTS | BANKS)[name])
        scorer, logits_of = ModelScorer(model, World()), lambda tokens: model(tokens).logits
    scorer.batch_tokens, right = 300, {}
    for task in TASKS:
        expected = [one_at_a_time(task, n, tokenizer, logits_of, scorer.longest) for n in range(len(task.items))]
        items = [core.candidates(task, n, tokenizer, scorer.longest) for n in range(len(task.items))]
        got = [np.zeros_like(means) for means in expected]
        list(core._fill_means(got, items, scorer))
        np.testing.assert_allclose(np.concatenate(got), np.concatenate(expected), rtol=1e-4)
        right[task.label] = sum(
            means[:, 0].argmin() == item["gold"] if "gold" in item else means[0, 1] == 0
            for means, item in zip(expected, task.items, strict=True)
        )
    score = core.score_core(TASKS, scorer, tokenizer)
    assert score.correct == right
    centred = [(right["choose"] / 13 - 0.25) / 0.75, (right["refer"] / 7 - 0.5) / 0.5, right["finish"] / 2]
    assert score.core == pytest.approx(sum(centred) / 3)


def test_a_continuation_is_right_only_if_every_token_is(trained):
    model = load_any(str(trained[0]), CPU)
    text = "".join(continue_text(model, "The", Sampling(6, temperature=0)))
    items = [{"context": "The", "continuation": each} for each in (text, text + "\u2603")]
    task = Task("greedy", "language_modeling", 0, "", 0, items)
    assert core.score_core([task], model.scorer(World()), model.codec).correct == {"greedy": 1}


def test_a_bundle_is_read_zipped_or_not_and_capped_after_the_shuffle(trained, tmp_path):
    shutil.unpack_archive(trained[1], tmp_path)
    assert read_tasks(trained[1]) == read_tasks(tmp_path) == read_tasks(tmp_path / "eval_bundle")
    shuffled = list(TASKS[0].items)
    random.Random(1337).shuffle(shuffled)
    assert [task.items for task in read_tasks(tmp_path, ["choose"], 4)] == [shuffled[:4]]
    with pytest.raises(DataError, match="Did you mean choose"):
        read_tasks(tmp_path, ["chose"])
    with pytest.raises(DataError, match="not a whole CORE bundle"):
        read_tasks(tmp_path / "eval_bundle/core.yaml")
    for file in tmp_path.rglob("*.jsonl"):
        file.write_text("\n[1, 2]\n")
    with pytest.raises(DataError, match=r"Line 2 of .* lacks choices, gold, query"):
        read_tasks(tmp_path, ["choose"])


@pytest.mark.slow
def test_the_command_on_two_ranks_gives_the_runs_own_scores(data, trained):
    run, bundle = trained
    done = mome("eval", run, "--bpb", data.parent / "val.txt", "--core", bundle, "--nproc", 2, "--json")
    result, records = json.loads(done.stdout), metrics(run)
    assert [record["step"] for record in records if "core" in record] == [20, 30]
    assert (result["bpb"], result["core"]) == pytest.approx((records[-1]["val_bpb"], records[-1]["core"]), rel=1e-5)
    assert result["tasks"] == {label: result["correct"][label] / count for label, count in result["items"].items()}
    stored = score_model(str(run), CPU, TextChoice([str(data)], "text", None, 0), [])
    assert stored["bpb"] == pytest.approx(result["bpb"], rel=1e-5)


def test_any_transformers_model_is_scored_and_continued(data, tmp_path):
    model, tokenizer = foreign("mistral"), Tokenizer.load(data / "tokenizer.json")
    model.save_pretrained(tmp_path)
    file = str(data / "tokenizer.json")
    transformers.PreTrainedTokenizerFast(tokenizer_file=file, eos_token="<|bos|>").save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text(text := "The caf\u00e9 <|bos|> is", encoding="utf-8")
    ids = torch.tensor([[tokenizer.bos_id, *tokenizer.encode(text)]])
    bits = model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) / math.log(2)
    result = score_model(str(tmp_path), CPU, TextChoice([str(tmp_path / "text.txt")], "text", None, 0), [])
    assert result["bpb"] == pytest.approx(bits / len(text.encode()), rel=1e-5)
    expected = tokenizer.decode(model.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :].tolist())
    assert "".join(continue_text(load_any(str(tmp_path), CPU), text, Sampling(12, temperature=0))) == expected
