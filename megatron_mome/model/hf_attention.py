"""Attention in the exported class, where transformers may choose the function that computes it."""

from typing import Any

import torch
from torch import Tensor
from transformers import PretrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .attend import AttentionPlan, attend, plan_attention
from .boundaries import Boundaries

# Our own plan, or the name of one of transformers' functions with its dense mask.
Plan = AttentionPlan | tuple[str, Tensor | None]


def plan_as_configured(
    config: PretrainedConfig, boundaries: Boundaries, window: int | None, dtype: torch.dtype
) -> Plan:
    """Plan attention as a stock model does: with one dense mask, unless it is plainly causal.

    Packed examples make long sequences, so they take our own plan, whose memory is linear in the length.
    """
    if boundaries.is_packed:
        # No token looks farther back than the longest example reaches. As a window, that makes the time linear too.
        reach = int(boundaries.query_positions().max())
        window = reach if window is None else min(window, reach)
    plan = plan_attention(boundaries, window, dtype)
    if boundaries.documents is not None:
        return plan
    plainly_causal = all(field is None for field in plan)
    return config._attn_implementation, None if plainly_causal else boundaries.visible(window)


def attend_as_planned(layer: Any, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
    if isinstance(plan, AttentionPlan):
        return attend(layer, q, k, v, plan)
    implementation, mask = plan
    # "eager" is in no registry: each model brings its own, and here it computes what "sdpa" does.
    attention = ALL_ATTENTION_FUNCTIONS["sdpa" if implementation == "eager" else implementation]
    attended, _ = attention(layer, q, k, v, mask, scaling=q.shape[-1] ** -0.5)
    return attended.transpose(1, 2)
