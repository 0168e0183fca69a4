"""Rows in which several continuations share one prompt, so that it is computed once."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Branches(NamedTuple):
    """Each field is int32 [..., seq]."""

    tokens: Tensor
    previous: Tensor  # the token before, within the branch; negative at the start
    positions: Tensor
    branch: Tensor  # 0 is the trunk, which every branch sees
    targets: Tensor  # negative where unscored

    def gaps(self) -> Tensor:
        """[..., seq, seq], for `Transformer.forward`."""
        keys = self.branch[..., None, :]
        related = (keys == 0) | (keys == self.branch[..., None])
        return torch.where(related, self.positions[..., None] - self.positions[..., None, :], -1)

    def to(self, device: torch.device) -> "Branches":
        return Branches(*(field.to(device) for field in self))

    def at(self, index: int) -> "Branches":
        return Branches(*(field[index] for field in self))

    def cut(self, parts: int) -> "Branches":
        """[rows, seq] to [parts, rows / parts, seq], filled up with unscored rows."""
        filler = (0, 0, 0, -len(self.tokens) % parts)
        fields = [*(F.pad(field, filler) for field in self[:-1]), F.pad(self.targets, filler, value=-1)]
        return Branches(*(field.unflatten(0, (parts, -1)) for field in fields))
