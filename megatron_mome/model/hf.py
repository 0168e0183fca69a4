"""The model as transformers' classes. An export carries this folder, and loads without megatron-mome."""

import sys
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from .config import ModelConfig
from .copies import Copies
from .hf_attention import attend_as_planned, plan_as_configured
from .hf_cache import CacheInUse, capacity_of
from .hf_inputs import number_examples, read_boundaries
from .hf_offload import Offloading
from .hf_tables import TablePlacing
from .hf_tools import introduce, refuse_distillation, with_copies_if_from_trl
from .hf_vllm import VLLM_OPS, is_in_vllm, prepare_for_vllm, run_in_vllm
from .init import initialise, table_weight
from .layer import Layer, named_weights
from .ops import PLAIN_OPS
from .output import Output
from .table import Table
from .transformer import Transformer
from .vocabulary import follow_vocabulary, resized_config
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


class MomePreTrainedModel(Offloading, TablePlacing, PreTrainedModel):
    config_class = MomeConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _supports_attention_backend = True
    _no_split_modules = ["Block"]

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, MomeForCausalLM):
            shape = module.model.transformer.config
            _initialise_unless_loaded(module.lm_head.weight, shape.backbone.head_start(shape))
        stored_ids = (buffer for buffer in module.buffers(recurse=False) if not buffer.is_floating_point())
        if not all(_is_loaded(buffer) or buffer.is_meta for buffer in stored_ids):
            body: Any = self.base_model
            body.lacks_stored_ids = True
        if isinstance(module, Layer):
            weights = named_weights(module)
            for name in module.declared.keys() & weights.keys():
                _initialise_unless_loaded(weights[name], module.declared[name].start)
        if isinstance(module, Table):
            shape = ModelConfig.from_stored(self.config.shape)
            _initialise_unless_loaded(module.weight, ZERO if module.quantiser else table_weight(shape).start)

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> nn.Embedding:
        """Do what transformers does, and give each added token a row of zeros in every table."""
        transformer: Any = self.base_model.transformer
        before = transformer.config
        size = before.vocab_size if new_num_tokens is None else new_num_tokens
        shape = resized_config(transformer, size + -size % (pad_to_multiple_of or 1))
        embedding = super().resize_token_embeddings(new_num_tokens, pad_to_multiple_of, mean_resizing)
        follow_vocabulary(transformer, shape)
        self.config.shape = shape.to_stored()

        if not mean_resizing and shape.vocab_size > before.vocab_size:
            added = slice(before.vocab_size, None)
            if (head := self.get_output_embeddings()) is not None:
                initialise(head.weight[added], shape.backbone.head_start(shape))
            initialise(embedding.weight[added], shape.backbone.embedding_start(shape))
        return embedding

    def _keep_vectors_in_fp32(self) -> None:
        """As in training. Call it after `post_init`, in which transformers 4 would take the names for modules."""
        vectors = [
            name for name, tensor in named_weights(self).items() if tensor.ndim == 1 and tensor.is_floating_point()
        ]
        self._keep_in_fp32_modules_strict = sorted({name.rpartition(".")[2] for name in vectors})


class MomeModel(MomePreTrainedModel):
    """The model without its head."""

    # An indexer's constants and a bank's entries have no initial value. They come only from stored weights.
    lacks_stored_ids = False

    def __init__(self, config: MomeConfig) -> None:
        super().__init__(config)
        assert config.shape is not None
        shape = ModelConfig.from_stored(config.shape)
        ops = PLAIN_OPS._replace(plan_attention=partial(plan_as_configured, config), attend=attend_as_planned)
        # PEFT's recipes and TRL find the embedding by the name that a Llama gives it.
        self.transformer = Transformer(shape, VLLM_OPS if is_in_vllm(config) else ops, embedding_name="embed_tokens")
        if not shape.tied:
            del self.transformer.head
        # Without the rows that pad the vocabulary in training.
        self.set_input_embeddings(nn.Embedding(shape.vocab_size, shape.width))
        self.transformer.add_tables(getattr(config, "table_dtype", None))
        self.gradient_checkpointing = False
        self.register_load_state_dict_post_hook(_note_stored_ids)
        self.post_init()
        self._keep_vectors_in_fp32()
        if is_in_vllm(config):
            prepare_for_vllm(self)

    def get_input_embeddings(self) -> nn.Module:
        return self.transformer.embed_tokens

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.transformer.embed_tokens = value

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> MomeModelOutput:
        """Take the arguments of transformers' own models. With `inputs_embeds`, the ids still choose a table's rows."""
        if is_in_vllm(self.config):
            hidden: Any = run_in_vllm(self, input_ids, position_ids)
            return MomeModelOutput(last_hidden_state=hidden)
        if self.lacks_stored_ids:
            raise ValueError(
                "This model's rows or bank depend on stored ids, which a config alone does not give. "
                "Load it with from_pretrained, or start a new model with `mome train`."
            )
        if kwargs.get("output_attentions"):
            raise ValueError("This model cannot give output_attentions: its attention never holds those weights.")
        tokens = self._tokens(input_ids, inputs_embeds)

        cache = past_key_values if cache is None else cache
        is_given = cache is not None
        recomputes = self.gradient_checkpointing and self.training
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        if use_cache and not is_given and not recomputes:
            cache = DynamicCache()
        if cache is None:
            in_use, boundaries = None, read_boundaries(tokens, attention_mask)
        else:
            in_use = CacheInUse(cache, self.config.num_hidden_layers, tokens, kwargs.get("cache_position"))
            boundaries = in_use.boundaries(tokens, attention_mask)
        if (examples := number_examples(tokens, boundaries, attention_mask, position_ids, kwargs)) is not None:
            if is_given:
                raise ValueError("Packed examples cannot go into a cache, which would forget where each begins.")
            cache, in_use, boundaries = None, None, replace(boundaries, documents=examples)

        keep_states = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        self.transformer.recompute = recomputes and cache is None
        output = self.transformer(
            tokens, boundaries, cache=in_use, positions=position_ids, embeddings=inputs_embeds, keep_states=keep_states
        )
        states = (*output.states, output.hidden) if keep_states else None
        results: dict[str, Any] = {"last_hidden_state": output.hidden, "hidden_states": states, _CACHE_NAME: cache}
        return MomeModelOutput(**results, copies=output.copies)

    def _tokens(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        """Return the ids [batch, seq], or zeros in their place for a model that only embeds them."""
        if inputs_embeds is None:
            if input_ids is None:
                raise ValueError("Give input_ids.")
            return input_ids
        if input_ids is not None:
            if input_ids.shape != inputs_embeds.shape[:2]:
                raise ValueError("input_ids and inputs_embeds must have the same batch size and length.")
            return input_ids
        shape = self.transformer.config
        if shape.memory is not None or shape.offers_copies:
            raise ValueError(
                "This model cannot run on inputs_embeds alone: its memory, bank or copy head looks up token ids. "
                "Give input_ids too. To tune it, use LoRA and not a method with virtual tokens."
            )
        return torch.zeros(inputs_embeds.shape[:2], dtype=torch.int64, device=inputs_embeds.device)


class MomeForCausalLM(MomePreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.transformer.embed_tokens.weight"}

    def __init__(self, config: MomeConfig) -> None:
        super().__init__(config)
        self.model = MomeModel(config)
        shape = self.model.transformer.config
        self.lm_head = nn.Linear(shape.width, shape.vocab_size, bias=False)
        self.post_init()
        self._keep_vectors_in_fp32()
        introduce(config.model_type, MomeForCausalLM.__name__)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward" and self.model.transformer.config.offers_copies:
            value = with_copies_if_from_trl(value)
        super().__setattr__(name, value)

    def get_output_embeddings(self) -> nn.Module:
        if self.model.transformer.config.offers_copies:
            refuse_distillation(caller=sys._getframe(1).f_globals.get("__name__", ""))
        return self.lm_head

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Take the arguments of transformers' own causal models."""
        cache = past_key_values if cache is None else cache
        body = self.model(
            input_ids,
            attention_mask,
            position_ids,
            cache,
            use_cache,
            inputs_embeds=inputs_embeds,
            return_dict=True,
            **kwargs,
        )
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.output_of(body).at(slice(None), kept).logits
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1], **kwargs)
        results: dict[str, Any] = {"loss": loss, "logits": logits, "hidden_states": body.hidden_states}
        return CausalLMOutputWithPast(**results, **{_CACHE_NAME: body.get(_CACHE_NAME)})

    def output_of(self, body: MomeModelOutput) -> Output:
        """Put the head on what the model without it returned."""
        return Output(self.model.transformer.config, body["last_hidden_state"], self.lm_head, body.copies)

    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None = None, **kwargs: Any) -> Tensor | None:
        """Keep the mask 2-D for a static cache, where `generate` would make it 4-D, and give it the cache's length."""
        if attention_mask is None:
            return None
        empty = capacity_of(kwargs[_CACHE_NAME]) - attention_mask.shape[1]
        return F.pad(attention_mask, (0, max(0, empty)))


def _note_stored_ids(model: MomeModel, keys: Any) -> None:
    """Run after `load_state_dict`, whose result is `keys`."""
    if not keys.missing_keys:
        model.lacks_stored_ids = False


def _is_loaded(tensor: Tensor) -> bool:
    return getattr(tensor, "_is_hf_initialized", False)


def _initialise_unless_loaded(tensor: Tensor, start: Any) -> None:
    if not _is_loaded(tensor):
        initialise(tensor, start)
