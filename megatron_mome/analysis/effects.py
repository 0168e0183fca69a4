"""What an edit of the routes does to a model's loss and predictions."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_mome.analysis.edits import Edit, Freeze, RouteAs, intervening
from megatron_mome.analysis.probe import Probe, Text
from megatron_mome.analysis.routes import EVERY_SITE, Routes, Sites
from megatron_mome.analysis.show import describe_mention
from megatron_mome.analysis.words import Mention, WordFinder
from megatron_mome.errors import DivergedError
from megatron_mome.model.branches import Branches
from megatron_mome.model.output import Output
from megatron_mome.settings.fields import SettingsError
from mome_data.errors import DataError

_SCORED_AT_ONCE = 512


def freeze(probe: Probe, text: Text) -> Freeze:
    """Return the edit that gives each token its mean route in the text."""

    def seen() -> Iterator[tuple[Tensor, Routes]]:
        for batch in probe.batches(text):
            real = batch.branch == 0
            yield batch.tokens[real], probe.record(batch)[real.flatten()]

    return Freeze(probe.config, seen(), probe.device)


def sentence_effects(
    probe: Probe, edit: Edit, word: str, sentences: Sequence[str], sites: Sites = EVERY_SITE, top: int = 5
) -> list[dict[str, Any]]:
    """Return what editing the word's route in each sentence does to the next token, and to the loss of the rest."""
    return [_effect(probe, edit, mention, sites, top) for mention in probe.mentions(word, sentences)]


def swap_effects(
    probe: Probe, word: str, sentences: Sequence[str], sites: Sites = EVERY_SITE, top: int = 5
) -> list[dict[str, Any]]:
    """Return what `sentence_effects` does, when the word takes its route from the other of two sentences."""
    if len(sentences) != 2:
        raise SettingsError(f"A swap takes two sentences, not {len(sentences)}; put each in quotes.")
    mentions = probe.mentions(word, sentences)
    routes = probe.routes(mentions)
    return [_effect(probe, RouteAs(routes[1 - index]), each, sites, top) for index, each in enumerate(mentions)]


def text_effect(
    probe: Probe, edit: Edit, text: Text, word: str | None = None, sites: Sites = EVERY_SITE
) -> dict[str, Any]:
    """Return what editing every token, or every mention of a word, does to the loss of `all` and `after_word`."""
    finder = None if word is None else WordFinder(probe.tokenizer, word)
    overall, after_word = _Totals(), _Totals()
    for batch in probe.batches(text):
        marked = finder(batch) if finder else None
        scored = batch.targets >= 0
        outcomes = _outcomes(batch.targets, *_outputs(probe, edit, batch, sites, marked))
        overall.add(outcomes, scored)
        if marked is not None:
            after_word.add(outcomes, scored & marked)
    if not overall.tokens:
        raise DataError("The source holds no text.")
    if finder and not after_word.tokens:
        raise finder.absent()
    return {"all": overall.summary(), "after_word": after_word.summary() if finder else None}


def _effect(probe: Probe, edit: Edit, mention: Mention, sites: Sites, top: int) -> dict[str, Any]:
    (batch,) = probe.batches([[*mention.tokens, probe.tokenizer.bos_id]])
    outputs = _outputs(probe, edit, batch, sites, batch.positions == mention.place)
    rest = _Totals()
    rest.add(_outcomes(batch.targets, *outputs), (batch.positions >= mention.place) & (batch.targets >= 0))

    before, after = (_log_probabilities(output.at(0, mention.place)) for output in outputs)
    count = min(top, len(before))
    likeliest = list(dict.fromkeys([*before.topk(count).indices.tolist(), *after.topk(count).indices.tolist()]))
    return describe_mention(probe, mention) | {
        "rest": rest.summary() if rest.tokens else None,
        "kl_bits": max(0.0, float(before.exp() @ (before - after))) / math.log(2),
        "predictions": [
            {"token": spelt, "before": float(before[token].exp()), "after": float(after[token].exp())}
            for token, spelt in zip(likeliest, probe.spell(likeliest), strict=True)
        ],
    }


@torch.no_grad()
def _outputs(probe: Probe, edit: Edit, batch: Branches, sites: Sites, marked: Tensor | None) -> tuple[Output, Output]:
    """Return the model's output without and with the edit."""
    with intervening(probe.model, edit, sites, marked):
        edited = probe.run(batch)
    if not edited.hidden.isfinite().all():
        raise DivergedError("The model's output is not finite, so its run diverged. Use an earlier checkpoint.")
    return probe.run(batch), edited


@torch.no_grad()
def _log_probabilities(output: Output) -> Tensor:
    return output.logits.double().log_softmax(-1)


@torch.no_grad()
def _outcomes(targets: Tensor, plain: Output, edited: Output) -> Tensor:
    """Return [batch, seq, 3]: the loss before, the loss after, and 1 where the likeliest token changed."""
    parts = []
    for start in range(0, targets.numel(), _SCORED_AT_ONCE):
        places = slice(start, start + _SCORED_AT_ONCE)
        wanted = targets.flatten()[places].clamp(min=0).long()
        before, after = (output.flat().at(places).logits for output in (plain, edited))
        losses = [F.cross_entropy(logits, wanted, reduction="none") for logits in (before, after)]
        parts.append(torch.stack([*losses, (before.argmax(-1) != after.argmax(-1)).float()], -1))
    return torch.cat(parts).view(*targets.shape, 3).double()


class _Totals:
    """Sums outcomes. Tokens of one sequence are not independent, so the standard error takes sequences as samples."""

    def __init__(self) -> None:
        self.tokens = 0
        self._sequences = 0
        self._sums = torch.zeros(3, dtype=torch.float64)
        # The sums of the products of a sequence's change in loss and its count of tokens, each with both.
        self._products = torch.zeros(2, 2, dtype=torch.float64)

    def add(self, outcomes: Tensor, counted: Tensor) -> None:
        """Add the `outcomes` [batch, seq, 3] of the tokens that are `counted` [batch, seq]."""
        sums = (outcomes * counted[..., None]).sum(1).cpu()
        counts = counted.sum(1).cpu()
        loss_changes = sums[:, 1] - sums[:, 0]
        by_sequence = torch.stack([loss_changes, counts.double()])
        self._sums += sums.sum(0)
        self._products += by_sequence @ by_sequence.T
        self.tokens += int(counts.sum())
        self._sequences += int(counts.count_nonzero())

    def summary(self) -> dict[str, Any]:
        before, after, changed = (self._sums / self.tokens).tolist()
        # A sequence's residual is its change in loss, less the mean change for each of its tokens.
        residual = self._sums.new_tensor([1, before - after])
        squares = max(0.0, float(residual @ self._products @ residual))
        error = None
        if self._sequences > 1:
            error = math.sqrt(squares * self._sequences / (self._sequences - 1)) / self.tokens
        return {
            "tokens": self.tokens,
            "loss_before": before,
            "loss_after": after,
            "loss_change": after - before,
            "standard_error": error,
            "top_changed": changed,
        }
