"""The nanochat backbone."""

import math
from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import Attention, Cache, Context, rotary_table
from .config import ModelConfig
from .loss import cap_logits
from .memory import Lookup, Memory, weight
from .ops import PLAIN_OPS, Ops, norm
from .rows import identity_rows


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int, ops: Ops) -> None:
        super().__init__()
        self.compute = ops.feed_forward
        self.up = weight(hidden, width)
        self.down = weight(width, hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.compute(x, self.up, self.down)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int, ops: Ops) -> None:
        super().__init__()
        self.residual_scale = weight(1)
        self.skip_scale = weight(1)
        self.attention = Attention(config, layer, ops)
        self.feed_forward = FeedForward(config.width, 4 * config.width, ops)

    def forward(self, x: Tensor, embedded: Tensor, context: Context, lookup: Lookup | None) -> Tensor:
        x = (self.residual_scale * x + self.skip_scale * embedded).to(x.dtype)
        x = x + self.attention(norm(x), context, lookup)
        return x + self.feed_forward(norm(x))


class Transformer(nn.Module):
    """Weights start unset; `init.initialise_rows` or a checkpoint fills them. Tables are absent until `add_tables`."""

    def __init__(self, config: ModelConfig, ops: Ops = PLAIN_OPS) -> None:
        super().__init__()
        self.config = config
        self.embedding = weight(config.padded_vocab, config.width)
        self.blocks = nn.ModuleList(Block(config, layer, ops) for layer in range(config.layers))
        self.head = weight(config.padded_vocab, config.width)

    def memories(self) -> Iterator[tuple[int, Memory]]:
        return zip(
            self.config.memory_layers, (part for part in self.modules() if isinstance(part, Memory)), strict=True
        )

    def add_tables(self) -> None:
        """Hold whole tables, so that `forward` needs no lookups."""
        for _, memory in self.memories():
            memory.table = nn.Parameter(memory.router.new_empty(self.config.table_shape))

    def compute_in(self, dtype: torch.dtype) -> None:
        """Cast the matrices. Scales and biases stay fp32: they cost nothing, and bf16 is coarse near 1."""
        for parameter in self.parameters():
            if parameter.ndim > 1:
                parameter.data = parameter.data.to(dtype)

    def forward(
        self,
        tokens: Tensor,
        lookups: Mapping[int, Lookup] | None = None,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """Map tokens [batch, seq] to the head's input [batch, seq, width]. A cache needs positions and a mask."""
        if lookups is None:
            rows = identity_rows(tokens.flatten(), self.config.padded_vocab)
            lookups = {layer: Lookup(memory.table, rows) for layer, memory in self.memories()}
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)
        if mask is None and tokens.shape[1] > self.config.context + 1:
            mask = self.visible(positions, positions)
        context = Context(*rotary_table(positions, self.config.head_dim, self.head.dtype), mask, cache)
        embedded = norm(F.embedding(tokens, self.embedding))
        x = embedded.view_as(embedded)  # another object, or the first block would compile a graph of its own
        for layer, block in enumerate(self.blocks):
            x = block(x, embedded, context, lookups.get(layer))
        return norm(x)

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """The attention mask between two lists of positions: the past, as far back as the training context."""
        distance = queries[:, None] - keys
        return (distance >= 0) & (distance <= self.config.context)

    def logits(self, hidden: Tensor) -> Tensor:
        return cap_logits(F.linear(hidden, self.head)[..., : self.config.vocab_size])


def count_parameters(config: ModelConfig) -> int:
    tables = len(config.memory_layers) * math.prod(config.table_shape)
    return tables + sum(parameter.numel() for parameter in _outline(config).parameters())


def flops_per_token(config: ModelConfig) -> int:
    """Training FLOPs as the paper counts them: lookups and scales are free, and attention is not halved."""
    multiplied = sum(
        parameter.numel()
        for name, parameter in _outline(config).named_parameters()
        if not name.endswith(("embedding", "_scale"))
    )
    return 6 * multiplied + 12 * config.width * config.layers * config.context


def _outline(config: ModelConfig) -> Transformer:
    with torch.device("meta"):
        return Transformer(config)
