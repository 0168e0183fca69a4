from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import reference
from megatron_mome.model import loss
from megatron_mome.model.init import initialise_rows
from megatron_mome.model.layer import named_weights, stored_name
from megatron_mome.model.memory_mome import MoME
from megatron_mome.model.rows import token_rows
from megatron_mome.model.weights import Uniform, Weight
from megatron_mome.settings.architecture import model_config
from mome_launch.recipes.files import load_recipe
from mome_launch.run.check import relative_error
from runs import open_session
from variants import BANKS, EVERYTHING, VARIANTS, random_model


@pytest.mark.parametrize(
    ("changes", "length"),
    [
        ({}, 37),
        ({}, 9),
        ({"memory": MoME(slots=5, top_k=1)}, 37),
        ({"memory": MoME(slots=5, top_k=5)}, 37),
        ({"memory": None}, 37),
        (EVERYTHING, 37),
        (EVERYTHING | {"experts_per_token": 1, "shared_experts": 0, "memory": None}, 3),
        ({"kv_heads": 2, "layers": 4}, 55),
        *((changes, 45) for changes in VARIANTS.values()),
    ],
)
def test_logits_loss_and_gradients_match_the_definition(changes, length, monkeypatch):
    monkeypatch.setattr(loss, "_CPU_CHUNK", 1)
    model = random_model(**changes)
    config = model.config
    tokens, targets = torch.randint(101, (2, 8 if length == 37 else 1, length), generator=torch.manual_seed(1))
    if config.copy_window:  # It needs repeats, of every length that it tells apart.
        tokens, targets = tokens % 3, targets % 5
    targets[0, -3:] = -1
    weights = {name: value.detach().double().requires_grad_() for name, value in named_weights(model).items()}
    weights |= model.constants
    rows = token_rows(tokens, config, constants=model.constants)
    expected = torch.stack(
        [reference.logits(weights, *sequence, config) for sequence in zip(tokens, rows, strict=True)]
    )
    expected_loss = F.cross_entropy(expected.flatten(0, 1), targets.flatten(), ignore_index=-1, reduction="sum") / 7
    expected_loss.backward()

    output = model(tokens)
    log_copied, copy_cost = None, torch.zeros(1)
    if output.copies is not None:
        log_copied, copy_cost = output.flat().copies.loss_terms(targets.flatten())
    total = copy_cost.sum() + loss.SummedLoss.apply(
        output.flat().hidden,
        model.output_matrix,
        targets.flatten(),
        101,
        config.backbone.logit_cap,
        loss.capped_cross_entropy,
        log_copied,
    )
    (total / 7).backward()

    assert relative_error(output.logits, expected) < 1e-5
    assert relative_error(total / 7, expected_loss) < 1e-6
    for name, parameter in model.named_parameters():
        # A scale's gradient is one long sum, which may nearly cancel.
        assert relative_error(parameter.grad, weights[stored_name(name)].grad) < (
            1e-4 if parameter.numel() > 1 else 1e-3
        ), name


def test_bigram_rows_are_the_papers():
    config = model_config(load_recipe("d12_mome_c1_m6", {"memory.rows": "bigram"}), 32768, 2048)
    assert token_rows(torch.tensor([[32759, 449, 261, 44]]), config)[0].tolist() == [196607, 73602, 54360, 142213]


@pytest.mark.parametrize("changes", (VARIANTS | BANKS).values(), ids=VARIANTS | BANKS)
def test_no_position_sees_a_later_token(changes):
    model, tokens = random_model(**changes), torch.randint(100, (1, 30), generator=torch.manual_seed(1))
    changed = tokens.clone()
    changed[0, 20:] += 1
    before, after = model(tokens).logits[0], model(changed).logits[0]
    assert torch.allclose(before[:20], after[:20], atol=1e-5)
    assert not torch.allclose(before[20], after[20], atol=1e-2)


def identity_rows(tokens, rows):
    return token_rows(tokens, replace(random_model().config, vocab_size=rows))


@pytest.mark.parametrize("rows", [64, 384, 32768, 50304])
def test_every_token_has_a_row_of_its_own(rows):
    assert identity_rows(torch.arange(rows), rows).sort().values.tolist() == list(range(rows))


def test_the_row_map_of_stored_tables_is_fixed():
    assert identity_rows(torch.tensor([0, 1, 2, 32767]), 32768).tolist() == [0, 20251, 7734, 12517]


def test_frequent_tokens_spread_evenly_over_owners():
    counts = np.bincount(identity_rows(torch.arange(2000), 32768).numpy() * 7 // 32768)
    assert counts.max() < 1.02 * counts.mean()


def test_any_part_of_a_table_starts_as_that_part_of_the_whole():
    shape = 5000, 5, 100  # several blocks
    weight = Weight(shape, start=Uniform(1), group="table")
    whole, part, other = torch.empty(shape), torch.empty(2900, 5, 100), torch.empty(shape)
    initialise_rows(whole, 0, "a.table", weight, seed=1)
    initialise_rows(part, 1700, "a.table", weight, seed=1)
    assert torch.equal(part, whole[1700:4600])
    assert len(whole.flatten(1).unique(dim=0)) == 5000
    for name, seed in [("b.table", 1), ("a.table", 2)]:
        initialise_rows(other, 0, name, weight, seed)
        assert not torch.equal(other, whole)


def test_initial_weights_follow_the_paper(data, tmp_path):
    weights = {name: shard.tensor for name, shard in open_session(data, tmp_path).trainer.weights().items()}
    spread = {"embedding": 1, "head": 0.001} | dict.fromkeys(["query", "key", "value", "up", "table"], 64**-0.5)
    for name, weight in weights.items():
        kind = name.split(".")[-1]
        if kind in spread:
            assert float(weight.std()) == pytest.approx(spread[kind], rel=0.05), name
        else:
            assert (weight == {"residual_scale": 1, "skip_scale": 0.1}.get(kind, 0)).all(), name


@pytest.mark.parametrize(
    ("backbone", "kind", "spread", "table"),
    [
        ("llama", "mome", 0.9866 / 8, 192**-0.5),
        ("llama", "stem", 0.9866 / 8, 0.9866 / 8),
        ("qwen3", "value", 0.02, 0.01155),
    ],
)
def test_llama_and_qwen3_start_as_in_the_paper(data, tmp_path, backbone, kind, spread, table):
    """0.9866 is the spread of a unit normal that is cut at 3."""
    session = open_session(data, tmp_path, model__backbone=backbone, memory__kind=kind)
    for name, shard in session.trainer.weights().items():
        if name.endswith(("gain", "router", "router_bias", "gate")):
            assert (shard.tensor == name.endswith("gain")).all(), name
        else:
            expected = table if name.endswith("table") else spread
            expected /= 2 if backbone == "llama" and name.endswith("down") else 1  # 256 inputs, not 64
            assert float(shard.tensor.std()) == pytest.approx(expected, rel=0.05), name
