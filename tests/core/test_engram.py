"""Engram against DeepSeek's hash and transformers' Qwen layer, and the state that its convolution keeps."""

import json
from types import SimpleNamespace

import pytest
import torch

from megatron_mome.generation.decoder import Decoder
from megatron_mome.model.built_in import Engram, EngramIndexer, HiddenRouter, PerLayerEmbedding
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.rows import rows_by_layers
from megatron_mome.settings.fields import SettingsError
from megatron_mome.tables import constants
from mome_data.bpe import special_token
from mome_data.tokenizer import Tokenizer
from mome_launch.recipes.files import load_recipe
from mome_launch.run.check import relative_error
from runs import open_session, stored_tensors, train
from variants import random_model

SMALL = {"memory__kind": "engram", "memory__hash_heads": 2, "memory__row_width": 4}


def config_with(layers, vocab_size=1000, **indexer):
    shape = {"vocab_size": vocab_size, "context": 8, "layers": 40, "width": 8, "head_dim": 4, "kv_heads": 2}
    return ModelConfig(**shape, memory=Engram(), indexer=EngramIndexer(**indexer), memory_at=layers)


def test_the_hash_and_the_filler_are_deepseeks():
    config = config_with((1,), hash_heads=2, rows_per_head=100, canonical=False)
    made = constants.stand_in_constants(config)
    assert made["multipliers"].tolist() == [[7593627661414631, 479593001838623, 3563315849468963]]
    assert made["head_sizes"].tolist() == [[101, 103, 107, 109]]

    def last_rows(*tokens):
        return rows_by_layers(torch.tensor([tokens]), config, [1], None, made)[(1,)][0, -1].tolist()

    expected = [4, 101 + 4, 204 + 95, 311 + 19]
    assert last_rows(3, 5, 17, 999) == expected
    assert last_rows(17, 999) != expected
    made["filler"].fill_(5)
    assert last_rows(17, 999) == expected


@pytest.mark.parametrize(
    ("layers", "indexer", "rows"),
    [
        ((1,), {"rows_per_head": 20_000_000}, [320_001_446]),
        ((1, 14), {"rows_per_head": 16_000_000, "orders": 4}, [384_006_168, 384_016_682]),
    ],
    ids=["Qwen3.8-Flash-Next", "DeepSeek-V4.1-Flash"],
)
def test_tables_have_the_rows_of_the_released_models(layers, indexer, rows):
    config = config_with(layers, **indexer)
    assert [sum(sizes) for sizes in config.indexer.head_sizes(config)] == rows
    assert config.table_shape[0] == sum(rows)


def qwen_layer(model, index):
    """Return transformers' layer with the weights of one of our memory layers, and its weights beside ours."""
    qwen = pytest.importorskip("transformers.models.qwen4_exp.modeling_qwen4_exp")
    config, indexer = model.config, model.config.indexer
    stated = SimpleNamespace(
        hidden_size=config.width,
        hc_count=1,
        ple_embed_dim=indexer.rows_per_token * config.memory.row_width,
        ple_conv_kernel_size=4,
        ngram_size=indexer.orders,
        heads_per_ngram=indexer.hash_heads,
        vocab_size=config.vocab_size,
        ngram_vocab_size_base=indexer.rows_per_head,
        seed=0,
        eos_token_id=int(model.filler),
        make_ngram_vocab_size_divisible_by=1,
        rms_norm_eps=config.norm_eps,
    )
    theirs = qwen.Qwen4ExpTextPLELayer(stated, config.memory_layers[index], index).requires_grad_()
    ours = model.memories()[config.memory_layers[index]]
    table = theirs.ple_embedding.ngram_embedding.weight
    first_row = int(model.head_sizes[:index].sum())
    pairs = {
        theirs.key_proj.weight: ours.memory_key.weight,
        theirs.value_proj.weight: ours.memory_value.weight,
        theirs.norm_query.weight: ours.query_gain,
        theirs.norm_key.weight: ours.key_gain,
    }
    if config.memory.convolution:
        pairs |= {theirs.norm_conv.weight: ours.convolution_gain, theirs.conv1d.weight: ours.convolution}
    with torch.no_grad():
        theirs.ple_embedding.layer_multipliers.copy_(model.multipliers[index])
        theirs.conv1d.weight.zero_()
        table.copy_(model.table.weight[first_row : first_row + len(table), 0])
        for weight, our_weight in pairs.items():
            is_gain = weight.ndim == 1  # theirs is what is added to 1
            weight.copy_(our_weight.view_as(weight) - int(is_gain))
    return theirs, pairs, slice(first_row, first_row + len(table))


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize(("orders", "convolution"), [(3, True), (4, True), (4, False)])
def test_outputs_and_gradients_equal_transformers_qwen_layer(orders, convolution, index):
    indexer = EngramIndexer(orders=orders, hash_heads=3, rows_per_head=40)
    model = random_model(memory=Engram(row_width=4, convolution=convolution), indexer=indexer, norm_eps=1e-4)
    theirs, pairs, its_rows = qwen_layer(model, index)
    # To Qwen, the filler is the token that ends a document.
    usable = (model.groups != model.filler).nonzero().flatten()
    tokens = usable[torch.randint(len(usable), (2, 30))]

    seen = {}
    memory = model.memories()[model.config.memory_layers[index]]
    memory.register_forward_hook(lambda _, arguments, output: seen.update(before=arguments[0], after=output))
    model(tokens)
    state = seen["before"].detach().requires_grad_()
    expected = theirs(state, model.groups[tokens].long(), None)
    assert relative_error(seen["after"] - seen["before"], expected) < 1e-5

    upstream = torch.randn_like(expected)
    their_table = theirs.ple_embedding.ngram_embedding.weight
    table_grad, *grads = torch.autograd.grad(
        seen["after"], [model.table.weight, seen["before"], *pairs.values()], upstream
    )
    expected_grads = torch.autograd.grad(state + expected, [their_table, state, *pairs], upstream)
    for grad, expected_grad in zip([table_grad[its_rows], *grads], expected_grads, strict=True):
        assert relative_error(grad.flatten(), expected_grad.flatten()) < 1e-5


def test_canonical_ids_join_case_accents_and_white_space(data):
    alike = [
        ["Zq", " zQ", "z\u0301q\n", "\uff3aq"],
        ["\t\t\t", " \r\n"],
        ["zq x", "ZQ \t x"],
        ["\u0301"],  # nothing is left of these two, so each keeps its text
        ["\u0302"],
    ]
    spec = json.loads((data / "tokenizer.json").read_text())
    first = Tokenizer.load(data / "tokenizer.json").vocab_size
    texts = [text for texts in alike for text in texts]
    spec["added_tokens"] += [special_token(text, first + number) for number, text in enumerate(texts)]
    tokenizer = Tokenizer(json.dumps(spec))
    ids = constants.canonical_ids(tokenizer)

    added = iter(ids[first:])
    by_group = [{next(added) for _ in texts} for texts in alike]
    assert [len(each) for each in by_group] == [1] * 5 and len(set.union(*by_group)) == 5
    of_bytes = {tokenizer.token_bytes(token): ids[token] for token in range(first)}
    assert {of_bytes[b" "]} == {of_bytes[b"\n"]} == by_group[1]
    assert of_bytes[b"A"] == of_bytes[b"a"] == of_bytes[b" a"] != of_bytes[b"b"]
    assert len({of_bytes[bytes([part_of_a_character])] for part_of_a_character in range(128, 256)}) == 128
    assert list(dict.fromkeys(ids)) == list(range(max(ids) + 1))


def test_a_run_stores_its_constants_and_never_makes_them_again(data, tmp_path, monkeypatch):
    changes = SMALL | {"model__vocab_size": 340}
    train(data, tmp_path / "run", run__stop_after=1, **changes)
    stored, tokenizer = stored_tensors(tmp_path / "run"), Tokenizer.load(data / "tokenizer.json")
    ids = constants.canonical_ids(tokenizer)
    assert stored["groups"][:331].tolist() == ids and stored["groups"].max() == max(ids) < 300
    assert stored["filler"] == ids[tokenizer.bos_id]
    # The multipliers are drawn for the number of canonical ids.
    of_that_many = constants.stand_in_constants(config_with((1,), vocab_size=max(ids) + 1))
    assert torch.equal(stored["multipliers"], of_that_many["multipliers"])

    monkeypatch.delattr(constants, "_make")
    resumed = open_session(data, tmp_path / "run", **changes)
    started = open_session(data, tmp_path / "new", run__init_from=str(tmp_path / "run"), **changes)
    for session in (resumed, started):
        assert all(torch.equal(constant, stored[name]) for name, constant in session.trainer.constants.items())


def test_each_layer_gets_a_copy_of_its_own_rows_alone(data, tmp_path):
    session = open_session(data, tmp_path, memory__layers="0,3", **SMALL)
    trainer = session.trainer
    batch = trainer.batcher.prepare(session.samples(trainer.batcher.samples(0)))
    table = trainer.weights()["table"].tensor
    table.copy_(torch.arange(len(table))[:, None, None])
    lookups = next(trainer._fetch(batch, totals=None)(range(4))).lookups
    for (layer,), rows in rows_by_layers(batch.inputs[0], trainer.config, [0, 3], None, trainer.constants).items():
        copy = lookups[layer].table[:, 0, 0].long()
        assert torch.equal(copy, rows.unique())
        assert torch.equal(copy[lookups[layer].rows], rows.flatten())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"memory.rows_per_head": 2**28}, r"memory.rows_per_head=268435456 gives a table of 4,294,9.* the most is"),
        ({"memory.kind": "mome", "model.vocab_size": 10**12}, "model.vocab_size=1000000000000 gives a table of"),
        ({"memory.fetch": "slots"}, "reads whole rows; use memory.fetch=rows"),
        ({"memory.rows": "grouped"}, "cannot take memory.rows=grouped"),
        ({"memory.kind": "mome", "memory.rows": "engram"}, "memory.rows=engram gives 16; use memory.kind=engram"),
        ({"memory.orders": 1}, "memory.orders"),
    ],
)
def test_what_does_not_apply_is_refused(changes, message):
    with pytest.raises(SettingsError, match=message):
        load_recipe("tiny", {"memory.kind": "engram"} | changes)


def test_a_plugins_router_keeps_state_in_decoding():
    class Delayed(HiddenRouter, name="delayed"):
        def states(self, config):
            return {"logits": 2, "heads": 70}

        def logits(self, layer, heads, inputs):
            logits = super().logits(layer, heads, inputs)
            (delayed,) = inputs.earlier("logits", logits.flatten(2), [2])
            (distant,) = inputs.earlier("heads", heads.flatten(2), [70])
            return delayed.view(logits.shape) + distant.view(heads.shape)[..., : logits.shape[-1]]

    model, tokens = random_model(router=Delayed()), torch.randint(101, (80,))
    decoder = Decoder(model, len(tokens))
    got = torch.stack([decoder.feed(part) for part in [tokens[:68], *tokens[68:].split(1)]])
    assert relative_error(got, model(tokens[None]).logits[0, 67:]) < 1e-5
    assert relative_error(got, random_model()(tokens[None]).logits[0, 67:]) > 0.01


@pytest.mark.parametrize(
    ("calls", "message"),
    [([("other", 1)], "Declare it"), ([("state", 3)], "longest distance"), ([("state", 1)] * 2, "once in a pass")],
)
def test_state_that_decoding_could_not_keep_is_refused(calls, message):
    class Careless(PerLayerEmbedding, name="careless"):
        def states(self, config):
            return {"state": 2}

        def forward(self, layer, target, inputs):
            return sum(inputs.earlier(name, target, [distance])[0] for name, distance in calls)

    with pytest.raises(ValueError, match=message):
        random_model(memory=Careless())(torch.zeros(1, 4, dtype=torch.long))
