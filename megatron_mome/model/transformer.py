"""The whole model, or the piece of it that one pipeline stage holds."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .attention import Context
from .bank import Bank
from .bank_read import BankRead, BankUse
from .block import Block
from .boundaries import Boundaries
from .cache import Cache, keep, layer_of_tokens
from .config import ModelConfig
from .copy_head import CopyHead
from .experts import MixtureOfExperts
from .init import table_weight
from .layer import Declared, Layer, declarations
from .memory_layer import Lookup, MemoryLayer
from .ops import PLAIN_OPS, Ops, norm
from .output import Output
from .past import EarlierKeys
from .rotary import rotary_table
from .rows import empty_constants, rows_by_layers
from .table import Table
from .weights import Embedding, Linear


class Piece(NamedTuple):
    """What one module holds of a model. The piece that starts at layer 0 has the embedding."""

    layers: range
    has_head: bool
    experts: range


class Transformer(Layer):
    """A model, or one piece of it. Its weights are unset until `init.initialise_rows` or a checkpoint fills them.

    Training hands it table rows and the bank with each pass. For inference, `add_tables` lets it hold them itself.
    """

    def __init__(
        self, config: ModelConfig, ops: Ops = PLAIN_OPS, piece: Piece | None = None, embedding_name: str | None = None
    ) -> None:
        super().__init__(config, ops)
        if piece is None:
            piece = Piece(layers=range(config.layers), has_head=True, experts=range(config.experts))
        self.piece = piece
        self.recompute = False  # whether the backward pass runs each block again, to save memory
        self.embedding_name = embedding_name or ("tied_embedding" if config.tied else "embedding")
        backbone = config.backbone
        vocab_shape = config.padded_vocab, config.width

        is_first = 0 in piece.layers
        if is_first or (piece.has_head and config.tied):
            group = backbone.tied_group if config.tied else "embedding"
            embedding = Embedding(vocab_shape, start=backbone.embedding_start(config), group=group)
            self.declare({self.embedding_name: embedding})
        if is_first:
            self.declare(backbone.input_weights(config))

        blocks = {str(layer): Block(config, ops, layer, held_experts=len(piece.experts)) for layer in piece.layers}
        self.blocks = nn.ModuleDict(blocks)
        self.bank_reads = nn.ModuleDict({str(layer): BankRead(config, ops, layer) for layer in self._bank_layers()})
        self.bank: Bank | None = None

        if piece.has_head:
            self.declare(backbone.norm_weights(config, "final"))
            if not config.tied:
                self.declare({"head": Linear(vocab_shape, start=backbone.head_start(config), group="head")})
        self.copy_head = CopyHead(config, ops) if piece.has_head and config.copy_window else None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def input_matrix(self) -> Tensor:
        return getattr(self, self.embedding_name).weight

    @property
    def output_matrix(self) -> Tensor:
        return self.input_matrix if self.config.tied else self.head.weight

    @property
    def constants(self) -> dict[str, Tensor]:
        """The indexer's constants, which come with `add_tables`."""
        return {name: getattr(self, name) for name in self.config.indexer.constant_shapes(self.config.as_indexed)}

    def numbered_blocks(self) -> Iterator[tuple[int, Block]]:
        """Yield this piece's blocks, each with its layer in the whole model."""
        return ((int(layer), cast(Block, block)) for layer, block in self.blocks.items())

    def memories(self) -> dict[int, MemoryLayer]:
        """Return the memories by layer."""
        return {
            layer: module
            for layer, block in self.numbered_blocks()
            for module in block.modules()
            if isinstance(module, MemoryLayer)
        }

    def mixtures(self) -> dict[int, MixtureOfExperts]:
        """Return the mixtures of experts by layer."""
        return {layer: block.moe for layer, block in self.numbered_blocks() if block.moe}

    def tables(self) -> dict[str, Any]:
        """Return the tables from `add_tables` by name. Each is a `Table`, unless a tool has wrapped it."""
        return {name: self.get_submodule(name) for name in self.config.table_layers}

    def reads(self) -> list[BankRead]:
        """Return this piece's reads of the bank, in their order."""
        return [cast(BankRead, read) for read in self.bank_reads.values()]

    def declarations(self) -> dict[str, Declared]:
        """Return the declarations of its weights and of all the model's tables, by stored name."""
        tables = {name: Declared(table_weight(self.config), in_memory=True) for name in self.config.table_layers}
        return dict(declarations(self)) | tables

    def add_tables(self, table_dtype: str | None = None) -> None:
        """Hold whole tables, the indexer's constants and the bank, so that `forward` needs only tokens."""
        config, embedding = self.config, self.input_matrix
        if config.bank:
            with embedding.device:
                self.bank = Bank(config)
        for name in config.table_layers:
            owner, _, attribute = name.rpartition(".")
            self.get_submodule(owner).add_module(attribute, Table(config.table_shape, embedding, table_dtype))
        for name, constant in empty_constants(config, embedding.device).items():
            self.register_buffer(name, constant)

    def allocate(self, device: torch.device, dtype: torch.dtype) -> None:
        """Leave the meta device, with matrices in `dtype`.

        Scales and biases stay fp32: they cost nothing, and bf16 is coarse near 1.
        """
        for parameter in self.parameters():
            if parameter.ndim > 1 and parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)
        # `to_empty` would import sympy, which takes a fifth of a short command's time.
        self._apply(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device=device))

    def forward(
        self,
        tokens: Tensor,
        boundaries: Boundaries | None = None,
        *,
        cache: Cache | None = None,
        positions: Tensor | None = None,
        lookups: Mapping[int, Lookup] | None = None,
        received: tuple[Tensor, Tensor | None] | None = None,
        counted: Tensor | None = None,
        loads: Tensor | None = None,
        use: BankUse | None = None,
        embeddings: Tensor | None = None,
        keep_states: bool = False,
    ) -> Output:
        """Run tokens [batch, seq], which by default are one document in each sequence.

        A `cache` needs `boundaries` that describe its keys. `positions` replaces theirs in the rotation alone.

        The trainer has arguments of its own:
        - `lookups` has the table rows for each memory layer.
        - `received` is the state and the embedding from the piece before.
        - `counted` [batch, seq] marks the scored tokens. Their choices of experts are added to `loads`
          [layers, experts], and only they count in an extra loss.
        - `use` has the bank, and what training knows about each position.

        `embeddings` [batch, seq, width] take the place of the tokens' own.
        With `keep_states`, the output also holds each block's input.
        """
        config = self.config

        # Fill in what the caller left out.
        if boundaries is None:
            boundaries = Boundaries.of(tokens)
        if lookups is None:
            lookups = self.lookups(tokens, boundaries, cache)
        if use is None and self.bank is not None:
            use = BankUse(self.bank)
        if positions is None:
            positions = boundaries.query_positions()

        # The state x is [batch, seq, width], and so is the normed embedding if blocks read it.
        x, embedded = self._embed(tokens, positions, embeddings) if received is None else received

        # What the blocks share is computed once: the rotation, where earlier keys are, and attention's plans.
        cos, sin = rotary_table(positions, config, x.dtype)
        earlier = EarlierKeys.of(boundaries, config) if lookups else None
        contexts = {}
        for window in {config.window(layer) for layer in self.piece.layers}:
            plan = self.ops.plan_attention(boundaries, window, x.dtype)
            contexts[window] = Context(cos=cos, sin=sin, plan=plan, cache=cache, counted=counted, earlier=earlier)

        states, extra_losses = [], []
        for layer, block in self.numbered_blocks():
            if keep_states:
                states.append(x)
            run = partial(checkpoint, block, use_reentrant=False) if self.recompute and x.requires_grad else block
            x, load, block_loss = run(x, embedded, contexts[config.window(layer)], lookups.get(layer))
            if loads is not None and load is not None:
                loads[layer] += load
            if block_loss is not None:
                extra_losses.append(block_loss)
            if layer in config.bank_layers[:-1]:
                x, _ = self.bank_reads[str(layer)](x, tokens, boundaries, cache, use)
        extra_loss = torch.stack(extra_losses).sum(0) if extra_losses else None
        if not self.piece.has_head:
            return Output(config, hidden=x, embedded=embedded, extra_loss=extra_loss)

        # The bank's last read goes with the head, to which it offers tokens for copying.
        copies = None
        if config.bank:
            x, copies = self.reads()[-1](x, tokens, boundaries, cache, use)
        x = x.to(cos.device)  # a `device_map` may have put the last block on another
        hidden = config.backbone.norm(self, "final", x).to(x.dtype)
        if self.copy_head is not None:
            copies = self.copy_head(hidden, tokens, boundaries, cache)
        return Output(config, hidden=hidden, head=self._head, copies=copies, extra_loss=extra_loss, states=states)

    def lookups(
        self, tokens: Tensor, boundaries: Boundaries | None = None, cache: Cache | None = None
    ) -> dict[int, Lookup]:
        """Return, by layer, the rows that the tokens read in the tables from `add_tables`."""
        config = self.config
        if config.memory is None:
            return {}
        if cache is not None and config.indexer.history:
            tokens = keep(cache, tokens[..., None], layer_of_tokens(config))[..., 0]
        wanted = rows_by_layers(tokens, config, config.memory_layers, boundaries, self.constants)
        dtype = self.input_matrix.dtype
        lookups: dict[int, Lookup] = {}
        for name, readers in config.table_layers.items():
            for layers, rows in wanted.items():
                if served := [layer for layer in layers if layer in readers]:
                    read = self.get_submodule(name)(rows.flatten()).to(dtype)
                    lookups |= dict.fromkeys(served, Lookup(read, torch.arange(len(read), device=read.device)))
        return lookups

    def _bank_layers(self) -> list[int]:
        """Return the layers after which this piece reads the bank. The last read goes with the head, which copies."""
        layers = [layer for layer in self.config.bank_layers[:-1] if layer in self.piece.layers]
        if self.config.bank and self.piece.has_head:
            layers.append(self.config.bank_layers[-1])
        return layers

    def _embed(self, tokens: Tensor, positions: Tensor, embeddings: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the first state, and the normed embedding if blocks read it."""
        x = getattr(self, self.embedding_name)(tokens) if embeddings is None else embeddings
        embedded = norm(x) if self.config.blocks_read_embedding else None
        return self.config.backbone.embed(self, x, embedded, positions).to(x.dtype), embedded

    def _head(self, hidden: Tensor) -> Tensor:
        """Return the raw logits [..., padded vocabulary]. An untied head is called as a module, for adapters."""
        return F.linear(hidden, self.input_matrix) if self.config.tied else self.head(hidden)


def unallocated(config: ModelConfig, ops: Ops = PLAIN_OPS, tables: bool = True) -> Transformer:
    """Return a whole model on the meta device, which has only names and shapes until `allocate`."""
    with torch.device("meta"):
        model = Transformer(config, ops)
    if tables:
        model.add_tables()
    return model
