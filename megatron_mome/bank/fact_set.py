"""The folder that `mome bank build` writes: facts as entries, their sources and wordings. It needs no torch."""

import io
import json
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from megatron_mome.bank.entries import ALIAS, WORDING, Entry, Ids
from mome_data.errors import DataError
from mome_data.files import fingerprint, write_json
from mome_data.tokenizer import Tokenizer

FORMAT_VERSION = 1
MANIFEST, ENTRIES, TOKENIZER, TEXT = "bank.json", "entries.npy", "tokenizer.json", "text"
ANY_RELATION = "*"


class Pattern(NamedTuple):
    """A wording, with [X] for the subject, [R] for the relation and [Y] for the value."""

    relation: str
    text: str
    held_out: bool


def subject_hash(subject: str) -> float:
    """Return a number from 0 to 1 by which facts are split, so that all of a subject's fall on one side."""
    return xxhash.xxh3_64_intdigest(subject.encode()) / 2**64


def is_held_out(hashes: np.ndarray, share: float) -> np.ndarray:
    """Decide by the hashes' low digits, since the high ones decide which facts fit a small bank."""
    return hashes * 4096 % 1 < share


@dataclass(frozen=True)
class FactSet:
    rows: np.ndarray  # int32 [facts, length + 3]
    sources: list[str]
    patterns: list[Pattern]
    held_out_share: float  # of the subjects: in the bank, but never asked about in training
    tokenizer: Tokenizer

    @property
    def length(self) -> int:
        return self.rows.shape[1] - 3

    @cached_property
    def entries(self) -> list[Entry]:
        return [Entry.of(row) for row in self.rows.tolist()]

    @cached_property
    def _subject_hashes(self) -> np.ndarray:
        return np.array([subject_hash(self.tokenizer.decode(entry.subject)[1:]) for entry in self.entries])

    @cached_property
    def _is_wording(self) -> np.ndarray:
        spellings = self._spellings_of(WORDING)
        flags = [entry.relation in spellings and entry.text(self.tokenizer).is_wording for entry in self.entries]
        return np.array(flags, bool)

    def _spellings_of(self, relation: str) -> set[Ids]:
        """Return the ways in which the entries spell a relation, in any case."""
        relations = {entry.relation for entry in self.entries}
        return {ids for ids in relations if self.tokenizer.decode(ids).strip().lower() == relation}

    @property
    def statements(self) -> list[Entry]:
        """The entries that are no wordings."""
        return list(compress(self.entries, ~self._is_wording))

    @cached_property
    def fingerprint(self) -> str:
        described = json.dumps([self.patterns, self.held_out_share, self.tokenizer.fingerprint])
        return fingerprint(self.rows.tobytes() + described.encode())

    def split(self, held_out: bool) -> list[Entry]:
        """Return the facts that are held out, or else those to train on, in the order of their subjects' hashes."""
        chosen = (is_held_out(self._subject_hashes, self.held_out_share) == held_out) & ~self._is_wording
        return [self.entries[index] for index in np.argsort(self._subject_hashes, kind="stable") if chosen[index]]

    def test_items(self, held_out: bool) -> list[Entry]:
        """The first value of each subject's first two relations, so that no subject dominates a score."""
        by_subject: dict[Ids, dict[Ids, Entry]] = defaultdict(dict)
        aliases = self._spellings_of(ALIAS)  # An alias is a way to ask, and that of a relation has no answer.
        for entry in self.split(held_out):
            if entry.relation not in aliases:
                by_subject[entry.subject].setdefault(entry.relation, entry)
        return [entry for relations in by_subject.values() for entry in islice(relations.values(), 2)]

    def at_most(self, count: int) -> "FactSet":
        """Keep `count` entries, wordings first. A larger count keeps all that a smaller one does."""
        order = np.lexsort([self._subject_hashes, ~self._is_wording])
        return self._only(np.sort(order[:count]).tolist())

    def among(self, entries: Container[Entry]) -> "FactSet":
        return self._only([index for index, entry in enumerate(self.entries) if entry in entries])

    def _only(self, kept: list[int]) -> "FactSet":
        return replace(self, rows=self.rows[kept], sources=[self.sources[index] for index in kept])

    def save(self, folder: Path) -> None:
        np.save(folder / ENTRIES, self.rows)
        (folder / TOKENIZER).write_bytes(self.tokenizer.json.encode())
        content = {
            "format_version": FORMAT_VERSION,
            "fingerprint": self.fingerprint,
            "held_out": self.held_out_share,
            "patterns": self.patterns,
            "sources": self.sources,
            "sources_fingerprint": self._sources_fingerprint(),
        }
        write_json(folder / MANIFEST, content)

    def _sources_fingerprint(self) -> str:
        """Return a fingerprint of the sources. They are no part of `fingerprint`, since training does not use them."""
        return fingerprint(json.dumps(self.sources).encode())

    @classmethod
    def load(cls, folder: Path) -> "FactSet":
        if not (folder / MANIFEST).is_file():
            raise DataError(f"{folder} is not a folder from `mome bank build`: it has no {MANIFEST}.")
        try:
            content = json.loads((folder / MANIFEST).read_bytes())
            if content["format_version"] > FORMAT_VERSION:
                raise DataError(f"{folder} has format {content['format_version']}, past this release; upgrade.")
            rows = np.load(io.BytesIO((folder / ENTRIES).read_bytes()), allow_pickle=False)
            patterns = [Pattern(*pattern) for pattern in content["patterns"]]
            facts = cls(rows, content["sources"], patterns, content["held_out"], Tokenizer.load(folder / TOKENIZER))
            if facts.fingerprint != content["fingerprint"] or len(facts.sources) != len(rows):
                raise ValueError("its files do not belong together")
            if content.get("sources_fingerprint") not in (None, facts._sources_fingerprint()):
                raise ValueError("its sources have changed")
        except (OSError, ValueError, KeyError, TypeError, EOFError) as error:
            raise DataError(f"{folder} is damaged ({error!r}). Copy it again, or build it anew.") from error
        return facts
