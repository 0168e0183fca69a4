"""All that megatron-core needs to run without Transformer Engine or apex, and on CPU ranks."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from megatron_mome.engines.lean_imports import lean_imports


@contextmanager
def quiet() -> Iterator[None]:
    """Hide megatron-core's warnings about fused optimizers, layers and options that we never use."""
    with warnings.catch_warnings(action="ignore"):
        yield


with quiet(), lean_imports():
    from megatron.core.transformer.moe import token_dispatcher


class _NoStream:
    """A CPU has neither streams nor events, and nothing to wait for."""

    def wait_stream(self, other: object) -> None: ...

    def synchronize(self) -> None: ...

    def record_event(self) -> "_NoStream":
        return self


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Within it, what megatron-core would put on the current GPU goes to a CPU rank's own memory."""
    if device.type != "cpu":
        yield
        return
    zeros = torch.zeros

    def zeros_here(*size: Any, **options: Any) -> torch.Tensor:
        if options.get("device") == "cuda":
            options["device"] = device
        return zeros(*size, **options)

    def to_host(tensor: Any, as_numpy: bool = False, **_: Any) -> Any:
        return tensor.numpy() if as_numpy and tensor is not None else tensor

    replacements = [
        (torch.cuda, "current_device", lambda: device),
        (torch.cuda, "Stream", _NoStream),
        (torch.cuda, "current_stream", _NoStream),
        (torch.cuda, "stream", nullcontext),
        (torch, "zeros", zeros_here),
        (token_dispatcher, "maybe_move_tensor_to_cpu", to_host),
    ]
    with ExitStack() as restore:
        for module, name, replacement in replacements:
            restore.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, replacement)
        yield
