"""All that megatron-core needs to run without Transformer Engine or apex, and on CPU ranks."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch


@contextmanager
def quiet() -> Iterator[None]:
    """It warns about fused optimizers, layers and options that we never use."""
    with warnings.catch_warnings(action="ignore"):
        yield


@contextmanager
def buffers_on(device: torch.device) -> Iterator[None]:
    """It allocates gradient buffers on `torch.cuda.current_device()`, whatever device the weights are on."""
    with patch("torch.cuda.current_device", return_value=device):
        yield
