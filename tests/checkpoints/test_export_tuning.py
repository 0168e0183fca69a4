"""An export can be tuned as a stock Llama can: with Trainer, PEFT and TRL."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
import transformers

from tuning import MODELS, TOKENS, TRAINED, VOCAB, Exports, assert_close, imported, logits, over

if not os.environ.get("CI"):
    pytest.importorskip("peft")
    pytest.importorskip("trl")

import datasets
import peft
import trl

pytestmark = pytest.mark.slow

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
    by_transformers = exports.model(name)
    by_transformers.load_adapter(str(tmp_path / "adapter"))
    assert_close(logits(by_transformers), tuned)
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


@pytest.mark.parametrize("place", ["device", "disk"])
def test_transformers_opens_an_adapters_folder_as_the_tuned_model(exports, place, tmp_path):
    model = with_lora(exports.model("mome"), target_modules="all-linear")
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True, table_place=place)
    assert_close(logits(loaded), logits(model))


def test_lora_trains_routed_experts_by_their_parameters(exports):
    targets = ["moe.expert_up", "moe.expert_down"]
    model = with_lora(exports.model("experts_bigram_rows"), target_modules=[], target_parameters=targets)
    tuned = logits(model)
    assert not torch.allclose(tuned, logits(exports.model("experts_bigram_rows")), atol=0.01)
    assert_close(logits(model.merge_and_unload()), tuned)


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


@pytest.mark.parametrize(("name", "method"), [("mome", peft.PrefixTuningConfig), ("windows", peft.PromptTuningConfig)])
def test_virtual_tokens_learn_where_the_model_needs_no_ids_for_them(exports, name, method):
    model = peft.get_peft_model(exports.model(name), method(task_type="CAUSAL_LM", num_virtual_tokens=3))
    (gradient,) = gradients(model, model(TOKENS, labels=TOKENS).loss).values()
    assert gradient.any(1).all()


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


def test_distillation_is_refused_where_it_would_leave_out_the_copies(exports, tmp_path):
    student, teacher = (exports.model(name) for name in ("mome", "ngram_copy_head"))
    arguments = trl.DistillationConfig(tmp_path, max_completion_length=2, per_device_train_batch_size=1, **ONE_STEP)
    data = {"train_dataset": datasets.Dataset.from_dict({"prompt": ["the name"]})}
    with pytest.raises(ValueError, match="head alone"):
        trl.DistillationTrainer(student, teacher, arguments, processing_class=exports.tokenizer("mome"), **data).train()


@over(["ngram_copy_head"])
def test_trls_scores_include_the_copies_at_its_temperature(exports, name):
    model = exports.model(name)
    trl.trainer.utils.add_fused_lm_head(model, temperature=0.7)
    scores = model(TOKENS, labels=TOKENS, fused_lm_head=True)
    predicted = torch.distributions.Categorical(logits=logits(model)[:, :-1] / 0.7)
    assert_close(scores.log_probs, predicted.log_prob(TOKENS[:, 1:]))
    assert_close(scores.entropy, predicted.entropy())
    model(TOKENS, labels=torch.full_like(TOKENS, -100), fused_lm_head=True).loss.backward()
