"""The engine for one device, which the others extend."""

import torch
from torch import Tensor

from megatron_mome.backend import Backend
from megatron_mome.engines.compiling import around_compiled_experts, compile_blocks
from megatron_mome.engines.stage import Feed, Stage
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.layer import stored_name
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
        self.stages = [Stage(config, ops, piece, backend) for piece in layout.pieces]
        # These three are by the names that checkpoints give the weights.
        self.declared = {name: each for stage in self.stages for name, each in stage.declarations().items()}
        self.parameters = {stored_name(path): each for stage in self.stages for path, each in stage.named_parameters()}
        self.buffers = {stored_name(path): each for stage in self.stages for path, each in stage.named_buffers()}
        for name, parameter in self.parameters.items():
            parameter.requires_grad_(settings.train.freeze == "none" or self.declared[name].in_memory)
        for stage in self.stages:
            stage.recompute = settings.train.recompute
            if backend.compile:
                compile_blocks(stage.blocks.values(), whole=not config.experts and settings.memory.fetch == "rows")
        held = self._take_ownership()
        self.owned = [item for item in held if self.parameters[item.name].requires_grad]
        # Kept in fp32 too, so that checkpoints hold them unrounded.
        self.frozen = [item for item in held if not self.parameters[item.name].requires_grad]
        self._unpublished = held

    def forward_backward(self, feed: Feed) -> list[Tensor]:
        """Leave the step's whole gradients in `owned`. Returns the losses of the micro-batches that ended here."""
        if self.owned:
            torch._foreach_zero_([item.grad for item in self.owned])
        losses = []
        for batch in feed(self.stages[0].piece.layers):
            loss = self.stages[0](batch)
            loss.backward()
            losses.append(loss.detach())
        return losses

    @torch.no_grad()
    def evaluate(self, feed: Feed, shape: torch.Size) -> list[Tensor]:
        """What the last stage gives for each micro-batch. `shape` is [micro-batches, rows, seq]."""
        return [self.stages[0](batch) for batch in feed(self.stages[0].piece.layers)]

    def publish(self) -> None:
        """Give the model the owners' current fp32 weights. Called once they are set, and after every step."""
        cast = [item for item in self._unpublished if self.parameters[item.name].dtype != torch.float32]
        self._unpublished = self.owned
        if cast:
            copies = [self._in_model(item.name) for item in cast]
            torch._foreach_copy_(copies, [item.weight.tensor for item in cast])

    def wait_for_weights(self) -> None:
        """Wait until what was published has arrived. A forward pass does so by itself, block by block."""

    def _in_model(self, name: str) -> Tensor:
        """Return the model's copy of the rows of a weight that this rank keeps."""
        return self.parameters[name].data

    def _ops(self) -> Ops:
        return self.backend.kernels.ops

    def _take_ownership(self) -> list[Owned]:
        """The weights that this rank keeps in fp32."""
        return [
            Owned(name, Shard.whole(parameter.data.float()), accumulate_in_fp32(parameter))
            for name, parameter in self.parameters.items()
        ]


def accumulate_in_fp32(parameter: Tensor, total: Tensor | None = None) -> Tensor:
    """An fp32 tensor into which backward passes add the parameter's gradient."""
    if not parameter.requires_grad:
        return parameter.new_empty(0)
    summed = torch.zeros_like(parameter, dtype=torch.float32) if total is None else total

    def collect(leaf: Tensor) -> None:
        assert leaf.grad is not None
        summed.add_(leaf.grad)
        leaf.grad = None

    parameter.register_post_accumulate_grad_hook(collect)
    return summed
