"""The nanochat backbone."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .attention import Attention, Cache, Context, rotary_table
from .config import ModelConfig
from .feed_forward import FeedForward, MixtureOfExperts
from .loss import cap_logits
from .memory import Lookup, Memory, weight
from .ops import PLAIN_OPS, Ops, norm
from .rows import token_rows


class Part(NamedTuple):
    """What one module holds of a model. The part that starts at layer 0 has the embedding."""

    layers: range
    has_head: bool
    experts: range


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int, held_experts: int, ops: Ops) -> None:
        super().__init__()
        self.residual_scale = weight(1)
        self.skip_scale = weight(1)
        self.attention = Attention(config, layer, ops)
        self.feed_forward = None if config.experts else FeedForward(config.width, 4 * config.width, ops)
        self.moe = MixtureOfExperts(config, held_experts, ops) if config.experts else None

    def forward(
        self, x: Tensor, embedded: Tensor, context: Context, lookup: Lookup | None
    ) -> tuple[Tensor, Tensor | None]:
        """The new state, and the experts' load. It changes nothing else, so it can be compiled and run twice."""
        x = (self.residual_scale * x + self.skip_scale * embedded).to(x.dtype)
        x = x + self.attention(norm(x), context, lookup)
        if self.feed_forward is not None:
            return x + self.feed_forward(norm(x)), None
        assert self.moe is not None
        mixed, load = self.moe(norm(x), context.counted)
        return x + mixed, load


class Transformer(nn.Module):
    """Weights start unset; `init.initialise_rows` or a checkpoint fills them. Tables are absent until `add_tables`."""

    def __init__(self, config: ModelConfig, ops: Ops = PLAIN_OPS, part: Part | None = None) -> None:
        super().__init__()
        self.config = config
        self.part = part = part or Part(range(config.layers), True, range(config.experts))
        self.recompute = False
        self._embedding_name, self._head_name = ("tied_embedding",) * 2 if config.tied else ("embedding", "head")
        if 0 in part.layers:
            self.register_parameter(self._embedding_name, weight(config.padded_vocab, config.width))
        self.blocks = nn.ModuleDict({str(layer): Block(config, layer, len(part.experts), ops) for layer in part.layers})
        if part.has_head and not hasattr(self, self._head_name):
            self.register_parameter(self._head_name, weight(config.padded_vocab, config.width))

    @property
    def output_matrix(self) -> Tensor:
        return getattr(self, self._head_name)

    def numbered_blocks(self) -> Iterator[tuple[int, Block]]:
        return ((int(layer), block) for layer, block in self.blocks.items() if isinstance(block, Block))

    def memories(self) -> dict[int, Memory]:
        return {layer: block.attention.memory for layer, block in self.numbered_blocks() if block.attention.memory}

    def mixtures(self) -> dict[int, MixtureOfExperts]:
        return {layer: block.moe for layer, block in self.numbered_blocks() if block.moe}

    def add_tables(self) -> None:
        """Hold whole tables, so that `forward` needs no lookups."""
        for name in self.config.table_layers:
            table = nn.Parameter(self.output_matrix.new_empty(self.config.table_shape))
            self.get_submodule(name.rpartition(".")[0]).register_parameter("table", table)

    def lookups(self, rows: Tensor) -> dict[int, Lookup]:
        """Reads of the tables from `add_tables`."""
        return {
            layer: Lookup(self.get_parameter(name), rows.flatten())
            for name, layers in self.config.table_layers.items()
            for layer in layers
        }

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
        *,
        received: Tensor | None = None,
        counted: Tensor | None = None,
        loads: Tensor | None = None,
    ) -> Tensor:
        """Map tokens [batch, seq] to the head's input [batch, seq, width]. A cache needs positions and a mask.

        A part without the head returns [batch, seq, 2 * width], which the next part takes as `received`. The experts'
        choices of the `counted` tokens are added to `loads` [layers, experts].
        """
        if lookups is None:
            lookups = self.lookups(token_rows(tokens, self.config))
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)
        if mask is None and tokens.shape[1] > self.config.context + 1:
            mask = self.visible(positions, positions)
        if received is None:
            embedded = norm(F.embedding(tokens, getattr(self, self._embedding_name)))
            x = embedded.view_as(embedded)  # another object, or the first block would compile a graph of its own
        else:
            x, embedded = (half.contiguous() for half in received.chunk(2, dim=-1))
        context = Context(*rotary_table(positions, self.config.head_dim, x.dtype), mask, cache, counted)
        for layer, block in self.numbered_blocks():
            run = partial(checkpoint, block, use_reentrant=False) if self.recompute and x.requires_grad else block
            x, load = run(x, embedded, context, lookups.get(layer))
            if loads is not None and load is not None:
                loads[layer] += load
        return norm(x) if self.part.has_head else torch.cat([x, embedded], dim=-1)

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """The attention mask between two lists of positions: the past, as far back as the training context."""
        distance = queries[:, None] - keys
        return (distance >= 0) & (distance <= self.config.context)

    def logits(self, hidden: Tensor) -> Tensor:
        return cap_logits(F.linear(hidden, self.output_matrix)[..., : self.config.vocab_size])
