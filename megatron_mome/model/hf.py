"""The model as a transformers class. An export carries this folder, and loads without megatron-mome."""

from dataclasses import fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

# transformers copies only the files that this one names.
from .attention import Attention  # noqa: F401
from .bank import Bank  # noqa: F401
from .bank_choice import Guide  # noqa: F401
from .bank_codes import scrambled  # noqa: F401
from .bank_read import BankRead  # noqa: F401
from .bank_search import Query  # noqa: F401
from .bank_window import Window  # noqa: F401
from .baselines import read_rows  # noqa: F401
from .block import Block  # noqa: F401
from .config import ModelConfig
from .dispatch import choice_map  # noqa: F401
from .feed_forward import FeedForward  # noqa: F401
from .init import initialise
from .loss import cap_logits  # noqa: F401
from .memory import Memory  # noqa: F401
from .ops import Ops  # noqa: F401
from .read import route  # noqa: F401
from .rotary import rotate  # noqa: F401
from .rows import NO_TOKEN
from .transformer import Transformer

# transformers renamed it within release 5.
_CACHE_NAME = "cache" if "cache" in {field.name for field in fields(CausalLMOutputWithPast)} else "past_key_values"


class MomeConfig(PretrainedConfig):
    """`shape` holds the fields of ModelConfig."""

    model_type = "mome"
    keys_to_ignore_at_inference = ["cache", "past_key_values"]  # noqa: RUF012

    def __init__(self, shape: dict[str, Any] | None = None, use_cache: bool = True, **others: Any) -> None:
        self.shape, self.use_cache = shape, use_cache
        super().__init__(**others)


class MomeForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = MomeConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True

    def __init__(self, config: MomeConfig) -> None:
        super().__init__(config)
        assert config.shape is not None
        self.model = Transformer(ModelConfig(**config.shape))
        self.model.add_tables()
        self.gradient_checkpointing = False
        self.post_init()
        # As in training. Set only now, since transformers 4 refuses a name that this model happens to lack.
        self._keep_in_fp32_modules_strict = ["balance", "router_bias", "residual_scale", "skip_scale", "memory_scale"]

    def _init_weights(self, module: nn.Module) -> None:
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if name not in ("groups", "entries") and not getattr(tensor, "_is_hf_initialized", False):
                initialise(tensor, name, self.model.config)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Any = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """As for transformers' own causal models. Tables are read by token, so there is no `inputs_embeds`."""
        cache = past_key_values if cache is None else cache
        if cache is None and (self.config.use_cache if use_cache is None else use_cache) and not self.training:
            cache = DynamicCache()
        if kwargs.get("inputs_embeds") is not None or (cache is not None and not isinstance(cache, DynamicCache)):
            raise ValueError("This model needs input_ids, and no other cache than a DynamicCache.")
        length = input_ids.shape[1]
        history = self._history(input_ids, attention_mask, cache)
        real = history != NO_TOKEN
        places = real.cumsum(1) - 1
        gaps = None
        if 1 < length < history.shape[1] or self._hides_keys(real, length):
            gaps = torch.where(real[:, None], places[:, -length:, None].int() - places[:, None].int(), -1)
        previous = F.pad(history, (1, 0), value=NO_TOKEN)[:, -length - 1 : -1]
        positions = places[:, -length:].clamp(min=0) if position_ids is None else position_ids
        self.model.recompute = self.gradient_checkpointing and self.training and cache is None
        hidden = self.model(input_ids, self.model.lookups(input_ids, previous), positions, gaps, cache)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.model.logits(hidden[:, kept])
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1], **kwargs)
        outputs: dict[str, Any] = {"loss": loss, "logits": logits, _CACHE_NAME: cache}
        return CausalLMOutputWithPast(**outputs)

    def _history(self, tokens: Tensor, attention_mask: Tensor | None, cache: Any) -> Tensor:
        """All tokens so far, with NO_TOKEN for padding.

        They are kept as one more layer of the cache, so that beams reorder and crop them with the rest.
        """
        if cache is not None:
            layer = self.model.config.layers
            cache.layers.extend(DynamicLayer() for _ in range(layer + 1 + len(self.model.reads()) - len(cache.layers)))
            tokens = cache.update(tokens[:, None, :, None], tokens[:, None, :, None], layer)[0][:, 0, :, 0]
        if attention_mask is None:
            return tokens
        if attention_mask.shape != tokens.shape:
            raise ValueError(f"attention_mask must be {list(tokens.shape)}: one flag for each token, cached or new.")
        return tokens.masked_fill(attention_mask == 0, NO_TOKEN)

    def _hides_keys(self, real: Tensor, length: int) -> bool:
        """Whether plain causal attention would see padding, or cached keys past a window."""
        window = min(self.model.config.window(layer) or real.shape[1] for layer in self.model.part.layers)
        padding_before_text = bool((real[:, 1:] & ~real[:, :-1]).any())
        return padding_before_text or (length < real.shape[1] and real.shape[1] > window + 1)
