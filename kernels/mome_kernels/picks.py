"""Which slots of a table the routed read will use, so that only those need to be fetched."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mome_kernels.launching import ceil_div, on_device_of, padded, require_contiguous, require_shape
from mome_kernels.routing import load_logits, ranking_keys, take_best

_BLOCK_PAIRS = 64


@triton.jit(do_not_specialize=["pair_count", "row_count"], do_not_specialize_on_alignment=["rows"])
def _pick_kernel(
    picked: tl.tensor,
    logits: tl.tensor,
    rows: tl.tensor,
    logit_strides: tl.tuple,
    pair_count: tl.int32,
    row_count: tl.int32,
    HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
) -> None:
    pair = tl.program_id(0) * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)
    live = pair < pair_count
    row = tl.load(rows + pair // HEADS, live, other=-1).to(tl.int64)
    logit = load_logits(logits, logit_strides, pair // HEADS, pair % HEADS, live, SLOTS, BLOCK_SLOTS, 1)
    key = ranking_keys(logit, SLOTS)
    for _ in tl.static_range(TOP_K):
        slot, _best, key = take_best(key)
        # Programs that meet at a slot all write the same value.
        tl.store(picked + row * SLOTS + slot, 1, (row >= 0) & (row < row_count))


def pick_slots(router_logits: Tensor, rows: Tensor, row_count: int, top_k: int) -> Tensor:
    """[row_count, M], true where `memory_read` with these logits [T, H, M] and rows [T] reads a slot."""
    tokens, heads, slots = router_logits.shape
    require_shape((tokens,), rows=rows)
    require_contiguous(rows=rows)
    picked = torch.zeros(row_count, slots, dtype=torch.uint8, device=rows.device)
    with on_device_of(router_logits, rows):
        _pick_kernel[(ceil_div(tokens * heads, _BLOCK_PAIRS),)](
            *(picked, router_logits, rows, router_logits.stride(), tokens * heads, row_count),
            *(heads, slots, top_k, _BLOCK_PAIRS, padded(slots)),
        )
    return picked.view(torch.bool)
