"""The shape of a model. Checkpoints and exports store these fields, so a new one needs a default."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from .backbone import Backbone
from .built_in import HiddenRouter, IdentityIndexer, Nanochat
from .indexer import Indexer
from .memory import Memory, RoutedMemory, Site
from .parts import Part
from .router import Router

# The fields that hold a part, with their kinds.
PART_FIELDS: dict[str, type[Part]] = {"backbone": Backbone, "memory": Memory, "router": Router, "indexer": Indexer}
NO_MEMORY = "none"
LONGEST_MATCH = 3  # that the copy head tells apart, in tokens
_VOCAB_MULTIPLE = 64
_LONGEST_WORDING = 128  # of a question to the bank, in tokens


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    context: int
    layers: int
    width: int
    head_dim: int
    kv_heads: int
    heads: int = 0  # 0: as many as fill the width
    hidden: int = 0  # of the dense feed-forward; 0: the backbone's rule
    tied: bool = False
    norm_eps: float = 0.0  # 0: the backbone's
    windows: str = "L"  # a repeating pattern of layers that see all of the context (L) or half (S)
    max_positions: int = 0  # that an export declares, if they are more than the context
    rope_base: float = 10_000.0
    rope_scaling: tuple[float, ...] = ()  # Llama 3's factor, low and high frequency factors, and original context
    document_mask: bool = False  # whether it was trained with packed documents kept apart, and so is scored that way
    copy_window: int = 0  # the last tokens that the copy head can point at; 0: the model has no such head

    backbone: Backbone = field(default_factory=Nanochat)
    memory: Memory | None = None
    router: Router = field(default_factory=HiddenRouter)  # only a routed memory has a use for it
    indexer: Indexer = field(default_factory=IdentityIndexer)
    memory_at: tuple[int, ...] = ()  # empty: every other layer, counted from the last
    indexed_vocab: int = 0  # the vocabulary for which the tables were made, if it has been resized since

    experts: int = 0  # 0: a dense feed-forward
    experts_per_token: int = 2
    shared_experts: int = 1
    expert_width: int = 0

    bank: str = ""  # ExplicitLM's: content, slot or prompt
    bank_entries: int = 0
    bank_length: int = 0
    bank_at: tuple[int, ...] = ()  # blocks after which it is read, besides the last
    bank_search: str = "names"  # or cells, exact
    bank_probes: int = 16
    bank_copy_spans: bool = False  # whether spans of text are found by the last tokens, and their next ones copied
    bank_exact_match: bool = False  # whether a listed wording cites its fact by rule. The next two need it
    bank_only_questions: bool = False  # whether it was trained on no text, and so has no answer but the bank's
    bank_sentences: bool = False  # whether a read of no entry leaves the backbone's prediction as it is

    def __post_init__(self) -> None:
        filled = {
            "heads": self.heads or self.width // self.head_dim,
            "hidden": self.hidden or self.backbone.default_hidden(self.width),
            "norm_eps": self.norm_eps or self.backbone.default_norm_eps,
        }
        for name, value in filled.items():
            object.__setattr__(self, name, value)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "ModelConfig":
        """Rebuild a config from `to_stored`'s values, after a trip through JSON. Its parts must be registered."""
        values: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()
        }
        parts = {name: kind.from_stored(stored[name]) for name, kind in PART_FIELDS.items() if stored.get(name)}
        values.update(parts)
        return cls(**values)

    def to_stored(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value.to_stored() if isinstance(value, Part) else value for name, value in values.items()}

    def transformers_fields(self) -> dict[str, Any]:
        """Return the shape under the names that transformers' configs give it."""
        return {
            "vocab_size": self.vocab_size,
            "hidden_size": self.width,
            "intermediate_size": self.hidden,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "rms_norm_eps": self.norm_eps,
            "max_position_embeddings": self.longest_input,
            "tie_word_embeddings": self.tied,
            "final_logit_softcapping": self.backbone.logit_cap or None,
            **self._window_fields(),
        }

    def _window_fields(self) -> dict[str, Any]:
        """Name the layers with the shortest window, if it hides any input. transformers counts a token's own place."""
        windows = [self.window(layer) for layer in range(self.layers)]
        short = {window for window in windows if window is not None and window + 1 < self.longest_input}
        if not short:
            return {}
        layer_types = ["sliding_attention" if window == min(short) else "full_attention" for window in windows]
        return {"layer_types": layer_types, "sliding_window": min(short) + 1}

    @property
    def parts(self) -> list[Part]:
        """The parts that the model uses."""
        if self.memory is None:
            return [self.backbone]
        routers = [self.router] if self.slots else []
        return [self.backbone, self.memory, *routers, self.indexer]

    @property
    def longest_input(self) -> int:
        """The tokens that the model is declared to read at once."""
        return max(self.max_positions, self.context)

    @property
    def padded_vocab(self) -> int:
        return self.vocab_size + -self.vocab_size % _VOCAB_MULTIPLE

    @property
    def as_indexed(self) -> "ModelConfig":
        """The config that the indexer is given. It keeps the first vocabulary, so that a resize moves no row."""
        return replace(self, vocab_size=self.indexed_vocab, indexed_vocab=0) if self.indexed_vocab else self

    @property
    def added_tokens(self) -> int:
        """The tokens that the indexer does not know. Each has a row of its own, behind the indexer's."""
        return max(0, self.vocab_size - self.indexed_vocab) if self.indexed_vocab else 0

    @property
    def offers_copies(self) -> bool:
        """Whether its prediction may be more than the head's."""
        return bool(self.copy_window or self.bank)

    @property
    def memory_kind(self) -> str:
        return NO_MEMORY if self.memory is None else self.memory.name

    @property
    def memory_site(self) -> Site | None:
        return None if self.memory is None else self.memory.site()

    @property
    def memory_layers(self) -> tuple[int, ...]:
        if self.memory is None:
            return ()
        return self.memory_at or tuple(range((self.layers - 1) % 2, self.layers, 2))

    @property
    def memory_states(self) -> dict[str, int]:
        """The tensors of which a memory layer needs earlier positions, by name, each with how far back."""
        if self.memory is None:
            return {}
        of_router = self.router.states(self) if self.slots else {}
        return {**self.memory.states(self), **of_router}

    @property
    def memory_reach(self) -> int:
        """The farthest that any of `memory_states` looks back."""
        return max([0, *self.memory_states.values()])

    @property
    def copy_reach(self) -> int:
        """The farthest that the copy head looks back: to its oldest candidate, and to the match before that."""
        return self.copy_window - 1 + LONGEST_MATCH if self.copy_window else 0

    @property
    def citation_reach(self) -> int:
        """The tokens that the bank's exact match looks at: an entry's fields, and a wording around them."""
        return self.bank_length + _LONGEST_WORDING if self.bank_exact_match else 0

    @property
    def slots(self) -> int:
        """The slots among which a router picks, or 0 if the model has no router."""
        return self.memory.slots if isinstance(self.memory, RoutedMemory) else 0

    @property
    def top_k(self) -> int:
        return self.memory.top_k if isinstance(self.memory, RoutedMemory) else 0

    @property
    def group_size(self) -> int:
        """Above 1, the model holds a map from tokens to groups of this size."""
        return self.indexer.tokens_per_group()

    @property
    def table_shape(self) -> tuple[int, int, int]:
        """[rows, vectors, channels] of each table."""
        vectors, channels = (0, 0) if self.memory is None else self.memory.row_shape(self)
        return self.indexer.table_rows(self.as_indexed) + self.added_tokens, vectors, channels

    @property
    def table_layers(self) -> dict[str, tuple[int, ...]]:
        """The layers that read each table, by the table's name among the weights."""
        if self.memory is None:
            return {}
        if self.indexer.shared:
            return {"table": self.memory_layers}
        owners = {"value": "attention.memory", "hidden": "memory", "feed_forward": "feed_forward"}
        return {f"blocks.{layer}.{owners[self.memory.site()]}.table": (layer,) for layer in self.memory_layers}

    @property
    def bank_layers(self) -> tuple[int, ...]:
        return tuple(sorted({*self.bank_at, self.layers - 1})) if self.bank else ()

    @property
    def blocks_read_embedding(self) -> bool:
        return self.backbone.reads_embedding or (self.slots > 0 and self.router.reads_embedding)

    @property
    def boundary_width(self) -> int:
        """Channels that pass from one pipeline stage to the next."""
        return 2 * self.width if self.blocks_read_embedding else self.width

    def window(self, layer: int) -> int | None:
        """Return how many positions back a layer sees, or None for all."""
        return self.backbone.window(self, layer)
