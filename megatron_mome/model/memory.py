"""The MoME layer: a router picks slots of the token's row for each value head, and a gate adds their mix."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import ModelConfig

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
    fixed_router: Tensor

    def __init__(
        self, width: int, heads: int, head_dim: int, slots: int, top_k: int, read: Read, routing: str = "hidden"
    ) -> None:
        super().__init__()
        self.slots, self.top_k, self.read, self.routing = slots, top_k, read, routing
        if routing == "random":
            self.register_buffer("fixed_router", torch.empty(heads * slots, width))
        else:
            # One router on the values serves all heads.
            self.router = weight(slots, head_dim) if routing == "value" else weight(heads * slots, width)
            self.router_bias = weight(len(self.router))
        self.gate = weight(heads, min(GATE_CHANNELS, width))

    def matrices(self) -> list[Tensor]:
        """For `join`, so that the logits that read the layer's input can ride on the caller's own product."""
        if self.routing == "random":
            return [self.fixed_router.to(self.gate.dtype), self.gate]
        return [self.router, self.gate] if self.routing == "hidden" else [self.gate]

    def join_state(self, x: Tensor, normed: Tensor, lookup: Lookup, embedded: Tensor | None) -> Tensor:
        """Add the memory to the hidden state, whose channels are dealt to the heads."""
        joined = join(self.matrices())
        logits = F.linear(normed[..., : joined.shape[1]], joined)
        return self.inject(x.unflatten(-1, (len(self.gate), -1)), logits, lookup, embedded).flatten(-2)

    def inject(self, values: Tensor, logits: Tensor, lookup: Lookup, embedded: Tensor | None = None) -> Tensor:
        """Add the memory to values [..., heads, head_dim]. `logits` is the input times the joined `matrices()`."""
        heads, head_dim = values.shape[-2:]
        sizes = [heads * self.slots if self.routing in ("hidden", "random") else 0, heads]
        router_logits, gate_logits, _ = logits.split([*sizes, logits.shape[-1] - sum(sizes)], dim=-1)
        if self.routing == "value":
            router_logits = F.linear(values, self.router)
        elif self.routing == "token":
            assert embedded is not None
            router_logits = F.linear(embedded, self.router)
        if self.routing != "random":
            router_logits = router_logits + self.router_bias
        router_logits = router_logits.reshape(-1, heads, self.slots)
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


def memory_for(config: ModelConfig, read: Read) -> Memory:
    channels = config.table_shape[2]
    return Memory(config.width, config.kv_heads, channels, config.slots, config.top_k, read, config.router)
