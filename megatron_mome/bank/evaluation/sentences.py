"""Whether a pretrained model follows an edit of its bank in running text, and whether it follows one in its prompt."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from megatron_mome.bank.answering import Question, logits_after
from megatron_mome.bank.entries import Entry, Ids
from megatron_mome.bank.evaluation.edits import Experiment
from megatron_mome.bank.evaluation.tasks import Examiner, share
from megatron_mome.bank.questions import Wording, Wordings
from megatron_mome.model.bank_choice import HIDE

_OTHER_TEXT = "We spent the evening on the quiz, and nobody at our table could agree on anything."
_AT_ONCE = 32


class Sentence(NamedTuple):
    """The start of a sentence, which the entry's value should continue."""

    entry: Entry
    wording: Wording
    before: Ids = ()  # the text that leads up to it


def sentence_scores(examiner: Examiner) -> dict[str, Any]:
    """Find facts that the model completes without the bank, edit those, and see how often it follows."""
    tokenizer, experiment = examiner.facts.tokenizer, Experiment(examiner)
    wordings = Wordings(tokenizer, examiner.facts.patterns, sentences=True)

    def worded(entries: Sequence[Entry], held_out: bool = False) -> list[Sentence]:
        choices = [(entry, wordings.given(entry.relation, held_out)) for entry in entries]
        return [Sentence(entry, examiner.draw.choice(given)) for entry, given in choices if given]

    asked = worded(examiner.sample(held_out=True))
    known = [each for each, flag in zip(asked, _continued(examiner, asked, hidden=True), strict=True) if flag]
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
    scores["in_prompt"] = {
        "follows_edit": share(_continued(examiner, prompted, hidden=True)),
        "extra_tokens": round(fmean(len(each.before) for each in prompted)) if prompted else None,
    }
    return scores


def _continued(examiner: Examiner, sentences: Sequence[Sentence], hidden: bool = False) -> list[bool]:
    """Tell of each sentence whether greedy decoding goes on with its value. `hidden` keeps the bank from giving it."""
    questions = [
        Question([*examiner.wordings.end, *before, *wording.prompt(entry)], entry.value[:-1], HIDE * hidden, entry)
        for entry, wording, before in sentences
    ]
    best = []
    for start in range(0, len(questions), _AT_ONCE):
        logits, _ = logits_after(examiner.model, questions[start : start + _AT_ONCE])
        best += [tuple(scores.argmax(1).tolist()) for scores in logits]
    return [tokens == sentence.entry.value for tokens, sentence in zip(best, sentences, strict=True)]
