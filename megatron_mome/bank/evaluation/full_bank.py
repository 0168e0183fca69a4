"""A bank as full as training could leave it, to time reads and writes in."""

from dataclasses import replace

import numpy as np
import torch

from megatron_mome.bank.entries import null_row
from megatron_mome.bank.evaluation.edits import crowd_with_namesakes
from megatron_mome.bank.fact_set import FactSet
from megatron_mome.bank.moving_average import MOST_IN_A_CELL
from megatron_mome.bank.spans import span_entries, span_tokens
from megatron_mome.model.bank import Bank
from megatron_mome.model.bank_search import ranks
from megatron_mome.model.transformer import Transformer
from megatron_mome.settings.bank import BankSettings

_SPAN_STRIDE = 3  # tokens between the starts of two spans
_DESCRIBED_AT_ONCE = 2**14
_LEFT_EMPTY = 2  # entries, for the facts that a benchmark adds


def full_bank(model: Transformer, facts: FactSet, text: np.ndarray, size: int) -> Bank:
    """Return a bank of `size` entries for the model. `text` is a stream of token ids."""
    bank = Bank(replace(model.config, bank_entries=size)).to(model.device)
    bank.entries.zero_()
    bank.entries[-1] = torch.tensor(null_row(facts.tokenizer, facts.length))

    # The frozen share holds the facts and their near-namesakes.
    frozen = BankSettings(entries=size).frozen_entries
    rows = torch.from_numpy(facts.rows[:frozen])
    bank.write(torch.arange(len(rows)), rows)
    crowd_with_namesakes(bank, rows, frozen - len(rows))

    # The rest holds spans of text.
    tokens = torch.from_numpy(text).unfold(0, span_tokens(facts.length), _SPAN_STRIDE)[: 2 * size]
    spans = span_entries(tokens.to(bank.entries), facts.tokenizer.bos_id)
    if not model.config.bank_copy_spans:
        spans = spans[_admitted_by_cells(bank, spans)]
    spans = spans[: size - frozen - _LEFT_EMPTY]
    bank.write(frozen + torch.arange(len(spans)), spans)
    return bank


def _admitted_by_cells(bank: Bank, spans: torch.Tensor) -> torch.Tensor:
    index = bank.index
    keys = (index.describe(some).keys for some in spans.split(_DESCRIBED_AT_ONCE))
    cells, order = torch.cat(list(map(index.cells, keys))).sort()
    return order[ranks(cells) < MOST_IN_A_CELL].sort().values
