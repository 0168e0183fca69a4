"""How a position picks one entry of the bank: by its content, or by a learned key for its slot, as the paper does."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .bank import FIELDS, Bank, Described
from .bank_codes import KEY_WIDTH, best_pairs, gumbel_noise
from .bank_window import Window
from .config import ModelConfig
from .memory import weight

CANDIDATES, GATE_WIDTH = 16, 32
# What a guide does with its entry. Offered or hidden, it stands in for every entry of its cue.
OFFER, HIDE, FORCE = 1, 2, 3
# Ids of what is read, where that is no entry of the bank.
NULL, GUIDED = -1, -2
_SCANNED_AT_ONCE = 2**24


class Guide(NamedTuple):
    """What training, or an experiment, knows about each position. Tensors are [batch, seq, ...]."""

    wanted: Tensor  # whether its prediction is used
    action: Tensor  # 0 for none
    entry: Tensor  # the entry that supports its target
    seed: Tensor  # of its noise
    origin: Tensor  # where in the data it stands; -1 for nowhere

    def take(self, at: Tensor) -> "Guide":
        return Guide(*(part.flatten(0, 1)[at] for part in self))


class Choice(NamedTuple):
    ids: Tensor  # [positions]
    entries: Tensor  # [positions, length + 3]
    query: Tensor  # [positions, KEY_WIDTH]
    # Zero, with the gradient that the mean of the candidates' embeddings would have: the straight-through estimate.
    soft: Tensor
    losses: Tensor  # [positions]


class Rules(NamedTuple):
    """Of training."""

    sharpness: float = 20.0
    temperature: float = 1.0
    similarity: float = 0.1
    diversity: float = 0.05
    loss_scale: float = 0.0  # one over the step's scored tokens


def pooled(entries: Tensor, embedding: Tensor) -> Tensor:
    """The mean embedding of each entry's text."""
    counts = entries[:, -FIELDS:].sum(1, keepdim=True)
    shares = (torch.arange(entries.shape[1] - FIELDS, device=entries.device) < counts) / counts.clamp(min=1)
    return F.embedding_bag(entries[:, :-FIELDS], embedding, mode="sum", per_sample_weights=shares)


def draw(scores: Tensor, guide: Guide | None, rules: Rules) -> tuple[Tensor, Tensor]:
    """The best column, and each one's share. Only training adds Gumbel noise."""
    logits = rules.sharpness * scores
    if guide is not None and rules.loss_scale:
        logits = logits + gumbel_noise(guide.seed, scores.shape[1])
    return logits.argmax(1), (logits / rules.temperature).softmax(1)


class SlotChoice(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.slot_query = weight(KEY_WIDTH, config.width)
        self.half_keys = weight(2 * math.isqrt(config.bank_entries), KEY_WIDTH // 2)

    def forward(self, state: Tensor, embedding: Tensor, bank: Bank, guide: Guide | None, rules: Rules) -> Choice:
        query, half_keys = F.linear(state, self.slot_query).float(), self.half_keys.float()
        side = len(half_keys) // 2
        ids = best_pairs(query.detach(), half_keys.detach().unflatten(0, (2, side)), CANDIDATES).sort(1).values
        keys = F.embedding(torch.stack([ids // side, side + ids % side], -1), half_keys).flatten(2)
        query = F.normalize(query, dim=1)
        best, shares = draw((F.normalize(keys, dim=2) @ query[..., None])[..., 0], guide, rules)
        chosen = ids.gather(1, best[:, None])[:, 0]
        soft, losses = shares.new_zeros(()), shares.new_zeros(len(shares))
        if torch.is_grad_enabled():
            means = pooled(bank.entries[ids.flatten()], embedding).unflatten(0, ids.shape)
            soft = ((shares - shares.detach())[:, None] @ means)[:, 0]
            units, count = F.normalize(means, dim=2), ids.shape[1]
            similarity = (shares * (units @ query[..., None])[..., 0]).sum(1)
            likeness = (units.sum(1).square().sum(1) - units.square().sum((1, 2))) / (count * (count - 1))
            losses = rules.diversity * likeness - rules.similarity * similarity
        entries = bank.entries[chosen]
        if guide is not None:
            forced = guide.action == FORCE
            chosen, entries = chosen.masked_fill(forced, GUIDED), torch.where(forced[:, None], guide.entry, entries)
        return Choice(chosen, entries, query, soft, losses)


class Query(NamedTuple):
    halves: Tensor  # [positions, 2, KEY_WIDTH]: unit vectors for the subject and the relation
    # [positions, 3]: how far it counts that the context spells a field out. A spelt value takes the relation's place.
    trust: Tensor
    window: Window

    def score(self, rows: Tensor, found: Described) -> Tensor:
        """At most 1, for each pair of a position and an entry. A span of text has only its subject to go by."""
        cosines = (self.halves.index_select(0, rows) * F.normalize(found.keys.float(), dim=2)).sum(2)
        facts, named = found.lengths[:, 1] > 0, cosines.new_zeros(len(rows), FIELDS)
        named[facts] = self.window.holds(rows[facts], found.hashes[facts], found.lengths[facts]).float()
        trust = self.trust.index_select(0, rows)
        subject, relation = (cosines + (1 - cosines) * (trust * named)[:, :2]).unbind(1)
        return torch.where(facts, (subject + torch.lerp(relation, named[:, 2], trust[:, 2])) / 2, subject)


class ContentChoice(nn.Module):
    """A key is the sum of its tokens' fixed codes, and a query a gated sum of the context's.

    So the model learns only which tokens name the subject and the relation, and a name that it never saw still matches.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.probes = config.bank_probes
        self.gate_query = weight(2 * GATE_WIDTH, config.width)
        self.gate_key = weight(GATE_WIDTH + 2, config.width)
        self.relation_query = weight(KEY_WIDTH + FIELDS, config.width)
        self.null_score = weight(1)

    def marks(self, state: Tensor) -> Tensor:
        """What later positions need to know of each one, to gate its token."""
        return F.linear(state, self.gate_key).float()

    def choose(
        self,
        state: Tensor,
        marks: Tensor,
        window: Window,
        embedding: Tensor,
        bank: Bank,
        guide: Guide | None,
        rules: Rules,
    ) -> Choice:
        query, subject_gates = self._query(state, marks, window, bank.index.codes)
        with torch.no_grad():
            rows, ids = self._candidates(query, subject_gates, bank, guide)
        # Column 0 is the null entry, 1 the guide's, and the candidates follow, best first.
        columns = 2 + _ranks(rows)
        entries, found = bank.entries[ids], bank.index.described.take(ids)
        if guide is not None:
            guided = guide.action.nonzero().flatten()
            own = bank.index.describe(guide.entry[guided])
            rows, columns = torch.cat([rows, guided]), F.pad(columns, (0, len(guided)), value=1)
            ids, entries = F.pad(ids, (0, len(guided)), value=GUIDED), torch.cat([entries, guide.entry[guided]])
            found = Described(*map(torch.cat, zip(found, own, strict=True)))
        matches = state.new_full((len(state), 2 + CANDIDATES), -torch.inf, dtype=torch.float32)
        matches = matches.index_put((rows, columns), query.score(rows, found))
        scores = torch.cat([self.null_score.float().expand(len(state), 1), matches[:, 1:]], 1)
        if guide is not None:
            scores[guide.action == HIDE, 1] = -torch.inf
        best, shares = draw(scores, guide, rules)
        if guide is not None:
            best = best.masked_fill(guide.action == FORCE, 1)
        # The null entry comes after the pairs.
        pair = torch.full_like(scores, len(ids), dtype=torch.int64)
        pair[rows, columns] = torch.arange(len(ids), device=ids.device)
        ids, entries = F.pad(ids, (0, 1), value=NULL), torch.cat([entries, bank.entries[-1:]])
        chosen = pair.gather(1, best[:, None])[:, 0]
        soft, losses = shares.new_zeros(()), shares.new_zeros(len(shares))
        if torch.is_grad_enabled():
            means = pooled(entries, embedding.detach())
            soft = F.embedding_bag(pair, means, mode="sum", per_sample_weights=shares - shares.detach())
            losses = self._losses(scores, matches[:, 1], shares, guide, rules)
        return Choice(ids[chosen], entries[chosen], query.halves[:, 0], soft, losses)

    def _query(self, state: Tensor, marks: Tensor, window: Window, codes: Tensor) -> tuple[Query, Tensor]:
        """The query, and its gates on the subject's tokens."""
        seen = marks.index_select(0, window.keys.flatten()).unflatten(0, window.keys.shape)
        asking = F.linear(state, self.gate_query).float().unflatten(1, (2, GATE_WIDTH)) * GATE_WIDTH**-0.5
        gates = (asking @ seen[..., :GATE_WIDTH].mT + seen[..., GATE_WIDTH:].mT).float().sigmoid()
        gates = gates * (window.tokens >= 0)[:, None]
        tokens = window.tokens.clamp(min=0).repeat_interleave(2, 0)
        sums = F.embedding_bag(tokens, codes, mode="sum", per_sample_weights=gates.flatten(0, 1))
        # A wording need not hold the relation's own tokens, so the model may also state its key outright.
        stated, trust = F.linear(state, self.relation_query).float().split([KEY_WIDTH, FIELDS], 1)
        halves = sums.unflatten(0, (len(state), 2)) + F.pad(stated[:, None], (0, 0, 1, 0))
        return Query(F.normalize(halves, dim=2, eps=1e-3), trust.sigmoid(), window), gates[:, 0]

    def _candidates(self, query: Query, gates: Tensor, bank: Bank, guide: Guide | None) -> tuple[Tensor, Tensor]:
        """Up to CANDIDATES pairs of position and id for each position: best first, and the lowest id among equals."""
        index = bank.index
        if bank.search == "exact":
            rows, ids = _scan(query, index.described)
        else:
            addresses = [index.cell_addresses(query.halves[:, 0], self.probes)]
            if bank.search == "names":
                names = query.window.likeliest_names(gates, bank.entries.shape[1] - FIELDS - 3, self.probes)
                addresses.append(index.name_addresses(names))
            rows, ids = index.filed_under(torch.cat(addresses, 1))
        if guide is not None:
            cues = index.described.hashes.new_zeros(len(gates))
            cues[guide.action > 0] = index.describe(guide.entry[guide.action > 0]).cues
            allowed = index.described.take(ids).cues != cues[rows]
            if bank.origins is not None:
                allowed &= ~cut_nearby(bank.origins[ids], guide.origin[rows])
            rows, ids = rows[allowed], ids[allowed]
        order = ids.argsort()
        order = order[query.score(rows[order], index.described.take(ids[order])).argsort(descending=True, stable=True)]
        order = order[rows[order].argsort(stable=True)]
        order = order[_ranks(rows[order]) < CANDIDATES]
        return rows[order], ids[order]

    def _losses(self, scores: Tensor, supported: Tensor, shares: Tensor, guide: Guide | None, rules: Rules) -> Tensor:
        known = torch.cat([scores[:, :1].detach(), scores[:, 1:].nan_to_num(neginf=0)], 1)
        losses = -rules.similarity * (shares * known).sum(1)
        if guide is None:
            return losses
        # Cross-entropy alone does not teach retrieval: the choice is trained, and the query pulled towards its key.
        choosing = F.cross_entropy(rules.sharpness * scores, (guide.action == OFFER).long(), reduction="none")
        return losses + (guide.action > 0) * (choosing + 1 - supported.nan_to_num(neginf=0))


# A span may not be read this near to where it was cut, or a second epoch would read its own targets.
_OWN_TEXT = 2**13


def cut_nearby(origins: Tensor, here: Tensor) -> Tensor:
    return (origins >= 0) & (here >= 0) & ((origins - here).abs() < _OWN_TEXT)


def _ranks(ascending: Tensor) -> Tensor:
    """How many equal numbers come before each."""
    return torch.arange(len(ascending), device=ascending.device) - torch.searchsorted(ascending, ascending)


def _scan(query: Query, described: Described) -> tuple[Tensor, Tensor]:
    """Every entry that is as near as the 4 * CANDIDATES-th, by cosines alone: the index's reference."""
    live = described.lengths[:, 0].nonzero().flatten()
    keys = F.normalize(described.keys[live].float(), dim=2)
    keys[described.lengths[live, 1] == 0] *= 2
    weights = torch.stack([torch.ones_like(query.trust[:, 2]), 1 - query.trust[:, 2]], 1)
    queries, step = (query.halves * weights[..., None]).flatten(1), max(1, _SCANNED_AT_ONCE // max(1, len(live)))
    pairs = [live.new_empty(0, 2)]
    for start in range(0, len(queries) if len(live) else 0, step):
        nearness = queries[start : start + step] @ keys.flatten(1).T
        least = nearness.topk(min(4 * CANDIDATES, len(live))).values[:, -1:].clamp(min=1e-6)
        pairs.append((nearness >= least).nonzero() + live.new_tensor([start, 0]))
    rows, places = torch.cat(pairs).unbind(1)
    return rows, live[places]
