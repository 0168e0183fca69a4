"""How a file of facts differs from a bank, and which of the two is right in each place. It needs no torch."""

from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Literal, NamedTuple

from megatron_mome.bank.entries import Fact
from megatron_mome.bank.marks import FORGOTTEN, NO_VALUES, Key, Mark, Marks, Values, digest, key_digest

# take: the file is newer. edited: an edit is newer. conflict: both are new. missing: the file is about other facts.
Verdict = Literal["take", "edited", "conflict", "missing"]
Replacement = tuple[Fact | None, Fact | None]  # a fact that goes, and the one that takes its entry


class Difference(NamedTuple):
    """A key whose values differ. A side that lacks the key has no values."""

    key: Key
    in_bank: Values
    in_file: Values

    def __str__(self) -> str:
        in_bank, in_file = ("; ".join(values) or "nothing" for values in (self.in_bank, self.in_file))
        return f"{' | '.join(self.key)} (the bank has {in_bank}, and the file {in_file})"


def replacements(differences: Iterable[Difference]) -> list[Replacement]:
    """Return the writes that give a bank the file's values. A value that both have stays where it is."""
    pairs: list[Replacement] = []
    for key, in_bank, in_file in differences:
        shared = set(in_bank) & set(in_file)
        old, new = ([Fact(*key, value) for value in values if value not in shared] for values in (in_bank, in_file))
        pairs += zip_longest(old, new)
    return pairs


class Comparison:
    """Compares a bank with a file, given the marks that say what earlier files held."""

    def __init__(self, bank: Mapping[Key, Values], file: Mapping[Key, Values], marks: Marks, file_name: str) -> None:
        self._bank, self._file, self._marks = bank, file, marks
        self.differences = [
            Difference(key, bank.get(key, ()), file.get(key, ()))
            for key in {**file, **bank}
            if set(bank.get(key, ())) != set(file.get(key, ()))
        ]
        # A new version of the training file removes the facts that it lacks. Any other file only adds and changes.
        trained = [key for key in bank if self._was_in_training_file(key)]
        has_most_of_them = 2 * sum(key in file for key in trained) > len(trained)
        self.is_new_version = file_name == marks.file_name or has_most_of_them

    def verdict_of_training(self, difference: Difference) -> Verdict:
        """Say what a run that trains on the file does about a difference."""
        if self._is_beside_the_file(difference):
            return "missing"
        mark = self._marks.of(difference.key)
        if mark is None:
            is_plainly_new = not difference.in_bank and not self.is_new_version
            return "take" if self._marks.is_complete or is_plainly_new else "conflict"
        in_file = digest(difference.in_file)
        if in_file in (mark.trained, mark.applied):
            return "edited"
        is_edited = digest(difference.in_bank) != mark.trained
        may_be_outdated = in_file in mark.earlier or FORGOTTEN in mark.earlier
        return "conflict" if is_edited or may_be_outdated else "take"

    def for_apply(self, revert_edits: bool, delete_missing: bool) -> dict[str, list[Difference]]:
        """Sort the differences into those to take, those where an edit stands, and facts that the file only lacks."""
        is_taken_too = {"edited": revert_edits, "missing": delete_missing}
        found: dict[str, list[Difference]] = {"take": [], "edited": [], "missing": []}
        for difference in self.differences:
            verdict = self._verdict_of_apply(difference)
            found["take" if is_taken_too.get(verdict) else verdict].append(difference)
        return found

    def _verdict_of_apply(self, difference: Difference) -> Verdict:
        """Say what `mome bank apply` does. It settles a conflict for the file, but leaves a later edit by hand."""
        if self._is_beside_the_file(difference):
            return "missing"
        mark = self._marks.of(difference.key)
        if mark is None or digest(difference.in_bank) == (mark.applied or mark.trained):
            return "take"
        if mark.trained == FORGOTTEN:  # The file may hold the old value. A short one is taken as a list of corrections.
            return "edited" if self.is_new_version or not difference.in_bank else "take"
        is_outdated = digest(difference.in_file) in (mark.trained, mark.applied)
        return "edited" if is_outdated else "take"

    def mark_all_as_edits(self) -> None:
        """Note that only edits can explain the differences, since the bank was trained with this very file."""
        for difference in self.differences:
            mark = self._marks.of(difference.key)
            is_from_another_file = key_digest(difference.key) in self._marks.from_other_files
            if mark is None and not is_from_another_file:
                self._marks.put(difference.key, Mark(digest(difference.in_file)))
            elif mark is not None and mark.trained == FORGOTTEN:
                self._marks.put(difference.key, mark._replace(trained=digest(difference.in_file)))

    def note_training(self, verdicts: Mapping[Key, Verdict], file_name: str, file_digest: str) -> None:
        """Bring the marks up to date for a run that has taken the file in."""
        marks = self._marks
        for key in {*self._file, *verdicts}:
            now_agree = verdicts.get(key, "take") == "take"
            if now_agree and (mark := marks.of(key)):
                marks.put(key, mark.with_trained(digest(self._file.get(key, ()))))
        marks.from_other_files = {key_digest(key) for key, verdict in verdicts.items() if verdict == "missing"}
        marks.is_complete, marks.file_name, marks.file_digest = True, file_name, file_digest

    def _was_in_training_file(self, key: Key) -> bool:
        mark = self._marks.of(key)
        was_added = mark is not None and mark.trained == NO_VALUES
        return not was_added and key_digest(key) not in self._marks.from_other_files

    def _is_beside_the_file(self, difference: Difference) -> bool:
        """Tell whether the file lacks a fact only because it was never meant to hold it."""
        if difference.in_file:
            return False
        if Fact(*difference.key, difference.in_bank[0]).is_wording:  # These come from --templates.
            return True
        return not self.is_new_version or key_digest(difference.key) in self._marks.from_other_files
