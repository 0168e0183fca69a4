"""The MoME layer: a router picks slots of the token's row for each value head, and a gate adds their mix."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

GATE_CHANNELS = 32
# The compiler pads a product of any other width itself, and then copies it for each fused kernel.
_ROW_MULTIPLE = 64

# Anything with the signature of `read.memory_read`.
Read = Callable[..., Tensor]


class Lookup(NamedTuple):
    """What a memory layer reads: a table or any part of one, and each token's index into it."""

    # [rows, slots, head_dim], or a function that fetches the slots that the router logits [tokens, heads, slots] pick.
    table: Tensor | Callable[[Tensor], Tensor]
    rows: Tensor  # [batch * seq]
    order: Tensor | None = None  # the stable argsort of `rows`, if known


def weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def join(matrices: Sequence[Tensor]) -> Tensor:
    """Stack matrices for one product. One that is narrower than the first reads only the first channels."""
    width = matrices[0].shape[1]
    rows = [matrix if matrix.shape[1] == width else F.pad(matrix, (0, width - matrix.shape[1])) for matrix in matrices]
    if padding := -sum(len(matrix) for matrix in matrices) % _ROW_MULTIPLE:
        rows.append(matrices[0].new_zeros(padding, width))
    return torch.cat(rows)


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
        """For `join`, so that the logits can ride on the caller's own product."""
        return [self.router, self.gate]

    def inject(self, values: Tensor, logits: Tensor, lookup: Lookup) -> Tensor:
        """Add the memory to values [..., heads, head_dim]. `logits` is the input times the joined `matrices()`."""
        heads, head_dim = values.shape[-2:]
        sizes = [heads * self.slots, heads]
        router_logits, gate_logits, _ = logits.split([*sizes, logits.shape[-1] - sum(sizes)], dim=-1)
        router_logits = (router_logits + self.router_bias).reshape(-1, heads, self.slots)
        table = lookup.table if isinstance(lookup.table, Tensor) else lookup.table(router_logits)
        mixed = self.read(
            values.reshape(-1, heads, head_dim),
            router_logits,
            gate_logits.reshape(-1, heads),
            table,
            lookup.rows,
            self.top_k,
            lookup.order,
        )
        return mixed.view(values.shape)
