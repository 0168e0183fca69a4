"""The settings of ExplicitLM's bank, and of training on facts."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from megatron_mome.model.parts import setting
from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.values import as_text

PYTHON_FACTS = "builtin:python"
LONGEST_ENTRY = 256  # in tokens
Task = Literal["object", "relation", "verification"]
TASKS = get_args(Task)


@dataclass(frozen=True)
class BankSettings:
    mode: Literal["none", "content", "slot", "prompt"] = setting(
        "none", "How entries are found: by content, by slot as in ExplicitLM's paper, or put in the prompt as a control"
    )
    path: str = setting("", f"Facts: a folder from `mome bank build`, a file for it, or {PYTHON_FACTS}")
    entries: int = setting(2**20, "Entries that the bank can hold", least=16, most=2**24 - 1)
    length: int = setting(16, "Token ids in an entry; with bank.path it follows from the facts", 12, LONGEST_ENTRY)
    layers: tuple[int, ...] = setting((), "Blocks after which the bank is read besides the last, such as [1, 3]")
    search: Literal["names", "cells", "exact"] = setting(
        "names", "Facts are found by their subject's exact tokens, in product-key cells, or by a full scan"
    )
    exact_match: bool = setting(
        True, "In content mode, a listed wording cites its fact by rule, and the value is copied to its end"
    )
    probes: int = setting(16, "Cells of the product-key index that a search of the bank looks in", least=1, most=1024)
    frozen: float = setting(0.2, "Share of the entries that is kept for facts, and that training never writes", most=1)
    take_what_fits: bool = setting(False, "Leave out facts that exceed the frozen share, instead of refusing them")
    copy_spans: bool = setting(
        True, "In content mode, a position may copy the token that followed its last few tokens in spans of text"
    )
    every: int = setting(50, "Steps between the rounds that write spans of text; 1 with copy_spans, and 0 writes none")
    proposals: int = setting(1024, "Spans of training text that a round considers writing into the bank", least=1)
    sharpness: float = setting(20.0, "Factor on the candidates' cosines before Gumbel noise; the paper has 1", 0.01)
    temperature: float = setting(
        1.0, "Temperature of the softmax that gives the choice of an entry its gradient", least=0.01
    )
    similarity: float = setting(0.1, "Weight of the loss that pulls a query towards its candidates; 0 in slot mode")
    diversity: float = setting(0.05, "Weight of the loss that keeps candidates apart, in slot mode")
    questions: float = setting(1.0, "Share of sequences that are questions on facts; 0.25 with data.path", most=1)
    tasks: tuple[Task, ...] = setting(("object",), f"What questions ask for, among {', '.join(TASKS)}")
    samples: int = setting(0, "How many distinct questions to train on; 0 draws new ones all the time")
    sentences: bool = setting(False, "Train wordings as plain sentences to continue, not as questions with a blank")
    swap: float = setting(0.5, "Share of questions whose value is replaced, in the entry and the answer", most=1)
    hide: float = setting(0.1, "Share of questions whose fact is hidden, and whose answer is `unknown`", most=1)

    @property
    def frozen_entries(self) -> int:
        return round(self.frozen * self.entries)

    def check(self, layers: int) -> None:
        """Raise a SettingsError if these settings do not suit each other, or a model of so many layers."""
        if not self.tasks:
            raise SettingsError(f"bank.tasks is empty, and must name some of {', '.join(TASKS)}.")
        if any(layer >= layers for layer in self.layers):
            raise SettingsError(f"bank.layers={as_text(self.layers)} must lie from 0 to {layers - 1}.")
        if self.mode == "slot" and math.isqrt(self.entries) ** 2 != self.entries:
            square = (math.isqrt(self.entries) + 1) ** 2
            raise SettingsError(f"bank.entries={self.entries} must be a square for bank.mode=slot; try {square}.")
