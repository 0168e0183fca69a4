"""The MoME layer: a router picks slots of the token's row for each value head, and a gate adds their mix."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import ALIGNMENT

GATE_CHANNELS = 32

# Anything with the signature of `read.memory_read`.
Read = Callable[..., Tensor]


class Lookup(NamedTuple):
    """What a memory layer reads: a table or any part of one, and each token's index into it."""

    table: Tensor  # [rows, slots, head_dim]
    rows: Tensor  # [batch * seq]
    order: Tensor | None = None  # the stable argsort of `rows`, if known


def weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def project(x: Tensor, matrices: Sequence[Tensor]) -> Sequence[Tensor]:
    """Apply each matrix to x. A narrower matrix reads only the first channels."""
    width = x.shape[-1]
    if x.numel() < width * width:  # too few tokens to pay for copying the matrices into one
        return [F.linear(x[..., : matrix.shape[1]], matrix) for matrix in matrices]
    sizes = [matrix.shape[0] for matrix in matrices]
    joined = [
        matrix if matrix.shape[1] == width else F.pad(matrix, (0, width - matrix.shape[1])) for matrix in matrices
    ]
    if x.is_cuda and (padding := -sum(sizes) % ALIGNMENT):
        sizes.append(padding)
        joined.append(matrices[0].new_zeros(padding, width))
    return F.linear(x, torch.cat(joined)).split(sizes, dim=-1)[: len(matrices)]


class Memory(nn.Module):
    """Router and gate. The table is here only for inference; in training, its rows arrive with each call."""

    table: nn.Parameter

    def __init__(self, width: int, heads: int, slots: int, top_k: int, read: Read) -> None:
        super().__init__()
        self.slots, self.top_k, self.read = slots, top_k, read
        self.router = weight(heads * slots, width)
        self.router_bias = weight(heads * slots)
        self.gate = weight(heads, min(GATE_CHANNELS, width))

    def matrices(self) -> list[Tensor]:
        """For `project`, so that the logits can ride on the caller's own product."""
        return [self.router, self.gate]

    def inject(self, values: Tensor, projected: Sequence[Tensor], lookup: Lookup) -> Tensor:
        """Add the memory to values [..., heads, head_dim]. `projected` is the layer's input times `matrices()`."""
        router_logits, gate_logits = projected
        heads, head_dim = values.shape[-2:]
        mixed = self.read(
            values.reshape(-1, heads, head_dim),
            (router_logits + self.router_bias).reshape(-1, heads, self.slots),
            gate_logits.reshape(-1, heads),
            lookup.table,
            lookup.rows,
            self.top_k,
            lookup.order,
        )
        return mixed.view(values.shape)
