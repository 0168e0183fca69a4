"""Feed-forward layers: dense, or a mixture of experts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .baselines import read_rows
from .config import ModelConfig
from .dispatch import choice_map
from .init import role
from .memory import Lookup, weight
from .ops import Ops
from .read import best_indices


def is_routed_experts(name: str) -> bool:
    """Whether a parameter stacks one matrix for each routed expert."""
    return role(name) in ("expert_up", "expert_down")


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int, ops: Ops) -> None:
        super().__init__()
        self.compute = ops.feed_forward
        self.up = weight(hidden, width)
        self.down = weight(width, hidden)

    def forward(self, x: Tensor, lookup: Lookup | None = None) -> Tensor:
        return self.compute(x, self.up, self.down)


class GatedFeedForward(nn.Module):
    """SwiGLU. With STEM, the token's table row takes the place of the up projection."""

    def __init__(self, width: int, hidden: int, stem: bool) -> None:
        super().__init__()
        self.swish = weight(hidden, width)
        self.up = None if stem else weight(hidden, width)
        self.down = weight(width, hidden)

    def forward(self, x: Tensor, lookup: Lookup | None) -> Tensor:
        gate = F.silu(F.linear(x, self.swish))
        if self.up is not None:
            return F.linear(gate * F.linear(x, self.up), self.down)
        assert lookup is not None
        return F.linear(gate * read_rows(lookup, gate), self.down)


class _ZeroGradIfIdle(torch.autograd.Function):
    """On some cards, grouped_mm never writes the gradient of an expert without rows (pytorch/pytorch#172439)."""

    @staticmethod
    def forward(ctx: Any, matrices: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(counts)
        return matrices.view_as(matrices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.where(ctx.saved_tensors[0][:, None, None] > 0, grad, 0), None


class MixtureOfExperts(nn.Module):
    """No token is dropped. It holds `held` of the routed experts, and `ops.dispatch` reaches the others."""

    balance: Tensor

    def __init__(self, config: ModelConfig, held: int, ops: Ops) -> None:
        super().__init__()
        self.top_k, self.dispatch = config.experts_per_token, ops.dispatch
        self.expert_router = weight(config.experts, config.width)
        self.expert_up = weight(held, config.expert_width, config.width)
        self.expert_down = weight(held, config.width, config.expert_width)
        # Shared experts side by side are one wider layer.
        hidden = config.shared_experts * config.expert_width
        self.shared = FeedForward(config.width, hidden, ops) if hidden else None
        self.register_buffer("balance", torch.empty(config.experts))

    def forward(self, x: Tensor, counted: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output, and how many of the `counted` tokens chose each expert."""
        tokens = x.flatten(0, -2)
        scores = F.linear(tokens, self.expert_router).float().sigmoid()
        chosen = best_indices(scores + self.balance, self.top_k)
        out = self.dispatch(tokens, scores, chosen, self.run_experts).view(x.shape)
        choices = choice_map(chosen, len(self.balance))
        load = (choices if counted is None else choices & counted.reshape(-1, 1)).sum(0)
        return (out if self.shared is None else out + self.shared(x)), load

    def run_experts(self, rows: Tensor, scores: Tensor, counts: Tensor) -> Tensor:
        if not len(rows):  # grouped_mm refuses no rows at all, and the weights still need their zero gradients
            return rows * scores[:, None].to(rows.dtype) + 0 * (self.expert_up.sum() + self.expert_down.sum())
        ends = counts.cumsum(0).int()
        up, down = (_ZeroGradIfIdle.apply(matrices, counts).mT for matrices in (self.expert_up, self.expert_down))
        # A score scales its expert's input, which is the same as scaling it here.
        hidden = (F.grouped_mm(rows, up, offs=ends).relu() * scores[:, None]).square().to(rows.dtype)
        return F.grouped_mm(hidden, down, offs=ends)

    def rebalance(self, load: Tensor, rate: float) -> None:
        """Favour the experts that took less than the mean load of a whole step."""
        self.balance += rate * (load.mean() - load).sign()
        self.balance -= self.balance.mean()
