"""How a position picks one entry of the bank by its content. `bank_slots.py` has the paper's way."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .bank import FIELDS, Bank, Described
from .bank_codes import KEY_WIDTH, gumbel_noise
from .bank_search import CANDIDATES, Query, candidates, ranks
from .bank_weights import BankLayer, projection
from .bank_window import Window, clarity_of
from .config import ModelConfig
from .ops import Ops
from .weights import Constant, Weight

GATE_WIDTH = 32
# What a guide does with its entry. Offered or hidden, it stands in for every entry of its subject and relation.
OFFER, HIDE, FORCE = 1, 2, 3
# Ids of what is read, where that is no entry of the bank.
NULL, GUIDED = -1, -2
# With `bank_sentences`: what a wrong choice costs in text, against one in an answer. Tuned on SmolLM2-135M, where more
# loses facts in new wordings, and less makes ordinary text worse.
_TEXT_WEIGHT = 0.25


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


class ContentChoice(BankLayer):
    """A key is the sum of its tokens' fixed codes, and a query a gated sum of the context's.

    So the model learns only which tokens name the subject and the relation, and a name that it never saw still matches.
    """

    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        super().__init__(config, ops)
        self.probes = config.bank_probes
        self.declare(
            {
                "gate_query": projection(2 * GATE_WIDTH, config.width),
                "gate_key": projection(GATE_WIDTH + 2, config.width),
                "relation_query": projection(KEY_WIDTH + 1, config.width),
                "null_score": Weight((1,), start=Constant(0.7), group="vector"),
            }
        )

    def marks(self, state: Tensor) -> Tensor:
        """What later positions need to know of each one, to gate its token."""
        return self.gate_key(state).float()

    def forward(
        self,
        state: Tensor,
        marks: Tensor,
        window: Window,
        embedding: Tensor,
        bank: Bank,
        guide: Guide | None,
        rules: Rules,
    ) -> Choice:
        # With no fact to find, no position makes a query. The weights still get their gradients, of zero.
        asking = slice(None) if _has_candidates(bank, guide) else slice(0)
        window = Window(*(field[asking] for field in window))
        query = self._query(state[asking], marks, window, bank, training=rules.loss_scale > 0)
        with torch.no_grad():
            rows, ids = candidates(query, bank, self.probes, *_barred(guide, bank))
        # Column 0 is the null entry, 1 the guide's, and the candidates follow, best first.
        columns = 2 + ranks(rows)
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
            losses = self._losses(scores, shares, guide, rules)
            if guide is not None:
                # Cross-entropy alone does not teach retrieval: the query is also pulled towards its entry's key.
                losses = losses.index_add(0, guided, 1 - query.score(guided, own, spelt_out=0))
        return Choice(ids[chosen], entries[chosen], query.halves[:, 0], soft, losses)

    def _query(self, state: Tensor, marks: Tensor, window: Window, bank: Bank, training: bool) -> Query:
        seen = marks.index_select(0, window.keys.flatten()).unflatten(0, window.keys.shape)
        asking = self.gate_query(state).float().unflatten(1, (2, GATE_WIDTH)) * GATE_WIDTH**-0.5
        gates = (asking @ seen[..., :GATE_WIDTH].mT + seen[..., GATE_WIDTH:].mT).float().sigmoid()
        gates = gates * (window.tokens >= 0)[:, None]
        tokens = window.tokens.clamp(min=0).repeat_interleave(2, 0)
        sums = F.embedding_bag(tokens, bank.index.codes, mode="sum", per_sample_weights=gates.flatten(0, 1))
        # A wording need not hold the relation's own tokens, so the model may also state its key outright.
        stated, by_value = self.relation_query(state).float().split([KEY_WIDTH, 1], 1)
        halves = sums.unflatten(0, (len(state), 2)) + F.pad(stated[:, None], (0, 0, 1, 0))
        clarity = (
            gates.new_zeros(len(gates))
            if training
            else clarity_of(gates[:, 0].detach(), bank.entries.shape[1] - FIELDS)
        )
        gated = F.pad(F.normalize(gates[:, 0].detach(), dim=1).square().cumsum(1), (1, 0))
        return Query(F.normalize(halves, dim=2, eps=1e-3), by_value[:, 0].sigmoid(), clarity, gated, window)

    def _losses(self, scores: Tensor, shares: Tensor, guide: Guide | None, rules: Rules) -> Tensor:
        known = torch.cat([scores[:, :1].detach(), scores[:, 1:].nan_to_num(neginf=0)], 1)
        losses = -rules.similarity * (shares * known).sum(1)
        if guide is None:
            return losses
        choosing = F.cross_entropy(rules.sharpness * scores, (guide.action == OFFER).long(), reduction="none")
        if self.config.bank_sentences:
            # Text is taught the null entry. Left to its own loss, it reads a fact wherever a subject has been named.
            return losses + torch.where(guide.action > 0, 1.0, _TEXT_WEIGHT) * choosing
        return losses + (guide.action > 0) * choosing


def _has_candidates(bank: Bank, guide: Guide | None) -> bool:
    if bank.index.spans_in_cells or len(bank.index.filed):
        return True
    return guide is not None and bool(guide.action.any())


def _barred(guide: Guide | None, bank: Bank) -> tuple[Tensor | None, Tensor | None]:
    """Return for each position the hash of the names that the guide stands in for, and its place in the data."""
    if guide is None:
        return None, None
    names = torch.zeros_like(guide.action, dtype=torch.int64)
    names[guide.action > 0] = bank.index.describe(guide.entry[guide.action > 0]).names
    return names, guide.origin
