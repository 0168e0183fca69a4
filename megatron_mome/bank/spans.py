"""Spans of training text as entries: the first half of a span is the subject, and the rest is the value."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_mome.model.bank import Bank, is_fact
from megatron_mome.model.bank_codes import scrambled
from megatron_mome.model.bank_spans import SHORTEST_MATCH
from megatron_mome.parallel.world import World
from megatron_mome.settings.bank import BankSettings


class Sequences(NamedTuple):
    """One rank's part of a step's batch, on the host. Each field is [sequences, seq]."""

    inputs: Tensor
    targets: Tensor
    origins: Tensor  # where in the data each input stands; -1 in a question


class Spans(NamedTuple):
    """What a round writes."""

    ids: Tensor  # [n]: of the entries that they go to
    entries: Tensor  # [n, length + 3]
    origins: Tensor  # [n]: of their first tokens

    def take(self, which: Tensor) -> "Spans":
        return Spans(*(field[which] for field in self))


def span_tokens(length: int) -> int:
    """Return how many tokens of text fill an entry of `length` ids, whose last is the end token."""
    return length - 1


def subject_tokens(length: int) -> int:
    """Return how many of a span's tokens are its subject."""
    return length // 2


def span_stride(length: int) -> int:
    """Return the tokens from one span to the next. They overlap, since a span's first tokens only serve to match."""
    return span_tokens(length) - SHORTEST_MATCH


def span_entries(spans: Tensor, end_id: int) -> Tensor:
    """Turn spans [n, span_tokens(length)] into entries [n, length + 3]."""
    tokens = spans.shape[1]
    subject = subject_tokens(length=tokens + 1)
    ending = spans.new_tensor([end_id, subject, 0, tokens - subject])
    return torch.cat([spans, ending.expand(len(spans), -1)], dim=1)


def all_spans(batch: Sequences, length: int, end_id: int) -> tuple[Tensor, Tensor]:
    """Return the spans [sequences, starts, tokens] at every start, and which of them are text of one document."""
    text, size = torch.cat([batch.inputs[:, :1], batch.targets], 1), span_tokens(length)
    spans = text.unfold(1, size, 1) if size <= text.shape[1] else text.new_empty(len(text), 0, size)
    is_usable = ((spans >= 0) & (spans != end_id)).all(2) & (batch.origins[:, : spans.shape[1]] >= 0)
    return spans, is_usable


def consecutive_spans(batch: Sequences, bank: Bank, settings: BankSettings, world: World) -> Spans:
    """Cut the text of all ranks into spans, one after the other. Every rank must call it, and gets the same.

    A span's entry follows from its place in the data. So a second epoch adds no copies, and in a bank that is too
    small for the data, later text replaces earlier text.
    """
    end_id, stride = int(bank.end_id), span_stride(bank.length)
    spans, is_usable = (each[:, ::stride] for each in all_spans(batch, bank.length, end_id))
    origins = batch.origins[:, ::stride][:, : spans.shape[1]][is_usable]
    ids = settings.frozen_entries + origins // stride % (bank.capacity - settings.frozen_entries)
    mine = _sample(Spans(ids, span_entries(spans[is_usable], end_id), origins), settings.proposals)
    spans_of_all = Spans(*map(torch.cat, zip(*world.gather(mine), strict=True)))
    chosen = _sample(spans_of_all, settings.proposals)

    # Of several spans for one entry the first is written, and none takes the place of a fact.
    _, first = np.unique(chosen.ids.numpy(), return_index=True)
    chosen = chosen.take(torch.from_numpy(first))
    return chosen.take(~is_fact(bank.entries[chosen.ids]).cpu())


def _sample(spans: Spans, most: int) -> Spans:
    """Return up to `most` spans, chosen by a hash, so that the choice does not depend on how ranks share the batch."""
    return spans.take(scrambled(spans.origins).argsort()[:most])
