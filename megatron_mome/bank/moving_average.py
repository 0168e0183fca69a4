"""The paper's way to write the bank: entries follow a moving average of the queries that read them.

An entry stays readable, since it is only ever replaced by a whole span of training text.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_mome.bank.spans import Sequences, Spans, all_spans, span_entries, subject_tokens
from megatron_mome.model.bank import FIELDS, Bank
from megatron_mome.model.bank_choice import Choice, pooled
from megatron_mome.model.bank_codes import KEY_WIDTH
from megatron_mome.parallel.world import World
from megatron_mome.settings.bank import BankSettings

_USAGE_DECAY, _QUERY_DECAY = 0.99, 0.9
_MARGIN = 0.05  # in cosine, by which a span must beat the entry that it replaces
_MOST_REPLACED = 0.01  # of the updatable region, in one round
# In content mode, frequent tokens crowd spans into the cells that most queries search.
MOST_IN_A_CELL = 4
_REMEMBERED = 2**16  # entries whose mean query is kept; an entry's place among them is its id modulo this


class Proposal(NamedTuple):
    loss: float
    origin: int  # of the span's first token
    row: list[int]
    chosen: int  # the entry that was read there


class Reads(NamedTuple):
    """How often some entries were read, and the sum of the queries that read each."""

    ids: Tensor
    counts: Tensor
    query_sums: Tensor

    def by_entry(self) -> "Reads":
        """Return the totals of each distinct entry of the bank."""
        real = self.ids >= 0
        ids, places = self.ids[real].unique(return_inverse=True)
        counts = self.counts.new_zeros(len(ids)).index_add_(0, places, self.counts[real])
        sums = self.query_sums.new_zeros(len(ids), KEY_WIDTH).index_add_(0, places, self.query_sums[real])
        return Reads(ids, counts, sums)


class Observer:
    """Gathers what the last read chose over the micro-batches of one pass."""

    def __init__(self) -> None:
        self.choices: list[tuple[Tensor, Tensor]] = []
        self.embedding: Tensor

    def __call__(self, at: Tensor, choice: Choice, embedding: Tensor) -> None:
        if not self.choices:
            self.embedding = embedding.clone()  # ZeRO 3 frees it after the pass
        self.choices.append((choice.ids.cpu(), choice.query.cpu()))


class MovingAverages:
    """The last rank has the head, and so the last read. It alone keeps the averages up to date, and decides."""

    def __init__(self, bank: Bank, settings: BankSettings, world: World) -> None:
        self.bank, self.settings, self.world = bank, settings, world
        self.usage = torch.zeros(bank.capacity)
        self.remembered = torch.full((min(_REMEMBERED, bank.capacity),), -1)
        self.mean_queries = torch.zeros(len(self.remembered), KEY_WIDTH)

    def state(self) -> dict[str, Tensor]:
        return {"bank.usage": self.usage, "bank.remembered": self.remembered, "bank.mean_queries": self.mean_queries}

    def choose_spans(self, batch: Sequences, losses: Tensor | None, seen: Observer) -> Spans:
        """Return what to write after a pass that `seen` observed. Every rank must call it, and gets the same.

        Only the last stage of a pipeline has losses [sequences, seq].
        """
        mine = None
        if losses is not None:
            ids, queries = map(torch.cat, zip(*seen.choices, strict=True))
            chosen = torch.full(batch.targets.shape, -1).masked_scatter(batch.targets >= 0, ids)
            mine = Reads(ids, torch.ones(len(ids)), queries).by_entry(), self._propose(batch, losses, chosen)
        offers = [offer for offer in self.world.gather(mine) if offer is not None]

        writes: dict[int, Proposal] = {}
        if self.world.rank == self.world.size - 1:
            reads, proposed = zip(*offers, strict=True)
            self.count(Reads(*map(torch.cat, zip(*reads, strict=True))).by_entry())
            proposals = sorted((each for some in proposed for each in some), key=lambda each: (-each.loss, each.origin))
            writes = self.decide(proposals[: self.settings.proposals], partial(self._directions, seen.embedding))
        writes = self.world.gather(writes)[-1]

        ids = torch.tensor(list(writes), dtype=torch.int64)
        self.usage[ids] = 1 - _USAGE_DECAY  # as if read once, or the next round would evict them first
        self.remembered[torch.isin(self.remembered, ids)] = -1
        rows = ids.new_tensor([each.row for each in writes.values()]).view(-1, self.bank.length + FIELDS)
        return Spans(ids, rows, ids.new_tensor([each.origin for each in writes.values()]))

    def count(self, reads: Reads) -> None:
        """Take one round's reads into the averages of usage and of queries."""
        self.usage.mul_(_USAGE_DECAY).index_add_(0, reads.ids, reads.counts, alpha=1 - _USAGE_DECAY)
        places, first = map(torch.from_numpy, np.unique(reads.ids.numpy() % len(self.remembered), return_index=True))
        means = (reads.query_sums / reads.counts[:, None])[first]
        is_known = self.remembered[places] == reads.ids[first]
        averaged = means.lerp(self.mean_queries[places], _QUERY_DECAY)
        self.mean_queries[places] = torch.where(is_known[:, None], averaged, means)
        self.remembered[places] = reads.ids[first]

    def decide(self, proposals: list[Proposal], directions_of: Callable[[Tensor], Tensor]) -> dict[int, Proposal]:
        """Return the proposals to write, by entry.

        A span replaces the entry that was read in its place if it lies nearer to that entry's mean query. Otherwise it
        takes an empty entry, or the least used.
        """
        if not proposals:
            return {}
        entries, index, by_slot = self.bank.entries, self.bank.index, self.settings.mode == "slot"
        rows = entries.new_tensor([each.row for each in proposals])
        chosen = torch.tensor([each.chosen for each in proposals])
        subjects, relations, _ = entries[:-1, -FIELDS:].cpu().unbind(1)
        is_updatable = (relations == 0) & (torch.arange(len(relations)) >= self.settings.frozen_entries)

        # Which proposals beat the entry that was read in their place.
        places = chosen % len(self.remembered)
        wanted = F.normalize(self.mean_queries[places], dim=1)
        gains = ((directions_of(rows) - directions_of(entries[chosen])) * wanted).sum(1)
        is_better = (gains > _MARGIN) | (subjects[chosen] == 0)
        replaces = (chosen >= 0) & is_updatable[chosen] & (self.remembered[places] == chosen) & is_better

        # Where the others go. A search by slot also finds empty entries, so there they are filled without a limit.
        most = max(1, int(_MOST_REPLACED * (len(relations) - self.settings.frozen_entries)))
        if by_slot:
            most = max(most, int((is_updatable & (subjects == 0)).sum()))
        cheapest = torch.where(subjects > 0, self.usage, -1).masked_fill(~is_updatable, torch.inf).sort(stable=True)
        free = iter(cheapest.indices[:most][cheapest.values[:most].isfinite()].tolist())

        described = index.describe(rows)
        names, cells = described.names, index.cells(described.keys)
        present = set(names[torch.isin(names, index.described.names)].tolist())
        filled = dict(zip(cells.tolist(), index.occupancy(cells).tolist(), strict=True))
        writes: dict[int, Proposal] = {}
        for proposal, name, cell, in_place in zip(
            proposals, names.tolist(), cells.tolist(), replaces.tolist(), strict=True
        ):
            if name in present or len(writes) == most or (filled[cell] >= MOST_IN_A_CELL and not by_slot):
                continue
            filled[cell] += 1
            present.add(name)
            in_place = in_place and proposal.chosen not in writes
            place = proposal.chosen if in_place else next((each for each in free if each not in writes), None)
            if place is not None:
                writes[place] = proposal
        return writes

    def _propose(self, batch: Sequences, losses: Tensor, chosen: Tensor) -> list[Proposal]:
        """Return the spans of text whose value begins with the targets that were hardest to predict."""
        end_id = int(self.bank.end_id)
        spans, is_usable = all_spans(batch, self.bank.length, end_id)
        sequences, starts = is_usable.nonzero().unbind(1)
        asking = starts + subject_tokens(self.bank.length) - 1  # the position that predicts the value's first token
        hardest = losses[sequences, asking].topk(min(self.settings.proposals, len(starts)))
        sequences, starts, asking = (each[hardest.indices] for each in (sequences, starts, asking))
        fields = (
            hardest.values,
            batch.origins[sequences, starts],
            span_entries(spans[sequences, starts], end_id),
            chosen[sequences, asking],
        )
        return list(map(Proposal, *(field.tolist() for field in fields)))

    def _directions(self, embedding: Tensor, rows: Tensor) -> Tensor:
        """Return the unit vectors by which entries are compared with queries."""
        if self.settings.mode == "slot":
            return F.normalize(pooled(rows, embedding), dim=1).cpu()
        return F.normalize(self.bank.index.describe(rows).keys[:, 0].float(), dim=1).cpu()
