"""N-gram embeddings: the rows of a token's n-grams are as wide as the state, and each joins it behind its own gate."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .memory import Memory, Site
from .weights import ZERO, Linear, Start, Weight

if TYPE_CHECKING:
    from torch import Tensor

    from .config import ModelConfig
    from .layer import Layer
    from .memory_layer import MemoryInputs


class NgramEmbedding(Memory, name="ngram"):
    defaults = {"memory.layers": [0], "memory.hash_heads": 1, "optim.table_decay": 0.0}
    only_indexer = "engram"
    reads_several_rows = True

    def site(self) -> Site:
        return "hidden"

    def row_shape(self, config: ModelConfig) -> tuple[int, int]:
        return 1, config.width

    def table_start(self, config: ModelConfig) -> Start:
        return ZERO

    def weights(self, config: ModelConfig) -> dict[str, Weight]:
        return {"gate": Linear((config.indexer.rows_per_token, config.width), start=ZERO, group="head")}

    def forward(self, layer: Layer, target: Tensor, inputs: MemoryInputs) -> Tensor:
        gates = 2 * layer.gate(inputs.hidden).sigmoid()  # [batch, seq, rows]
        return target + (gates[..., None] * inputs.rows()).sum(-2)

    def describe(self) -> str:
        return "n-gram embeddings"
