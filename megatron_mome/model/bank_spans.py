"""Spans of training text as an n-gram memory: a position copies the tokens that followed its last few tokens there.

The index is a suffix array over hashes. It sorts the spans' tokens by the tokens before them, so the neighbours of a
position's own context in that order are those that match it furthest back.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .bank_codes import scrambled
from .indexer import NO_TOKEN

# In tokens. A model predicts as well from one token as the spans do.
SHORTEST_MATCH, LONGEST_MATCH = 2, 4
_NEIGHBOURS = 16
# An address is a hash for each length of match, the shortest in its highest bits.
_HASH_BITS = (23, 8, 8)
_ADDRESS_BITS = 63
_FILED_AT_ONCE = 2**14


class Continuations(NamedTuple):
    """Each field is [positions, candidates]."""

    ids: Tensor  # of the spans
    tokens: Tensor  # that come next in them
    matches: Tensor  # how many tokens right before those are the position's last ones


class SpanIndex:
    """`filed` is sorted. Its numbers hold an address in their high bits, and a token's place in the bank below."""

    def __init__(self, entries: Tensor, length: int) -> None:
        self.entries, self._length = entries, length
        self._place_mask = 2 ** (len(entries) * length - 1).bit_length() - 1
        taken = entries[:, length].nonzero().flatten()
        self.filed = torch.cat([self._filings(ids) for ids in taken.split(_FILED_AT_ONCE)]).sort().values

    def unfile(self, ids: Tensor) -> None:
        """Take out these entries, before they change."""
        if len(old := self._filings(ids)):
            stays = torch.ones_like(self.filed, dtype=torch.bool)
            stays[torch.searchsorted(self.filed, old)] = False
            self.filed = self.filed[stays]

    def file(self, ids: Tensor) -> None:
        """Merge in these entries, after they have changed."""
        if len(new := self._filings(ids).sort().values):
            places = torch.searchsorted(self.filed, new) + torch.arange(len(new), device=new.device)
            merged = new.new_empty(len(self.filed) + len(new))
            is_old = torch.ones_like(merged, dtype=torch.bool).index_fill_(0, places, False)
            self.filed = merged.masked_scatter_(is_old, self.filed).index_copy_(0, places, new)

    def continuations(self, recent: Tensor) -> Continuations:
        """Return the candidates of positions with tokens `recent` [positions, any], oldest first. Some do not match."""
        context = F.pad(recent, (LONGEST_MATCH, 0), value=NO_TOKEN)[:, -LONGEST_MATCH:].flip(1)
        if not len(self.filed):
            nothing = context.new_zeros(len(context), 1)
            return Continuations(nothing, nothing, nothing)
        count = min(_NEIGHBOURS, len(self.filed))
        middle = torch.searchsorted(self.filed, self._addresses(context))
        first = (middle - count // 2).clamp(0, len(self.filed) - count)
        places = self.filed.unfold(0, count, 1)[first] & self._place_mask
        ids, columns = places // self._length, places % self._length

        # Hashes collide, so the tokens themselves decide how long a match is.
        same = (self._before(ids, columns) == context[:, None]) & (context[:, None] != NO_TOKEN)
        return Continuations(ids, self.entries[ids, columns].long(), same.cumprod(2).sum(2))

    def _filings(self, ids: Tensor) -> Tensor:
        """Return a number for each token that may be copied from the spans among entries `ids`."""
        subjects, relations, values = self.entries[ids, self._length :, None].unbind(1)
        columns = torch.arange(self._length, device=ids.device)
        is_filed = (relations == 0) & (subjects > 0) & (columns >= SHORTEST_MATCH) & (columns < subjects + values)
        spans, columns = is_filed.nonzero().unbind(1)
        return self._addresses(self._before(ids[spans], columns)) | ids[spans] * self._length + columns

    def _before(self, ids: Tensor, columns: Tensor) -> Tensor:
        """Return [..., LONGEST_MATCH]: the tokens before these columns of entries `ids`, newest first."""
        earlier = columns[..., None] - torch.arange(1, LONGEST_MATCH + 1, device=ids.device)
        return self.entries[ids[..., None], earlier.clamp(min=0)].masked_fill(earlier < 0, NO_TOKEN)

    def _addresses(self, contexts: Tensor) -> Tensor:
        """Return the addresses of contexts [n, LONGEST_MATCH], newest first, with room for a place."""
        last, *earlier = contexts.unbind(1)
        hashes, free_bits = scrambled(last), _ADDRESS_BITS
        addresses = torch.zeros_like(hashes)
        for tokens, bits in zip(earlier, _HASH_BITS, strict=True):
            hashes, free_bits = scrambled(hashes + tokens), free_bits - bits
            addresses |= (hashes & 2**bits - 1) << free_bits
        return addresses & ~self._place_mask
