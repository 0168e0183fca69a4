"""How a position weighs the continuations that the spans of text offer, against each other and against the head."""

from typing import NamedTuple

import torch
from torch import Tensor

from .bank import Bank
from .bank_choice import NULL, Guide, Rules
from .bank_codes import scrambled
from .bank_search import cut_nearby
from .bank_spans import LONGEST_MATCH, SHORTEST_MATCH
from .bank_weights import BankLayer
from .config import ModelConfig
from .copies import Copies
from .ops import Ops
from .weights import ZERO, Constant, Linear, Weight

# A score of 0 weighs as much as the head. The shortest match starts at the first, and each token adds the second.
_FIRST_SCORE, _FIRST_MATCH_BONUS = -4.0, 1.0
# It is finite, so that a position without a match gets no NaN.
_NO_MATCH = -1e4
# A span counts as read if the token that it offers gets this much probability from the spans.
_NOTABLE_SHARE = 0.1


class SpanCopies(NamedTuple):
    copies: Copies
    span_ids: Tensor  # [positions, candidates]: the entry that offers each token

    def spans_read(self) -> Tensor:
        """Return each position's best span for the likeliest of the tokens, or NULL if that one is unlikely."""
        odds, attention, tokens = self.copies
        by_token = ((tokens[:, :, None] == tokens[:, None]) * attention[:, None]).sum(2)
        share, favourite = by_token.max(1, keepdim=True)
        best = (attention * (tokens == tokens.gather(1, favourite))).argmax(1, keepdim=True)
        return self.span_ids.gather(1, best).masked_fill(share * odds.sigmoid() < _NOTABLE_SHARE, NULL)[:, 0]


class SpanCopy(BankLayer):
    """A candidate's score depends on the state and on the length of its match. Candidates that agree add up."""

    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        super().__init__(config, ops)
        lengths = LONGEST_MATCH - SHORTEST_MATCH + 1
        # In a trained model, copying starts too unlikely to change its predictions much.
        bias = Weight((lengths,), start=ZERO, start_if_added=Constant(-3.0), group="vector")
        self.declare({"scorer": Linear((lengths, config.width), start=ZERO, group="head"), "scorer_bias": bias})

    def forward(
        self, state: Tensor, recent: Tensor, is_free: Tensor, bank: Bank, guide: Guide | None, rules: Rules
    ) -> SpanCopies:
        """`recent` has each position's last tokens, oldest first. Only those that `is_free` marks read any span."""
        found = bank.span_index.continuations(recent)
        readable = (found.matches >= SHORTEST_MATCH) & is_free[:, None]
        if guide is not None and bank.origins is not None:
            readable &= ~cut_nearby(bank.origins[found.ids], guide.origin[:, None])
        if guide is not None and rules.loss_scale:
            # Half of the positions train without spans, so that the model does not need them. Exports leave them out.
            readable &= scrambled(guide.seed)[:, None] < 0

        extra = (found.matches - SHORTEST_MATCH).clamp(min=0)
        learned = (self.scorer(state).float() + self.scorer_bias).gather(1, extra)
        scores = (learned + _FIRST_SCORE + _FIRST_MATCH_BONUS * extra).masked_fill(~readable, _NO_MATCH)
        copies = Copies(odds=torch.logsumexp(scores, 1, keepdim=True), attention=scores.softmax(1), ids=found.tokens)
        return SpanCopies(copies, found.ids)
