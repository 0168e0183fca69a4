"""Cross-entropy, without ever holding all logits in fp32. A cap above 0 squashes them softly first."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

UNSCORED = -1
# For exp(x) = exp2(x * LOG2_E). PyTorch leaves exp to MKL, which takes twice as long on an AMD CPU.
LOG2_E = 1 / math.log(2)

# Logits computed at once: what fits a CPU's cache, or enough to fill a GPU.
_CPU_CHUNK, _GPU_CHUNK = 2**20, 2**31
_JUDGED_AT_ONCE = 512

CrossEntropy = Callable[[Tensor, Tensor, int, float, bool], Tensor]


class VocabularyGroups(NamedTuple):
    """A partition of the vocabulary. Training may score each target against the tokens of its own group alone."""

    tokens: Tensor  # [vocabulary]: all tokens, group after group
    sizes: list[int]  # of the groups, each at least 2


def cap_logits(logits: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(logits.float() / cap) if cap else logits.float()


def capped_cross_entropy(logits: Tensor, targets: Tensor, vocab_size: int, cap: float, with_grad: bool) -> Tensor:
    """Return each token's loss in fp32, 0 for a negative target. Columns from `vocab_size` on are padding.

    Overwrites `logits` [tokens, columns]: with the gradient of the summed loss if `with_grad`.
    """
    scored, index = targets >= 0, targets.clamp(min=0).long()[:, None]
    shares = logits[:, :vocab_size].float()
    if cap:
        # tanh(x) = 2 * sigmoid(2x) - 1, which a CPU computes several times faster.
        squashed = shares.mul_(2 / cap).sigmoid_().mul_(2).sub_(1)
        shares = squashed.mul(cap * LOG2_E)  # the cap bounds the exponent, so no maximum needs subtracting
    else:
        shares.sub_(shares.amax(-1, keepdim=True)).mul_(LOG2_E)
    chosen = shares.gather(1, index)
    total = shares.exp2_().sum(-1, keepdim=True)
    if with_grad:
        shares.mul_(scored[:, None] / total).scatter_add_(1, index, -scored[:, None].float())
        if cap:
            torch.addcmul(shares, shares, squashed.square_(), value=-1, out=logits[:, :vocab_size])
        elif logits.dtype != shares.dtype:
            logits[:, :vocab_size] = shares
        logits[:, vocab_size:] = 0
    return (total.log() - chosen / LOG2_E).squeeze(1) * scored


def token_losses(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    vocab_size: int,
    cap: float,
    cross_entropy: CrossEntropy = capped_cross_entropy,
    grads: tuple[Tensor, Tensor | None] | None = None,
    log_copied: Tensor | None = None,
    others_weight: float = 1.0,
) -> Tensor:
    """Return the loss of each of hidden [tokens, width]. Any `grads` get the sum's gradients for hidden and head.

    `log_copied` is the logarithm of the copies' weight on each target, which is added to the head's probability.
    If `head` is a sample of the vocabulary, each token but the target stands for `others_weight` in the losses.
    """
    chunk = max(256, (_GPU_CHUNK if hidden.is_cuda else _CPU_CHUNK) // len(head))
    losses = []
    for start in range(0, len(hidden), chunk):
        tokens = slice(start, start + chunk)
        logits = hidden[tokens] @ head.T
        losses.append(cross_entropy(logits, targets[tokens], vocab_size, cap, grads is not None))
        if others_weight != 1:
            # The others' share is 1 - exp(-loss), and it is counted `others_weight` times.
            losses[-1] += torch.expm1(-losses[-1]).mul_(1 - others_weight).log1p_()
        if log_copied is not None:
            if grads is not None:
                logits.mul_((-losses[-1] - log_copied[tokens]).sigmoid()[:, None])
            losses[-1] = -torch.logaddexp(-losses[-1], log_copied[tokens])
        if grads is not None:
            torch.mm(logits, head, out=grads[0][tokens])
            if grads[1] is not None:
                grads[1].add_(logits.T @ hidden[tokens])
    return torch.cat([hidden.new_zeros(0, dtype=torch.float32), *losses])


def grouped_losses(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    groups: VocabularyGroups,
    cap: float,
    cross_entropy: CrossEntropy,
    grads: tuple[Tensor, Tensor | None],
    log_copied: Tensor | None,
) -> Tensor:
    """Do what `token_losses` does, with each softmax over the target's group alone.

    The gradients are those of telling the target from its group, which the true distribution does best. The losses
    are estimates of those over the whole vocabulary.
    """
    # Sorted by their targets' places among the groups, the tokens of a group are neighbours. Unscored ones come first.
    vocab_size = len(groups.tokens)
    places = torch.empty_like(groups.tokens).index_copy_(0, groups.tokens, torch.arange(vocab_size, device=head.device))
    places, order = places[targets.clamp(min=0)].masked_fill_(targets < 0, UNSCORED).sort(stable=True)
    edges = [0, *accumulate(groups.sizes)]
    bounds = torch.searchsorted(places, places.new_tensor(edges)).tolist()

    hidden, head = hidden.index_select(0, order), head.index_select(0, groups.tokens)
    log_copied = None if log_copied is None else log_copied[order]
    losses = hidden.new_zeros(len(hidden), dtype=torch.float32)
    hidden_grad, head_grad = torch.zeros_like(hidden), torch.zeros_like(head, dtype=torch.float32)
    for group, size in enumerate(groups.sizes):
        rows, tokens = slice(*edges[group : group + 2]), slice(*bounds[group : group + 2])
        losses[tokens] = token_losses(
            hidden[tokens],
            head[rows],
            places[tokens] - rows.start,
            size,
            cap,
            cross_entropy,
            grads=(hidden_grad[tokens], head_grad[rows]),
            log_copied=None if log_copied is None else log_copied[tokens],
            others_weight=(vocab_size - 1) / (size - 1),
        )

    grads[0].index_copy_(0, order, hidden_grad)
    if grads[1] is not None:
        grads[1].index_add_(0, groups.tokens, head_grad)
    return torch.empty_like(losses).index_copy_(0, order, losses)


def judge(logits_at: Callable[[Tensor], Tensor], targets: Tensor) -> Tensor:
    """Return [tokens, 2]: each target's loss, and 1 if another token is likelier.

    `logits_at` gives the logits at some places among the targets. Only those that are scored go through the head.
    """
    verdicts = targets.new_zeros(len(targets), 2, dtype=torch.float32)
    for places in (targets >= 0).nonzero().flatten().split(_JUDGED_AT_ONCE):
        logits, wanted = logits_at(places).float(), targets[places].long()
        verdicts[places, 0] = F.cross_entropy(logits, wanted, reduction="none")
        verdicts[places, 1] = (logits.argmax(-1) != wanted).float()
    return verdicts


class SummedLoss(torch.autograd.Function):
    """The sum of `token_losses`. Its gradients are found in the forward pass, while each chunk's logits exist."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        vocab_size: int,
        cap: float,
        cross_entropy: CrossEntropy,
        log_copied: Tensor | None,
        groups: VocabularyGroups | None = None,
    ) -> Tensor:
        grads = torch.empty_like(hidden), torch.zeros_like(head, dtype=torch.float32) if head.requires_grad else None
        if groups is None:
            losses = token_losses(hidden, head, targets, vocab_size, cap, cross_entropy, grads, log_copied)
        else:
            losses = grouped_losses(hidden, head, targets, groups, cap, cross_entropy, grads, log_copied)
        ctx.save_for_backward(*grads, None if log_copied is None else -(log_copied + losses).exp())
        return losses.sum(dtype=torch.float64)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad, copied_grad = ctx.saved_tensors
        # With a dimension, so that it promotes the product to fp32 and is not itself rounded to bf16.
        scale = scale.float().view(1)
        hidden_grad = torch.mul(hidden_grad, scale, out=torch.empty_like(hidden_grad))
        head_grad, copied_grad = (None if grad is None else grad * scale for grad in (head_grad, copied_grad))
        return hidden_grad, head_grad, None, None, None, None, copied_grad, None
