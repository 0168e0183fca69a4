"""A bank's facts by the text of their names, with its aliases and wordings. It is built from the entries alone."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from torch import Tensor

from .bank_spelling import Spellings, folded_words, name_key, nearest_spellings
from .bank_wording import BUILT_IN, SUBJECT, Wording, wordings_of

_ALIAS, _WORDING = "alias", "wording"
_FIELDS = 3
_READ_AT_ONCE = 2**12


class _Fact(NamedTuple):
    id: int
    subject: str
    relation: str
    meaning: str  # of an alias or a wording, its value. Other values are never needed as text

    @property
    def is_alias(self) -> bool:
        return self.relation == _ALIAS

    @property
    def is_wording(self) -> bool:
        return self.relation == _WORDING and SUBJECT in self.meaning


@lru_cache(2**14)
def relation_key(relation: str) -> str:
    """Return a relation's `name_key`, in which a column's name such as start_date reads as its words."""
    return name_key(relation.replace("_", " "))


class Names:
    def __init__(self, entries: Tensor, spellings: Spellings) -> None:
        """`entries` is the bank's own tensor. Call `unfile` before some of them change, and `file` afterwards."""
        self.entries, self.spellings = entries, spellings
        # The ids of entries, by the key of their subject and by that of the alias that they give.
        self._subjects: dict[str, list[int]] = {}
        self._aliases: dict[str, list[int]] = {}
        self._relations: Counter[str] = Counter()
        self._patterns: dict[int, list[Wording]] = {}
        self._by_last_word: dict[str, list[Wording]] | None = None
        self._may_end: dict[int, bool] = {}
        self.file(entries[:, -2].nonzero().flatten())

    def file(self, ids: Tensor) -> None:
        for fact in self._read(ids):
            if fact.is_wording:
                self._patterns[fact.id] = list(wordings_of(fact.subject, fact.meaning))
                self._by_last_word, self._may_end = None, {}
                continue
            self._relations[relation_key(fact.relation)] += 1
            for table, key in self._places(fact):
                table.setdefault(key, []).append(fact.id)

    def unfile(self, ids: Tensor) -> None:
        for fact in self._read(ids):
            if fact.is_wording:
                del self._patterns[fact.id]
                self._by_last_word, self._may_end = None, {}
                continue
            self._relations[relation_key(fact.relation)] -= 1
            for table, key in self._places(fact):
                table[key].remove(fact.id)
                if not table[key]:
                    del table[key]

    def has_subject(self, key: str) -> bool:
        return key in self._subjects or key in self._aliases

    def has_relation(self, key: str) -> bool:
        return self._relations[relation_key(key)] > 0 or key in self._aliases

    @property
    def wordings(self) -> dict[str, list[Wording]]:
        """The built-in wordings and the bank's own, by the word that ends them."""
        if self._by_last_word is None:
            by_last_word = defaultdict(list)
            for wording in chain(BUILT_IN, *self._patterns.values()):
                for word in wording.last_words:
                    by_last_word[word].append(wording)
            self._by_last_word = dict(by_last_word)
        return self._by_last_word

    def may_end_wording(self, token: int) -> bool:
        """Tell whether a text that ends in this token is worth matching. For most tokens it is not."""
        if token not in self._may_end:
            # A token may be only the end of a word, or of a character.
            last = "".join(folded_words(self.spellings.text([token]))[-1:]).strip("\ufffd")
            self._may_end[token] = last == ":" or any(word.endswith(last) for word in self.wordings)
        return self._may_end[token]

    def find(self, subject: str, relation: str) -> int | None:
        """Return the id of the fact with these names or aliases. Of several values, the first in the bank is given."""
        facts = self._facts_of(subject)
        if facts is None:
            meant = self._meant_by(subject)
            owners = {found[0].subject: found for name in meant if (found := self._facts_of(name))}
            facts = next(iter(owners.values())) if len(owners) == 1 else []
        ids = self._with_relation(facts, relation)
        if not ids:
            by_alias = [some for name in self._meant_by(relation) if (some := self._with_relation(facts, name))]
            ids = by_alias[0] if len(by_alias) == 1 else []
        return min(ids, default=None)

    def _facts_of(self, subject: str) -> list[_Fact] | None:
        """Return the facts of the one subject that is meant, none if that is unclear, and None if there is no such."""
        facts = self._filed(self._subjects, subject)
        # A relation that has an alias is no subject.
        nearest = nearest_spellings(subject, {fact.subject for fact in facts if not fact.is_alias})
        if not nearest:
            return None
        return [fact for fact in facts if [fact.subject] == nearest]

    def _with_relation(self, facts: list[_Fact], relation: str) -> list[int]:
        key = relation_key(relation)
        facts = [fact for fact in facts if relation_key(fact.relation) == key]
        nearest = nearest_spellings(relation, {fact.relation for fact in facts})
        return [fact.id for fact in facts if [fact.relation] == nearest]

    def _meant_by(self, alias: str) -> set[str]:
        """Return the subjects and relations that have this alias."""
        facts = self._filed(self._aliases, alias)
        nearest = nearest_spellings(alias, {fact.meaning for fact in facts})
        return {fact.subject for fact in facts if fact.meaning in nearest}

    def _filed(self, table: dict[str, list[int]], name: str) -> list[_Fact]:
        ids = table.get(name_key(name))
        return list(self._read(self.entries.new_tensor(ids))) if ids else []

    def _places(self, fact: _Fact) -> Iterator[tuple[dict[str, list[int]], str]]:
        yield self._subjects, name_key(fact.subject)
        if fact.is_alias:
            yield self._aliases, name_key(fact.meaning)

    def _read(self, ids: Tensor) -> Iterator[_Fact]:
        """Yield those of the entries that are facts."""
        text = self.spellings.text
        for some in ids.split(_READ_AT_ONCE):
            rows = self.entries[some]
            ends = rows[:, -_FIELDS:].cumsum(1).tolist()
            used = max((end for _, _, end in ends), default=0)
            for entry_id, row, (first, second, end) in zip(some.tolist(), rows[:, :used].tolist(), ends, strict=True):
                if first == second:
                    continue
                relation = text(row[first:second]).strip()
                if relation.lower() in (_ALIAS, _WORDING):
                    yield _Fact(entry_id, text(row[:first]).strip(), relation.lower(), text(row[second:end]).strip())
                else:
                    yield _Fact(entry_id, text(row[:first]).strip(), relation, "")
