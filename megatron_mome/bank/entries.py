"""An entry of the bank as text, as ids and as a row. It needs no torch."""

import math
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from megatron_mome.settings.bank import LONGEST_ENTRY
from mome_data.errors import DataError
from mome_data.tokenizer import Tokenizer

UNKNOWN = "unknown"
# Two relations have a meaning of their own. `New York | alias | NYC` gives a subject or a relation another name, and
# `birthplace | wording | [X] was born in [Y].` is a way to ask for a relation.
ALIAS, WORDING = "alias", "wording"
Ids = tuple[int, ...]
_ORDINARY_BYTES = 96  # of a fact that any bank should have room for
_HEADROOM, _LENGTH_MULTIPLE = 1.25, 8


class Fact(NamedTuple):
    subject: str
    relation: str
    value: str

    def __str__(self) -> str:
        return " | ".join(self)

    @property
    def is_alias(self) -> bool:
        return self.relation.lower() == ALIAS

    @property
    def is_wording(self) -> bool:
        return self.relation.lower() == WORDING and "[X]" in self.value


class Entry(NamedTuple):
    subject: Ids
    relation: Ids
    value: Ids

    @classmethod
    def of(cls, row: Sequence[int]) -> "Entry":
        subject, relation, value = row[-3:]
        return cls(tuple(row[:subject]), tuple(row[subject:][:relation]), tuple(row[subject + relation :][:value]))

    @property
    def key(self) -> tuple[Ids, Ids]:
        """What a question gives: the subject and the relation."""
        return self.subject, self.relation

    @property
    def size(self) -> int:
        """With the end token."""
        return sum(map(len, self)) + 1

    def row(self, length: int, end_id: int) -> list[int]:
        assert self.size <= length
        return [*self.subject, *self.relation, *self.value, end_id, *[0] * (length - self.size), *map(len, self)]

    def text(self, tokenizer: Tokenizer) -> Fact:
        """A span of training text stays verbatim."""
        return Fact(*(tokenizer.decode(ids).removeprefix(" " if self.relation else "") for ids in self))


def row_width(length: int) -> int:
    """Return the columns of an entry's row: its token ids, and then the length of each field."""
    return length + len(Entry._fields)


def entry_length(longest: int, by_byte: bool) -> int:
    """Return a length for entries of up to `longest` tokens, with room for the facts that may be added later.

    The tokenizer that we train for facts spells names `by_byte`, and any other takes about a third as many tokens.
    """
    roomy = _LENGTH_MULTIPLE * math.ceil(longest * _HEADROOM / _LENGTH_MULTIPLE)
    return min(LONGEST_ENTRY, max(roomy, _ORDINARY_BYTES if by_byte else _ORDINARY_BYTES // 3))


def tidy(text: str) -> str:
    """Return the one spelling of all that look alike: in NFC, and with single spaces."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def encode_field(text: str, tokenizer: Tokenizer) -> Ids:
    """With the leading space that it has inside a sentence."""
    return tuple(tokenizer.encode(" " + tidy(text)))


def encode_fact(fact: Fact, tokenizer: Tokenizer, length: int) -> Entry:
    if empty := [name for name, text in fact._asdict().items() if not tidy(text)]:
        raise DataError(f"its {empty[0]} is empty")
    entry = Entry(*(encode_field(text, tokenizer) for text in fact))
    if entry.size > length:
        raise DataError(f"it takes {entry.size} tokens, and an entry holds {length}")
    return entry


def null_row(tokenizer: Tokenizer, length: int) -> list[int]:
    return Entry((), (), encode_field(UNKNOWN, tokenizer)).row(length, tokenizer.bos_id)
