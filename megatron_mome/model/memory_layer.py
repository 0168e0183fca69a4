"""One layer's memory: the module that holds its weights, and what the memory and its router can read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .config import ModelConfig
from .extra_loss import summed
from .layer import Layer
from .ops import LinearLayer, Ops
from .past import Past
from .read import route
from .weights import Linear


class Lookup(NamedTuple):
    """What a memory layer reads: a table or any part of one, and each token's index into it."""

    # [rows, slots, channels], or a function that fetches the slots with the best of scores [tokens, heads, slots].
    table: Tensor | Callable[[Tensor], Tensor]
    rows: Tensor  # [batch * seq * rows for each token]
    order: Tensor | None = None  # the stable argsort of `rows`, if known


class MemoryCall(NamedTuple):
    """What a block hands to its memory, at whichever site that is."""

    lookup: Lookup
    embedded: Tensor | None
    counted: Tensor | None  # [batch, seq]: the scored tokens; None outside training
    losses: list[Tensor]  # where extra losses are gathered, as `summed` gives them
    past: Past


class MemoryLayer(Layer):
    """The table is here only for inference. In training, its rows arrive with each call."""

    in_memory = True

    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        super().__init__(config, ops)
        assert config.memory is not None
        self.memory = config.memory
        if config.slots:
            self.declare(config.router.weights(config))
        self.declare(self.memory.weights(config))
        self._joined = [name for name, weight in self.declared.items() if isinstance(weight, Linear) and weight.joined]
        self.top_k = config.top_k

    def projections(self) -> list[LinearLayer]:
        """Return the layers that read the block's normed input, for the caller to apply with its own."""
        return [getattr(self, name) for name in self._joined]

    def forward(self, target: Tensor, hidden: Tensor, call: MemoryCall, product: Tensor | None = None) -> Tensor:
        """`hidden` is the block's normed input, and `product` begins with its `projections`, if the caller has them."""
        projected = {}
        if self._joined:
            if product is None:
                product = self.ops.project(hidden, self.projections())
            sizes = [self.declared[name].shape[0] for name in self._joined]
            *outputs, _ = product.split([*sizes, product.shape[-1] - sum(sizes)], dim=-1)
            projected = dict(zip(self._joined, outputs, strict=True))
        inputs = MemoryInputs(hidden, projected, self, call)
        return self.memory.forward(self, target, inputs).to(target.dtype)

    def pick(self, router_logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the slots [..., top_k] that these logits choose, and their weights."""
        return self.config.router.pick(router_logits, self.top_k) or route(router_logits, self.top_k)

    def read(self, values: Tensor, router_logits: Tensor, gate_logits: Tensor, lookup: Lookup) -> Tensor:
        """Do what `read.memory_read` does, under the router's rule. Analyses wrap this method."""
        picks = self.config.router.pick(router_logits, self.top_k)
        if picks is None:
            scores = wanted = router_logits
        else:
            slots, weights = picks
            nothing = torch.zeros_like(router_logits, dtype=weights.dtype)
            scores, wanted = nothing.scatter(-1, slots, weights), nothing.scatter(-1, slots, 1)
        table = lookup.table if isinstance(lookup.table, Tensor) else lookup.table(wanted)
        weighted = picks is not None
        return self.ops.read(values, scores, gate_logits, table, lookup.rows, self.top_k, lookup.order, weighted)


@dataclass(frozen=True)
class MemoryInputs:
    """What a memory and its router can read in one forward pass. Tensors begin with [batch, seq]."""

    hidden: Tensor  # the block's normed input
    projected: dict[str, Tensor]  # the outputs of the layers that were declared as `joined`, by name
    _layer: MemoryLayer
    _call: MemoryCall

    @property
    def embedded(self) -> Tensor:
        """The tokens' normed embedding."""
        if self._call.embedded is None:
            raise ValueError("A router that reads inputs.embedded must set reads_embedding = True.")
        return self._call.embedded

    @property
    def counted(self) -> Tensor:
        """True for the tokens whose prediction is scored, and false for padding."""
        if self._call.counted is None:
            return torch.ones(self.hidden.shape[:2], dtype=torch.bool, device=self.hidden.device)
        return self._call.counted

    def rows(self) -> Tensor:
        """Return each token's whole row, as [batch, seq, vectors, channels]. Several rows join their vectors."""
        table, rows, order = self._call.lookup
        if not isinstance(table, Tensor):
            raise ValueError("This memory reads whole rows, so it needs memory.fetch=rows.")
        read = self._layer.ops.read_rows(table, rows, order).to(self.hidden.dtype)
        return read.view(*self.hidden.shape[:2], -1, table.shape[-1])

    def earlier(self, name: str, state: Tensor, distances: Sequence[int]) -> list[Tensor]:
        """Return `state` [batch, seq, channels] as it was each of `distances` positions before each token.

        It is zero before the start of the token's document. Padding and other branches are passed over, and decoding
        keeps what it needs. The part must declare `name` in its `states`.
        """
        return self._call.past.look_back(name, state, distances)

    def add_routed_slots(self, heads: Tensor, gate_logits: Tensor) -> Tensor:
        """Add to `heads` [batch, seq, kv_heads, channels] the mix of the slots that the model's router picks for each.

        The mix is scaled by twice the sigmoid of `gate_logits` [batch, seq, kv_heads].
        """
        router_logits = self._layer.config.router.logits(self._layer, heads, self)
        values, router_logits, gate_logits = (tensor.flatten(0, 1) for tensor in (heads, router_logits, gate_logits))
        return self._layer.read(values, router_logits, gate_logits, self._call.lookup).view(heads.shape)

    def add_loss(self, losses: Tensor) -> None:
        """Train on a loss for each token [batch, seq], or for each sequence [batch], averaged over the whole step."""
        if self._call.counted is not None:
            self._call.losses.append(summed(losses, self._call.counted))
