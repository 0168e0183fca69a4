"""Scores a stored model, as one rank of `mome eval` sees it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from megatron_mome.backend import Backend
from megatron_mome.bank.entries import Entry
from megatron_mome.bank.evaluation.edits import clear_held_out_wordings, crowd_with_namesakes, edit_scores
from megatron_mome.bank.evaluation.phrasings import phrasing_scores
from megatron_mome.bank.evaluation.sentences import sentence_scores
from megatron_mome.bank.evaluation.tasks import Examiner, paper_tasks
from megatron_mome.bank.fact_set import FactSet
from megatron_mome.errors import DivergedError
from megatron_mome.evaluation.bpb import BitsPerByte, of_mixture
from megatron_mome.evaluation.core import Progress, score_core
from megatron_mome.evaluation.core_tasks import Task
from megatron_mome.evaluation.scorers import Scorer
from megatron_mome.evaluation.text import StoredRows, TextRows, score_text
from megatron_mome.model.table_options import TablePlace
from megatron_mome.parallel.world import World, join_world
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.store.run_folder import find_checkpoint
from mome_data.dataset import Dataset
from mome_data.errors import DataError
from mome_data.manifest import MANIFEST_NAME
from mome_data.tokenizer import Tokenizer
from mome_launch.inference.models import AnyModel, OwnModel, load_any
from mome_launch.inference.texts import read_texts
from mome_launch.reports.stages import show_stages
from mome_launch.run.preflight import job_size

_LONGEST_DEFAULT_SEQUENCE = 2048


class TextChoice(NamedTuple):
    """Files of text and prepared data sets, and how much of each to read."""

    sources: Sequence[str]
    text_field: str
    seq_len: int | None
    most_tokens: int


class FactChoice(NamedTuple):
    """Built facts, and the questions to ask about them."""

    folder: Path
    items: int
    sentences: bool = False
    search: str | None = None
    crowd: bool = False


def score_model(
    name: str,
    backend: Backend,
    text: TextChoice | None,
    tasks: Sequence[Task],
    facts: FactChoice | None = None,
    table_place: TablePlace = "device",
) -> dict[str, Any] | None:
    """Score a model, of which each rank holds a copy. Every rank must call it, and all but rank 0 get None."""
    world = join_world(backend.device, timedelta(hours=1)) if job_size() > 1 else World()
    model = _load_on_every_rank(name, backend, world, table_place)
    scorer = model.scorer(world)
    result: dict[str, Any] = {"model": name, "bpb": None, "core": None, "tasks": {}}
    with show_stages() if world.rank == 0 else nullcontext(lambda *_: None) as progress:
        if text:
            result |= _score_texts(text, model, scorer, progress)
        if tasks:
            score = score_core(tasks, scorer, model.codec, progress)
            result |= score._asdict() | {"tasks": score.accuracies}
    world.leave()
    if facts and world.rank == 0:
        result["facts"] = _score_facts(model, facts)
    return result if world.rank == 0 else None


def _score_texts(text: TextChoice, model: AnyModel, scorer: Scorer, progress: Progress) -> dict[str, Any]:
    """Score each prepared data set by itself and the files of text together, and then all of them as one text."""
    prepared = [source for source in dict.fromkeys(text.sources) if _prepared_folder(source)]
    parts = {source: [source] for source in prepared}
    if files := [source for source in text.sources if source not in prepared]:
        parts[", ".join(files)] = files

    scores, lengths = {}, []
    for name, sources in parts.items():
        sequences, seq_len = text_rows(text._replace(sources=sources), model, progress)
        if scorer.longest and seq_len > scorer.longest:
            raise DataError(f"The model reads at most {scorer.longest:,} tokens; lower --seq-len.")
        score = scores[name] = score_text(sequences, seq_len, scorer, model.codec.bos_id)
        lengths.append(seq_len)
        if not score.tokens:
            raise DataError(f"{name} holds no text.")
        if not math.isfinite(score.bpb):
            raise DivergedError("The model's loss is not finite, so its run diverged. Use an earlier checkpoint.")

    def described(score: BitsPerByte, seq_len: int) -> dict[str, Any]:
        return {"bpb": score.bpb, "tokens": score.tokens, "bytes": score.text_bytes, "seq_len": seq_len}

    together = of_mixture(list(scores.values()), [score.tokens for score in scores.values()])
    by_set = dict(zip(scores, map(described, scores.values(), lengths), strict=True))
    return described(together, max(lengths)) | {"sets": by_set}


def _prepared_folder(source: str) -> Path | None:
    """Return the data set that a source names, whole or by one of its splits."""
    path = Path(source).expanduser()
    folder = path.parent if path.name in ("train", "val") and not (path / MANIFEST_NAME).exists() else path
    return folder if (folder / MANIFEST_NAME).exists() else None


def _load_on_every_rank(name: str, backend: Backend, world: World, table_place: TablePlace) -> AnyModel:
    """Load the checkpoint that rank 0 chooses, since a live run may save a newer one between two ranks' looks."""
    chosen = None
    if world.rank == 0:
        with suppress(CheckpointError):  # `load_any` reads other kinds of model, or says what is wrong.
            chosen = find_checkpoint(Path(name).expanduser())
    return load_any(world.gather(str(chosen.folder) if chosen else name)[0], backend, table_place)


def text_rows(text: TextChoice, model: AnyModel, progress: Progress) -> tuple[TextRows | StoredRows, int]:
    """Return the chosen text as sequences of the model's tokens, and their length."""
    path, folder = Path(text.sources[0]).expanduser(), _prepared_folder(text.sources[0])
    if len(text.sources) > 1 or folder is None:
        seq_len = text.seq_len or min(model.context, _LONGEST_DEFAULT_SEQUENCE)
        documents = read_texts(text.sources, text.text_field, lambda share: progress("Scoring text", share))
        return TextRows(documents, model.codec, seq_len, text.most_tokens), seq_len

    dataset = Dataset(folder)
    tokenizer = Tokenizer.load(dataset.tokenizer_path)
    split = dataset.train if path == folder / "train" else dataset.val
    if not tokenizer.agrees_with(model.codec):
        raise DataError(f"{folder} holds the tokens of another tokenizer than the model's; give the text itself.")
    if split is None or text.seq_len not in (None, dataset.seq_len):
        raise DataError(f"{folder} has no validation text of that length; give {folder / 'train'}, or the text itself.")
    count = len(split)
    if text.most_tokens:
        count = min(count, math.ceil(text.most_tokens / dataset.seq_len))

    def sequences() -> Iterator[np.ndarray]:
        for index in range(count):
            progress("Scoring text", index / count)
            yield split.rows(np.array([index]))[0]

    return StoredRows(sequences(), tokenizer.byte_lengths()), dataset.seq_len


def _score_facts(model: AnyModel, choice: FactChoice) -> dict[str, Any]:
    """Ask about held-out facts. A model with a bank of its own is asked only about those that its bank holds."""
    facts = FactSet.load(choice.folder)
    if not isinstance(model, OwnModel) or not facts.tokenizer.agrees_with(model.codec):
        raise DataError(f"{choice.folder} was built with another tokenizer than the model's.")
    bank, mode = model.module.bank, model.module.config.bank
    editable_bank = None if mode == "prompt" else bank
    if editable_bank is not None:
        if editable_bank.length != facts.length:
            raise DataError(f"{choice.folder} has entries of another length than the model's bank.")
        editable_bank.search = choice.search or editable_bank.search
        editable_bank.forget_index()
        clear_held_out_wordings(editable_bank, facts)
        facts = facts.among(set(map(Entry.of, editable_bank.facts().tolist())))
    if not facts.split(held_out=True):
        raise DataError(f"No held-out fact of {choice.folder} is in the model's bank. Build it with --held-out 0.1.")

    examiner = Examiner(model.module, facts, choice.items)
    if editable_bank is not None and choice.crowd:
        crowd_with_namesakes(editable_bank, torch.from_numpy(facts.among(examiner.true).rows))
    if choice.sentences:
        if mode != "content":
            raise DataError("--sentences tests edits, so it needs a model with bank.mode=content.")
        return sentence_scores(examiner)
    scores = {"entries": 0 if bank is None else bank.count_taken()} | paper_tasks(examiner) | phrasing_scores(examiner)
    return scores if editable_bank is None else scores | edit_scores(examiner)
