"""The tokens that the copy head or a bank offers for copying, and how they mix with the head's prediction."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Copies(NamedTuple):
    odds: Tensor  # fp32 [..., 1]: the log-odds of copying, against taking the head's prediction
    attention: Tensor  # fp32 [..., length]: the share of each token that is offered
    ids: Tensor  # [..., length]: those tokens

    def mixed_with(self, logits: Tensor) -> Tensor:
        """Return the log-probabilities of the mix."""
        copied = torch.zeros_like(logits).scatter_add(-1, self.ids, self.attention * self.odds.sigmoid())
        return torch.logaddexp(logits.log_softmax(-1) + F.logsigmoid(-self.odds), copied.clamp(min=1e-37).log())

    def joined_with(self, other: "Copies") -> "Copies":
        """Return the copies of both, each of which keeps its weight against the head."""
        share = (self.odds - other.odds).sigmoid()
        attention = torch.cat([self.attention * share, other.attention * (1 - share)], -1)
        return Copies(torch.logaddexp(self.odds, other.odds), attention, torch.cat([self.ids, other.ids], -1))

    def loss_terms(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return a and b for targets [tokens], whose loss under the mix is b - logaddexp(-(the head's loss), a)."""
        copied = (self.attention * (self.ids == targets[:, None])).sum(1)
        odds = self.odds[:, 0]
        log_copied = (odds + copied.clamp(min=1e-30).log()).masked_fill(targets < 0, -torch.inf)
        return log_copied, F.softplus(odds) * (targets >= 0)
