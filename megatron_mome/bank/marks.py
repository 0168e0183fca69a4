"""What a bank remembers of its edits, so that a file of facts cannot take them back. It needs no torch.

A key is a subject and a relation. A key that was written to has a mark, which holds digests and no text.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import xxhash

from megatron_mome.bank.entries import Fact

MARKS = "bank.marks"  # their tensor in a checkpoint
EDITABLE_MODES = ("content", "slot")  # of bank.mode

Key = tuple[str, str]
Values = tuple[str, ...]


def values_by_key(facts: Iterable[Fact]) -> dict[Key, Values]:
    """Group facts by their subject and relation, in the order in which they come."""
    grouped: dict[Key, list[str]] = defaultdict(list)
    for subject, relation, value in facts:
        grouped[subject, relation].append(value)
    return {key: tuple(values) for key, values in grouped.items()}


def digest(texts: Iterable[str]) -> str:
    """Return a digest of a key's values, in whatever order they are. No field holds a line break."""
    return xxhash.xxh3_64_hexdigest("\n".join(sorted(texts)).encode())


def key_digest(key: Key) -> str:
    """Return the digest under which a key's mark is kept."""
    return xxhash.xxh3_64_hexdigest("\n".join(key).encode())


NO_VALUES = digest(())
# It stands for a digest that an export has dropped, since a short value could be found from it by trying.
FORGOTTEN = "?"
_MOST_EXPORTED = 1_000_000  # marks. They lie in the header of a safetensors file, which may not pass 100 MB.


class Mark(NamedTuple):
    """Digests of the values that files have given to one key."""

    trained: str  # in the file that training last took in
    applied: str = ""  # in a later version of that file, if `mome bank apply` took them from one
    earlier: tuple[str, ...] = ()  # in files from before an edit, which the training file has since caught up with

    @classmethod
    def from_stored(cls, stored: list[Any] | None) -> "Mark | None":
        if stored is None:
            return None
        trained, applied, earlier = stored
        return cls(trained, applied, tuple(earlier))

    def with_trained(self, values: str) -> "Mark | None":
        """Return the mark once the bank and the training file both have the values of this digest."""
        earlier = tuple(each for each in dict.fromkeys([*self.earlier, self.trained]) if each != values)
        return Mark(values, earlier=earlier) if earlier else None


@dataclass
class Marks:
    """The marks of one bank, and which file it was last trained with."""

    by_digest: dict[str, Mark] = field(default_factory=dict)
    # A model from before checkpoint 6, or one that another program saved, may have edits that left no mark.
    is_complete: bool = True
    file_name: str = ""
    file_digest: str = ""
    from_other_files: set[str] = field(default_factory=set)  # digests of the keys that came from files before that one

    def of(self, key: Key) -> Mark | None:
        return self.by_digest.get(key_digest(key))

    def put(self, key: Key, mark: Mark | None) -> None:
        if mark is None:
            self.by_digest.pop(key_digest(key), None)
        else:
            self.by_digest[key_digest(key)] = mark

    def after_write(self, key: Key, before: Values, after: Values, from_new_version: bool) -> Mark | None:
        """Return the mark that a key has once a write has changed its values."""
        mark = self.of(key) or Mark(digest(before))
        if from_new_version:
            mark = mark._replace(applied=digest(after))
        is_as_trained = mark.trained == digest(after) and mark.applied in ("", mark.trained)
        return None if is_as_trained and not mark.earlier else mark

    def for_export(self) -> "Marks":
        """Return the marks without the file's name, and without any digest of a value."""
        if len(self.by_digest) + len(self.from_other_files) > _MOST_EXPORTED:
            return Marks(is_complete=False, file_digest=self.file_digest)
        was_added = Mark(NO_VALUES)
        by_digest = {hashed: mark if mark == was_added else Mark(FORGOTTEN) for hashed, mark in self.by_digest.items()}
        return Marks(by_digest, self.is_complete, file_digest=self.file_digest, from_other_files=self.from_other_files)

    def to_json(self) -> str:
        return json.dumps(vars(self) | {"from_other_files": sorted(self.from_other_files)})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Marks":
        stored = json.loads(text)
        by_digest = {hashed: Mark.from_stored(mark) for hashed, mark in stored["by_digest"].items()}
        return cls(**stored | {"by_digest": by_digest, "from_other_files": set(stored["from_other_files"])})
