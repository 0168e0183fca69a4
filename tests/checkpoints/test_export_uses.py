"""What works on a stock Llama works on an export: its methods, Trainer, PEFT and TRL, in transformers 5 and 4.57."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers

from folders import old_release
from megatron_mome.model.hf import MomeForCausalLM
from mome_checkpoints.load_model import load_model
from mome_checkpoints.open_model import open_model
from runs import CPU, ENV, LargestTensor, train
from tuning import MODELS, TOKENS, TRAINED, VOCAB, Exports, assert_close, imported, over

if not os.environ.get("CI"):
    pytest.importorskip("peft")
    pytest.importorskip("trl")

import datasets
import peft
import trl

pytestmark = pytest.mark.slow

EXAMPLES = [TOKENS[0, :24], TOKENS[1, 12:13], TOKENS[1, 11:], TOKENS[0, 15:30]]
ROWS = [{"input_ids": example.tolist()} for example in EXAMPLES]
ONE_STEP = {
    "max_steps": 1,
    "use_cpu": True,
    "bf16": False,
    "report_to": [],
    "save_strategy": "no",
    "disable_tqdm": True,
}
CHAT_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}_start|>{{ m.content }}<|{{ m.role }}_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant_start|>{% endif %}"
)


@pytest.fixture(scope="module")
def exports(data, tmp_path_factory):
    return Exports(data, tmp_path_factory.mktemp("exports"))


@torch.no_grad()
def logits(model, tokens=TOKENS, **inputs):
    return model(tokens, **inputs).logits


def summed_loss(model, example, smoothing=0.0):
    """Score an example by itself, without any library's help."""
    example = torch.as_tensor(example)
    return F.cross_entropy(model(example[None]).logits[0, :-1], example[1:], reduction="sum", label_smoothing=smoothing)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def with_lora(model, **options):
    """Add adapters that change the model from the start."""
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, **options))


def assert_took_a_plain_step(trainer, before, loss):
    """`before` is a copy of the model from before a step of SGD at a rate of 1, and `loss` is computed with it."""
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-4)
    after = dict(trainer.model.named_parameters())
    for name, gradient in gradients(before, loss).items():
        assert_close(before.get_parameter(name) - after[name], gradient)


def plain_step(kind, folder, **options):
    return kind(folder, optim="sgd", learning_rate=1.0, max_grad_norm=0.0, **ONE_STEP, **options)


# Packing


@over(MODELS)
def test_packed_examples_get_the_logits_that_they_have_alone(exports, name):
    model = exports.model(name)
    alone = torch.cat([logits(model, example[None]) for example in EXAMPLES], dim=1)
    marks = [{}, {"return_seq_idx": True}, {"return_flash_attn_kwargs": True}]
    for mark in marks:
        batch = transformers.DataCollatorWithFlattening(return_position_ids=not mark, **mark)(ROWS)
        assert_close(model(**batch).logits, alone)

    batch = transformers.DataCollatorWithFlattening()(ROWS)
    tokens, positions = batch["input_ids"], batch["position_ids"]
    assert not torch.allclose(logits(model, tokens), alone, atol=0.01)
    for left, right in ((0, 0), (3, 2)):
        padded = {"attention_mask": torch.ones_like(tokens), "position_ids": positions, "tokens": tokens}
        padded = {key: F.pad(tensor, (left, right)) for key, tensor in padded.items()}
        assert_close(logits(model, **padded)[:, left : left + tokens.shape[1]], alone)


@over(["engram_convolution", "ngram_copy_head"])
def test_a_long_packed_sequence_needs_no_square_mask(exports, name):
    model, length = exports.model(name).train(), 4096
    tokens, positions = torch.randint(12, (1, length)), torch.arange(length)[None] % 40
    with LargestTensor() as largest:
        hidden = model.model(tokens, position_ids=positions).last_hidden_state
        hidden.sum().backward()
    assert largest.size < length**2 / 2
    assert_close(hidden[:, 4040:4080], model.model(tokens[:, 4040:4080]).last_hidden_state)


# Trainer


@over(["mome", "ngram_copy_head"])
@pytest.mark.parametrize("path", ["own loss", "smoothing", "smoothing with LoRA", "function"])
def test_trainer_scores_each_token_against_the_next(exports, name, path, tmp_path):
    def loss_function(outputs, labels, num_items_in_batch):
        return model.loss_function(outputs["logits"], labels, VOCAB, num_items_in_batch)

    model = with_lora(exports.model(name)) if "LoRA" in path else exports.model(name)
    smoothing = 0.2 if "smoothing" in path else 0.0
    # As collators do, hide the first label, which transformers 4 would count.
    rows = [{"input_ids": row, "labels": F.pad(row[1:], (1, 0), value=-100)} for row in TOKENS]
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    arguments = plain_step(transformers.TrainingArguments, tmp_path, label_smoothing_factor=smoothing, **sizes)
    function = loss_function if path == "function" else None
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, compute_loss_func=function)

    before = copy.deepcopy(model)
    loss = sum(summed_loss(before, row, smoothing) for row in TOKENS) / TOKENS[:, 1:].numel()
    predicted = trainer.predict(rows)
    assert predicted.metrics["test_loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_close(torch.from_numpy(predicted.predictions), logits(before))
    # With smoothing, transformers 4 adds up the micro-batches' means, for a Llama too.
    adds_means = smoothing and transformers.__version__.startswith("4.")
    assert_took_a_plain_step(trainer, before, 2 * loss if adds_means else loss)


# PEFT


@over(MODELS)
def test_lora_and_tables_train_together_and_are_saved_merged_and_imported(exports, name, tmp_path):
    base = exports.model(name)
    tables = list(base.model.transformer.tables())
    model = with_lora(base, target_modules="all-linear", modules_to_save=["table"] if tables else None).train()
    trained = {path: weight for path, weight in model.named_parameters() if weight.requires_grad}
    found = gradients(model, model(TOKENS, labels=TOKENS).loss)
    assert found.keys() == trained.keys()
    assert sum(".table." in path and bool(gradient.any()) for path, gradient in found.items()) == len(tables)
    torch.optim.SGD(trained.values(), lr=0.5).step()
    tuned = logits(model.eval())
    with model.disable_adapter():
        assert_close(logits(model), logits(exports.model(name)))

    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(exports.model(name), tmp_path / "adapter")
    assert_close(logits(loaded), tuned)
    merged = loaded.merge_and_unload()
    assert_close(logits(merged), tuned)
    assert_close(logits(imported(merged, exports.tokenizer(name), tmp_path)), tuned)


@pytest.mark.parametrize("place", ["host", "disk"])
def test_an_adapters_tables_are_merged_into_a_model_whose_own_are_not_on_the_device(exports, place, tmp_path):
    model = with_lora(exports.model("mome"), modules_to_save=["table"])
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(exports.model("mome", table_place=place), tmp_path)
    assert_close(logits(loaded.merge_and_unload()), logits(model))


@pytest.mark.parametrize("targets", [None, ["key", "down", "router"]])
def test_lora_takes_named_modules_or_a_llamas_default(exports, targets):
    model = with_lora(exports.model("mome"), target_modules=targets)
    assert {path.rpartition(".")[2] for path in model.targeted_module_names} == set(targets or ["query", "value"])
    assert not torch.allclose(logits(model), logits(exports.model("mome")), atol=0.01)


@over(["mome", "plugin"])
def test_the_embedding_and_the_head_train_under_a_llamas_names_and_are_imported(exports, name, tmp_path):
    """PEFT says nothing if a name in `modules_to_save` matches no module. It unties the two in a tied model."""
    model = with_lora(exports.model(name), modules_to_save=["embed_tokens", "lm_head"])
    model(TOKENS, labels=TOKENS).loss.backward()
    assert model.get_input_embeddings().weight.grad is not None
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    tuned = logits(model)
    assert_close(logits(imported(model.merge_and_unload(), exports.tokenizer(name), tmp_path)), tuned)


@over(TRAINED)
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_runs_blocks_twice_for_the_same_gradients(exports, name, reentrant):
    base = exports.model(name)
    model = with_lora(base, target_modules="all-linear", modules_to_save=["table"]).train()
    expected = gradients(model, model(TOKENS, labels=TOKENS).loss)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = []
    for block in base.model.transformer.blocks.values():
        block.register_forward_pre_hook(lambda block, _: calls.append(block.layer))
    assert_close(gradients(model, model(TOKENS, labels=TOKENS).loss), expected)
    assert calls[:5] == [0, 1, 2, 2, 1]


def test_prefix_tuning_is_refused_where_rows_need_the_earlier_tokens(exports):
    prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    with pytest.raises(ValueError, match="prefix tuning cannot work"):
        peft.get_peft_model(exports.model("engram_convolution"), prefix)(TOKENS)


# TRL


def test_an_exports_own_code_goes_through_sft_in_bf16_and_is_saved_again(exports, tmp_path):
    arguments = trl.SFTConfig(tmp_path, trust_remote_code=True, learning_rate=0.01, **ONE_STEP | {"bf16": True})
    dataset = datasets.Dataset.from_dict({"text": ["the name is bound", "a class"]})
    lora = peft.LoraConfig(task_type="CAUSAL_LM")
    trainer = trl.SFTTrainer(str(exports.folder("plugin")), arguments, train_dataset=dataset, peft_config=lora)
    trainer.train()
    trainer.save_model(tmp_path / "adapter")

    tuned = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", trust_remote_code=True)
    assert not torch.allclose(logits(tuned), logits(exports.model("plugin")), atol=0.01)
    merged = tuned.merge_and_unload()
    merged.resize_token_embeddings(VOCAB + 1)
    merged.save_pretrained(tmp_path / "merged")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged", trust_remote_code=True)
    assert torch.equal(logits(again), logits(merged))


@over(TRAINED)
def test_sft_on_packed_chats_descends_the_models_own_loss(exports, name, tmp_path):
    model, tokenizer = exports.model(name), exports.tokenizer(name)
    tokenizer.chat_template = CHAT_TEMPLATE
    turns = [("A name is", "bound, bound"), ("if", "the object is a class"), ("x", "x x x")]
    chats = [[{"role": "user", "content": ask}, {"role": "assistant", "content": reply}] for ask, reply in turns]
    examples = [tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"] for chat in chats]
    before = copy.deepcopy(model)
    loss = sum(summed_loss(before, example) for example in examples) / sum(len(example) - 1 for example in examples)

    arguments = plain_step(trl.SFTConfig, tmp_path, packing=True, max_length=128)
    dataset = datasets.Dataset.from_dict({"messages": chats})
    trainer = trl.SFTTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer)
    assert len(trainer.train_dataset) == 1
    assert_took_a_plain_step(trainer, before, loss)


@over(["mome", "ngram_copy_head"])
def test_sft_with_lora_trains_the_tokens_that_a_borrowed_chat_template_adds(exports, name, tmp_path):
    """These are untied, since TRL 1.21 fails here with any tied model, a stock Llama too."""
    lender = exports.tokenizer(name)
    lender.add_special_tokens({"eos_token": "<|done|>"})
    lender.chat_template = "{% for m in messages %}{{ m.content }}<|done|>{% endfor %}"
    lender.save_pretrained(tmp_path / "lender")
    model, tokenizer = exports.model(name), exports.tokenizer(name)
    chat = [{"role": "user", "content": "A name is"}, {"role": "assistant", "content": "bound"}]
    trainer = trl.SFTTrainer(
        model,
        plain_step(trl.SFTConfig, tmp_path, chat_template_path=str(tmp_path / "lender")),
        train_dataset=datasets.Dataset.from_dict({"messages": [chat]}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
    )
    done = torch.tensor([tokenizer.eos_token_id])
    before = model.get_input_embeddings()(done).detach()
    trainer.train()
    assert not torch.allclose(model.get_input_embeddings()(done), before, atol=1e-4)


@over(TRAINED)
def test_dpo_with_lora_compares_the_models_own_likelihoods(exports, name, tmp_path):
    model, tokenizer = exports.model(name), exports.tokenizer(name)
    dataset = datasets.Dataset.from_list([{"prompt": "the name", "chosen": " is the name", "rejected": " of a"}])
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    arguments = trl.DPOConfig(tmp_path, learning_rate=1e-3, logging_steps=1, **ONE_STEP | {"max_steps": 2})
    trainer = trl.DPOTrainer(model, args=arguments, train_dataset=dataset, processing_class=tokenizer, peft_config=lora)
    trainer.train()

    first, second, _ = trainer.state.log_history
    (pair,), before = trainer.train_dataset, exports.model(name)
    prompt = pair["prompt_ids"]
    likelihood = summed_loss(before, prompt) - summed_loss(before, prompt + pair["chosen_ids"])
    assert first["logps/chosen"] == pytest.approx(likelihood.item(), rel=1e-4)
    assert first["rewards/margins"] == pytest.approx(0, abs=1e-4)
    assert second["rewards/margins"] > 1e-3


@over(["ngram_copy_head"])
def test_trls_scores_include_the_copies_at_its_temperature(exports, name):
    model = exports.model(name)
    trl.trainer.utils.add_fused_lm_head(model, temperature=0.7)
    scores = model(TOKENS, labels=TOKENS, fused_lm_head=True)
    predicted = torch.distributions.Categorical(logits=logits(model)[:, :-1] / 0.7)
    assert_close(scores.log_probs, predicted.log_prob(TOKENS[:, 1:]))
    assert_close(scores.entropy, predicted.entropy())
    model(TOKENS, labels=torch.full_like(TOKENS, -100), fused_lm_head=True).loss.backward()


# The usual methods


@over(MODELS)
def test_a_resize_leaves_old_tokens_as_they_were(exports, name, tmp_path):
    model, tokenizer = exports.model(name), exports.tokenizer(name)
    run = torch.no_grad()(lambda: model(TOKENS, output_hidden_states=True))
    before = run()
    # The last size is past the rows that pad the vocabulary.
    for size in (VOCAB - 5, VOCAB + 2, VOCAB + 70):
        model.resize_token_embeddings(size)
        after = run()
        assert torch.equal(after.hidden_states[-1], before.hidden_states[-1])
        assert after.logits.shape[-1] == model.get_input_embeddings().num_embeddings == size
        # With copies, logits are log-probabilities, and the new tokens take their share.
        if not model.model.transformer.config.offers_copies:
            assert_close(after.logits[..., : VOCAB - 5], before.logits[..., : VOCAB - 5])

    tokenizer.add_tokens(["<one>", "<two>"], special_tokens=True)
    tokens = TOKENS.where(TOKENS % 5 != 0, TOKENS % 70 + VOCAB)
    torch.optim.SGD(model.parameters(), lr=0.1).step(lambda: model(tokens, labels=tokens).loss.backward())
    for table in model.model.transformer.tables().values():
        was_trained = table.weight[-70:].flatten(1).any(1)
        assert set((was_trained.nonzero()[:, 0] + VOCAB).tolist()) == {
            each for each in tokens[:, :-1].flatten().tolist() if each >= VOCAB
        }
    assert_close(logits(imported(model, tokenizer, tmp_path), tokens), logits(model, tokens))
    assert torch.equal(logits(MomeForCausalLM.from_pretrained(tmp_path / "saved"), tokens), logits(model, tokens))
    prompt = {"inputs": tokens[:, :20], "attention_mask": torch.ones(2, 20), "max_new_tokens": 2}
    assert torch.equal(model.generate(**prompt), model.generate(**prompt, use_cache=False))


def test_training_goes_on_from_a_resized_model(exports, data, tmp_path):
    model = exports.model("ngram_copy_head")
    model.resize_token_embeddings(VOCAB + 2, pad_to_multiple_of=100, mean_resizing=False)
    assert model.lm_head.weight[VOCAB:].std().item() == pytest.approx(0.001, rel=0.1)
    start = imported(model, exports.tokenizer("ngram_copy_head"), tmp_path)
    changes = {"run__init_from": str(tmp_path / "saved"), "memory__kind": "ngram", "train__steps": 1}
    train(data, tmp_path / "run", recipe="add_memory", **changes)
    after = load_model(open_model(str(tmp_path / "run")), CPU)
    assert (after.config.indexed_vocab, after.config.table_shape) == (VOCAB, start.config.table_shape)
    assert_close(after.constants, start.constants)


@over(MODELS)
def test_a_static_cache_gives_the_logits_of_no_cache(exports, name):
    model = exports.model(name)
    mask = torch.ones_like(TOKENS)
    mask[0, :5] = mask[1, -3] = 0
    options = {"attention_mask": mask, "min_new_tokens": 3, "max_new_tokens": 3}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    # The third call finds the cache of the second, in transformers 4.
    for beams in (1, 2, 2):
        expected = model.generate(TOKENS, use_cache=False, num_beams=beams, **options)
        static = model.generate(TOKENS, cache_implementation="static", num_beams=beams, **options)
        assert_close(static.logits, expected.logits)

    cache = transformers.StaticCache(model.config, max_cache_len=50)
    in_parts = [logits(model, part, past_key_values=cache) for part in TOKENS.split([20, 1, 25], dim=1)]
    assert_close(torch.cat(in_parts, dim=1), logits(model))


def test_decoding_with_a_static_cache_compiles_to_one_graph(exports):
    model, graphs = exports.model("engram_convolution"), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiling = transformers.CompileConfig(backend=backend, mode=None, fullgraph=True)
    compiling._compile_all_devices = True
    options = {"attention_mask": torch.ones_like(TOKENS), "min_new_tokens": 5, "max_new_tokens": 5}
    compiled = model.generate(TOKENS, cache_implementation="static", compile_config=compiling, **options)
    assert torch.equal(compiled, model.generate(TOKENS, **options))
    assert len(graphs) == 1


@over(MODELS)
def test_offloaded_weights_give_the_same_logits(exports, name, tmp_path):
    model = exports.model(name)
    size = sum(weight.nbytes for weight in model.parameters())
    options = {"attention_mask": torch.ones_like(TOKENS), "max_new_tokens": 2}
    body = model.model.transformer
    parts = [part for part, _ in (*body.named_children(), *body.named_parameters(recurse=False))]
    # transformers 4 cannot offload a tied matrix.
    most = {f"model.transformer.{part}": "disk" for part in parts}
    most["lm_head"] = most["model.transformer.embed_tokens"] = "cpu" if body.config.tied else "disk"
    for device_map, limits in (("auto", {"cpu": size * 9 // 10}), (most, None)):
        offloaded = exports.model(name, device_map=device_map, max_memory=limits, offload_folder=tmp_path)
        assert any(weight.is_meta for weight in offloaded.parameters())
        assert torch.equal(logits(offloaded), logits(model))
        assert torch.equal(offloaded.generate(TOKENS, **options), model.generate(TOKENS, **options))


@over(MODELS)
def test_the_arguments_of_a_stock_model_work_or_are_refused_with_the_reason(exports, name):
    model = exports.model(name)
    whole = model(TOKENS, output_hidden_states=True)
    assert [state.shape for state in whole.hidden_states] == [(2, 46, 48)] * 4
    assert_close(logits(model, logits_to_keep=3), whole.logits[:, -3:])
    assert_close(logits(model, logits_to_keep=torch.tensor([4, 30])), whole.logits[:, [4, 30]])
    assert torch.equal(model(TOKENS, return_dict=False)[0], whole.logits)

    embeddings = model.get_input_embeddings()(TOKENS)
    assert torch.equal(logits(model, inputs_embeds=embeddings), whole.logits)
    assert not torch.allclose(logits(model, inputs_embeds=embeddings.flip(0)), whole.logits, atol=0.01)
    if name == "windows":
        assert torch.equal(logits(model, None, inputs_embeds=embeddings), whole.logits)
    else:
        with pytest.raises(ValueError, match="looks up token ids"):
            model(inputs_embeds=embeddings)
    with pytest.raises(ValueError, match="never holds those weights"):
        model(TOKENS, output_attentions=True)
    with pytest.raises(ValueError, match="forget where each begins"):
        model(TOKENS, position_ids=torch.arange(46)[None] % 20, past_key_values=transformers.DynamicCache())
    with pytest.raises(ValueError, match="restart position_ids"):
        model(TOKENS, attention_mask=torch.ones(2, 1, 46, 46))


def test_all_of_this_holds_in_transformers_4(request, tmp_path):
    path = os.pathsep.join([old_release(), *filter(None, [ENV.get("PYTHONPATH")])])
    check = "import sys, pytest, transformers; assert transformers.__version__[:4] == '4.57'; sys.exit(pytest.main())"
    command = [sys.executable, "-c", check, __file__, "-q", "-k", f"not {request.node.name}", "--basetemp", tmp_path]
    # The installed huggingface_hub declares a pytest plug-in, which the old one lacks.
    env = ENV | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
