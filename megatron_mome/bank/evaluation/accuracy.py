"""During training: how many questions on held-out facts a job's model answers."""

import random
from collections.abc import Callable

from megatron_mome.bank.fact_set import FactSet
from megatron_mome.bank.questions import Wordings
from megatron_mome.evaluation.packing import Candidate, branched_row, stack
from megatron_mome.evaluation.scorers import Scorer
from megatron_mome.settings.bank import BankSettings

_QUESTIONS, _AT_ONCE = 256, 32


def held_out_accuracy(
    facts: FactSet, settings: BankSettings, scorer: Scorer, between_batches: Callable[[], None]
) -> float | None:
    """A collective. Of several values, the first in the bank is expected, since it wins the tie."""
    wordings, draw, rows = Wordings(facts.tokenizer, facts.patterns, settings.sentences), random.Random(0), []
    for entry in facts.test_items(held_out=True)[:_QUESTIONS]:
        wording = draw.choice(wordings.given(entry.relation) or [wordings.plain["object"]])
        retrieved = wordings.retrieved(entry) if settings.mode == "prompt" else []
        prompt = [*wordings.end, *retrieved, *wording.prompt(entry)]
        ending = wordings.end if wording.ending == wordings.end else ()  # a sentence may go on as the model likes
        rows.append(branched_row([Candidate([*prompt, *entry.value, *ending], len(prompt))]).fields)
    right = 0
    for start in range(0, len(rows), step := _AT_ONCE * scorer.shares):
        if start > 0:
            between_batches()
        mine = rows[start : start + step][scorer.share :: scorer.shares]
        if (verdicts := scorer.verdicts(stack(mine))) is not None:
            right += int((verdicts[: len(mine), :, 1].sum(1) == 0).sum())
    return scorer.world.sum_on_host(right) / len(rows) if rows else None
