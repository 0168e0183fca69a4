"""A module whose weights are declared, so that each says how it starts and how it is trained."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import ModelConfig
from .ops import Ops
from .weights import ZERO, Embedding, Linear, Weight


class FixedLinear(nn.Module):
    """A linear layer that is never trained. Its matrix is a buffer, and stays in fp32."""

    weight: Tensor
    bias = None

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.in_features, self.out_features = inputs, outputs
        self.register_buffer("weight", torch.empty(outputs, inputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype))


class BiasedLinear(nn.Linear):
    """A linear layer whose bias stays in fp32, whatever the type of its matrix."""

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias.to(input.dtype))


class Declared(NamedTuple):
    weight: Weight
    in_memory: bool  # whether it belongs to a memory or the bank, and not to the backbone


class Layer(nn.Module):
    """Each declared weight is an attribute under its name."""

    in_memory = False

    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        super().__init__()
        self.config, self.ops = config, ops
        self.declared: dict[str, Weight] = {}

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def declare(self, weights: Mapping[str, Weight]) -> None:
        for name, weight in weights.items():
            if not isinstance(weight, Weight):
                raise TypeError(f"{name} must be declared as a Weight, Linear or Embedding, with its start and group.")
            if weight.group == "table":
                raise ValueError(f"{name} cannot be in the group 'table', which is kept for the memory's tables.")
            self.declared[name] = weight
            if isinstance(weight, Linear):
                self._declare_linear(name, weight)
            elif isinstance(weight, Embedding):
                self.add_module(name, nn.Embedding.from_pretrained(torch.empty(weight.shape), freeze=False))
            elif weight.group == "fixed":
                self.register_buffer(name, torch.empty(weight.shape))
            else:
                self.register_parameter(name, nn.Parameter(torch.empty(weight.shape)))

    def _declare_linear(self, name: str, weight: Linear) -> None:
        outputs, inputs = weight.shape
        if weight.group == "fixed":
            self.add_module(name, FixedLinear(inputs, outputs))
            return
        self.add_module(name, BiasedLinear(inputs, outputs) if weight.bias else nn.Linear(inputs, outputs, bias=False))
        if weight.bias:
            self.declared[f"{name}.bias"] = Weight((outputs,), start=ZERO, group="vector")


def stored_name(path: str) -> str:
    """Return the name under which checkpoints hold a tensor: a layer's matrix goes by the name of the layer."""
    return path.removesuffix(".weight")


def named_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's parameters and buffers by their stored names."""
    return {stored_name(path): tensor for path, tensor in module.state_dict(keep_vars=True).items()}


def declarations(module: nn.Module) -> Iterator[tuple[str, Declared]]:
    """Yield the declaration of each weight in a module, with its stored name."""
    for path, layer in module.named_modules():
        if isinstance(layer, Layer):
            for name, weight in layer.declared.items():
                yield f"{path}.{name}".lstrip("."), Declared(weight, layer.in_memory)
