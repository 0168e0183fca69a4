"""Scores CORE."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from megatron_mome.evaluation.core_tasks import Task
from megatron_mome.evaluation.packing import Candidate, batches, branched_row, shared_length, stack
from megatron_mome.evaluation.scorers import Codec, Scorer

_ITEMS_AT_ONCE = 512  # per rank: enough to find rows of like length

Progress = Callable[[str, float], None]


class CoreScore(NamedTuple):
    correct: dict[str, int]
    items: dict[str, int]
    core: float  # the mean over these tasks of the accuracy, scaled so that chance is 0

    @property
    def accuracies(self) -> dict[str, float]:
        return {label: self.correct[label] / count for label, count in self.items.items()}


def score_core(tasks: Sequence[Task], scorer: Scorer, codec: Codec, progress: Progress = lambda *_: None) -> CoreScore:
    """A collective. Items are dealt to the scorer's shares."""
    correct = {}
    for task in tasks:
        right, step = 0, _ITEMS_AT_ONCE * scorer.shares
        for start in range(0, len(task.items), step):
            some = range(start, min(start + step, len(task.items)))
            mine = some[scorer.share :: scorer.shares]
            items = [candidates(task, index, codec, scorer.longest) for index in mine]
            means = [np.full((len(item), 2), math.nan) for item in items]
            for share in _fill_means(means, items, scorer):
                progress(task.label, (start + share * len(some)) / len(task.items))
            right += sum(_is_right(task, index, mean) for index, mean in zip(mine, means, strict=True))
        correct[task.label] = scorer.world.sum_on_host(right)
    core = statistics.fmean((correct[task.label] / len(task.items) - task.chance) / (1 - task.chance) for task in tasks)
    return CoreScore(correct, {task.label: len(task.items) for task in tasks}, core)


def candidates(task: Task, index: int, codec: Codec, longest: int | None) -> list[Candidate]:
    prompts = [[codec.bos_id, *codec.encode(prompt)] for prompt in task.prompts(index)]
    if task.kind == "schema":
        ending = shared_length([tokens[::-1] for tokens in prompts])
        found = [(tokens, len(tokens) - ending) for tokens in prompts]
    else:
        shared = shared_length(prompts)
        found = [(tokens, shared) for tokens in prompts[task.kind == "language_modeling" :]]
    cuts = [max(0, len(tokens) - (longest or len(tokens))) for tokens, _ in found]
    return [Candidate(tokens[cut:], max(1, first - cut)) for (tokens, first), cut in zip(found, cuts, strict=True)]


def _fill_means(means: list[np.ndarray], items: list[list[Candidate]], scorer: Scorer) -> Iterator[float]:
    """Each candidate's mean loss and share of missed targets. Yields the share that is done."""
    groups = [
        (number, chosen)
        for number, item in enumerate(items)
        for chosen in ([range(len(item))] if scorer.takes_branches else [[each] for each in range(len(item))])
    ]
    rows = [branched_row([items[number][each] for each in chosen]) for number, chosen in groups]
    mine = list(batches(rows, scorer.batch_tokens))
    turns = max(scorer.world.gather(len(mine)))
    for turn, batch in enumerate(mine + [[]] * (turns - len(mine)), 1):
        verdicts = scorer.verdicts(stack([rows[index].fields for index in batch]))
        for index, row in zip(batch, () if verdicts is None else verdicts, strict=False):
            number, chosen = groups[index]
            means[number][chosen] = torch.stack([row[span].mean(0) for span in rows[index].spans]).numpy()
        yield turn / turns


def _is_right(task: Task, index: int, means: np.ndarray) -> bool:
    """NaN stands for no targets, or for a verdict that another rank holds."""
    losses, missed = means.T
    if task.kind == "language_modeling":
        return bool(missed[0] == 0)
    return not np.isnan(losses).all() and int(np.nanargmin(losses)) == task.items[index]["gold"]
