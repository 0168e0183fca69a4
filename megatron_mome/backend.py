"""Where a run computes: the device, the number type, and Triton kernels or their plain PyTorch twins."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_mome.compilers import require_c_compiler, uses_triton_on_gpus
from megatron_mome.device import choose_device
from megatron_mome.fp8 import FIRST_FP8_GPU, with_fp8
from megatron_mome.model.loss import CrossEntropy, capped_cross_entropy
from megatron_mome.model.ops import LinearLayer, Ops, feed_forward, project_joined
from megatron_mome.model.read import best_indices
from megatron_mome.optim.adamw import table_update
from megatron_mome.optim.sparse import adamw_rows, gather_current, rowwise_rows
from megatron_mome.packed_attention import attend_packed, plan_packed
from megatron_mome.settings.architecture import model_config
from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.schema import Settings

# With fewer tokens, the fused feed-forward has too few tiles to fill a GPU.
_FUSED_TOKENS = 2048
# From this share of a shard's rows on, updating all of them is faster than catching up those that are read. The first
# follows from the bytes that each way moves, and the second from `mome bench update` on a CPU.
WHOLE_UPDATE_FROM = {"triton": 0.7, "torch": 0.1}


@dataclass(frozen=True)
class Kernels:
    name: str
    ops: Ops
    cross_entropy: CrossEntropy
    pick_slots: Callable[[Tensor, Tensor, int, int], Tensor]
    table_update: Callable[..., None]
    whole_update_from: float
    gather_current: Callable[..., None]
    adamw_rows: Callable[..., None]
    rowwise_rows: Callable[..., None]
    gather_rows: Callable[[Tensor, Tensor, Tensor], object]
    add_rows: Callable[[Tensor, Tensor, Tensor], object]
    sum_segments: Callable[[Tensor, Tensor, Tensor, Tensor], object]


@dataclass(frozen=True)
class Backend:
    device: torch.device
    dtype: torch.dtype
    kernels: Kernels
    compile: bool

    def upload(self, array: np.ndarray) -> Tensor:
        """Copy to the device without waiting for the work that is queued there."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor


def choose_backend(settings: Settings, local_rank: int = 0) -> Backend:
    train = settings.train
    device = choose_device(settings.run.device, local_rank)
    on_gpu = device.type == "cuda"
    if train.kernels == "triton" and not triton_runs_on(device):
        raise SettingsError("train.kernels=triton needs a GPU or TRITON_INTERPRET=1; use train.kernels=torch.")
    if settings.optim.adam == "apex" and not on_gpu:
        raise SettingsError("optim.adam=apex needs a GPU; use optim.adam=torch.")
    use_triton = train.kernels != "torch" and triton_runs_on(device)
    config = model_config(settings, vocab_size=1, seq_len=1)
    if use_triton and config.slots:
        from mome_kernels.read_backward import row_fits

        _, slots, channels = config.table_shape
        if not row_fits(slots, channels):
            raise SettingsError(
                f"memory.slots={slots} x {channels} channels (model.head_dim) is too large a row "
                "for the fused read; lower one, or use train.kernels=torch."
            )
    if on_gpu and uses_triton_on_gpus(settings):
        require_c_compiler()
    use_bf16 = on_gpu if train.dtype == "auto" else train.dtype == "bf16"
    if train.compile == "true" and settings.moe.experts and not use_bf16:
        raise SettingsError("train.compile=true with moe.experts needs train.dtype=bf16; change either.")
    kernels = triton_kernels(device) if use_triton else torch_kernels()
    if train.fp8:
        if not use_bf16:
            raise SettingsError("train.fp8=true needs train.dtype=bf16; change either.")
        if on_gpu and torch.cuda.get_device_capability(device) < FIRST_FP8_GPU:
            raise SettingsError("train.fp8=true needs a GPU with FP8, such as an H100; use train.fp8=false.")
        kernels = replace(kernels, ops=with_fp8(kernels.ops))
    return Backend(
        device,
        torch.bfloat16 if use_bf16 else torch.float32,
        kernels,
        on_gpu and use_bf16 and settings.parallel.zero < 3 if train.compile == "auto" else train.compile == "true",
    )


def triton_runs_on(device: torch.device) -> bool:
    return device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"


def triton_kernels(device: torch.device) -> Kernels:
    import mome_kernels
    from mome_kernels import loss, mlp, picks, rotary, rows, sparse, whole_rows

    on_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9

    def fastest_feed_forward(x: Tensor, up: LinearLayer, down: LinearLayer) -> Tensor:
        aligned = up.in_features % 8 == 0 and up.out_features % 8 == 0
        plain = up.bias is None and down.bias is None
        fills_the_gpu = x.numel() >= _FUSED_TOKENS * x.shape[-1]
        if on_hopper and x.dtype == torch.bfloat16 and aligned and plain and fills_the_gpu:
            return mlp.feed_forward(x, up.weight, down.weight)
        return feed_forward(x, up, down)

    return Kernels(
        "triton",
        Ops(
            project=project_joined,
            split_heads=rotary.split_heads,
            plan_attention=partial(plan_packed, flash=True),
            attend=attend_packed,
            feed_forward=fastest_feed_forward,
            read=mome_kernels.memory_read,
            read_rows=whole_rows.read_rows,
        ),
        cross_entropy=loss.capped_cross_entropy,
        pick_slots=picks.pick_slots,
        table_update=mome_kernels.table_update,
        whole_update_from=WHOLE_UPDATE_FROM["triton"],
        gather_current=sparse.gather_current,
        adamw_rows=sparse.adamw_rows,
        rowwise_rows=sparse.rowwise_rows,
        gather_rows=mome_kernels.gather_rows,
        add_rows=mome_kernels.add_rows,
        sum_segments=rows.sum_segments,
    )


def torch_kernels() -> Kernels:
    return Kernels(
        "torch",
        Ops(project=project_joined, plan_attention=plan_packed, attend=attend_packed),
        cross_entropy=capped_cross_entropy,
        pick_slots=_pick_slots,
        table_update=table_update,
        whole_update_from=WHOLE_UPDATE_FROM["torch"],
        gather_current=gather_current,
        adamw_rows=adamw_rows,
        rowwise_rows=rowwise_rows,
        gather_rows=_gather_rows,
        add_rows=_add_rows,
        sum_segments=_sum_segments,
    )


def _pick_slots(router_logits: Tensor, rows: Tensor, row_count: int, top_k: int) -> Tensor:
    picked = torch.zeros(row_count, router_logits.shape[-1], dtype=torch.bool, device=rows.device)
    picked[rows[:, None, None], best_indices(router_logits, top_k)] = True
    return picked


def _gather_rows(source: Tensor, rows: Tensor, out: Tensor) -> Tensor:
    if source.dtype == out.dtype:
        return torch.index_select(source, 0, rows, out=out)
    return out.copy_(source.index_select(0, rows))


def _add_rows(target: Tensor, rows: Tensor, source: Tensor) -> Tensor:
    return target.index_add_(0, rows, source.to(target.dtype))


def _sum_segments(source: Tensor, order: Tensor, starts: Tensor, out: Tensor) -> None:
    # A bag is summed in order on a GPU too, where index_add_ is not. One table at a time bounds the copies.
    for terms, sums in zip(source.unbind(1), out, strict=True):
        bags = F.embedding_bag(order, terms.flatten(1).float().contiguous(), starts[:-1], mode="sum")
        sums.copy_(bags.view_as(sums))
