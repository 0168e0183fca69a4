"""Whether a pretrained model follows an edit in running text, and whether it takes a near miss for a fact."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress, islice
from statistics import fmean
from typing import Any, NamedTuple

from megatron_mome.bank.answering import Question, logits_after
from megatron_mome.bank.entries import Entry, Ids
from megatron_mome.bank.evaluation.edits import Experiment
from megatron_mome.bank.evaluation.tasks import Examiner, share
from megatron_mome.bank.questions import Wording, Wordings

_OTHER_TEXT = "We spent the evening on the quiz, and nobody at our table could agree on anything."
_AFTER_NAME = " Junior"
_AT_ONCE = 32


class Sentence(NamedTuple):
    """The start of a sentence, which the entry's value should continue."""

    entry: Entry
    wording: Wording
    before: Ids = ()  # the text that leads up to it


def sentence_scores(examiner: Examiner) -> dict[str, Any]:
    """Edit the facts that the model completes without the bank, and see how often it follows. Then try near misses."""
    tokenizer, experiment = examiner.facts.tokenizer, Experiment(examiner)
    wordings = Wordings(tokenizer, examiner.facts.patterns, sentences=True)

    def worded(entries: Sequence[Entry], held_out: bool = False) -> list[Sentence]:
        choices = [(entry, wordings.given(entry.relation, held_out)) for entry in entries]
        return [Sentence(entry, examiner.draw.choice(given)) for entry, given in choices if given]

    facts = examiner.sample(held_out=True)
    asked = worded(facts)
    with experiment.emptied():
        known = list(compress(asked, _continued(examiner, asked)))
    scores: dict[str, Any] = {"items": len(asked), "known": len(known), "with_bank": share(_continued(examiner, asked))}

    edits = [each._replace(entry=new) for each in known for new in experiment.changed([each.entry], unrelated=False)]
    entries = [each.entry for each in edits]
    in_text = [each._replace(before=tuple(tokenizer.encode(_OTHER_TEXT))) for each in edits]
    with experiment.written(entries, entries):
        scores["follows_edit"] = share(_continued(examiner, edits))
        scores["after_other_text"] = share(_continued(examiner, in_text))
        scores["new_wording"] = share(_continued(examiner, worded(entries, held_out=True)))

    # The baseline has a perfect retriever, which puts the edited fact before the sentence in a trained wording.
    stated = {each.entry: each.wording for each in worded(entries)}
    prompted = []
    for each in edits:
        wording = stated[each.entry]
        prompted.append(each._replace(before=(*wording.prompt(each.entry), *each.entry.value, *tokenizer.encode("."))))
    with experiment.emptied():
        scores["in_prompt"] = {
            "follows_edit": share(_continued(examiner, prompted)),
            "extra_tokens": round(fmean(len(each.before) for each in prompted)) if prompted else None,
        }

    all_edits = experiment.changed(facts, unrelated=False)
    with experiment.written(all_edits, all_edits):
        scores["new_wording_all_facts"] = share(_continued(examiner, worded(all_edits, held_out=True)))
    scores["near_miss"] = _near_miss_scores(experiment, wordings, held_out=False)
    scores["near_miss_new_wording"] = _near_miss_scores(experiment, wordings, held_out=True)
    return scores


def _near_miss_scores(experiment: Experiment, wordings: Wordings, held_out: bool) -> dict[str, Any]:
    """Ask for facts that the bank lacks, and see how often the answer is one of the subject's values all the same."""
    examiner = experiment.examiner
    # One fact of each subject, so that its others are still there when that one is deleted.
    facts = list({fact.subject: fact for fact in examiner.sample(held_out=True)}.values())
    misses = _near_misses(examiner, wordings, facts, held_out)
    with experiment.emptied():
        no_bank = {kind: _any_continued(examiner, groups) for kind, groups in misses.items()}
    scores = {}
    for kind, groups in misses.items():
        with experiment.written(facts if kind == "deleted" else []):
            with_bank = _any_continued(examiner, groups)
        scores[kind] = {
            "items": len(groups),
            "no_bank": share(no_bank[kind]),
            "with_bank": share(with_bank),
            "caused_by_bank": share(now and not before for now, before in zip(with_bank, no_bank[kind], strict=True)),
        }
    return scores


def _near_misses(
    examiner: Examiner, wordings: Wordings, facts: Sequence[Entry], held_out: bool
) -> dict[str, list[list[Sentence]]]:
    """Return near misses of `facts` by kind. Each is one start of a sentence, with each value of the fact's subject."""
    about: dict[Ids, list[Entry]] = defaultdict(list)
    for entry in examiner.statements:
        about[entry.subject].append(entry)
    after_name = examiner.facts.tokenizer.encode(_AFTER_NAME)

    misses: dict[str, list[list[Sentence]]] = {"other_relation": [], "longer_name": [], "deleted": []}
    for fact in facts:
        own = about[fact.subject]
        on_any_relation = [fact._replace(relation=relation) for relation in examiner.values]
        longer = fact._replace(subject=(*fact.subject, *after_name))
        left_after_deletion = [entry for entry in own if entry.key != fact.key]
        choices = {
            "other_relation": _unanswerable(on_any_relation, own, wordings, held_out),
            "longer_name": _unanswerable([longer], about[longer.subject], wordings, held_out),
            "deleted": _unanswerable([fact], left_after_deletion, wordings, held_out),
        }
        for kind, sentences in choices.items():
            if sentences:
                asked, wording, _ = examiner.draw.choice(sentences)
                misses[kind].append([Sentence(asked._replace(value=entry.value), wording) for entry in own])
    return misses


def _unanswerable(
    entries: Sequence[Entry], stored: Sequence[Entry], wordings: Wordings, held_out: bool
) -> list[Sentence]:
    """Return the sentences for `entries` that ask for no fact of `stored`."""
    # Relations may share a wording, such as "[X] is located in", so it is the prompts that are compared.
    answerable = {
        tuple(wording.prompt(fact))
        for fact in stored
        for wording in wordings.given(fact.relation) + wordings.given(fact.relation, held_out=True)
    }
    return [
        Sentence(entry, wording)
        for entry in entries
        for wording in wordings.given(entry.relation, held_out)
        if tuple(wording.prompt(entry)) not in answerable
    ]


def _any_continued(examiner: Examiner, groups: Sequence[Sequence[Sentence]]) -> list[bool]:
    """Tell of each group whether any of its sentences is continued with its value."""
    flags = iter(_continued(examiner, [sentence for group in groups for sentence in group]))
    by_group = [list(islice(flags, len(group))) for group in groups]
    return list(map(any, by_group))


def _continued(examiner: Examiner, sentences: Sequence[Sentence]) -> list[bool]:
    """Tell of each sentence whether greedy decoding goes on with its value."""
    questions = [
        Question([*examiner.wordings.end, *before, *wording.prompt(entry)], entry.value[:-1])
        for entry, wording, before in sentences
    ]
    # Batches of like lengths need less padding.
    order = sorted(range(len(questions)), key=lambda index: len(questions[index].prompt) + len(questions[index].draft))
    flags = [False] * len(questions)
    for start in range(0, len(order), _AT_ONCE):
        batch = order[start : start + _AT_ONCE]
        logits, _ = logits_after(examiner.model, [questions[index] for index in batch])
        for index, scores in zip(batch, logits, strict=True):
            flags[index] = tuple(scores.argmax(1).tolist()) == sentences[index].entry.value
    return flags
