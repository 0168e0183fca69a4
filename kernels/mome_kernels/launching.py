"""What every launcher needs: the right device, and checks on its tensors."""

import contextlib

import torch
import triton
from torch import Tensor

# Triton chooses between compiling and interpreting when a kernel is defined, that is on import.
INTERPRETED: bool = triton.knobs.runtime.interpret

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
INDEX_TYPES = (torch.int32, torch.int64)


def on_device_of(first: Tensor, *others: Tensor) -> contextlib.AbstractContextManager[object]:
    """The context in which to launch a kernel on these tensors; Triton itself uses the current device."""
    device = first.device
    for other in others:
        if other.device != device:
            raise ValueError(f"all tensors must be on one device, got {device} and {other.device}")
    if first.is_cuda:
        return torch.cuda.device(device.index)
    if not INTERPRETED and not first.is_meta:
        raise RuntimeError(
            f"mome_kernels needs CUDA tensors, got {device}. Use the plain PyTorch path "
            "(megatron_mome.model.read), or set TRITON_INTERPRET=1 before Python starts."
        )
    return contextlib.nullcontext()


def require_dtype(allowed: tuple[torch.dtype, ...], **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in allowed:
            raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, got {tensor.dtype}")


def require_shape(shape: tuple[int, ...], **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")


def require_contiguous(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous, got strides {tensor.stride()} for {list(tensor.shape)}")


def require_contiguous_rows(**tensors: Tensor) -> None:
    """Check that each row is contiguous. There may be gaps between rows."""
    for name, tensor in tensors.items():
        if not tensor[:1].is_contiguous():
            raise ValueError(
                f"each row of {name} must be contiguous, got strides {tensor.stride()} for {list(tensor.shape)}"
            )


# Triton's own cdiv and next_power_of_2 cost microseconds a call on the host, which shows in decoding.
def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def padded(size: int) -> int:
    """The least power of two that holds `size`."""
    return 1 << max(size - 1, 0).bit_length()
