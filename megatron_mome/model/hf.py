"""The model as transformers' classes. An export carries this folder, and loads without megatron-mome."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .attend import plan_attention
from .boundaries import NOWHERE, Boundaries
from .cache import layer_count
from .config import ModelConfig
from .copies import Copies
from .init import initialise, table_weight
from .layer import Layer, named_weights
from .ops import PLAIN_OPS
from .output import Output
from .table import Table
from .transformer import Transformer
from .weights import ZERO

# transformers renamed it within release 5.
_CACHE_NAME = "cache" if "cache" in {field.name for field in fields(CausalLMOutputWithPast)} else "past_key_values"


class MomeConfig(PretrainedConfig):
    """`shape` is what the model is built from. transformers' usual fields follow from it, for tools to read."""

    model_type = "mome"
    keys_to_ignore_at_inference = ["cache", "past_key_values"]

    def __init__(self, shape: dict[str, Any] | None = None, use_cache: bool = True, **others: Any) -> None:
        self.shape, self.use_cache = shape, use_cache
        usual = {} if shape is None else ModelConfig.from_stored(shape).transformers_fields()
        super().__init__(**usual | others)


@dataclass
class MomeModelOutput(BaseModelOutputWithPast):
    copies: Copies | None = None  # from a bank or the copy head


class MomePreTrainedModel(PreTrainedModel):
    config_class = MomeConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["Block"]

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, MomeForCausalLM):
            shape = module.model.transformer.config
            _initialise_unless_loaded(module.lm_head.weight, shape.backbone.head_start(shape))
        if isinstance(module, Layer):
            weights = named_weights(module)
            for name in module.declared.keys() & weights.keys():
                _initialise_unless_loaded(weights[name], module.declared[name].start)
        if isinstance(module, Table):
            shape = ModelConfig.from_stored(self.config.shape)
            _initialise_unless_loaded(module.weight, ZERO if module.quantiser else table_weight(shape).start)

    def _keep_vectors_in_fp32(self) -> None:
        """As in training. Call it after `post_init`, in which transformers 4 would take the names for modules."""
        vectors = [
            name for name, tensor in named_weights(self).items() if tensor.ndim == 1 and tensor.is_floating_point()
        ]
        self._keep_in_fp32_modules_strict = sorted({name.rpartition(".")[2] for name in vectors})


class MomeModel(MomePreTrainedModel):
    """The model without its head. Tables are read by token, so there is no `inputs_embeds`."""

    def __init__(self, config: MomeConfig) -> None:
        super().__init__(config)
        assert config.shape is not None
        shape = ModelConfig.from_stored(config.shape)
        self.transformer = Transformer(shape, PLAIN_OPS._replace(plan_attention=self._mask, attend=_attend))
        if not shape.tied:
            del self.transformer.head
        # Without the rows that pad the vocabulary in training.
        self.set_input_embeddings(nn.Embedding(shape.vocab_size, shape.width))
        self.transformer.add_tables(getattr(config, "table_dtype", None))
        self.gradient_checkpointing = False
        self.post_init()
        self._keep_vectors_in_fp32()

    def get_input_embeddings(self) -> nn.Module:
        return getattr(self.transformer, self.transformer.embedding_name)

    def set_input_embeddings(self, value: nn.Module) -> None:
        setattr(self.transformer, self.transformer.embedding_name, value)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        cache: Any = None,
        **kwargs: Any,
    ) -> MomeModelOutput:
        cache = past_key_values if cache is None else cache
        if cache is None and (self.config.use_cache if use_cache is None else use_cache) and not self.training:
            cache = DynamicCache()
        if kwargs.get("inputs_embeds") is not None or (cache is not None and not isinstance(cache, DynamicCache)):
            raise ValueError("This model needs input_ids, and no other cache than a DynamicCache.")
        if cache is not None:
            layers = layer_count(self.transformer.config)
            cache.layers.extend(DynamicLayer() for _ in range(layers - len(cache.layers)))
        boundaries = _boundaries(input_ids, attention_mask, 0 if cache is None else cache.get_seq_length())
        keep_states = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        self.transformer.recompute = self.gradient_checkpointing and self.training and cache is None
        output = self.transformer(input_ids, boundaries, cache=cache, positions=position_ids, keep_states=keep_states)
        states = (*output.states, output.hidden) if keep_states else None
        results: dict[str, Any] = {"last_hidden_state": output.hidden, "hidden_states": states, _CACHE_NAME: cache}
        return MomeModelOutput(**results, copies=output.copies)

    def _mask(self, boundaries: Boundaries, window: int | None, dtype: torch.dtype) -> tuple[str, Tensor | None]:
        """Plan attention as a stock model does: with one dense mask, unless it is plainly causal."""
        plainly_causal = all(field is None for field in plan_attention(boundaries, window, dtype))
        return self.config._attn_implementation, None if plainly_causal else boundaries.visible(window)


class MomeForCausalLM(MomePreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.transformer.tied_embedding.weight"}

    def __init__(self, config: MomeConfig) -> None:
        super().__init__(config)
        self.model = MomeModel(config)
        shape = self.model.transformer.config
        self.lm_head = nn.Linear(shape.width, shape.vocab_size, bias=False)
        self.post_init()
        self._keep_vectors_in_fp32()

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
        """Take the arguments of transformers' own causal models."""
        cache = past_key_values if cache is None else cache
        body = self.model(input_ids, attention_mask, position_ids, cache, use_cache, **kwargs)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        output = Output(self.model.transformer.config, body.last_hidden_state, self.lm_head, body.copies)
        logits = output.at(slice(None), kept).logits
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1], **kwargs)
        results: dict[str, Any] = {"loss": loss, "logits": logits, "hidden_states": body.hidden_states}
        return CausalLMOutputWithPast(**results, **{_CACHE_NAME: body.get(_CACHE_NAME)})


def _boundaries(tokens: Tensor, attention_mask: Tensor | None, cached: int) -> Boundaries:
    batch, length = tokens.shape
    boundaries = Boundaries(length, cached + length, tokens.device)
    if attention_mask is None:
        return boundaries
    if attention_mask.shape != (batch, boundaries.keys):
        raise ValueError(f"attention_mask must be {[batch, boundaries.keys]}: one flag for each token, cached or new.")
    real = attention_mask != 0
    # Padding at the end is after every real token, and so hidden already.
    if not (real[:, 1:] & ~real[:, :-1]).any():
        return boundaries
    return replace(boundaries, positions=torch.where(real, real.cumsum(1) - 1, NOWHERE).int())


def _attend(layer: Any, q: Tensor, k: Tensor, v: Tensor, plan: tuple[str, Tensor | None]) -> Tensor:
    implementation, mask = plan
    # "eager" is in no registry: each model brings its own, and here it computes what "sdpa" does.
    attention = ALL_ATTENTION_FUNCTIONS["sdpa" if implementation == "eager" else implementation]
    attended, _ = attention(layer, q, k, v, mask, scaling=q.shape[-1] ** -0.5)
    return attended.transpose(1, 2)


def _initialise_unless_loaded(tensor: Tensor, start: Any) -> None:
    if not getattr(tensor, "_is_hf_initialized", False):
        initialise(tensor, start)
