"""What a text asks of the bank. It is decided by rule, with no weights, so it holds for any table and any training."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from .bank_names import Names
from .bank_spelling import Words
from .bank_wording import BLANK, PLAIN, RELATION, SUBJECT, Match, Wording, matches, may_end_longer_name

# What may stand between a question and its answer.
_AFTER_QUESTION = re.compile(r"\?\s*(=|a:|answer:)?\s*\Z", re.IGNORECASE)
# In the plain form, a question mark belongs to the relation, as in "Mira | in stock? =".
_PLAIN_FORM = re.compile(r"[^|]*\|[^|]*=\s*")
# The paper's other tasks, which the learned reader answers: "X | ? | Y =" and "X | R | Y ?".
_OTHER_TASK = re.compile(r".*\| \? \|.*=|.*\|.*\|.*\?")


class Asked(NamedTuple):
    fact: int | None  # None: the answer is `unknown`
    is_question: bool  # otherwise the value continues a sentence
    is_unlisted: bool = False  # whether the wording is not known, so that the learned reader must choose the fact


class _Found(NamedTuple):
    """A fact that a line may ask for. The longest match, and then the longest subject, sorts first."""

    start: int
    minus_subject_length: int
    fact: int
    is_question: bool


def asked_by(text: str, names: Names, only_questions: bool) -> Asked | None:
    """Return what the end of a text asks for, or None if the model is to go on as it likes.

    A model that was trained on `only_questions` knows nothing but its bank, so it answers `unknown` to all else that
    is asked. Any other does so only where a text begins with a question that is clearly meant for the bank.
    """
    if not _PLAIN_FORM.fullmatch(text.rpartition("\n")[2]):
        text = _AFTER_QUESTION.sub("?", text)
    earlier, _, line = text.rpartition("\n")
    words = Words(line)
    if not words.folded:
        return None
    wordings = names.wordings.get(words.folded[-1], [])
    if found := [each for wording in wordings for each in _facts(wording, words, names, only_questions)]:
        best = min(found)
        return Asked(best.fact, best.is_question or only_questions)

    def fits(wording: Wording, any_relation: bool) -> bool:
        def accepts(part: str, key: str) -> bool:
            return part == SUBJECT or any_relation or names.has_relation(key)

        return any(matches(wording, words, accepts))

    unknown = Asked(None, is_question=True)
    if _OTHER_TASK.fullmatch(words.key(slice(None))):
        return None
    if not only_questions:
        is_ours = (fits(wording, any_relation=wording is PLAIN) for wording in wordings if wording.is_question)
        return unknown if not earlier.strip() and any(is_ours) else None
    if words.folded[-1] == "=" and BLANK in words.folded and not any(fits(wording, True) for wording in wordings):
        return unknown._replace(is_unlisted=True)
    if words.folded[-1] in ("=", "?") or any(fits(wording, False) for wording in wordings):
        return unknown
    return None


def _facts(wording: Wording, words: Words, names: Names, only_questions: bool) -> Iterator[_Found]:
    """Yield the facts that the words ask for in this wording."""

    def is_known(part: str, key: str) -> bool:
        if part == SUBJECT:
            return names.has_subject(key)
        return any(map(names.has_relation, wording.inflected(key)))

    known = list(matches(wording, words, is_known))
    for match in known:
        if any(_has_longer_subject(other, match) for other in known):
            continue
        # In running text a clause may begin there. In a prompt for the bank it is more likely a part of the name.
        if only_questions and may_end_longer_name(match, words):
            continue
        subject = words.spelled(match.names[SUBJECT])
        relation = wording.relation or words.spelled(match.names[RELATION])
        found = (names.find(subject, form) for form in wording.inflected(relation))
        fact = next((fact for fact in found if fact is not None), None)
        if fact is not None:
            yield _Found(match.start, -len(subject), fact, wording.is_question)


def _has_longer_subject(match: Match, other: Match) -> bool:
    """Tell whether a match differs from the other as "The Times" does from "Times", or "St. Ives" from "Ives"."""
    subject, shorter = match.names[SUBJECT], other.names[SUBJECT]
    has_same_relation = match.names.get(RELATION) == other.names.get(RELATION)
    return has_same_relation and subject.stop == shorter.stop and subject.start < shorter.start
