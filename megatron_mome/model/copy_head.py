"""The copy head: a second way to predict a token, by pointing at one of the last few.

Each token in the window is a candidate. Its score depends on how far back it lies, and on how many of the tokens before
it are the ones that have just been read. The state sets the worth of both, and a score of 0 weighs as much as the head.
"""

import torch
from torch import Tensor

from .boundaries import Boundaries
from .cache import Cache, keep, layer_of_copy_head
from .config import LONGEST_MATCH, ModelConfig
from .copies import Copies
from .indexer import NO_TOKEN
from .layer import Layer
from .loss import LOG2_E
from .ops import Ops
from .weights import ZERO, Linear, Weight

# A candidate's score starts at the first number, and rises by the second for each token that matches.
_FIRST_SCORE, _FIRST_MATCH_BONUS = -6.0, 2.0
# It is finite, so that padding, which may have no candidate, gets no NaN.
_NO_CANDIDATE = -1e4


class CopyHead(Layer):
    """It goes with the head, so only the last piece of a model has it."""

    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        super().__init__(config, ops)
        scorer = Linear((LONGEST_MATCH + 2, config.width), start=ZERO, group="head")
        self.declare({"scorer": scorer, "scorer_bias": Weight(scorer.shape[:1], start=ZERO, group="vector")})

    def forward(self, hidden: Tensor, tokens: Tensor, boundaries: Boundaries, cache: Cache | None) -> Copies:
        """Return the candidates of tokens [batch, seq], given the head's input [batch, seq, width]."""
        window = self.config.copy_window
        if cache is not None:
            tokens = keep(cache, tokens[..., None], layer_of_copy_head(self.config))[..., 0]
        recent = boundaries.last_tokens(tokens, self.config.copy_reach + 1)  # [batch, seq, reach + 1]
        candidates = recent[..., :window]

        # The scorer gives a slope over the distance, a score for every candidate, and a bonus for each length of match.
        slope, score, bonuses = (self.scorer(hidden).float() + self.scorer_bias).split([1, 1, LONGEST_MATCH], dim=-1)
        by_length = torch.cat([score + _FIRST_SCORE, bonuses + _FIRST_MATCH_BONUS], dim=-1).cumsum(-1)
        log_distances = torch.arange(1, window + 1, device=hidden.device).log()
        scores = by_length.gather(-1, _match_lengths(recent, window)) - slope * log_distances
        scores = scores.masked_fill(candidates == NO_TOKEN, _NO_CANDIDATE)  # [batch, seq, window]

        # One exponential serves both the softmax and the logarithm of its sum.
        peak = scores.detach().amax(-1, keepdim=True)
        weights = ((scores - peak) * LOG2_E).exp2()
        total = weights.sum(-1, keepdim=True)
        return Copies(odds=peak + total.log(), attention=weights / total, ids=candidates.clamp(min=0))


def _match_lengths(recent: Tensor, window: int) -> Tensor:
    """Return [batch, seq, window]: how many tokens right before each candidate repeat the newest tokens."""
    lengths = torch.zeros_like(recent[..., :window], dtype=torch.uint8)
    matches = torch.ones_like(lengths, dtype=torch.bool)
    for back in range(LONGEST_MATCH):
        before_candidates = recent[..., back + 1 : back + 1 + window]
        matches &= before_candidates == recent[..., back, None]
        lengths += matches.view(torch.uint8)
    return lengths.long()
