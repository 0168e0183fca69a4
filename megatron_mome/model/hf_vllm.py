"""How the exported class runs inside vLLM's Transformers backend. It imports nothing of vLLM.

vLLM builds the model without its head, swaps its linear layers, and calls it with the new tokens of all requests end
to end, as [1, tokens]. Only attention knows which request a token belongs to, or what came before it. So whatever else
looks at earlier positions would be wrong without an error, and is refused here.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from . import built_in
from .boundaries import Boundaries
from .config import ModelConfig
from .ops import PLAIN_OPS, LinearLayer
from .recall import recall_layers, recall_tokens
from .transformer import Transformer

_ELSEWHERE = "Serve it with `transformers serve`."


def _project(x: Tensor, layers: Sequence[LinearLayer]) -> Tensor:
    """Do what `ops.project` does, with vLLM's layers too, which call their width `input_size`."""
    widths = [getattr(layer, "input_size", None) or layer.in_features for layer in layers]
    return torch.cat([layer(x[..., :width]) for layer, width in zip(layers, widths, strict=True)], dim=-1)


VLLM_OPS = PLAIN_OPS._replace(
    project=_project,
    plan_attention=lambda boundaries, window, dtype: None,
    attend=lambda layer, q, k, v, plan: layer.paged(q, k, v),
)


def is_in_vllm(config: PretrainedConfig) -> bool:
    return config._attn_implementation == "vllm"


class PagedAttention(nn.Module):
    """Attention over vLLM's cache, which it finds by reading the source of `forward`. It scales as usual."""

    def __init__(self, config: PretrainedConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer_idx = config, layer

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Map q [1, heads, tokens, head_dim] and k, v [1, kv_heads, tokens, head_dim] to the shape of q."""
        attention = ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation]
        attended, _ = attention(self, q, k, v, None)  # [tokens, heads * head_dim]
        return attended.view(1, -1, q.shape[1], q.shape[3]).transpose(1, 2)


def prepare_for_vllm(model: Any) -> None:
    """Refuse a `MomeModel` that vLLM would compute wrongly, and give any other what vLLM looks for."""
    config, transformer = model.config, model.transformer
    shape: ModelConfig = transformer.config
    engine = sys.modules["vllm.config"].get_current_vllm_config()
    _refuse_past_states(shape)
    _refuse_other_windows(shape, config, engine.model_config.max_model_len)
    _refuse_engine_options(engine)

    for layer, block in transformer.numbered_blocks():
        block.attention.paged = PagedAttention(config, layer)
    # Our plug-in gives these layers their share of the cache, and says so in the config.
    layers = range(shape.layers, shape.layers + recall_layers(shape))
    if layers and not getattr(config, "has_vllm_plugin", False):
        raise ValueError(
            f"This model's rows (memory.rows={shape.indexer.name}) depend on earlier tokens, so vLLM needs the plug-in "
            "that comes with megatron-mome. Install that package beside vLLM, and leave out --model-impl."
        )
    model.recall = nn.ModuleDict({str(layer): PagedAttention(config, layer) for layer in layers})
    _allocate_fixed_tensors(transformer)


def run_in_vllm(model: Any, tokens: Tensor | None, positions: Tensor | None) -> Tensor:
    """Return the last state [1, tokens, width] of a `MomeModel`, for ids and positions [1, tokens]."""
    assert tokens is not None and positions is not None
    transformer: Transformer = model.transformer
    lookups = None
    if len(model.recall):
        dtype = transformer.input_matrix.dtype
        ids, exists = recall_tokens(tokens[0], positions[0], list(model.recall.values()), transformer.config, dtype)
        # Each token ends a short sequence of its own, in which places before its request began are another document.
        lookups = transformer.lookups(ids, Boundaries(1, ids.shape[1], ids.device, documents=exists.int()))
    return transformer(tokens, positions=positions, lookups=lookups).hidden


def _refuse_past_states(shape: ModelConfig) -> None:
    if shape.bank:
        what = "a bank"
    elif shape.copy_window:
        what = "the copy head (model.copy_window)"
    elif shape.memory is not None and shape.memory_states:
        what = f"{shape.memory.describe()}, which keeps the states {', '.join(shape.memory_states)}"
    elif type(shape.backbone) not in vars(built_in).values():
        what = f"the backbone {shape.backbone.name}, since a plug-in's backbone may mix in earlier tokens"
    else:
        return
    raise ValueError(f"vLLM keeps earlier positions for attention alone, so it cannot run {what}. {_ELSEWHERE}")


def _refuse_other_windows(shape: ModelConfig, config: PretrainedConfig, longest: int) -> None:
    """vLLM takes each layer's window from the config, which can state only one length."""
    layer_types = getattr(config, "layer_types", None)
    for layer in range(shape.layers):
        window = shape.window(layer)
        trained = longest if window is None else min(window + 1, longest)
        slides = layer_types is None or layer_types[layer] == "sliding_attention"
        stated = getattr(config, "sliding_window", None) if slides else None
        served = min(stated or longest, longest)
        if served != trained:
            raise ValueError(
                f"Layer {layer} of this model sees {trained:,} tokens, and vLLM would show it {served:,}. "
                f"Give --max-model-len {min(trained, served)} or less."
            )


def _refuse_engine_options(engine: Any) -> None:
    parallel = engine.parallel_config
    options = {
        "--tensor-parallel-size": parallel.tensor_parallel_size > 1,
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--enable-prompt-embeds": engine.model_config.enable_prompt_embeds,
    }
    for option, is_set in options.items():
        if is_set:
            raise ValueError(f"This model needs token ids and all of its heads on each device; leave out {option}.")


def _allocate_fixed_tensors(transformer: Transformer) -> None:
    """vLLM allocates only parameters, and all in its own type. So quantised tables become buffers, allocated here."""
    for module in transformer.modules():
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, tensor in tensors:
            if not tensor.requires_grad:
                delattr(module, name)
                dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
                module.register_buffer(name, torch.empty(tensor.shape, dtype=dtype))
