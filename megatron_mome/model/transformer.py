"""The whole model, or the part of it that one pipeline stage holds."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .attention import Cache, Context
from .bank import Bank
from .bank_read import BankRead, BankUse, with_copies
from .block import Block
from .config import ModelConfig
from .feed_forward import MixtureOfExperts
from .loss import LOGIT_CAP, cap_logits
from .memory import Lookup, Memory, weight
from .ops import PLAIN_OPS, Ops, norm
from .rotary import rotary_table
from .rows import token_rows


class Part(NamedTuple):
    """What one module holds of a model. The part that starts at layer 0 has the embedding."""

    layers: range
    has_head: bool
    experts: range


class Transformer(nn.Module):
    """Weights start unset; `init.initialise_rows` or a checkpoint fills them. Tables are absent until `add_tables`."""

    def __init__(self, config: ModelConfig, ops: Ops = PLAIN_OPS, part: Part | None = None) -> None:
        super().__init__()
        self.config = config
        self.part = part = part or Part(range(config.layers), True, range(config.experts))
        self.recompute = False
        self.logit_cap = LOGIT_CAP if config.backbone == "nanochat" else 0.0
        self.groups: Tensor | None
        self.register_buffer("groups", None)
        self._embedding_name, self._head_name = ("tied_embedding",) * 2 if config.tied else ("embedding", "head")
        if 0 in part.layers:
            self.register_parameter(self._embedding_name, weight(config.padded_vocab, config.width))
        self.blocks = nn.ModuleDict({str(layer): Block(config, layer, len(part.experts), ops) for layer in part.layers})
        # The last read goes with the head, which copies from its entry.
        last = config.layers - 1
        here = [layer for layer in config.bank_layers if (part.has_head if layer == last else layer in part.layers)]
        self.bank_reads = nn.ModuleDict({str(layer): BankRead(config, layer) for layer in here})
        self.bank: Bank | None = None
        self.final_gain = weight(config.width) if part.has_head and config.backbone != "nanochat" else None
        if part.has_head and not hasattr(self, self._head_name):
            self.register_parameter(self._head_name, weight(config.padded_vocab, config.width))

    @property
    def input_matrix(self) -> Tensor:
        return getattr(self, self._embedding_name)

    @property
    def output_matrix(self) -> Tensor:
        return getattr(self, self._head_name)

    def numbered_blocks(self) -> Iterator[tuple[int, Block]]:
        return ((int(layer), block) for layer, block in self.blocks.items() if isinstance(block, Block))

    def memories(self) -> dict[int, Memory]:
        """The MoME layers."""
        found = {layer: block.memory or block.attention.memory for layer, block in self.numbered_blocks()}
        return {layer: memory for layer, memory in found.items() if isinstance(memory, Memory)}

    def mixtures(self) -> dict[int, MixtureOfExperts]:
        return {layer: block.moe for layer, block in self.numbered_blocks() if block.moe}

    def reads(self) -> list[BankRead]:
        return [read for read in self.bank_reads.values() if isinstance(read, BankRead)]

    def add_tables(self) -> None:
        """Hold whole tables and the bank, so that `forward` needs only tokens."""
        if self.config.bank:
            with self.output_matrix.device:
                self.bank = Bank(self.config)
        for name in self.config.table_layers:
            table = nn.Parameter(self.output_matrix.new_empty(self.config.table_shape))
            self.get_submodule(name.rpartition(".")[0]).register_parameter("table", table)
        if self.config.group_size > 1:
            self.groups = self.output_matrix.new_empty(self.config.vocab_size, dtype=torch.int32)

    def lookups(self, tokens: Tensor, previous: Tensor | None = None) -> dict[int, Lookup]:
        """Reads of the tables from `add_tables`. `previous` is as for `token_rows`."""
        rows = token_rows(tokens, self.config, previous, self.groups).flatten()
        return {
            layer: Lookup(self.get_parameter(name), rows)
            for name, layers in self.config.table_layers.items()
            for layer in layers
        }

    def allocate(self, device: torch.device, dtype: torch.dtype) -> None:
        """Leave the meta device, with matrices in `dtype`.

        Scales and biases stay fp32: they cost nothing, and bf16 is coarse near 1.
        """
        for parameter in self.parameters():
            if parameter.ndim > 1:
                parameter.data = parameter.data.to(dtype)
        self.to_empty(device=device)

    def forward(
        self,
        tokens: Tensor,
        lookups: Mapping[int, Lookup] | None = None,
        positions: Tensor | None = None,
        gaps: Tensor | None = None,
        cache: Cache | None = None,
        *,
        received: Tensor | None = None,
        counted: Tensor | None = None,
        loads: Tensor | None = None,
        use: BankUse | None = None,
    ) -> Tensor:
        """Map tokens [batch, seq] to the head's input [batch, seq, width].

        `gaps` [..., seq, keys] says how many positions each key lies behind each query, and is negative to hide it.
        Without it, attention is causal. A cache needs both it and `positions`.

        A part without the head returns [batch, seq, boundary_width], which the next part takes as `received`. The
        experts' choices of the `counted` tokens are added to `loads` [layers, experts]. With a bank that is copied
        from, the head's input is fp32 and has further channels, which `logits` takes too.
        """
        config = self.config
        if lookups is None:
            lookups = self.lookups(tokens)
        if use is None and self.bank is not None:
            use = BankUse(self.bank)
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)
        x, embedded = self._embed(tokens) if received is None else self._unpack(received)
        angles = rotary_table(positions, config, x.dtype)
        contexts = {
            window: Context(*angles, _mask(window, gaps, tokens), cache, counted)
            for window in {config.window(layer) for layer in self.part.layers}
        }
        for layer, block in self.numbered_blocks():
            run = partial(checkpoint, block, use_reentrant=False) if self.recompute and x.requires_grad else block
            x, load = run(x, embedded, contexts[config.window(layer)], lookups.get(layer))
            if loads is not None and load is not None:
                loads[layer] += load
            if layer in config.bank_layers[:-1]:
                x, _ = self.bank_reads[str(layer)](x, tokens, gaps, cache, use)
        if not self.part.has_head:
            return x if embedded is None else torch.cat([x, embedded], dim=-1)
        x, copies = self.reads()[-1](x, tokens, gaps, cache, use) if config.bank else (x, None)
        hidden = norm(x, self.final_gain, config.norm_eps)
        return hidden if copies is None else torch.cat([hidden, copies], dim=-1)

    def head_input(self, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        """What `forward` returned, as the state and what the bank offers for copying."""
        width = self.config.width
        if hidden.shape[-1] == width:
            return hidden, None
        return hidden[..., :width].to(self.output_matrix.dtype), hidden[..., width:]

    def logits(self, hidden: Tensor) -> Tensor:
        hidden, copies = self.head_input(hidden)
        logits = cap_logits(F.linear(hidden, self.output_matrix)[..., : self.config.vocab_size], self.logit_cap)
        return logits if copies is None else with_copies(logits, copies)

    def _embed(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        """The first state, and the normed embedding if blocks read it."""
        x = F.embedding(tokens, self.input_matrix)
        if not self.config.blocks_read_embedding:
            return x, None
        embedded = norm(x)
        # A view is another object, without which the first block would compile a graph of its own.
        return embedded.view_as(x) if self.config.backbone == "nanochat" else x, embedded

    def _unpack(self, received: Tensor) -> tuple[Tensor, Tensor | None]:
        x, *embedded = (part.contiguous() for part in received.split(self.config.width, dim=-1))
        return x.view_as(x), embedded[0] if embedded else None


def unallocated(config: ModelConfig, ops: Ops = PLAIN_OPS, tables: bool = True) -> Transformer:
    """A whole model on the meta device: names and shapes, until `allocate`."""
    with torch.device("meta"):
        model = Transformer(config, ops)
    if tables:
        model.add_tables()
    return model


def _mask(window: int | None, gaps: Tensor | None, tokens: Tensor) -> Tensor | None:
    if gaps is None:
        if window is None or tokens.shape[1] <= window + 1:
            return None
        places = torch.arange(tokens.shape[1], device=tokens.device, dtype=torch.int32)
        gaps = places[:, None] - places
    visible = gaps >= 0 if window is None else (gaps >= 0) & (gaps <= window)
    return visible if visible.ndim == 2 else visible[:, None]
