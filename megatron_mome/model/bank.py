"""ExplicitLM's bank: entries of token ids, and the index that finds them.

An entry is the ids of a subject, a relation and a value, an end token and padding, and then the three fields' lengths.
A fact has all three fields. A span of training text has no relation. An empty entry is all zeros.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .bank_codes import KEY_WIDTH, best_pairs, running_hashes, scrambled, span_hashes, token_codes
from .bank_names import Names
from .bank_spans import SpanIndex
from .bank_spelling import Spellings, packed_spellings, spellings_size, unpacked_spellings
from .config import ModelConfig

FIELDS = 3
# The index is one sorted list of address << _ID_BITS | id. Addresses of names lie above those of cells.
_ID_BITS, _NAMES = 24, 2**37
_DESCRIBED_AT_ONCE, _MOST_REFILED = 2**14, 2**12


class Described(NamedTuple):
    """What scoring needs of entries."""

    keys: Tensor  # int8 [n, 2, KEY_WIDTH]: the summed codes of the subject and of the relation
    hashes: Tensor  # [n, 3]: of each field
    lengths: Tensor  # [n, 3]

    @property
    def names(self) -> Tensor:
        return hash_of_names(self.hashes)

    def take(self, places: Tensor) -> "Described":
        return Described(*(part.index_select(0, places) for part in self))


def hash_of_names(hashes: Tensor) -> Tensor:
    """The hashes of subject and relation together."""
    return scrambled(hashes[:, 0]) + hashes[:, 1]


def fields_of(entries: Tensor) -> Tensor:
    """For each id of entries [n, length + 3]: 0 in the subject, 1 in the relation, 2 in the value and 3 after it."""
    places = torch.arange(entries.shape[1] - FIELDS, device=entries.device)
    return (places[:, None] >= entries[:, None, -FIELDS:].cumsum(-1)).sum(-1)


def is_fact(entries: Tensor) -> Tensor:
    """Tell which of entries [n, length + 3] are facts."""
    _, relations, _ = entries[:, -FIELDS:].unbind(1)
    return relations > 0


def is_span(entries: Tensor) -> Tensor:
    """Tell which of entries [n, length + 3] are spans of training text."""
    subjects, relations, _ = entries[:, -FIELDS:].unbind(1)
    return (subjects > 0) & (relations == 0)


class Bank(nn.Module):
    """`entries` has one row more than the capacity: the null entry, which is read when nothing else fits."""

    entries: Tensor
    spellings: Tensor | None  # the text of each token, for the exact match: see `packed_spellings`

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.capacity, self.vocab_size, self.search = config.bank_entries, config.vocab_size, config.bank_search
        self.register_buffer("entries", torch.empty(self.capacity + 1, config.bank_length + FIELDS, dtype=torch.int32))
        spellings = torch.zeros(spellings_size(self.vocab_size), dtype=torch.int32) if config.bank_exact_match else None
        self.register_buffer("spellings", spellings)
        # In training: where in the data each span of text was cut, and -1 for other entries.
        self.origins: Tensor | None = None
        self._index: Index | None = None
        self._names: Names | None = None
        self._span_index: SpanIndex | None = None
        self._copies_spans = config.bank_copy_spans
        self.register_load_state_dict_post_hook(Bank.forget_index)

    @property
    def end_id(self) -> Tensor:
        """The token that ends an entry, and begins a document."""
        return self.entries[-1, self.entries[-1, -1]]

    @property
    def index(self) -> "Index":
        """Built on first use, from the entries alone."""
        if self._index is None or self._index.codes.device != self.entries.device:
            with torch.inference_mode(False), torch.autocast(self.entries.device.type, enabled=False):
                self._index = Index(
                    self.entries[:-1],
                    self.vocab_size,
                    facts_in_cells=self.search == "cells",
                    spans_in_cells=not self._copies_spans,
                )
        return self._index

    @property
    def span_index(self) -> SpanIndex:
        """The spans' tokens by those before them. It is built on first use, and again once the entries have moved."""
        if self._span_index is None or self._span_index.entries is not self.entries:
            self._span_index = SpanIndex(self.entries, self.length)
        return self._span_index

    @property
    def names(self) -> Names:
        """The facts by the text of their names. It is built on first use, and again once the entries have moved."""
        assert self.spellings is not None
        if self._names is None or self._names.entries is not self.entries:
            self._names = Names(self.entries, Spellings(self.spellings, self.vocab_size))
        return self._names

    def set_spellings(self, tokens: Sequence[bytes]) -> None:
        """Give a bank with an exact match the bytes that each token stands for."""
        if self.spellings is not None:
            self.spellings.copy_(packed_spellings(tokens, self.vocab_size))
            self._names = None

    def resize_vocabulary(self, vocab_size: int) -> None:
        """Follow a model whose vocabulary has changed. A new token has no text."""
        if self.spellings is not None:
            tokens = unpacked_spellings(self.spellings, self.vocab_size)[:vocab_size]
            self.spellings = packed_spellings(tokens, vocab_size).to(self.spellings.device)
        self.vocab_size = vocab_size
        self.forget_index()

    @property
    def length(self) -> int:
        """The token ids in an entry."""
        return self.entries.shape[1] - FIELDS

    def facts(self) -> Tensor:
        """Return a copy of the entries that are facts."""
        return self.entries[is_fact(self.entries)]

    def count_taken(self) -> int:
        """Return how many entries hold a fact or a span of text."""
        return int((is_fact(self.entries) | is_span(self.entries)).sum())

    def forget_index(self, *_: object) -> None:
        self._index = self._names = self._span_index = None

    def room_for_facts(self, count: int) -> Tensor:
        """Up to `count` ids: empty entries and then, in a full bank, spans of text."""
        subjects, relations, _ = (
            self.entries[:-1, -FIELDS:] if self._index is None else self.index.described.lengths
        ).unbind(1)
        if count == 1 and not subjects[first := subjects.argmin()]:  # one write must not list a million places
            return first[None]
        return torch.cat([(subjects == 0).nonzero(), ((subjects > 0) & (relations == 0)).nonzero()])[:count, 0]

    def write(self, ids: Tensor, entries: Tensor) -> None:
        """Replace the distinct entries `ids`. The next forward pass sees them."""
        ids, entries = ids.to(self.entries.device), entries.to(self.entries)
        if len(ids) > _MOST_REFILED:
            self.forget_index()
        if self._names is not None:
            self.names.unfile(ids)
        if self._span_index is not None:
            self.span_index.unfile(ids)
        self.entries[ids] = entries
        if self._span_index is not None:
            self.span_index.file(ids)
        if self._names is not None:
            self.names.file(ids)
        if self._index is not None:
            self.index.refile(ids, entries)


class Index:
    """Facts are filed under their subject's exact tokens. Facts and spans may be filed in the cells of their keys."""

    def __init__(self, entries: Tensor, vocab_size: int, facts_in_cells: bool, spans_in_cells: bool) -> None:
        self.spans_in_cells = spans_in_cells
        self.codes, self._facts_in_cells = token_codes(vocab_size, entries.device), facts_in_cells
        shape = 2, math.isqrt(len(entries) - 1) + 1, KEY_WIDTH // 2
        directions = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
        # Whole numbers, so that an entry's cell does not depend on rounding.
        self._half_cells = (64 * F.normalize(directions, dim=-1)).round().to(entries.device)
        self.described = Described(
            *(part.new_zeros(len(entries), *part.shape[1:]) for part in self.describe(entries[:1]))
        )
        # Set wherever a subject's hash points, and never cleared. It spares most spans the search in `filed`.
        self._maybe_named = torch.zeros(16 << len(entries).bit_length(), dtype=torch.bool, device=entries.device)
        self.longest_subject = 1  # of all facts that were ever stored, in tokens
        filings = [entries.new_empty(0, dtype=torch.int64)]
        for ids in entries[:, -FIELDS].nonzero().flatten().split(_DESCRIBED_AT_ONCE):
            self._store(ids, entries[ids])
            filings.append(self._filings(ids))
        self.filed = torch.cat(filings).sort().values

    def describe(self, entries: Tensor) -> Described:
        ids, lengths, fields = entries[:, :-FIELDS], entries[:, -FIELDS:].long(), fields_of(entries)
        sums = [
            F.embedding_bag(ids, self.codes, mode="sum", per_sample_weights=(fields == field).float())
            for field in (0, 1)
        ]
        hashes = span_hashes(running_hashes(ids), lengths.cumsum(1) - lengths, lengths)
        return Described(torch.stack(sums, 1).to(torch.int8), hashes, lengths.to(torch.uint8))

    def refile(self, ids: Tensor, entries: Tensor) -> None:
        old = self._filings(ids)
        self._store(ids, entries)
        new = self._filings(ids)
        gone, added = old[~torch.isin(old, new)].sort().values, new[~torch.isin(new, old)].sort().values
        if len(gone):
            first, *others = self.filed.tensor_split(torch.searchsorted(self.filed, gone).tolist())
            self.filed = torch.cat([first, *(piece[1:] for piece in others)])
        if len(added):
            first, *others = self.filed.tensor_split(torch.searchsorted(self.filed, added).tolist())
            self.filed = torch.cat(
                [first, *(part for pair in zip(added[:, None], others, strict=True) for part in pair)]
            )

    def named(self, hashes: Tensor) -> tuple[Tensor, Tensor]:
        """The facts whose subject has any of hashes [n, spans]: for each, the row that asked and the entry's id."""
        rows, spans = self._maybe_named[hashes & len(self._maybe_named) - 1].nonzero().unbind(1)
        asked = (rows * 2 * _NAMES + _name_addresses(hashes[rows, spans])).unique()  # a name may stand twice
        return self._filed_under(asked // (2 * _NAMES), asked % (2 * _NAMES))

    def near(self, subject_queries: Tensor, probes: int) -> tuple[Tensor, Tensor]:
        """Likewise, the entries in the best cells of queries [n, KEY_WIDTH]."""
        if not len(self.filed) or self.filed[0] >= _NAMES << _ID_BITS:
            return self.filed[:0], self.filed[:0]
        cells = best_pairs(subject_queries, self._half_cells, probes)
        return self._filed_under(torch.arange(cells.numel(), device=cells.device) // cells.shape[1], cells.flatten())

    def cells(self, keys: Tensor) -> Tensor:
        """The cell of each of `Described.keys`."""
        halves = keys[:, 0].float().unflatten(1, (2, KEY_WIDTH // 2)).transpose(0, 1)
        first, second = (halves @ self._half_cells.mT).argmax(-1)
        return first * self._half_cells.shape[1] + second

    def occupancy(self, cells: Tensor) -> Tensor:
        starts, ends = self._bounds(cells)
        return ends - starts

    def _bounds(self, addresses: Tensor) -> list[Tensor]:
        return [torch.searchsorted(self.filed, addresses + step << _ID_BITS) for step in (0, 1)]

    def _filed_under(self, rows: Tensor, addresses: Tensor) -> tuple[Tensor, Tensor]:
        starts, ends = self._bounds(addresses)
        probe = torch.repeat_interleave(ends - starts)
        places = torch.arange(len(probe), device=probe.device) + (ends - (ends - starts).cumsum(0))[probe]
        return rows[probe], self.filed[places] & 2**_ID_BITS - 1

    def _store(self, ids: Tensor, entries: Tensor) -> None:
        for whole, part in zip(self.described, self.describe(entries), strict=True):
            whole[ids] = part
        self.longest_subject = int(F.pad(entries[is_fact(entries), -FIELDS], (0, 1), value=self.longest_subject).max())
        self._maybe_named[self.described.hashes[ids, 0] & len(self._maybe_named) - 1] = True

    def _filings(self, ids: Tensor) -> Tensor:
        keys, hashes, lengths = self.described.take(ids)
        facts = lengths[:, 1] > 0
        in_cells = (lengths[:, 0] > 0) & torch.where(facts, self._facts_in_cells, self.spans_in_cells)
        addresses = torch.cat([_name_addresses(hashes[facts, 0]), self.cells(keys[in_cells])])
        return addresses << _ID_BITS | torch.cat([ids[facts], ids[in_cells]])


def _name_addresses(subject_hashes: Tensor) -> Tensor:
    return subject_hashes >> 26 & _NAMES - 1 | _NAMES
