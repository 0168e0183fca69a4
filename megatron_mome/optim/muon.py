"""Muon as the paper runs it: Polar Express, a variance per row or column, and cautious decay."""

import math

import torch
from torch import Tensor

# Amsel et al., "The Polar Express" (2025), five rounds with nanochat's safety factor.
_POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)
MUON_ROUNDS = len(_POLAR_EXPRESS)
_SAFETY_FACTOR = 1.02
_VARIANCE_BETA = 0.95


class MuonStack:
    """Weights of one shape: matrices, or stacks of experts. They are updated in one batch, each matrix by itself."""

    def __init__(self, weights: list[Tensor], grads: list[Tensor], dtype: torch.dtype) -> None:
        self.weights, self.grads, self.dtype = weights, grads, dtype
        *experts, rows, columns = weights[0].shape
        self.momentum = weights[0].new_zeros(len(weights), *experts, rows, columns)
        self.variance = weights[0].new_zeros(len(weights), *experts, *((rows, 1) if rows >= columns else (1, columns)))

    def step(self, lr: float, momentum: float, decay: float) -> None:
        rows, columns = self.weights[0].shape[-2:]
        grads = torch.stack(self.grads)  # [weights, ..., rows, columns]

        # Nesterov momentum, made orthogonal and then evened out.
        self.momentum.lerp_(grads, 1 - momentum)
        look_ahead = grads.lerp_(self.momentum, momentum)
        direction = _orthogonalise(look_ahead.to(self.dtype).flatten(0, -3))
        update = self._even_out(direction.float()).view(grads.shape)

        # Cautious decay shrinks only the weights that the update shrinks too. The gradients' memory is free by now.
        weights = torch.stack(self.weights, out=grads)
        update.addcmul_(weights, update * weights >= 0, value=decay)
        torch._foreach_add_(self.weights, update.unbind(), alpha=-lr * math.sqrt(max(1, rows / columns)))

    def _even_out(self, update: Tensor) -> Tensor:
        """Divide each row or column by its running size, and keep the matrix's norm."""
        mean_square = update.square().mean(-1 if update.shape[1] >= update.shape[2] else -2, keepdim=True)
        scale = self.variance.flatten(0, -3).lerp_(mean_square, 1 - _VARIANCE_BETA).clamp(min=1e-10).rsqrt()
        averaged = min(update.shape[1:])
        before = (averaged * mean_square.sum((1, 2), keepdim=True)).sqrt()
        after = (averaged * (mean_square * scale.square()).sum((1, 2), keepdim=True)).sqrt()
        return update.mul_(scale * (before / after.clamp(min=1e-10)))


def _orthogonalise(x: Tensor) -> Tensor:
    """Bring the singular values of each of x [matrices, rows, columns] close to 1."""
    x = x / (_SAFETY_FACTOR * torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-6)
    tall = x.shape[1] > x.shape[2]
    for a, b, c in _POLAR_EXPRESS:
        gram = x.mT @ x if tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, polynomial, beta=a) if tall else torch.baddbmm(x, polynomial, x, beta=a)
    return x
