"""From a query to its best entries. Positions and pairs are taken in parts, to spare memory."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .bank import Bank, Described, Index, hash_of_names
from .bank_codes import span_starts, span_sums
from .bank_window import Window

CANDIDATES = 16
_POSITIONS_AT_ONCE, _PAIRS_AT_ONCE = 2**11, 2**12
_SCANNED_AT_ONCE = 2**24
# A field that the context spells out gets this share of the way from its cosine to 1, so that gates which a new wording
# confuses do not lose it. The rest still tells "New York" from "York".
_SPELT_OUT = 0.7
_UNCLEAR, _CLEAR, _STRICTNESS = 0.93, 0.98, 8


class Query(NamedTuple):
    halves: Tensor  # [positions, 2, KEY_WIDTH]: unit vectors for the subject and the relation
    by_value: Tensor  # [positions]: how far a fact is known by its value, and not by its relation
    clarity: Tensor  # [positions]: how nearly the subject's gates mark one span; 0 while they are being trained
    gated: Tensor  # [positions, width + 1]: the running share of those gates' squares
    window: Window

    def part(self, rows: slice) -> "Query":
        halves, by_value, clarity, gated = (field[rows] for field in self[:-1])
        return Query(halves, by_value, clarity, gated, Window(*(field[rows] for field in self.window)))

    def score(self, rows: Tensor, found: Described, spelt_out: float = _SPELT_OUT) -> Tensor:
        """At most 1, for each pair of a position and an entry. A span of text has only its subject to go by."""
        cosines = (self.halves.index_select(0, rows) * F.normalize(found.keys.float(), dim=2)).sum(2)
        subject, facts = cosines[:, 0], (found.lengths[:, 1] > 0).nonzero().flatten()
        rows, cosines, lengths = rows[facts], cosines.index_select(0, facts), found.lengths[facts]
        starts = span_starts(self.window.running, rows, found.hashes[facts], lengths)
        named = starts.amax(2).float()
        by_subject, by_relation = (cosines + (1 - cosines) * spelt_out * named[:, :2]).unbind(1)
        # Where the gates clearly mark one span, a namesake that is spelt inside it or beside it is not the subject.
        covered = (starts[:, 0] * span_sums(self.gated, rows, lengths[:, :1])[:, 0]).amax(1)
        sureness = ((self.clarity[rows] - _UNCLEAR) / (_CLEAR - _UNCLEAR)).clamp(0, 1)
        by_subject = by_subject * (1 - sureness * (1 - covered**_STRICTNESS))
        by_others = torch.lerp(by_relation, named[:, 2], self.by_value.index_select(0, rows))
        return subject.index_copy(0, facts, (by_subject + by_others) / 2)


def candidates(
    query: Query, bank: Bank, probes: int, barred_names: Tensor | None, places: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Up to CANDIDATES pairs of position and id for each position: best first, and the lowest id among equals."""
    described, found = bank.index.described, [bank.index.filed.new_empty(2, 0)]
    for start in range(0, len(query.halves), _POSITIONS_AT_ONCE):
        some = query.part(slice(start, start + _POSITIONS_AT_ONCE))
        pairs = _pairs(some, bank, probes)
        if barred_names is not None:
            pairs = pairs[:, hash_of_names(described.hashes[pairs[1]]) != barred_names[start + pairs[0]]]
        if places is not None and bank.origins is not None:
            pairs = pairs[:, ~cut_nearby(bank.origins[pairs[1]], places[start + pairs[0]])]
        scores = torch.cat([some.score(rows, described.take(ids)) for rows, ids in pairs.split(_PAIRS_AT_ONCE, 1)])
        pairs = pairs[:, scores.argsort(descending=True, stable=True)]
        pairs = pairs[:, pairs[0].argsort(stable=True)]
        found.append(pairs[:, ranks(pairs[0]) < CANDIDATES] + pairs.new_tensor([[start], [0]]))
    rows, ids = torch.cat(found, 1)
    return rows, ids


def _pairs(query: Query, bank: Bank, probes: int) -> Tensor:
    """[2, pairs]: positions, and the entries that are worth scoring for them, in the order of their ids."""
    index = bank.index
    found = [_scan(query, index) if bank.search == "exact" else index.near(query.halves[:, 0], probes)]
    if bank.search != "cells":
        found.append(index.named(query.window.spans(index.longest_subject)))
    rows, ids = map(torch.cat, zip(*found, strict=True))
    distinct = (ids * len(query.halves) + rows).unique()
    return torch.stack([distinct % len(query.halves), distinct // len(query.halves)])


# A span may not be read this near to where it was cut, or a second epoch would read its own targets.
_OWN_TEXT = 2**13


def cut_nearby(origins: Tensor, here: Tensor) -> Tensor:
    return (origins >= 0) & (here >= 0) & ((origins - here).abs() < _OWN_TEXT)


def ranks(ascending: Tensor) -> Tensor:
    """How many equal numbers come before each."""
    return torch.arange(len(ascending), device=ascending.device) - torch.searchsorted(ascending, ascending)


def _scan(query: Query, index: Index) -> tuple[Tensor, Tensor]:
    """Every entry that is as near as the 4 * CANDIDATES-th, by cosines alone: the index's reference."""
    described = index.described
    subjects, relations, _ = described.lengths.unbind(1)
    live = (subjects if index.spans_in_cells else relations).nonzero().flatten()
    keys = F.normalize(described.keys[live].float(), dim=2)
    keys[described.lengths[live, 1] == 0] *= 2
    weights = torch.stack([torch.ones_like(query.by_value), 1 - query.by_value], 1)
    queries, step = (query.halves * weights[..., None]).flatten(1), max(1, _SCANNED_AT_ONCE // max(1, len(live)))
    pairs = [live.new_empty(0, 2)]
    for start in range(0, len(queries) if len(live) else 0, step):
        nearness = queries[start : start + step] @ keys.flatten(1).T
        least = nearness.topk(min(4 * CANDIDATES, len(live))).values[:, -1:].clamp(min=1e-6)
        pairs.append((nearness >= least).nonzero() + live.new_tensor([start, 0]))
    rows, places = torch.cat(pairs).unbind(1)
    return rows, live[places]
