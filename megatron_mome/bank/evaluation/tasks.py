"""The ExplicitLM paper's tasks, on facts that are in the bank and were never asked about in training."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any

from megatron_mome.bank.answering import Answer, Question, answer_all, draft_losses
from megatron_mome.bank.entries import Entry, Ids
from megatron_mome.bank.evaluation.retriever import Retriever
from megatron_mome.bank.fact_set import FactSet
from megatron_mome.bank.questions import Wording, Wordings
from megatron_mome.model.bank_choice import FORCE
from megatron_mome.model.transformer import Transformer

DISTRACTORS = 5


def share(flags: Iterable[bool]) -> float | None:
    flags = list(flags)
    return sum(flags) / len(flags) if flags else None


class Examiner:
    """Asks a model about facts. Any of the values of a subject and relation is a right answer."""

    def __init__(self, model: Transformer, facts: FactSet, items: int) -> None:
        self.model, self.facts, self.items = model, facts, items
        self.wordings, self.draw = Wordings(facts.tokenizer, facts.patterns), random.Random(0)
        self.statements = facts.statements
        self.true = set(self.statements)
        self.values: dict[Ids, list[Ids]] = defaultdict(list)
        for entry in self.statements:
            self.values[entry.relation].append(entry.value)
        self._retriever = cache(partial(Retriever, self.statements))

    def sample(self, held_out: bool) -> list[Entry]:
        """The same for any bank that holds this many, since `FactSet.at_most` keeps the first."""
        return self.facts.test_items(held_out)[: self.items]

    def wording(self, entry: Entry, held_out: bool = False, draw: random.Random | None = None) -> Wording | None:
        """Draw a wording of the entry's relation. If it has none, the plain form counts as a trained one."""
        if given := self.wordings.given(entry.relation, held_out):
            return (draw or self.draw).choice(given)
        return None if held_out else self.wordings.plain["object"]

    def question(self, entry: Entry, wording: Wording, draft: Ids, oracle: Entry | None = None) -> Question:
        prompt = wording.prompt(entry)
        if self.model.config.bank == "prompt":
            # By the fields that the question gives.
            fields = (
                (0, 2) if wording == self.wordings.plain["relation"] else (0, 1, 2) if 2 in wording.parts else (0, 1)
            )
            prompt = self.wordings.retrieved(oracle or self._retriever(fields).best(prompt)) + prompt
        action = FORCE if oracle and self.model.config.bank in ("content", "slot") else 0
        return Question([*self.wordings.end, *prompt], draft, action, oracle if action else None)

    def ask(self, questions: Sequence[Question]) -> list[Answer]:
        return answer_all(self.model, questions, self.wordings.end, self.facts.length)

    def values_of(self, entries: Sequence[Entry], wordings: Sequence[Wording], oracle: bool = False) -> list[Answer]:
        pairs = zip(entries, wordings, strict=True)
        return self.ask([self.question(each, wording, each.value, each if oracle else None) for each, wording in pairs])

    def are_true(self, entries: Sequence[Entry], answers: Sequence[Answer]) -> list[bool]:
        return [
            entry._replace(value=answer.tokens) in self.true for entry, answer in zip(entries, answers, strict=True)
        ]

    def in_wordings(self) -> dict[str, float | None]:
        """Return the shares of held-out facts that are answered in a trained wording, and in a held-out one."""
        scores = {}
        for name, held_out in (("exact", False), ("new_wording", True)):
            # Its own draws give every model, and every ablation, the same questions.
            draw = random.Random(0)
            worded = [(each, wording) for each in self.sample(True) if (wording := self.wording(each, held_out, draw))]
            entries = [entry for entry, _ in worded]
            scores[name] = share(self.are_true(entries, self.values_of(entries, [wording for _, wording in worded])))
        return scores

    def false_values(self, entry: Entry, count: int) -> list[Ids]:
        """Of the same relation, as far as it has that many."""
        found: dict[Ids, None] = {}
        for attempt in range(100 * count):
            pool = self.values[entry.relation if attempt < 50 * count else self.draw.choice(self.statements).relation]
            if entry._replace(value=(value := self.draw.choice(pool))) not in self.true:
                found[value] = None
            if len(found) == count:
                break
        return list(found)


def paper_tasks(examiner: Examiner) -> dict[str, Any]:
    entries = examiner.sample(held_out=True)
    wordings = [examiner.wording(entry) for entry in entries]
    asked = [(entry, wording) for entry, wording in zip(entries, wordings, strict=True) if wording]
    wordings_used = [wording for _, wording in asked]
    candidates = [[entry.value, *examiner.false_values(entry, DISTRACTORS)] for entry in entries]
    claims = [
        entry._replace(value=values[index % min(2, len(values))])
        for index, (entry, values) in enumerate(zip(entries, candidates, strict=True))
    ]
    answers = examiner.values_of(entries, wordings_used)
    right = examiner.are_true(entries, answers)
    scores: dict[str, Any] = {"items": len(entries), **examiner.in_wordings()}
    scores |= _three_tasks(examiner, asked, candidates, claims, oracle=False)
    if examiner.model.config.bank:
        exact = share(examiner.are_true(entries, examiner.values_of(entries, wordings_used, oracle=True)))
        scores["oracle"] = {"exact": exact} | _three_tasks(examiner, asked, candidates, claims, oracle=True)
    if examiner.model.config.bank in ("content", "slot"):
        scores["hit_rate"] = _hit_rates(examiner.model, entries, answers, right)
    return scores


def _three_tasks(
    examiner: Examiner,
    asked: list[tuple[Entry, Wording]],
    candidates: list[list[Ids]],
    claims: list[Entry],
    oracle: bool,
) -> dict[str, float | None]:
    wordings, entries = examiner.wordings, [entry for entry, _ in asked]
    given = [entry if oracle else None for entry in entries]
    choices = [
        examiner.question(entry, wording, (*value, *wording.ending), known)
        for (entry, wording), values, known in zip(asked, candidates, given, strict=True)
        for value in values
    ]
    losses = iter(draft_losses(examiner.model, choices))
    by_item = [[next(losses) for _ in values] for values in candidates]
    relations = examiner.ask(
        [
            examiner.question(entry, wordings.plain["relation"], entry.relation, known)
            for entry, known in zip(entries, given, strict=True)
        ]
    )
    verdicts = [
        [examiner.question(claim, wordings.plain["verification"], word, known) for word in (wordings.no, wordings.yes)]
        for claim, known in zip(claims, given, strict=True)
    ]
    no_yes = draft_losses(examiner.model, [question for pair in verdicts for question in pair])
    return {
        "object": share(first < min(others, default=math.inf) for first, *others in by_item),
        "relation": share(
            entry._replace(relation=answer.tokens) in examiner.true
            for entry, answer in zip(entries, relations, strict=True)
        ),
        "verification": share(
            (yes < no) == (claim in examiner.true)
            for no, yes, claim in zip(no_yes[::2], no_yes[1::2], claims, strict=True)
        ),
    }


def _hit_rates(model: Transformer, entries: list[Entry], answers: list[Answer], right: list[bool]) -> dict[str, Any]:
    """How often a layer read an entry of the asked subject and relation."""
    assert model.bank is not None
    rows = model.bank.entries
    hits = [
        {str(layer): id_ >= 0 and Entry.of(rows[id_].tolist()).key == entry.key for layer, id_ in answer.reads.items()}
        for entry, answer in zip(entries, answers, strict=True)
    ]
    hits = [hit | {"any": any(hit.values())} for hit in hits]
    groups = {"all": (True, False), "right": (True,), "wrong": (False,)}
    return {
        layer: {
            name: share(hit[layer] for hit, flag in zip(hits, right, strict=True) if flag in flags)
            for name, flags in groups.items()
        }
        for layer in (hits[0] if hits else ())
    }
