"""A training job's bank. Every rank holds the same one, and rounds fill its updatable region with spans of text."""

import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_mome.bank.entries import Entry, null_row
from megatron_mome.bank.fact_set import FactSet
from megatron_mome.bank.spans import span_entries, span_tokens, subject_tokens
from megatron_mome.model.bank import FIELDS, Bank
from megatron_mome.model.bank_choice import Choice, pooled
from megatron_mome.model.bank_codes import KEY_WIDTH
from megatron_mome.model.config import ModelConfig
from megatron_mome.parallel.shard import Shard
from megatron_mome.parallel.world import World
from megatron_mome.settings.bank import BankSettings
from megatron_mome.settings.fields import SettingsError
from mome_data.tokenizer import Tokenizer

ENTRIES, ORIGINS, SOURCES = "bank.entries", "bank.origins", "bank.sources"
# In a checkpoint the bank has files of its own, so that an edit can replace them.
STORED_GROUP = "bank"
_USAGE_DECAY, _QUERY_DECAY, _MARGIN, _MOST_CHANGED = 0.99, 0.9, 0.05, 0.01
# Frequent tokens crowd spans into the cells that most queries search. Unchecked, a read of a full bank scores 800.
MOST_IN_A_CELL = 4
_REMEMBERED = 2**16  # entries whose mean query is kept; an entry's place among them is its id modulo this


def packed_sources(sources: dict[str, str]) -> Tensor:
    """By entry id, as the bytes of JSON, so that they are saved and checked with the entries."""
    return torch.frombuffer(bytearray(json.dumps(sources).encode()), dtype=torch.uint8)


def unpacked_sources(packed: Tensor) -> dict[str, str]:
    return json.loads(packed.numpy().tobytes())


class Proposal(NamedTuple):
    loss: float
    origin: int  # of the span's first token
    row: list[int]
    chosen: int  # the entry that was read there


class Reads(NamedTuple):
    """Of one batch on one rank, by distinct entry."""

    ids: Tensor
    counts: Tensor
    query_sums: Tensor


class Observer:
    """Gathers what the last read chose over the micro-batches of one pass."""

    def __init__(self) -> None:
        self.choices: list[tuple[Tensor, Tensor]] = []
        self.embedding: Tensor

    def __call__(self, at: Tensor, choice: Choice, embedding: Tensor) -> None:
        if not self.choices:
            self.embedding = embedding.clone()  # ZeRO 3 frees it after the pass
        self.choices.append((choice.ids.cpu(), choice.query.cpu()))


class BankKeeper:
    def __init__(self, config: ModelConfig, settings: BankSettings, world: World, device: torch.device) -> None:
        self.settings, self.world, self.length, self.by_slot = (
            settings,
            world,
            config.bank_length,
            config.bank == "slot",
        )
        self.bank = Bank(config).to(device)
        self.bank.entries.zero_()
        self.origins = self.bank.origins = torch.full((config.bank_entries,), -1, device=device)
        self.sources = packed_sources({})
        self._has_text = config.bank != "prompt" and (not settings.path or settings.questions < 1)
        self.first_updatable = settings.frozen_entries
        # The last rank has the head, and so the last read. It alone keeps these up to date, and decides.
        self.decides = world.rank == world.size - 1
        self.usage = torch.zeros(config.bank_entries)
        self.remembered = torch.full((min(_REMEMBERED, config.bank_entries),), -1)
        self.mean_queries = torch.zeros(len(self.remembered), KEY_WIDTH)

    def state(self) -> dict[str, Shard]:
        tensors = {ENTRIES: self.bank.entries, ORIGINS: self.origins, SOURCES: self.sources}
        if self.bank.spellings is not None:
            tensors["bank.spellings"] = self.bank.spellings
        if self.decides:
            tensors |= {
                "bank.usage": self.usage,
                "bank.remembered": self.remembered,
                "bank.mean_queries": self.mean_queries,
            }
        return {name: Shard.whole(tensor, self.decides) for name, tensor in tensors.items()}

    def stock(self, facts: FactSet | None, tokenizer: Tokenizer) -> None:
        """At the start of a run. Where a bank came with facts, those stay, and `facts` add the cues that it lacks."""
        entries = self.bank.entries
        entries[-1] = entries.new_tensor(null_row(tokenizer, self.length))
        self.bank.set_spellings([tokenizer.token_bytes(token) for token in range(tokenizer.vocab_size)])
        if facts is None or self.settings.mode == "prompt":
            return
        present = {Entry.of(row).key for row in self.bank.facts().tolist()}
        new = [index for index, entry in enumerate(facts.entries) if entry.key not in present]
        places = self.bank.room_for_facts(len(new))
        if len(places) < len(new):
            raise SettingsError(f"The model's bank has room for {len(places):,} of bank.path's {len(new):,} new facts.")
        self.bank.write(places, torch.from_numpy(facts.rows[new]))
        self.origins[places] = -1
        sources = {str(place): facts.sources[index] for place, index in zip(places.tolist(), new, strict=True)}
        self.sources = packed_sources(unpacked_sources(self.sources) | sources)

    def is_due(self, step: int) -> bool:
        every = self.settings.every
        return self._has_text and every > 0 and step % every == 0 and self.first_updatable < self.bank.capacity

    def round(self, losses: Tensor | None, inputs: Tensor, targets: Tensor, origins: Tensor, seen: Observer) -> None:
        """A collective. The tensors are [rows, seq], of a pass that `seen` observed. Only the last stage has losses."""
        mine = None
        if losses is not None:
            ids, queries = map(torch.cat, zip(*seen.choices, strict=True))
            chosen = torch.full(targets.shape, -1).masked_scatter(targets >= 0, ids)
            mine = (
                _summed(Reads(ids, torch.ones(len(ids)), queries)),
                self._propose(losses, inputs, targets, origins, chosen),
            )
        offers = [offer for offer in self.world.gather(mine) if offer is not None]
        writes = None
        if self.decides:
            self._count(_summed(Reads(*map(torch.cat, zip(*(reads for reads, _ in offers), strict=True)))))
            proposals = sorted(
                (each for _, some in offers for each in some), key=lambda each: (-each.loss, each.origin)
            )
            writes = self._decide(proposals[: self.settings.proposals], lambda rows: self._keys(rows, seen))
        if writes := self.world.gather(writes)[-1]:
            ids = torch.tensor(list(writes))
            self.bank.write(ids, torch.tensor([proposal.row for proposal in writes.values()]))
            self.origins[ids] = self.origins.new_tensor([proposal.origin for proposal in writes.values()])
            self.usage[ids] = 1 - _USAGE_DECAY  # as if read once, or the next round would evict them first
            self.remembered[torch.isin(self.remembered, ids)] = -1
        checksum = (self.bank.entries.sum(1) * torch.arange(self.bank.capacity + 1, device=self.origins.device)).sum()
        assert len(set(self.world.gather(int(checksum)))) == 1, "the ranks' banks differ"

    def _propose(
        self, losses: Tensor, inputs: Tensor, targets: Tensor, origins: Tensor, chosen: Tensor
    ) -> list[Proposal]:
        """Spans of text whose value begins with a target that was hard to predict."""
        cue, size, end_id = subject_tokens(self.length), span_tokens(self.length), int(self.bank.end_id)
        count = inputs.shape[1] + 2 - size
        if count < 1:
            return []
        spans = torch.cat([inputs[:, :1], targets], 1).unfold(1, size, 1)
        usable = ((spans >= 0) & (spans != end_id)).all(2) & (origins[:, :count] >= 0)
        hardness = losses[:, cue - 1 :][:, :count].masked_fill(~usable, -1).flatten()
        hardest = hardness.topk(min(self.settings.proposals, int(usable.sum())))
        sequences, starts = hardest.indices // count, hardest.indices % count
        fields = (
            hardest.values,
            origins[sequences, starts],
            span_entries(spans[sequences, starts], end_id),
            chosen[sequences, starts + cue - 1],
        )
        return list(map(Proposal, *(field.tolist() for field in fields)))

    def _count(self, reads: Reads) -> None:
        self.usage.mul_(_USAGE_DECAY).index_add_(0, reads.ids, reads.counts, alpha=1 - _USAGE_DECAY)
        places, first = map(torch.from_numpy, np.unique(reads.ids.numpy() % len(self.remembered), return_index=True))
        means, known = (reads.query_sums / reads.counts[:, None])[first], self.remembered[places] == reads.ids[first]
        self.mean_queries[places] = torch.where(
            known[:, None], means.lerp(self.mean_queries[places], _QUERY_DECAY), means
        )
        self.remembered[places] = reads.ids[first]

    def _decide(self, proposals: list[Proposal], keys_of: Callable[[Tensor], Tensor]) -> dict[int, Proposal]:
        """A span replaces the entry that was read in its place if it answers that entry's queries better."""
        if not proposals:
            return {}
        entries, index = self.bank.entries, self.bank.index
        rows, chosen = (
            entries.new_tensor([each.row for each in proposals]),
            torch.tensor([each.chosen for each in proposals]),
        )
        cues, places = index.describe(rows).cues, chosen % len(self.remembered)
        wanted = F.normalize(self.mean_queries[places], dim=1)
        gains = ((keys_of(rows) - keys_of(entries[chosen])) * wanted).sum(1)
        subjects, relations, _ = entries[:-1, -FIELDS:].cpu().unbind(1)
        updatable = (relations == 0) & (torch.arange(len(relations)) >= self.first_updatable)
        better = (gains > _MARGIN) | (subjects[chosen] == 0)
        replaces = (chosen >= 0) & updatable[chosen] & (self.remembered[places] == chosen) & better
        most = max(1, int(_MOST_CHANGED * (len(relations) - self.first_updatable)))
        # Empty entries first, then the least used.
        cheapest = torch.where(subjects > 0, self.usage, -1).masked_fill(~updatable, torch.inf).sort(stable=True)
        free = iter(cheapest.indices[:most][cheapest.values[:most].isfinite()].tolist())
        present = set(cues[torch.isin(cues, index.described.cues)].tolist())
        writes: dict[int, Proposal] = {}
        cells = index.cells(index.describe(rows).keys)
        filled = dict(zip(cells.tolist(), index.occupancy(cells).tolist(), strict=True))
        for proposal, cue, cell, in_place in zip(
            proposals, cues.tolist(), cells.tolist(), replaces.tolist(), strict=True
        ):
            if cue in present or len(writes) == most or (filled[cell] >= MOST_IN_A_CELL and not self.by_slot):
                continue
            filled[cell] += 1
            present.add(cue)
            in_place = in_place and proposal.chosen not in writes
            place = proposal.chosen if in_place else next((each for each in free if each not in writes), None)
            if place is not None:
                writes[place] = proposal
        return writes

    def _keys(self, rows: Tensor, seen: Observer) -> Tensor:
        keys = pooled(rows, seen.embedding) if self.by_slot else self.bank.index.describe(rows).keys[:, 0].float()
        return F.normalize(keys, dim=1).cpu()


def _summed(reads: Reads) -> Reads:
    real = reads.ids >= 0
    ids, places = reads.ids[real].unique(return_inverse=True)
    return Reads(
        ids, *(part.new_zeros(len(ids), *part.shape[1:]).index_add_(0, places, part[real]) for part in reads[1:])
    )
