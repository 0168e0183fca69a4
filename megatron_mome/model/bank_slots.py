"""The paper's way to pick an entry: each place in the bank has a learned product key, whatever its entry holds."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .bank import Bank
from .bank_choice import FORCE, GUIDED, Choice, Guide, Rules, draw, pooled
from .bank_codes import KEY_WIDTH, best_pairs
from .bank_search import CANDIDATES, cut_nearby
from .bank_weights import BankLayer, bank_embedding, projection
from .config import ModelConfig
from .ops import Ops


class SlotChoice(BankLayer):
    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        super().__init__(config, ops)
        half_keys = bank_embedding(2 * math.isqrt(config.bank_entries), KEY_WIDTH // 2)
        self.declare({"slot_query": projection(KEY_WIDTH, config.width), "half_keys": half_keys})

    def forward(self, state: Tensor, embedding: Tensor, bank: Bank, guide: Guide | None, rules: Rules) -> Choice:
        """Pick an entry for each of the states [positions, width]."""
        # Product-key search finds the candidates, and their keys' cosines with the query pick one.
        query, half_keys = self.slot_query(state).float(), self.half_keys.float()
        side = len(half_keys) // 2
        ids = best_pairs(query.detach(), half_keys.detach().unflatten(0, (2, side)), CANDIDATES).sort(1).values
        keys = F.embedding(torch.stack([ids // side, side + ids % side], -1), half_keys).flatten(2)
        query = F.normalize(query, dim=1)
        best, shares = draw((F.normalize(keys, dim=2) @ query[..., None])[..., 0], guide, rules)
        chosen = ids.gather(1, best[:, None])[:, 0]

        soft, losses = shares.new_zeros(()), shares.new_zeros(len(shares))
        if torch.is_grad_enabled():
            means = pooled(bank.entries[ids.flatten()], embedding).unflatten(0, ids.shape)
            soft = ((shares - shares.detach())[:, None] @ means)[:, 0]
            losses = _losses(query, shares, means, rules)

        entries = bank.entries[chosen]
        if guide is not None:
            if bank.origins is not None:
                entries = entries.masked_fill(cut_nearby(bank.origins[chosen], guide.origin)[:, None], 0)
            forced = guide.action == FORCE
            chosen = chosen.masked_fill(forced, GUIDED)
            entries = torch.where(forced[:, None], guide.entry, entries)
        return Choice(chosen, entries, query, soft, losses)


def _losses(query: Tensor, shares: Tensor, means: Tensor, rules: Rules) -> Tensor:
    """Return the paper's two losses, given the candidates' mean embeddings [positions, candidates, width]."""
    units, count = F.normalize(means, dim=2), means.shape[1]
    # This is highest when every position makes one query and reads one entry, so its weight is 0 by default.
    similarity = (shares * (units @ query[..., None])[..., 0]).sum(1)
    # The mean cosine between two of a position's candidates.
    likeness = (units.sum(1).square().sum(1) - units.square().sum((1, 2))) / (count * (count - 1))
    return rules.diversity * likeness - rules.similarity * similarity
