"""The shape of a model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    context: int
    layers: int
    width: int
    head_dim: int
    kv_heads: int
    slots: int = 0  # 0: no memory
    top_k: int = 2
    bigram_factor: int = 0  # 0: a row for each token, and a table for each memory layer
    tied: bool = False
    experts: int = 0  # 0: a dense feed-forward
    experts_per_token: int = 2
    shared_experts: int = 1
    expert_width: int = 0

    @property
    def heads(self) -> int:
        return self.width // self.head_dim

    @property
    def padded_vocab(self) -> int:
        return self.vocab_size + -self.vocab_size % 64

    @property
    def memory_layers(self) -> range:
        """Every other layer, counted from the last."""
        return range((self.layers - 1) % 2, self.layers if self.slots else 0, 2)

    @property
    def table_shape(self) -> tuple[int, int, int]:
        return self.padded_vocab * max(1, self.bigram_factor), self.slots, self.head_dim

    @property
    def table_layers(self) -> dict[str, range]:
        """By a table's parameter name, the layers that read it."""
        if self.bigram_factor and self.memory_layers:
            return {"table": self.memory_layers}
        return {f"blocks.{layer}.attention.memory.table": range(layer, layer + 1) for layer in self.memory_layers}
