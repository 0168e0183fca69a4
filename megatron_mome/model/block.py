"""One layer of any backbone."""

from torch import Tensor, nn

from .attention import Attention, Context
from .baselines import StateEmbedding
from .config import ModelConfig
from .feed_forward import FeedForward, GatedFeedForward, MixtureOfExperts
from .memory import Lookup, Memory, memory_for, weight
from .ops import Ops, norm


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int, held_experts: int, ops: Ops) -> None:
        super().__init__()
        nanochat = config.backbone == "nanochat"
        site = config.memory_site if layer in config.memory_layers else None
        self.eps = config.norm_eps
        self.residual_scale, self.skip_scale = (weight(1) if nanochat else None for _ in range(2))
        self.attention_gain, self.feed_forward_gain = (None if nanochat else weight(config.width) for _ in range(2))
        self.memory: Memory | StateEmbedding | None = None
        if site == "hidden":
            self.memory = memory_for(config, ops.read) if config.slots else StateEmbedding(config)
        self.attention = Attention(config, layer, ops)
        self.feed_forward: FeedForward | GatedFeedForward | None = None
        if nanochat and not config.experts:
            self.feed_forward = FeedForward(config.width, config.hidden, ops)
        elif not config.experts:
            self.feed_forward = GatedFeedForward(config.width, config.hidden, stem=site == "feed_forward")
        self.moe = MixtureOfExperts(config, held_experts, ops) if config.experts else None

    def forward(
        self, x: Tensor, embedded: Tensor | None, context: Context, lookup: Lookup | None
    ) -> tuple[Tensor, Tensor | None]:
        """The new state, and the experts' load. It changes nothing else, so it can be compiled and run twice."""
        if self.residual_scale is not None:
            assert self.skip_scale is not None and embedded is not None
            x = (self.residual_scale * x + self.skip_scale * embedded).to(x.dtype)
        if self.memory is not None:
            assert lookup is not None
            x = self.memory.join_state(x, norm(x, self.attention_gain, self.eps), lookup, embedded)
        x = x + self.attention(norm(x, self.attention_gain, self.eps), embedded, context, lookup)
        normed = norm(x, self.feed_forward_gain, self.eps)
        if self.feed_forward is not None:
            return x + self.feed_forward(normed, lookup), None
        assert self.moe is not None
        mixed, load = self.moe(normed, context.counted)
        return x + mixed, load
