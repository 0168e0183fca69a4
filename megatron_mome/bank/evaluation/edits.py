"""Whether writes to the bank take effect, and leave the rest alone. They are made in memory, and undone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from megatron_mome.bank.answering import Answer
from megatron_mome.bank.editor import BankEditor
from megatron_mome.bank.entries import WORDING, Entry, Fact
from megatron_mome.bank.evaluation.tasks import Examiner, share
from megatron_mome.bank.fact_set import FactSet
from megatron_mome.bank.questions import Wording
from megatron_mome.model.bank import Bank, is_fact


@contextmanager
def _restored(bank: Bank) -> Iterator[None]:
    """Put back every entry that the block changes."""
    before = bank.entries.clone()
    try:
        yield
    finally:
        changed = (bank.entries != before).any(1).nonzero().flatten()
        bank.write(changed, before[changed])


class Experiment:
    def __init__(self, examiner: Examiner) -> None:
        assert examiner.model.bank is not None
        self.examiner, self.editor = examiner, BankEditor(examiner.model.bank, examiner.facts.tokenizer)

    @contextmanager
    def written(self, removed: Sequence[Entry], entries: Sequence[Entry] = ()) -> Iterator[None]:
        """With every value of `removed` deleted, and `entries` added."""
        editor = self.editor
        with _restored(editor.bank):
            for fact in removed:
                if editor.about(*(fields := fact.text(editor.tokenizer)[:2])):
                    editor.delete(*fields)
            for entry in entries:
                editor.add(entry.text(editor.tokenizer))
            yield

    @contextmanager
    def emptied(self) -> Iterator[None]:
        """Take every fact out of the bank, which leaves a pretrained model as it was without one."""
        bank = self.editor.bank
        with _restored(bank):
            ids = is_fact(bank.entries).nonzero().flatten()
            bank.write(ids, torch.zeros_like(bank.entries[ids]))
            yield

    def changed(self, entries: Sequence[Entry], unrelated: bool) -> list[Entry]:
        """Each with another value of its relation, or with some subject's name."""
        examiner = self.examiner
        found = []
        for entry in entries:
            values = (
                [examiner.draw.choice(examiner.statements).subject] if unrelated else examiner.false_values(entry, 1)
            )
            found += [new for value in values if (new := entry._replace(value=value)).size <= examiner.facts.length]
        return found

    def answers(self, entries: Sequence[Entry], wordings: Sequence[Wording | None] | None = None) -> list[Answer]:
        chosen = wordings or [self.examiner.wording(entry) for entry in entries]
        return self.examiner.values_of(entries, [wording for wording in chosen if wording])

    def follows(self, entries: Sequence[Entry], new_wording: bool = False) -> float | None:
        pairs = [(entry, wording) for entry in entries if (wording := self.examiner.wording(entry, new_wording))]
        answers = self.answers([entry for entry, _ in pairs], [wording for _, wording in pairs])
        return share(answer.tokens == entry.value for (entry, _), answer in zip(pairs, answers, strict=True))


def clear_held_out_wordings(bank: Bank, facts: FactSet) -> None:
    """Take the wordings that training never showed out of a loaded bank, so that the exact match lacks them too."""
    held_out = {Fact(relation, WORDING, text) for relation, text, is_held_out in facts.patterns if is_held_out}
    editor = BankEditor(bank, facts.tokenizer)
    for relation in {fact.subject for fact in held_out}:
        for entry_id, entry in editor.about(relation, WORDING).items():
            if entry.text(facts.tokenizer) in held_out:
                bank.write(torch.tensor([entry_id]), torch.zeros_like(bank.entries[:1]))


def crowd_with_namesakes(bank: Bank, facts: Tensor, count: int | None = None) -> None:
    """Fill empty entries with `facts` in which one token of the subject, and the value's first, are other ones."""
    places, generator = (bank.entries[:-1, -3] == 0).nonzero().flatten()[:count], torch.Generator().manual_seed(0)
    rows = facts[torch.randint(len(facts), places.shape, generator=generator)]
    in_subject = (torch.rand(len(rows), generator=generator) * rows[:, -3]).long()
    columns = torch.stack([in_subject, rows[:, -3:-1].sum(1)], 1)
    others = torch.randint(bank.vocab_size - 1, columns.shape, generator=generator, dtype=rows.dtype)
    bank.write(places, rows.scatter_(1, columns, others + (others >= rows.gather(1, columns))))


def edit_scores(examiner: Examiner) -> dict[str, Any]:
    experiment, trained, unseen = Experiment(examiner), examiner.sample(held_out=False), examiner.sample(held_out=True)
    related, unrelated = (experiment.changed(trained[start::2], unrelated=bool(start)) for start in (0, 1))
    edits, edited = related + unrelated, {entry.key for entry in trained}
    inserts, deletes = unseen[::2], unseen[1::2]
    subjects = {entry.subject for entry in edits}
    others = [entry for entry in examiner.facts.split(held_out=False) if entry.key not in edited]
    siblings = [entry for entry in others if entry.subject in subjects][: examiner.items]
    bystanders = [entry for entry in others if entry.subject not in subjects][: examiner.items]
    wordings = [examiner.wording(entry) for entry in bystanders]
    with experiment.written(inserts):
        absent = share(examiner.are_true(inserts, experiment.answers(inserts)))
        before = experiment.answers(bystanders, wordings)
    with experiment.written([*edits, *inserts, *deletes], edits + inserts):
        deleted, after = experiment.answers(deletes), experiment.answers(bystanders, wordings)
        return {
            "edit": {
                "to_related": experiment.follows(related),
                "to_unrelated": experiment.follows(unrelated),
                "paraphrase": experiment.follows(edits),
                "new_wording": experiment.follows(edits, new_wording=True),
            },
            "insert": {"before": absent, "after": experiment.follows(inserts)},
            "delete": {
                "unknown": share(answer.tokens == examiner.wordings.unknown for answer in deleted),
                "old_value": share(examiner.are_true(deletes, deleted)),
            },
            "locality": {
                "unchanged": share(old.tokens == new.tokens for old, new in zip(before, after, strict=True)),
                "same_subject": share(examiner.are_true(siblings, experiment.answers(siblings))),
            },
        }
