"""An export takes what a stock Llama does: packed examples, a resize, a static cache, offloading and its arguments."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from megatron_mome.model.hf import MomeForCausalLM
from mome_checkpoints.load_model import load_model
from mome_checkpoints.open_model import open_model
from runs import CPU, LargestTensor, train
from tuning import MODELS, TOKENS, VOCAB, Exports, assert_close, imported, logits, over

pytestmark = pytest.mark.slow

EXAMPLES = [TOKENS[0, :24], TOKENS[1, 12:13], TOKENS[1, 11:], TOKENS[0, 15:30]]
ROWS = [{"input_ids": example.tolist()} for example in EXAMPLES]


@pytest.fixture(scope="module")
def exports(data, tmp_path_factory):
    return Exports(data, tmp_path_factory.mktemp("exports"))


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


def test_a_cache_that_is_asked_for_is_given_in_training_mode_too(exports):
    model = exports.model("mome").train()
    (cache,) = model(TOKENS[:, :-1], use_cache=True).to_tuple()[1:]
    assert_close(logits(model, TOKENS[:, -1:], past_key_values=cache), logits(model)[:, -1:])
    assert list(model(TOKENS)) == ["logits"]


@over(["grouped", "engram_convolution", "citing_bank"])
def test_a_model_from_a_config_is_refused_until_it_has_its_stored_ids(exports, name):
    stored = exports.model(name)
    model = MomeForCausalLM(stored.config).eval()
    with pytest.raises(ValueError, match="Load it with from_pretrained"):
        model(TOKENS)
    model.load_state_dict(stored.state_dict())
    assert torch.equal(logits(model), logits(stored))


def test_a_model_from_a_config_runs_if_it_needs_no_stored_ids(exports):
    assert logits(MomeForCausalLM(exports.model("mome").config)).isfinite().all()


def test_flash_attention_and_classification_are_refused(exports):
    with pytest.raises((ValueError, ImportError), match=r"Flash ?Attention"):
        exports.model("mome", attn_implementation="flash_attention_2")
    with pytest.raises(ValueError, match="Unrecognized configuration class"):
        transformers.AutoModelForSequenceClassification.from_pretrained(exports.folder("mome"), trust_remote_code=True)
