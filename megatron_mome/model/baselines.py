"""The memories without a router that the paper compares MoME with. STEM is in `feed_forward`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import ModelConfig
from .memory import GATE_CHANNELS, Lookup, weight


def read_rows(lookup: Lookup, like: Tensor) -> Tensor:
    """Each token's whole row, in the shape and type of `like`."""
    table = lookup.table
    assert isinstance(table, Tensor)
    if torch.is_grad_enabled() and table.requires_grad:
        # A frequent row's gradient is a sum of thousands of terms, which 16 bits cannot hold.
        table = table.to(torch.promote_types(table.dtype, torch.float32))
    return F.embedding(lookup.rows, table.flatten(1)).to(like.dtype).view(like.shape)


class ValueEmbedding(nn.Module):
    """Adds a vector of the token's row to each value head, behind MoME's gate."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate = weight(config.kv_heads, min(GATE_CHANNELS, config.width))

    def matrices(self) -> list[Tensor]:
        return [self.gate]

    def inject(self, values: Tensor, logits: Tensor, lookup: Lookup, embedded: Tensor | None) -> Tensor:
        return values + 2 * logits[..., : len(self.gate), None].sigmoid() * read_rows(lookup, values)


class StateEmbedding(nn.Module):
    """Adds the row to the hidden state: Bigram through a gate for each head's channels, PLE as it is."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.memory_scale = weight(1)
        self.gate = weight(config.heads, min(GATE_CHANNELS, config.width)) if config.baseline == "bigram" else None

    def join_state(self, x: Tensor, normed: Tensor, lookup: Lookup, embedded: Tensor | None) -> Tensor:
        row = read_rows(lookup, x)
        if self.gate is not None:
            gates = 2 * F.linear(normed[..., : self.gate.shape[1]], self.gate).sigmoid()
            row = (gates[..., None] * row.unflatten(-1, (len(self.gate), -1))).flatten(-2)
        return (x + self.memory_scale * row).to(x.dtype)
