"""Where a run computes: the device, the number type, and Triton kernels or their plain PyTorch twins."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_mome.model.loss import CrossEntropy, capped_cross_entropy
from megatron_mome.model.memory import Read
from megatron_mome.model.read import memory_read
from megatron_mome.optim.adamw import table_update
from megatron_mome.settings.schema import Settings, SettingsError


@dataclass(frozen=True)
class Kernels:
    name: str
    read: Read
    cross_entropy: CrossEntropy
    table_update: Callable[..., None]
    gather_rows: Callable[[Tensor, Tensor, Tensor], object]
    add_rows: Callable[[Tensor, Tensor, Tensor], object]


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
    device = _choose_device(settings.run.device, local_rank)
    on_gpu = device.type == "cuda"
    if train.kernels == "triton" and not triton_runs_on(device):
        raise SettingsError("train.kernels=triton needs a GPU or TRITON_INTERPRET=1; use train.kernels=torch.")
    use_triton = train.kernels != "torch" and triton_runs_on(device)
    use_bf16 = on_gpu if train.dtype == "auto" else train.dtype == "bf16"
    return Backend(
        device,
        torch.bfloat16 if use_bf16 else torch.float32,
        triton_kernels() if use_triton else torch_kernels(),
        on_gpu if train.compile == "auto" else train.compile == "true",
    )


def triton_runs_on(device: torch.device) -> bool:
    return device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"


def triton_kernels() -> Kernels:
    import mome_kernels
    from mome_kernels.loss import capped_cross_entropy as fused_cross_entropy

    return Kernels(
        "triton",
        mome_kernels.memory_read,
        fused_cross_entropy,
        mome_kernels.table_update,
        mome_kernels.gather_rows,
        mome_kernels.add_rows,
    )


def torch_kernels() -> Kernels:
    return Kernels("torch", memory_read, capped_cross_entropy, table_update, _gather_rows, _add_rows)


def _gather_rows(source: Tensor, rows: Tensor, out: Tensor) -> Tensor:
    if source.dtype == out.dtype:
        return torch.index_select(source, 0, rows, out=out)
    return out.copy_(source.index_select(0, rows))


def _add_rows(target: Tensor, rows: Tensor, source: Tensor) -> Tensor:
    return target.index_add_(0, rows, source.to(target.dtype))


def _choose_device(choice: str, local_rank: int) -> torch.device:
    gpus = torch.cuda.device_count() if choice != "cpu" and torch.cuda.is_available() else 0
    if not gpus and choice != "cuda":
        return torch.device("cpu")
    if local_rank >= gpus:
        raise SettingsError(
            f"run.device={choice} needs a GPU for process {local_rank + 1} of this machine, but PyTorch sees {gpus}; "
            "start fewer processes or use run.device=cpu."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)
