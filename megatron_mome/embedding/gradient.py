"""The gradient that one rank gathers for a table between two steps."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_mome.backend import Backend
from megatron_mome.tables.distinct import union_of


class RowGradient(NamedTuple):
    rows: np.ndarray  # distinct and ascending
    grad: Tensor  # [rows, channels]


class GradientSum:
    """Sums the gradients of backward passes that each read other rows. Its size follows the rows that they read."""

    def __init__(self, channels: int, backend: Backend) -> None:
        self._channels, self._backend = channels, backend
        self._parts: list[RowGradient] = []

    def __bool__(self) -> bool:
        return bool(self._parts)

    def add(self, part: RowGradient) -> None:
        self._parts.append(part)
        # Merging only when the new parts outweigh the old one keeps the work proportional to the rows that are read.
        oldest, *newer = (len(each.rows) for each in self._parts)
        if sum(newer) > oldest:
            self._parts = [self.take()]

    def take(self) -> RowGradient:
        """Return the sum in fp32, and start again from nothing."""
        parts, self._parts = self._parts, []
        if len(parts) == 1:
            return RowGradient(parts[0].rows, parts[0].grad.float())
        rows, places = union_of([part.rows for part in parts])
        total = torch.zeros(len(rows), self._channels, dtype=torch.float32, device=self._backend.device)
        for part, place in zip(parts, places, strict=True):
            self._backend.kernels.add_rows(total, self._backend.upload(place.astype(np.int64)), part.grad)
        return RowGradient(rows, total)

    def clear(self) -> None:
        self._parts = []
