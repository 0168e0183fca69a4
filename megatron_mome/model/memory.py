"""The base of all memories: a table whose rows tokens look up, and the way in which a row joins a block."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Literal

from .parts import Part, setting
from .weights import ZERO, Linear, Start, Weight

if TYPE_CHECKING:
    from torch import Tensor

    from .config import ModelConfig
    from .layer import Layer
    from .memory_layer import MemoryInputs

# What a memory changes: the attention's values [batch, seq, kv_heads, head_dim], or the hidden state
# [batch, seq, width] before the attention. At `feed_forward` it is given the gate [batch, seq, hidden], and returns
# what takes the place of the up projection.
Site = Literal["value", "hidden", "feed_forward"]

GATE_CHANNELS = 32


class Memory(Part):
    key = "memory.kind"
    # The name of the only indexer that it works with, if there is just one.
    only_indexer: ClassVar[str] = ""
    # Whether it can take the rows of an indexer that gives a token several.
    reads_several_rows: ClassVar[bool] = False

    def site(self) -> Site:
        raise NotImplementedError

    def row_shape(self, config: ModelConfig) -> tuple[int, int]:
        """Return how many vectors a row of the table holds, and their channels."""
        raise NotImplementedError

    def weights(self, config: ModelConfig) -> dict[str, Weight]:
        """Declare the weights of one memory layer, apart from its table."""
        return {}

    def table_start(self, config: ModelConfig) -> Start:
        """Return how the table starts. One that joins a trained model starts at zero instead."""
        return config.backbone.table_start(config)

    def states(self, config: ModelConfig) -> dict[str, int]:
        """Name the tensors that it hands to `inputs.earlier`, each with the most positions that it looks back."""
        return {}

    def forward(self, layer: Layer, target: Tensor, inputs: MemoryInputs) -> Tensor:
        """Return what takes the place of `target`, the tensor at its site. `layer` holds its weights."""
        raise NotImplementedError

    def describe(self) -> str:
        return self.name

    def unused_parameters(self, config: ModelConfig) -> int:
        """Return how many parameters its paper counts for the model beyond those that it holds."""
        return 0


class RoutedMemory(Memory):
    """A memory in whose rows the model's router picks some slots for each key/value head."""

    slots: int = setting(6, "Slots in a row, among which the router picks (the MoME paper's M)", least=1, most=256)
    top_k: int = setting(
        2, "Slots that each head reads (K); one is weighted by a softmax, several by normalised sigmoids", 1
    )

    def check(self, config: ModelConfig) -> None:
        if self.top_k > self.slots:
            raise ValueError(f"memory.top_k={self.top_k} exceeds memory.slots={self.slots}; lower it or add slots.")


def gate(config: ModelConfig, heads: int) -> Linear:
    """Declare the paper's gate, which gives each head a logit from the first channels of the normed input."""
    return Linear((heads, min(GATE_CHANNELS, config.width)), start=ZERO, group="matrix", joined=True)


def require_whole_heads(config: ModelConfig, heads: int) -> None:
    if config.width % heads:
        raise ValueError(f"This memory deals model.width={config.width} to {heads} heads; make it a multiple.")
