"""Scoring each target within a random group of the vocabulary."""

import pytest
import torch

from megatron_mome.model.loss import SummedLoss, VocabularyGroups, capped_cross_entropy
from megatron_mome.settings.architecture import model_config
from megatron_mome.training.softmax_groups import draw_groups
from mome_launch.recipes.files import load_recipe
from mome_launch.run.check import relative_error
from runs import CPU, losses, train

VOCABULARY = 101


def groups_at(step, vocab_size=VOCABULARY, **changes):
    values = {"train.steps": 20, "train.softmax_groups": 7} | {k.replace("__", "."): v for k, v in changes.items()}
    settings = load_recipe("tiny", values)
    return draw_groups(settings, model_config(settings, vocab_size, 8), step, CPU)


@pytest.mark.parametrize("tokens", [3, 60])  # With few, some groups have no target.
@pytest.mark.parametrize("copies", [False, True])
def test_the_loss_and_its_gradients_match_the_definition(tokens, copies):
    torch.manual_seed(0)
    hidden, head = torch.randn(tokens, 8, requires_grad=True), torch.randn(128, 8, requires_grad=True)
    targets, groups = torch.randint(VOCABULARY, (tokens,)), groups_at(0)
    targets[1] = -1
    scored = targets >= 0
    log_copied = (torch.randn(tokens) - 4 if copies else torch.full((tokens,), -torch.inf)).requires_grad_()
    given = log_copied.masked_fill(~scored, -torch.inf) if copies else None
    got = SummedLoss.apply(hidden, head, targets, VOCABULARY, 15.0, capped_cross_entropy, given, groups)

    expected, surrogate = 0, 0
    for state, target, copied in zip(hidden[scored].double(), targets[scored], log_copied[scored], strict=True):
        (group,) = [each for each in groups.tokens.split(groups.sizes) if target in each]
        weights = (15 * torch.tanh(head.double() @ state / 15)).exp()
        own, others = weights[target], weights[group[group != target]]
        estimate = (own / (own + (VOCABULARY - 1) * others.mean())).detach()
        mixed = estimate + copied.exp()
        expected -= mixed.log()
        # The head learns within the group, as far as it and not the copies accounts for the target.
        surrogate -= (estimate / mixed).detach() * (own / (own + others.sum())).log() + mixed.log()

    assert relative_error(got, expected) < 1e-6
    inputs = [hidden, head, log_copied] if copies else [hidden, head]
    for ours, theirs in zip(torch.autograd.grad(got, inputs), torch.autograd.grad(surrogate, inputs), strict=True):
        assert relative_error(ours, theirs) < 1e-5


def test_training_within_groups_finds_the_whole_distribution():
    counts = torch.arange(1, 13)
    targets = torch.repeat_interleave(counts)
    head, generator = torch.zeros(12, 1, requires_grad=True), torch.manual_seed(0)
    hidden = torch.ones(len(targets), 1)
    for _ in range(200):
        groups = VocabularyGroups(torch.randperm(12, generator=generator), [3, 4, 5])
        loss = SummedLoss.apply(hidden, head, targets, 12, 0.0, capped_cross_entropy, None, groups)
        head.data -= 0.1 * torch.autograd.grad(loss, head)[0]
    assert torch.allclose(head[:, 0].softmax(0), counts / counts.sum(), atol=1e-4)


def test_groups_follow_from_the_seed_and_the_step_and_end_before_the_run():
    groups = groups_at(17)
    assert sorted(groups.tokens.tolist()) == list(range(VOCABULARY))
    assert sorted(groups.sizes) == [14] * 4 + [15] * 3
    assert torch.equal(groups.tokens, groups_at(17).tokens)
    assert not torch.equal(groups.tokens, groups_at(16).tokens)
    assert not torch.equal(groups.tokens, groups_at(17, run__seed=1).tokens)
    assert groups_at(18) is None
    assert groups_at(0, train__softmax_groups=1) is None
    assert min(groups_at(0, vocab_size=9).sizes) == 2


def test_a_run_trains_within_groups_and_reports_about_the_whole_loss(data, tmp_path):
    train(data, tmp_path / "whole", train__steps=3)
    train(data, tmp_path / "groups", train__steps=3, train__softmax_groups=4)
    whole, grouped = losses(tmp_path / "whole"), losses(tmp_path / "groups")
    assert grouped[-1] != pytest.approx(whole[-1], rel=1e-5)
    assert grouped == pytest.approx(whole, rel=0.02)
