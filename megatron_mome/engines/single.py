"""The engine for one device, which the others extend."""

from collections.abc import Iterable

import torch
from torch import Tensor

from megatron_mome.backend import Backend
from megatron_mome.engines.compiling import around_compiled_experts, compile_blocks
from megatron_mome.engines.stage import Feed, Stage
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.ops import Ops
from megatron_mome.optim.dense import Owned
from megatron_mome.parallel.layout import Layout
from megatron_mome.parallel.shard import Shard
from megatron_mome.settings.schema import Settings


class Engine:
    """Keeps fp32 weights and gradients beside a model that computes in the backend's type."""

    def __init__(self, settings: Settings, config: ModelConfig, layout: Layout, backend: Backend) -> None:
        self.settings, self.config, self.layout, self.backend = settings, config, layout, backend
        ops = self._ops()
        if backend.compile:
            ops = ops._replace(dispatch=around_compiled_experts(ops.dispatch))
        self.stages = [Stage(config, ops, part, backend) for part in layout.parts]
        self.parameters = {name: value for stage in self.stages for name, value in stage.named_parameters()}
        self.buffers = {name: value for stage in self.stages for name, value in stage.named_buffers()}
        for stage in self.stages:
            stage.recompute = settings.train.recompute
            if backend.compile:
                compile_blocks(stage.blocks.values(), whole=not config.experts and settings.memory.fetch == "rows")
        self.owned = self._take_ownership()

    def forward_backward(self, feed: Feed) -> list[Tensor]:
        """Leave the step's whole gradients in `owned`. Returns the losses of the micro-batches that ended here."""
        torch._foreach_zero_([item.grad for item in self.owned])
        losses = []
        for batch in feed(self.stages[0].part.layers):
            loss = self.stages[0](batch)
            loss.backward()
            losses.append(loss.detach())
        return losses

    @torch.no_grad()
    def evaluate(self, feed: Feed) -> list[Tensor]:
        """Each token's loss, for the micro-batches that ended here."""
        return [self.stages[0](batch) for batch in feed(self.stages[0].part.layers)]

    def publish(self) -> None:
        """Give the model the owners' current fp32 weights. Called once they are set, and after every step."""
        cast = [item for item in self.owned if self.parameters[item.name].dtype != torch.float32]
        if cast:
            copies = [self.parameters[item.name].data for item in cast]
            torch._foreach_copy_(copies, [item.weight.tensor for item in cast])

    def _ops(self) -> Ops:
        return self.backend.kernels.ops

    def _take_ownership(self) -> list[Owned]:
        """The weights that this rank updates."""
        return [
            Owned(name, Shard.whole(parameter.data.float()), accumulate_in_fp32(parameter))
            for name, parameter in self.parameters.items()
        ]


def accumulate_in_fp32(parameter: Tensor, total: Tensor | None = None) -> Tensor:
    """An fp32 tensor into which backward passes add the parameter's gradient."""
    summed = torch.zeros_like(parameter, dtype=torch.float32) if total is None else total

    def collect(leaf: Tensor) -> None:
        assert leaf.grad is not None
        summed.add_(leaf.grad)
        leaf.grad = None

    parameter.register_post_accumulate_grad_hook(collect)
    return summed


def assign_owners(parameters: Iterable[tuple[str, Tensor]], ranks: int) -> dict[str, int]:
    """Deal whole weights to ranks, the largest first and each to the rank that has least."""
    held, owners = [0] * ranks, {}
    for name, parameter in sorted(parameters, key=lambda item: -item[1].numel()):
        owners[name] = held.index(min(held))
        held[owners[name]] += parameter.numel()
    return owners
