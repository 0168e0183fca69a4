"""What a text asks of the bank. It is decided by rule, with no weights, so it holds for any table and any training."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from .bank_names import Names
from .bank_spelling import Words
from .bank_wording import BLANK, PLAIN, RELATION, SUBJECT, Wording, matches

# What may stand between a question and its answer.
_AFTER_QUESTION = re.compile(r"\?\s*(=|a:|answer:)?\s*\Z", re.IGNORECASE)
# The paper's other tasks, which the learned reader answers: "X | ? | Y =" and "X | R | Y ?".
_OTHER_TASK = re.compile(r".*\| \? \|.*=|.*\|.*\|.*\?")


class Asked(NamedTuple):
    fact: int | None  # None: the answer is `unknown`
    is_question: bool  # otherwise the value continues a sentence
    is_unlisted: bool = False  # whether the wording is not known, so that the learned reader must choose the fact


def asked_by(text: str, names: Names, only_questions: bool) -> Asked | None:
    """Return what the end of a text asks for, or None if the model is to go on as it likes.

    A model that was trained on `only_questions` knows nothing but its bank, so it answers `unknown` to all else that
    is asked. Any other does so only where a text begins with a question that is clearly meant for the bank.
    """
    earlier, _, line = _AFTER_QUESTION.sub("?", text).rpartition("\n")
    words = Words(line)
    if not words.folded:
        return None
    wordings = names.wordings.get(words.folded[-1], [])
    if found := [each for wording in wordings for each in _facts(wording, words, names)]:
        *_, fact, is_question = min(found)
        return Asked(fact, is_question or only_questions)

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


def _facts(wording: Wording, words: Words, names: Names) -> Iterator[tuple[int, int, int, bool]]:
    """Yield the facts that the words ask for in this wording. The longest match, and then subject, sorts first."""

    def is_known(part: str, key: str) -> bool:
        if part == SUBJECT:
            return names.has_subject(key)
        return any(names.has_relation(key + ending) for ending in wording.inflections)

    for match in matches(wording, words, is_known):
        subject = words.spelled(match.names[SUBJECT])
        relation = wording.relation or words.spelled(match.names[RELATION])
        found = (names.find(subject, relation + ending) for ending in wording.inflections)
        fact = next((fact for fact in found if fact is not None), None)
        if fact is not None:
            yield match.start, -len(subject), fact, wording.is_question
