"""Causal attention within a window and within boundaries, in memory that is linear in the sequence's length.

No mask covers a long sequence. Its queries go in blocks, each over only the keys that it could see.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .boundaries import Boundaries

_QUERY_BLOCK = 256
# Up to this many pairs of a query and a key, a pass builds one mask, which spares each layer those of its blocks.
_WHOLE_MASK_PAIRS = 2**19


class AttentionPlan(NamedTuple):
    """What the layers with one window share in a pass. With no field set, attention is plainly causal."""

    mask: Tensor | None = None  # for all queries and keys
    band: Tensor | None = None  # [block, window + block]: the additive mask that every block of a window has
    boundaries: Boundaries | None = None  # from which each block gets a mask of its own
    window: int | None = None


def plan_attention(boundaries: Boundaries, window: int | None, dtype: torch.dtype) -> AttentionPlan:
    if boundaries.is_plain and window is not None and boundaries.keys <= window + 1:
        window = None
    uncached = boundaries.queries == boundaries.keys
    if boundaries.is_plain and window is None and (uncached or boundaries.queries == 1):
        return AttentionPlan()
    fills_blocks = boundaries.queries > _QUERY_BLOCK
    if boundaries.is_plain and uncached and fills_blocks:
        assert window is not None
        one_block = Boundaries(_QUERY_BLOCK, window + _QUERY_BLOCK, boundaries.device)
        return AttentionPlan(band=_additive(one_block.visible(window)[0, 0], dtype), window=window)
    if not fills_blocks or boundaries.queries * boundaries.keys <= _WHOLE_MASK_PAIRS:
        return AttentionPlan(mask=_additive(boundaries.visible(window), dtype))
    return AttentionPlan(boundaries=boundaries, window=window)


def attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, plan: AttentionPlan) -> Tensor:
    """Map q [batch, heads, queries, head_dim] and k, v [batch, kv_heads, keys, head_dim] to the shape of q.

    Only transformers' attention functions have a use for `layer`.
    """
    if plan.band is None and plan.boundaries is None:
        return _attention(q, k, v, plan.mask)
    if q.is_cuda:
        # Given a mask and grouped heads, PyTorch may fall back to a kernel that keeps every score.
        k, v = with_all_heads(k, v, q.shape[1])
    if plan.band is not None:
        assert plan.window is not None
        return _within_window(q, k, v, plan.band, plan.window)
    assert plan.boundaries is not None
    return _within_boundaries(q, k, v, plan.boundaries, plan.window)


def with_all_heads(k: Tensor, v: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """Repeat grouped keys and values [batch, kv_heads, keys, head_dim], so that each query head has its own."""
    repeats = heads // k.shape[1]
    if repeats == 1:
        return k, v
    return k.repeat_interleave(repeats, dim=1), v.repeat_interleave(repeats, dim=1)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    causal = mask is None and q.shape[2] > 1
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=k.shape[1] != q.shape[1])


def _within_window(q: Tensor, k: Tensor, v: Tensor, band: Tensor, window: int) -> Tensor:
    # The first queries see all that is before them.
    first, later = q.split([window, q.shape[2] - window], dim=2)
    blocks = [_attention(first, k[:, :, :window], v[:, :, :window], None)]
    for index, queries in enumerate(later.split(_QUERY_BLOCK, dim=2)):
        count = queries.shape[2]
        keys = slice(index * _QUERY_BLOCK, index * _QUERY_BLOCK + window + count)
        # A view, so that the backward pass keeps one mask for all blocks.
        blocks.append(_attention(queries, k[:, :, keys], v[:, :, keys], band[:count, : window + count]))
    return torch.cat(blocks, dim=2)


def _within_boundaries(q: Tensor, k: Tensor, v: Tensor, boundaries: Boundaries, window: int | None) -> Tensor:
    def block(q: Tensor, k: Tensor, v: Tensor, queries: slice, keys: slice) -> Tensor:
        return _attention(q, k, v, boundaries.visible(window, queries, keys))

    blocks = []
    for index, some in enumerate(q.split(_QUERY_BLOCK, dim=2)):
        queries = slice(index * _QUERY_BLOCK, index * _QUERY_BLOCK + some.shape[2])
        keys = _keys_in_reach(boundaries, window, queries)
        arguments = some, k[:, :, keys], v[:, :, keys], queries, keys
        # The backward pass builds each mask again, since all of them together would be the dense one.
        blocks.append(checkpoint(block, *arguments, use_reentrant=False) if q.requires_grad else block(*arguments))
    return torch.cat(blocks, dim=2)


def _keys_in_reach(boundaries: Boundaries, window: int | None, queries: slice) -> slice:
    if boundaries.query_keys is not None:
        return slice(None)
    cached = boundaries.keys - boundaries.queries
    if window is None or boundaries.positions is not None:
        return slice(cached + queries.stop)
    return slice(max(0, cached + queries.start - window), cached + queries.stop)


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """PyTorch would convert a boolean mask anew in each layer, and keep every copy for the backward pass."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
