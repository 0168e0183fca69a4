"""Reads and writes a loaded bank by subject and relation. A write needs no training, and the next pass sees it."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import nn

from megatron_mome.bank.comparison import Replacement
from megatron_mome.bank.entries import Entry, Fact, encode_fact, encode_field, tidy
from megatron_mome.model.bank import Bank, is_fact, is_span
from megatron_mome.model.bank_spelling import name_key
from mome_data.errors import DataError
from mome_data.tokenizer import Tokenizer

_LISTED_AT_ONCE = 4096
_MOST_LOOKED_UP = 256  # For more subjects than these, one pass over the bank is faster than its index.
_FIELDS_REMEMBERED = 2**19
_SHORTEST_TELLING_TOKEN = 3  # in letters and digits


class Change(NamedTuple):
    """What a write did to one entry. A span of training text is a `Fact` without a relation."""

    id: int
    old: Fact | None
    new: Fact | None


class BankEditor:
    """Every write happens whole, or raises a DataError and changes nothing."""

    def __init__(self, model: nn.Module, tokenizer: Any) -> None:
        """Take a bank or a model that has one, and its tokenizer. Both may be as transformers has loaded them."""
        self.bank = _bank_of(model)
        if not isinstance(tokenizer, Tokenizer):
            tokenizer = Tokenizer(tokenizer.backend_tokenizer.to_str(), bos_id=int(self.bank.end_id))
        self.tokenizer: Tokenizer = tokenizer
        self._fields = _remembering(tokenizer)
        self.length = self.bank.length

    def entry(self, entry_id: int) -> Entry:
        return Entry.of(self.bank.entries[entry_id].tolist())

    def text(self, entry_id: int) -> Fact | None:
        """Return what an entry holds, or None if it is empty."""
        entry = self.entry(entry_id)
        return entry.text(self.tokenizer) if entry.subject else None

    def listing(self, facts: bool = True) -> Iterator[tuple[int, Entry]]:
        """Yield the facts or else the spans of text, with their ids."""
        is_wanted = is_fact if facts else is_span
        for ids in is_wanted(self.bank.entries[:-1]).nonzero().flatten().split(_LISTED_AT_ONCE):
            yield from zip(ids.tolist(), map(Entry.of, self.bank.entries[ids].tolist()), strict=True)

    def about(self, subject: str, relation: str | None = None) -> dict[int, Entry]:
        """Return the facts of a subject, by id."""
        key = Entry(encode_field(subject, self.tokenizer), (), ())
        if key.size > self.length:
            return {}
        index = self.bank.index
        _, ids = index.named(index.describe(self._rows([key])).hashes[:, :1])
        wanted = None if relation is None else encode_field(relation, self.tokenizer)
        found = zip(ids.tolist(), map(Entry.of, self.bank.entries[ids].tolist()), strict=True)
        return {id_: entry for id_, entry in found if entry.subject == key.subject and wanted in (None, entry.relation)}

    def facts(self, subjects: Collection[str] | None = None) -> dict[Fact, int]:
        """Return the id of each fact in the bank, or of each fact of some subjects."""
        if subjects is not None and len(subjects) <= _MOST_LOOKED_UP:
            entries: Iterable[tuple[int, Entry]] = (each for name in subjects for each in self.about(name).items())
            return {entry.text(self.tokenizer): entry_id for entry_id, entry in entries}
        facts = {entry.text(self._fields): entry_id for entry_id, entry in self.listing()}
        return {fact: entry_id for fact, entry_id in facts.items() if subjects is None or fact.subject in subjects}

    def add(self, fact: Fact) -> list[Change]:
        """Write a fact beside any other values that its subject and relation have."""
        return self.replace([(None, _tidied(fact))])

    def edit(self, fact: Fact, old: str | None = None) -> list[Change]:
        """Replace the value `old`, or the only one."""
        fact = _tidied(fact)
        present = self._existing(fact.subject, fact.relation, old)
        if len(present) > 1:
            values = ", ".join(each.value for each in present[:5])
            key = f"{fact.subject} | {fact.relation}"
            raise DataError(f"{key} has {len(present)} values ({values}); name one with --old.")
        return self.replace([(present[0], fact)])

    def delete(self, subject: str, relation: str, value: str | None = None) -> list[Change]:
        """Remove one value, or all. A subject's aliases go with its last fact."""
        return self._remove(self._existing(subject, relation, value))

    def clear(self, entry_id: int) -> list[Change]:
        """Remove a fact or a span of text."""
        old = self.text(entry_id) if 0 <= entry_id < self.bank.capacity else None
        if old is None:
            raise DataError(f"The bank has no entry {entry_id}. `mome bank search` gives the ids.")
        if old.relation:
            return self._remove([old])
        self.bank.write(torch.tensor([entry_id]), self._rows([None]))
        return [Change(entry_id, old, None)]

    def replace(
        self, replacements: Sequence[Replacement], former_ids: Mapping[Fact, int] | None = None
    ) -> list[Change]:
        """Put each new fact in the entry of its old one. Either may be None, and what is done already is skipped.

        A fact without an old one gets its id in `former_ids`, if that entry is empty.
        """
        held = self.facts({fact.subject for pair in replacements for fact in pair if fact})
        changes: dict[int, Change] = {}
        unplaced: list[Fact] = []
        for old, new in replacements:
            if old == new:
                continue
            entry_id = held.pop(old, None) if old else None
            if new in held:
                new = None
            if entry_id is not None:
                changes[entry_id] = Change(entry_id, old, new)
            elif new:
                unplaced.append(new)
            if new:
                held[new] = -1  # Its entry no longer matters.
        changes |= {change.id: change for change in self._placed(unplaced, former_ids or {}, changes.values())}

        entries = [change.new and self._encode(change.new) for change in changes.values()]
        if changes:
            self.bank.write(torch.tensor(list(changes)), self._rows(entries))
        return list(changes.values())

    def remaining_tokens(self, changes: Iterable[Change]) -> list[str]:
        """Return the tokenizer's tokens that spell a part of a removed subject or value, and that no fact uses now."""
        texts = {text for _, old, _ in changes if old and old.relation for text in (old.subject, old.value)}
        tokens = torch.tensor(sorted({token for text in texts for token in encode_field(text, self._fields)}))
        entries = self.bank.entries
        in_use = entries[is_fact(entries), : self.length].unique().cpu()
        spellings = (self.tokenizer.decode([token]).strip() for token in tokens[~torch.isin(tokens, in_use)].tolist())
        return sorted({text for text in spellings if sum(map(str.isalnum, text)) >= _SHORTEST_TELLING_TOKEN})

    def _existing(self, subject: str, relation: str, value: str | None) -> list[Fact]:
        facts = [entry.text(self.tokenizer) for entry in self.about(subject, relation).values()]
        if found := [fact for fact in facts if value is None or fact.value == tidy(value)]:
            return found
        asked = " | ".join([subject, relation, *([value] if value else [])])
        # A question ignores case and accents. A write does not, since two subjects may differ only in them.
        if not facts and (alike := self._spelled_otherwise(f"{subject} | {relation}")):
            raise DataError(f"The bank has no fact {asked}. Did you mean {alike}?")
        raise DataError(f"The bank has no fact {asked}. `mome bank search` finds facts, and `add` writes a new one.")

    def _spelled_otherwise(self, asked: str) -> str | None:
        """Return a `subject | relation` of the bank that differs from the one asked only in case and accents."""
        wanted = name_key(asked)
        keys = (f"{fact.subject} | {fact.relation}" for fact in self.facts())
        return next((key for key in keys if name_key(key) == wanted), None)

    def _remove(self, facts: Sequence[Fact]) -> list[Change]:
        """Remove some facts of one subject, and its aliases if no other fact is left."""
        others = [fact for fact in self.facts({facts[0].subject}) if fact not in facts]
        was_its_last = all(fact.is_alias for fact in others) and not facts[0].is_alias
        return self.replace([(fact, None) for fact in [*facts, *(others if was_its_last else [])]])

    def _placed(self, facts: Sequence[Fact], former_ids: Mapping[Fact, int], others: Iterable[Change]) -> list[Change]:
        """Give entries to new facts: free ones, and in a full bank those that `others` are about to empty."""
        if not facts:
            return []
        returned = {former_ids[fact]: fact for fact in facts if fact in former_ids and not self.text(former_ids[fact])}
        changes = [Change(entry_id, None, fact) for entry_id, fact in returned.items()]
        has_returned = set(returned.values())
        rest = [fact for fact in facts if fact not in has_returned]
        free = [entry_id for entry_id in self.bank.room_for_facts(len(facts)).tolist() if entry_id not in returned]
        places = [(entry_id, self.text(entry_id)) for entry_id in free[: len(rest)]]
        places += [(change.id, change.old) for change in others if change.new is None]
        if len(places) < len(rest):
            full = f"all {self.bank.capacity:,} entries would hold facts"
            raise DataError(f"Cannot write {rest[len(places)]}: {full}. Delete some first.")
        return changes + [Change(entry_id, old, fact) for (entry_id, old), fact in zip(places, rest, strict=False)]

    def _encode(self, fact: Fact) -> Entry:
        try:
            return encode_fact(fact, self._fields, self.length)
        except DataError as error:
            raise DataError(f"Cannot write {fact}: {error}.") from error

    def _rows(self, entries: Sequence[Entry | None]) -> torch.Tensor:
        empty = [0] * self.bank.entries.shape[1]
        rows = [entry.row(self.length, self.tokenizer.bos_id) if entry else empty for entry in entries]
        return self.bank.entries.new_tensor(rows)


def _bank_of(model: nn.Module) -> Bank:
    """Find a model's bank by its class's name. An export brings its own copy of that class."""
    banks: list[Any] = [module for module in model.modules() if type(module).__name__ == Bank.__name__]
    if not banks:
        raise DataError("This model has no bank. Train one with bank.mode=content, as explicitlm_demo does.")
    return banks[0]


def _remembering(tokenizer: Tokenizer) -> Tokenizer:
    """Return a twin for whole fields. A large write meets each subject and relation many times."""
    twin: Any = copy(tokenizer)
    twin.encode = lru_cache(_FIELDS_REMEMBERED)(tokenizer.encode)
    twin.decode = lru_cache(_FIELDS_REMEMBERED)(tokenizer.decode)
    return twin


def _tidied(fact: Sequence[str]) -> Fact:
    return Fact(*map(tidy, fact))
