"""The wordings in which a fact can be asked for, and how the end of a line is matched against one.

A wording accounts for every word of a question. So "former manager" does not find the manager, nor "Atlas Pro" Atlas.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .bank_spelling import Words, folded_words

SUBJECT, RELATION, VALUE = "[X]", "[R]", "[Y]"
ANY_RELATION = "*"
BLANK = "_"
_MOST_WORDS_IN_A_NAME = 64

# A part of a wording is SUBJECT, RELATION, or a choice among runs of folded words, of which one may be empty.
Part = str | tuple[list[str], ...]


class Wording(NamedTuple):
    parts: tuple[Part, ...]
    is_question: bool  # otherwise it begins a sentence, which the value continues
    relation: str = ""  # that it asks for, if it has no RELATION
    inflections: tuple[str, ...] = ("",)  # endings that the relation has in the bank, and lacks in this wording

    @property
    def last_words(self) -> set[str]:
        ending = self.parts[-1]
        assert not isinstance(ending, str)
        return {words[-1] for words in ending}

    def inflected(self, relation: str) -> list[str]:
        """Return what the bank may call a relation: "first ship" can be "first shipped", and "work for" "works for"."""
        verb, _, rest = relation.partition(" ")
        on_last_word = [relation + ending for ending in self.inflections]
        return on_last_word + [f"{verb}{ending} {rest}" for ending in self.inflections if ending and rest]


class Match(NamedTuple):
    start: int  # the first word that the wording covers
    names: dict[str, slice]  # the words that stand for SUBJECT and RELATION


def _built_in(text: str, inflections: tuple[str, ...] = ("",)) -> Wording:
    """Read a wording in which `(a/b c/)` stands for "a", "b c" or nothing."""
    parts = tuple(
        name or tuple(folded_words(choice) for choice in choices.split("/"))
        for name, choices in re.findall(r"(\[[XR]\])|\(([^)]*)\)", text)
    )
    return Wording(parts, is_question=text.endswith(("(?)", "(=)")), inflections=inflections)


_IS = "(is/are/was/were/'s)"
_OPENINGS = (
    f"(what/who/where/when/which/how much/how many) {_IS}",
    "(please/can you/could you/) (tell me/give me/show me/do you know/)",
)
_NOUN_PHRASES = ("(the/) [R] (of/for/in) (the/) [X]", "(the/) [X] ('s/'/) [R]")
PLAIN = _built_in("[X] (|) [R] (=)")
BUILT_IN = (
    PLAIN,
    *(_built_in(f"{opening} {phrase} (?)") for opening in _OPENINGS for phrase in _NOUN_PHRASES),
    _built_in("(what/which) [R] (does/do/did) (the/) [X] (have/has/use/work in/work at) (?)"),
    _built_in(f"(what/which) [R] {_IS} (the/) [X] (in/on/at/) (?)"),
    _built_in(f"(in/on/at) (what/which) [R] {_IS} (the/) [X] (?)"),
    _built_in("(what/who/where/when/how much) (does/do/did) (the/) [X] [R] (?)", inflections=("", "s", "d", "ed")),
    _built_in("(when) (does/do/did) (the/) [X] [R] (?)", inflections=(" date",)),
    _built_in("(the) [R] (of) (the/) [X] (is/are/was)"),
    _built_in("[X] ('s/') [R] (is/are/was)"),
)


def wordings_of(relation: str, pattern: str) -> Iterator[Wording]:
    """Yield the ways to ask that a pattern such as "[X] was born in [Y]." gives."""
    fixed = "" if relation == ANY_RELATION else relation
    before, value, after = pattern.partition(VALUE)
    texts = [(pattern.replace(VALUE, BLANK) + " =", True)]
    if before.rstrip().endswith("?"):
        texts.append((before, True))
    elif value and before.endswith(" ") and not after.strip(" .!"):
        # Where more follows, as in "[X] is a [Y] citizen", the start alone does not say what is asked.
        texts.append((before, False))
    for text, is_question in texts:
        pieces = [piece for piece in re.split(r"(\[[XR]\])", text) if piece.strip()]
        parts = tuple(piece if piece in (SUBJECT, RELATION) else (folded_words(piece),) for piece in pieces)
        if SUBJECT in parts and (fixed or RELATION in parts) and not isinstance(parts[-1], str):
            yield Wording(parts, is_question, fixed)


def matches(wording: Wording, words: Words, accepts: Callable[[str, str], bool]) -> Iterator[Match]:
    """Yield each way in which the words end in the wording. `accepts` tells whether a key may stand for a part."""

    def before(count: int, end: int, names: dict[str, slice]) -> Iterator[Match]:
        """Match the first `count` parts against the words before `end`."""
        if count == 0:
            yield Match(end, names)
            return
        part = wording.parts[count - 1]
        if not isinstance(part, str):
            for choice in part:
                start = end - len(choice)
                if start >= 0 and words.folded[start:end] == choice:
                    yield from before(count - 1, start, names)
            return
        for start in range(max(0, end - _MOST_WORDS_IN_A_NAME), end):
            span = slice(start, end)
            key = words.key(span)
            if accepts(part, key) and key == words.key(names.get(part, span)):
                yield from before(count - 1, start, names | {part: span})

    for match in before(len(wording.parts), len(words.folded), {}):
        if _stands_alone(match, wording, words):
            yield match


_QUESTION_LABELS = ("", "q :", "question :")
_CLAUSE_MARKS = {*'.,;:!?"(\u201c'}
_CLAUSE_OPENERS = {"that", "and", "but", "because", "so", "while", "although", "know", "knows", "say", "says", "said"}
# In running text these stand for something else, even if the bank has a film of that name.
_PRONOUNS = {"i", "you", "he", "she", "it", "we", "they", "this", "that", "there", "who", "which", "what", "one"}


def may_end_longer_name(match: Match, words: Words) -> bool:
    """Tell whether a match opens with a subject that may be the end of another, as in "St. Ives" or "Tom and Ida"."""
    if match.start == 0 or match.start != match.names[SUBJECT].start:
        return False
    earlier = words.folded[: match.start]
    return " ".join(earlier) not in _QUESTION_LABELS and (earlier[-1] in _CLAUSE_MARKS or earlier[-1] == "and")


def _stands_alone(match: Match, wording: Wording, words: Words) -> bool:
    """Tell whether a match is a whole question or clause. That in "The mayor of York was born in" is not."""
    earlier = words.folded[: match.start]
    if wording.is_question:
        opens_with_name = any(span.start == match.start for span in match.names.values())
        return " ".join(earlier) in _QUESTION_LABELS or (earlier[-1] in _CLAUSE_MARKS and not opens_with_name)
    if words.key(match.names[SUBJECT]) in _PRONOUNS:
        return False
    if earlier[-1:] == ["the"]:
        earlier.pop()
    return not earlier or earlier[-1] in _CLAUSE_MARKS or earlier[-1] in _CLAUSE_OPENERS
