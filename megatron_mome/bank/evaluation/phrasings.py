"""Facts asked for as people type them, near misses that have no fact, and what each part of the bank adds."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from megatron_mome.bank.entries import Entry, Fact, encode_field
from megatron_mome.bank.evaluation.tasks import Examiner, share
from megatron_mome.bank.questions import Wording
from megatron_mome.model.bank_spelling import name_key, without_accents
from megatron_mome.model.transformer import Transformer

_QUESTION = "What is the [R] of [X]?"
# Training shows none of these changes.
_NEAR_MISSES: dict[str, Callable[[Fact], Fact]] = {
    "longer_name": lambda fact: fact._replace(subject=f"{fact.subject} Junior"),
    "shorter_name": lambda fact: fact._replace(subject=fact.subject.rpartition(" ")[0]),
    "similar_relation": lambda fact: fact._replace(relation=f"former {fact.relation}"),
    "reverse_relation": lambda fact: fact._replace(relation=f"{fact.relation} of"),
}


class Phrasings:
    """The questions, which are on held-out facts. They are in the plain form `X | R =`, unless they are `question`s."""

    def __init__(self, examiner: Examiner) -> None:
        self._examiner, tokenizer = examiner, examiner.facts.tokenizer
        everything = [entry.text(tokenizer) for entry in examiner.facts.statements]
        # The baseline: of several values it has the first, as the bank does.
        self._dictionary = {(fact.subject, fact.relation): fact.value for fact in reversed(everything)}
        present = {(name_key(subject), name_key(relation)) for subject, relation in self._dictionary}
        namesakes = Counter(name_key(subject) for subject in {fact.subject for fact in everything})

        self._facts = [entry.text(tokenizer) for entry in examiner.sample(held_out=True)]
        self._retyped = [
            fact._replace(subject=without_accents(fact.subject).lower())
            for fact in self._facts
            if namesakes[name_key(fact.subject)] == 1
        ]
        self._near_misses = {
            kind: [
                miss
                for miss in map(change, self._facts)
                if miss.subject and (name_key(miss.subject), name_key(miss.relation)) not in present
            ]
            for kind, change in _NEAR_MISSES.items()
        }

    def of_model(self) -> dict[str, Any]:
        """Return the shares of answers that are the value and, for near misses, `unknown`."""
        wordings = self._examiner.wordings
        plain, question = wordings.plain["object"], wordings.parse(_QUESTION, wordings.end)
        return {
            "plain": self._answered(self._facts, plain),
            "lower_case": self._answered(self._retyped, plain),
            "question": self._answered(self._facts, question),
            "near_miss": {
                kind: self._answered(misses, plain, is_absent=True) for kind, misses in self._near_misses.items()
            },
        }

    def of_dictionary(self) -> dict[str, Any]:
        """Return the same for a Python dict, which is handed the subject and the relation."""

        def found(facts: Sequence[Fact]) -> float | None:
            return share(self._dictionary.get((fact.subject, fact.relation)) == fact.value for fact in facts)

        near_miss = {
            kind: share((miss.subject, miss.relation) not in self._dictionary for miss in misses)
            for kind, misses in self._near_misses.items()
        }
        return {"plain": found(self._facts), "lower_case": found(self._retyped), "near_miss": near_miss}

    def _answered(self, facts: Sequence[Fact], wording: Wording, is_absent: bool = False) -> float | None:
        examiner = self._examiner
        entries = [Entry(*(encode_field(text, examiner.facts.tokenizer) for text in fact)) for fact in facts]
        if is_absent:
            entries = [entry._replace(value=examiner.wordings.unknown) for entry in entries]
        answers = examiner.values_of(entries, [wording] * len(entries))
        return share(answer.tokens == entry.value for entry, answer in zip(entries, answers, strict=True))


def phrasing_scores(examiner: Examiner) -> dict[str, Any]:
    """Score the model and a dictionary and, for a bank with the exact match, each of its two halves alone."""
    phrasings, model = Phrasings(examiner), examiner.model
    scores = {"asked": phrasings.of_model(), "dictionary": phrasings.of_dictionary()}
    if model.config.bank_exact_match:
        for name, ablation in (("no_retriever", _without_retriever), ("no_exact_match", _without_exact_match)):
            with ablation(model):
                scores[name] = examiner.in_wordings() | phrasings.of_model()
    return scores


@contextmanager
def _without_retriever(model: Transformer) -> Iterator[None]:
    """Zero the weights with which each read chooses an entry."""
    weights = [weight for read in model.reads() if read.by_content for weight in read.by_content.parameters()]
    trained = [weight.detach().clone() for weight in weights]
    for weight in weights:
        torch.nn.init.zeros_(weight)
    try:
        yield
    finally:
        for weight, values in zip(weights, trained, strict=True):
            weight.detach().copy_(values)


@contextmanager
def _without_exact_match(model: Transformer) -> Iterator[None]:
    assert model.bank is not None
    spellings, model.bank.spellings = model.bank.spellings, None
    try:
        yield
    finally:
        model.bank.spellings = spellings
