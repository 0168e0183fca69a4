"""Attention over packed documents that spends nothing on pairs from different ones.

The model's own masked attention is the definition, and takes over wherever these two ways do not apply:

- On a GPU in bf16, PyTorch's FlashAttention for sequences of varied length takes all documents in one call.
- On a CPU, outside compiled code, the documents of long sequences go one by one.
"""

from functools import cache
from inspect import signature
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_mome.model.attend import AttentionPlan, attend, plan_attention, with_all_heads
from megatron_mome.model.boundaries import Boundaries

# FlashAttention trains such heads on every GPU that it runs on.
_HEAD_MULTIPLE, _WIDEST_HEAD = 8, 192
_FIRST_FLASH_GPU = 8, 0  # Ampere
_NO_WINDOW = -1


class PackedPlan(NamedTuple):
    """What the layers with one window share in a pass over packed documents."""

    edges: Tensor  # int32 [documents + 1]: where each begins among the batch's tokens, and where the last ends
    masked: AttentionPlan  # which has the window, and holds no mask
    flash: bool


def plan_packed(
    boundaries: Boundaries, window: int | None, dtype: torch.dtype, flash: bool = False
) -> AttentionPlan | PackedPlan:
    """Do what `plan_attention` does, for `attend_packed`. `flash` allows the GPU's kernel."""
    if not boundaries.is_packed:
        return plan_attention(boundaries, window, dtype)
    if window is not None and boundaries.keys <= window + 1:
        window = None
    if flash and dtype == torch.bfloat16 and _has_flash(boundaries.device):
        edges = _edges(boundaries)
        torch._dynamo.maybe_mark_dynamic(edges, 0)  # so that compiled blocks take any number of documents
        return PackedPlan(edges, AttentionPlan(boundaries=boundaries, window=window), flash=True)
    masked = plan_attention(boundaries, window, dtype)
    is_short = masked.mask is not None
    if is_short or boundaries.device.type != "cpu":
        return masked
    return PackedPlan(_edges(boundaries), masked, flash=False)


def attend_packed(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, plan: AttentionPlan | PackedPlan) -> Tensor:
    """Do what `attend` does."""
    if not isinstance(plan, PackedPlan):
        return attend(layer, q, k, v, plan)
    head_dim = q.shape[-1]
    if plan.flash and head_dim % _HEAD_MULTIPLE == 0 and head_dim <= _WIDEST_HEAD:
        return _with_flash(q, k, v, plan)
    # The documents' lengths would make compiled code anew at each step.
    if q.is_cpu and not torch.compiler.is_compiling():
        return _one_by_one(layer, q, k, v, plan)
    return attend(layer, q, k, v, plan.masked)


@cache
def _has_flash(device: torch.device) -> bool:
    if device.type != "cuda" or not torch.backends.cuda.is_flash_attention_available():
        return False
    from torch.nn.attention.varlen import varlen_attn

    takes_a_window = "window_size" in signature(varlen_attn).parameters  # early builds of torch 2.11 may not
    return takes_a_window and torch.cuda.get_device_capability(device) >= _FIRST_FLASH_GPU


def _edges(boundaries: Boundaries) -> Tensor:
    """Return `PackedPlan.edges`. It waits for the device, to learn their number."""
    begins = (boundaries.query_positions() == 0).flatten()
    return F.pad(begins, (0, 1), value=True).nonzero().flatten().int()


def _with_flash(q: Tensor, k: Tensor, v: Tensor, plan: PackedPlan) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    batch, _, length, _ = q.shape
    window = _NO_WINDOW if plan.masked.window is None else plan.masked.window
    q, k, v = (_by_token(each).contiguous() for each in (q, *with_all_heads(k, v, q.shape[1])))
    # The sequence's length stands for the longest document's, which would differ from step to step.
    attended = varlen_attn(q, k, v, plan.edges, plan.edges, length, length, window_size=(window, 0))
    assert isinstance(attended, Tensor)
    return _by_sequence(attended, batch)


def _one_by_one(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, plan: PackedPlan) -> Tensor:
    lengths = plan.edges.diff().tolist()
    queries, keys, values = (_by_token(each).split(lengths) for each in (q, k, v))
    attended = []
    for length, *document in zip(lengths, queries, keys, values, strict=True):
        alone = plan_attention(Boundaries(length, length, q.device), plan.masked.window, q.dtype)
        own_q, own_k, own_v = (_by_sequence(each, batch=1) for each in document)
        attended.append(_by_token(attend(layer, own_q, own_k, own_v, alone)))
    return _by_sequence(torch.cat(attended), len(q))


def _by_token(x: Tensor) -> Tensor:
    """Map [batch, heads, seq, head_dim] to [batch * seq, heads, head_dim]."""
    return x.transpose(1, 2).flatten(0, 1)


def _by_sequence(x: Tensor, batch: int) -> Tensor:
    """Undo `_by_token`."""
    return x.unflatten(0, (batch, -1)).transpose(1, 2)
