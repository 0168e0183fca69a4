"""Cross-entropy on softly capped logits, without ever holding them all in fp32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

LOGIT_CAP = 15.0
UNSCORED = -1

# Logits computed at once: what fits a CPU's cache, or enough to fill a GPU.
_CPU_CHUNK, _GPU_CHUNK = 2**20, 2**31

CrossEntropy = Callable[[Tensor, Tensor, int, float, bool], Tensor]


def cap_logits(logits: Tensor) -> Tensor:
    return LOGIT_CAP * torch.tanh(logits.float() / LOGIT_CAP)


def capped_cross_entropy(logits: Tensor, targets: Tensor, vocab_size: int, cap: float, with_grad: bool) -> Tensor:
    """Each token's loss in fp32, 0 for a negative target. Columns from `vocab_size` on are padding.

    Overwrites `logits` [tokens, columns]: with the gradient of the summed loss if `with_grad`.
    """
    scored, index = targets >= 0, targets.clamp(min=0).long()[:, None]
    # tanh(x) = 2 * sigmoid(2x) - 1, which a CPU computes several times faster.
    squashed = logits[:, :vocab_size].float().mul_(2 / cap).sigmoid_().mul_(2).sub_(1)
    # The cap bounds the exponent, so no maximum needs subtracting.
    shares = squashed.mul(cap).exp_()
    total = shares.sum(-1, keepdim=True)
    losses = (total.log() - cap * squashed.gather(1, index)).squeeze(1) * scored
    if with_grad:
        shares.mul_(scored[:, None] / total).scatter_add_(1, index, -scored[:, None].float())
        torch.addcmul(shares, shares, squashed.square_(), value=-1, out=logits[:, :vocab_size])
        logits[:, vocab_size:] = 0
    return losses


def token_losses(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    vocab_size: int,
    cross_entropy: CrossEntropy = capped_cross_entropy,
    grads: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """The loss of each of hidden [tokens, width]. `grads`, if given, get the sum's gradients for hidden and head."""
    chunk = max(256, (_GPU_CHUNK if hidden.is_cuda else _CPU_CHUNK) // len(head))
    losses = []
    for start in range(0, len(hidden), chunk):
        tokens = slice(start, start + chunk)
        logits = hidden[tokens] @ head.T
        losses.append(cross_entropy(logits, targets[tokens], vocab_size, LOGIT_CAP, grads is not None))
        if grads is not None:
            torch.mm(logits, head, out=grads[0][tokens])
            grads[1].add_(logits.T @ hidden[tokens])
    return torch.cat(losses)


class SummedLoss(torch.autograd.Function):
    """The sum of `token_losses`. Its gradients are found in the forward pass, while each chunk's logits exist."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, vocab_size: int, cross_entropy: CrossEntropy
    ) -> Tensor:
        grads = torch.empty_like(hidden), torch.zeros_like(head, dtype=torch.float32)
        losses = token_losses(hidden, head, targets, vocab_size, cross_entropy, grads)
        ctx.save_for_backward(*grads)
        return losses.sum(dtype=torch.float64)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad = ctx.saved_tensors
        # With a dimension, so that it promotes the product to fp32 and is not itself rounded to bf16.
        scale = scale.float().view(1)
        return torch.mul(hidden_grad, scale, out=torch.empty_like(hidden_grad)), head_grad * scale, None, None, None
