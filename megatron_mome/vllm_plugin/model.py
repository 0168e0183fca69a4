"""vLLM's Transformers backend, with room in the cache for the layers that recall earlier tokens.

The export's own code does the rest: see `model/hf_vllm.py` and `model/recall.py`.
"""

from typing import Any

from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.transformers import TransformersForCausalLM
from vllm.model_executor.models.utils import maybe_prefix

from megatron_mome.vllm_plugin.runners import refuse_unchecked_runner

_FIRST_EXPORT_VERSION = 3


class MomeForCausalLM(TransformersForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        config = vllm_config.model_config.hf_config
        if config.format_version < _FIRST_EXPORT_VERSION:
            raise ValueError("This export is too old for vLLM. Renew it with `mome export FOLDER --out NEW_FOLDER`.")
        config.has_vllm_plugin = True
        super().__init__(vllm_config=vllm_config, prefix=prefix)

        if len(self.model.recall):
            refuse_unchecked_runner(vllm_config)
        for layer, module in self.model.recall.items():
            # With the shape of the model's own layers, it shares their kind of cache block.
            module.attn = Attention(
                num_heads=config.num_attention_heads,
                head_size=config.head_dim,
                scale=config.head_dim**-0.5,
                num_kv_heads=config.num_key_value_heads,
                cache_config=vllm_config.cache_config,
                prefix=maybe_prefix(prefix, f"model.recall.{layer}.attn"),
            )
