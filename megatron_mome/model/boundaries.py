"""Which earlier tokens a token may look at. Attention, indexers and the bank all ask here."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .indexer import NO_TOKEN

# The position of padding, and of an empty place in a cache. It lies after every real token, so none of them sees it.
NOWHERE = 2**30
_GAPS_AT_ONCE = 2**22
_ALL = slice(None)


@dataclass(frozen=True)
class Boundaries:
    """Keys are all the tokens that a pass can look at, cached or new. Queries are the new ones.

    Tensors have a column for each key, and a row for each sequence or one row for all. Without them, the keys are one
    document in order.
    """

    queries: int
    keys: int
    device: torch.device
    documents: Tensor | None = None  # a token sees only those with its own number
    positions: Tensor | None = None  # for keys that are padded, or out of order
    branches: Tensor | None = None  # a token sees its own branch, and the trunk, which is branch 0
    query_keys: Tensor | None = None  # [queries]: which keys the queries are, if they are not the last
    # With `query_keys`: whether the keys are a ring buffer of one document, with no padding inside.
    is_ring: bool = True

    @classmethod
    def of(cls, tokens: Tensor, documents: Tensor | None = None) -> "Boundaries":
        """Describe tokens [batch, seq] that are in order, with no cache."""
        return cls(tokens.shape[-1], tokens.shape[-1], tokens.device, documents)

    @classmethod
    def of_packed(cls, tokens: Tensor, start_id: int | None) -> "Boundaries":
        """Describe tokens [batch, seq] in which each `start_id` begins a document, as does the start of a sequence.

        With None, each sequence is one document.
        """
        if start_id is None:
            return cls.of(tokens)
        return cls.of(tokens, (tokens == start_id).cumsum(-1, dtype=torch.int32))

    @property
    def is_plain(self) -> bool:
        """Whether each query sees all the keys before it."""
        return self.documents is None and self.positions is None

    @property
    def is_packed(self) -> bool:
        """Whether documents lie end to end in each sequence, with no cache and nothing else to hide."""
        in_order = self.positions is None and self.branches is None and self.queries == self.keys
        return self.documents is not None and in_order

    def key_positions(self) -> Tensor:
        if self.positions is None:
            return torch.arange(self.keys, device=self.device, dtype=torch.int32)[None]
        return self.positions

    def query_positions(self) -> Tensor:
        """Return the positions [batch or 1, queries] that the model is given. Each document counts its own from 0.

        Rotary attention needs only distances, but its table is rounded, and a backbone may embed positions too.
        """
        positions = self.key_positions()
        if self.documents is not None and self.positions is None:
            begins = self.documents != self.documents.roll(1, dims=1)
            positions = positions - (positions * begins).cummax(1).values
        return self.of_queries(positions)

    def of_queries(self, of_keys: Tensor) -> Tensor:
        """Take the queries' columns from a tensor [batch, keys]."""
        if self.query_keys is None:
            return of_keys[:, self.keys - self.queries :]
        return of_keys[:, self.query_keys]

    def gaps(self, queries: slice = _ALL, keys: slice = _ALL) -> Tensor:
        """Return how many positions each key lies behind each query, as [batch, queries, keys]. Negative is hidden."""

        def pairs(of_keys: Tensor) -> tuple[Tensor, Tensor]:
            return self.of_queries(of_keys)[:, queries, None], of_keys[:, None, keys]

        query_positions, key_positions = pairs(self.key_positions())
        gaps = query_positions - key_positions
        if self.documents is not None:
            query_documents, key_documents = pairs(self.documents)
            gaps = torch.where(query_documents == key_documents, gaps, -1)
        if self.branches is not None:
            query_branches, key_branches = pairs(self.branches)
            gaps = torch.where((key_branches == 0) | (key_branches == query_branches), gaps, -1)
        return gaps

    def visible(self, window: int | None, queries: slice = _ALL, keys: slice = _ALL) -> Tensor:
        """Return the mask [batch, 1, queries, keys] of attention that looks at most `window` positions back."""
        gaps = self.gaps(queries, keys)[:, None]
        return gaps >= 0 if window is None else (gaps >= 0) & (gaps <= window)

    def last_keys(self, count: int) -> Tensor:
        """Return [batch, queries, count]: each query's own key and then those before it, or -1 where there is none."""
        behind = torch.arange(count, device=self.device)
        if self.query_keys is not None and self.is_ring:
            positions, keys = self.key_positions(), (self.query_keys[:, None] - behind) % self.keys
            is_held = positions[:, keys] == self.of_queries(positions)[..., None] - behind
            return torch.where(is_held, keys, -1)
        if self.positions is not None:
            block = max(1, _GAPS_AT_ONCE // (len(self.positions) * self.keys))
            starts = range(0, self.queries, block)
            return torch.cat([self._search_keys(slice(start, start + block), count) for start in starts], dim=1)
        own = torch.arange(self.keys - self.queries, self.keys, device=self.device)
        keys = (own[None, :, None] - behind).clamp(min=-1)
        if self.documents is None:
            return keys
        same_document = self.documents[:, keys[0]] == self.of_queries(self.documents)[..., None]
        return torch.where(same_document, keys, -1)

    def last_tokens(self, tokens: Tensor, count: int) -> Tensor:
        """Return the ids at `last_keys`, or NO_TOKEN where there is no key, given the keys' tokens [batch, keys]."""
        # A key of -1 becomes the place of the NO_TOKEN that is put in front.
        places = (self.last_keys(count) + 1).expand(len(tokens), -1, -1)
        return F.pad(tokens.long(), (1, 0), value=NO_TOKEN).gather(1, places.flatten(1)).view(places.shape)

    def _search_keys(self, queries: slice, count: int) -> Tensor:
        gaps = self.gaps(queries).long()
        # Keys that are hidden or too far back go to a spare last column.
        columns = torch.where((gaps >= 0) & (gaps < count), gaps, count)
        numbers = torch.arange(self.keys, device=self.device).expand_as(columns)
        found = columns.new_full((*columns.shape[:2], count + 1), -1)
        return found.scatter_(2, columns, numbers)[..., :count]
