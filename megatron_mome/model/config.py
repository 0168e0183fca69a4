"""The shape of a model. Checkpoints and exports store these fields, so a new one needs a default."""

from dataclasses import dataclass

GAINLESS_EPS = 2.0**-23


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    context: int
    layers: int
    width: int
    head_dim: int
    kv_heads: int
    slots: int = 0  # 0: no MoME
    top_k: int = 2
    bigram_factor: int = 0  # 0: rows by token, and a table for each memory layer
    tied: bool = False
    experts: int = 0  # 0: a dense feed-forward
    experts_per_token: int = 2
    shared_experts: int = 1
    expert_width: int = 0
    backbone: str = "nanochat"  # or llama, qwen3
    heads: int = 0  # 0: as many as fill the width
    hidden: int = 0  # of the dense feed-forward; 0: four times the width
    norm_eps: float = GAINLESS_EPS
    windows: str = "L"  # nanochat's pattern of layers that see all of the context (L) or half (S)
    max_positions: int = 0  # that an export declares; 0: the context
    rope_base: float = 10_000.0
    rope_scaling: tuple[float, ...] = ()  # Llama 3's factor, low and high frequency factors, and original context
    baseline: str = ""  # a memory without a router: value, stem, bigram or ple
    memory_at: tuple[int, ...] = ()  # empty: every other layer, counted from the last
    router: str = "hidden"  # or value, token, random
    injection: str = "value"  # or hidden
    group_size: int = 1  # tokens that share a row
    bank: str = ""  # ExplicitLM's: content, slot or prompt
    bank_entries: int = 0
    bank_length: int = 0
    bank_at: tuple[int, ...] = ()  # blocks after which it is read, besides the last
    bank_search: str = "names"  # or cells, exact
    bank_probes: int = 16

    def __post_init__(self) -> None:
        filled = {"heads": self.heads or self.width // self.head_dim, "hidden": self.hidden or 4 * self.width}
        # JSON turns tuples into lists.
        filled_lists = {name: tuple(getattr(self, name)) for name in ("rope_scaling", "memory_at", "bank_at")}
        for name, value in (filled | filled_lists).items():
            object.__setattr__(self, name, value)

    @property
    def padded_vocab(self) -> int:
        return self.vocab_size + -self.vocab_size % 64

    @property
    def memory_kind(self) -> str:
        return self.baseline or ("mome" if self.slots else "none")

    @property
    def memory_layers(self) -> tuple[int, ...]:
        if self.memory_kind == "none":
            return ()
        return self.memory_at or tuple(range((self.layers - 1) % 2, self.layers, 2))

    @property
    def memory_site(self) -> str:
        """What the memory joins: the attention's values, the hidden state or the feed-forward."""
        sites = {"value": "value", "stem": "feed_forward", "bigram": "hidden", "ple": "hidden"}
        return sites.get(self.baseline, self.injection)

    @property
    def table_shape(self) -> tuple[int, int, int]:
        rows = self.padded_vocab * max(1, self.bigram_factor)
        if self.group_size > 1:
            rows = -(-self.vocab_size // self.group_size)
        match self.baseline:
            case "value":
                return rows, self.kv_heads, self.head_dim
            case "stem":
                return rows, 1, self.hidden
            case "bigram":
                return rows, self.heads, self.width // self.heads
            case "ple":
                return rows, 1, self.width
        return rows, self.slots, self.head_dim if self.injection == "value" else self.width // self.kv_heads

    @property
    def table_layers(self) -> dict[str, tuple[int, ...]]:
        """By a table's parameter name, the layers that read it."""
        if self.bigram_factor and self.memory_layers:
            return {"table": self.memory_layers}
        owner = {"value": "attention.memory", "hidden": "memory", "feed_forward": "feed_forward"}[self.memory_site]
        return {f"blocks.{layer}.{owner}.table": (layer,) for layer in self.memory_layers}

    @property
    def bank_layers(self) -> tuple[int, ...]:
        return tuple(sorted({*self.bank_at, self.layers - 1})) if self.bank else ()

    @property
    def blocks_read_embedding(self) -> bool:
        return self.backbone == "nanochat" or self.router == "token"

    @property
    def boundary_width(self) -> int:
        """Channels that pass from one pipeline stage to the next."""
        return 2 * self.width if self.blocks_read_embedding else self.width

    def window(self, layer: int) -> int | None:
        """How many positions back a layer sees. None is all."""
        if self.backbone != "nanochat":
            return None
        short = self.windows[layer % len(self.windows)] == "S" and layer < self.layers - 1
        return self.context // 2 if short else self.context
