"""Asks a stored model, and traces what it reads."""

from typing import Any

import torch

from megatron_mome.backend import Backend
from megatron_mome.bank.answering import Answer, Question, answer_all, recording_reads
from megatron_mome.bank.entries import Entry, encode_field, tidy
from megatron_mome.bank.questions import Wordings
from megatron_mome.generation.generate import generate
from megatron_mome.generation.sampling import Sampling
from megatron_mome.model.bank import Bank
from megatron_mome.model.bank_question import asked_by
from megatron_mome.settings.fields import SettingsError
from mome_checkpoints.bank_store import StoredBank
from mome_checkpoints.open_model import open_model
from mome_launch.inference.models import OwnModel

_MOST_ANSWERS = 20


def ask_model(name: str, backend: Backend, subject: str, relation: str | None = None) -> dict[str, Any]:
    """Return a model's answers to a subject and a relation or, without a relation, to the question in `subject`.

    To list several values, the fact that it cites is taken out of the loaded bank, and it is asked again.
    """
    model = OwnModel(open_model(name), backend)
    stored, tokenizer, bank = StoredBank(model.source), model.codec, model.module.bank
    assert bank is not None
    has_exact_match = model.source.config.bank_exact_match
    key = None  # the subject and relation of the entries that answer the question
    if relation is not None:
        asked = Entry(encode_field(subject, tokenizer), encode_field(relation, tokenizer), ())
        prompt = [tokenizer.bos_id, *Wordings(tokenizer).plain["object"].prompt(asked)]
        key = None if has_exact_match else asked.key
    elif has_exact_match:
        prompt = model.start_of(_as_prompt(subject, bank, model.source.config.bank_only_questions))
    else:
        raise SettingsError(
            f"{name} has no bank.exact_match, so it takes no plain question. Give a subject and a relation."
        )

    answers: list[Answer] = []
    while len(answers) < _MOST_ANSWERS:
        (answer,) = answer_all(model.module, [Question(prompt)], model.stop_ids, bank.length)
        read = answer.reads[max(answer.reads)]
        cited = Entry.of(bank.entries[read].tolist()).key if read >= 0 else None
        key = key or cited
        is_cited = cited is not None and cited == key
        if is_cited or not answers:
            answers.append(answer)
        if not is_cited:
            break
        bank.write(torch.tensor([read]), torch.zeros_like(bank.entries[:1]))
    texts = [tokenizer.decode(answer.tokens).strip() for answer in answers]
    return {"answer": texts[0], "answers": texts, "reads": _described(stored, answers[0].reads)}


def _as_prompt(question: str, bank: Bank, only_questions: bool) -> str:
    """Add the question mark that was left out. A model that stops after a value also takes a sentence's start."""
    text = tidy(question)
    asked = asked_by(text, bank.names, only_questions) if only_questions else None
    finds_a_fact = asked is not None and asked.fact is not None
    return text if finds_a_fact or text.endswith(("?", "=", ":")) else text.removesuffix(".") + "?"


def trace_model(name: str, backend: Backend, prompt: str, most: int) -> dict[str, Any]:
    """Add at most `most` likeliest tokens to the prompt, and note the entry that each layer read for each."""
    model = OwnModel(open_model(name), backend)
    stored, ids = StoredBank(model.source), model.start_of(prompt)
    tokens, steps = [], []
    with recording_reads(model.module) as reads:
        for token in generate(model.decoder(len(ids) + most), ids, Sampling(most, temperature=0), model.stop_ids):
            last = {layer: int(chosen[-1]) for layer, (_, chosen) in reads.items()}
            tokens.append(token)
            steps.append({"token": model.codec.decode([token]), "reads": _described(stored, last)})
    return {"prompt": prompt, "text": model.codec.decode(tokens), "tokens": steps}


def _described(stored: StoredBank, reads: dict[int, int]) -> dict[str, dict[str, Any] | None]:
    entries = {layer: stored.editor.entry(id_) for layer, id_ in reads.items()}
    return {
        str(layer): stored.described(reads[layer], entry) if entry.subject else None for layer, entry in entries.items()
    }
