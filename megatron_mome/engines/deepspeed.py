"""ZeRO 1, 2 and 3 on DeepSpeed, which moves gradients and weights while our optimizer takes the step.

DeepSpeed shards flat slices, and Muon needs whole matrices. So each weight also has an owner, which collects its
gradient after the backward passes and hands back the new weight before DeepSpeed's own, empty, step.
"""

import io
import logging
import os
import weakref
from contextlib import redirect_stdout
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_mome.engines.buckets import deal_largest_first
from megatron_mome.engines.lean_imports import lean_imports
from megatron_mome.engines.single import Engine, accumulate_in_fp32
from megatron_mome.engines.stage import Feed
from megatron_mome.model.block import Block
from megatron_mome.model.layer import stored_name
from megatron_mome.optim.dense import Owned
from megatron_mome.parallel.shard import Shard

_LARGEST_BUCKET = 50_000_000  # elements that one collective carries


class _NoStep(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """The new weights are already in place."""


class DeepSpeedEngine(Engine):
    _zero: Any = None

    def forward_backward(self, feed: Feed) -> list[Tensor]:
        from deepspeed.utils import safe_get_full_grad

        self._vector_grads.zero_()
        losses: list[Tensor] = []
        for batch in feed(self.stages[0].piece.layers):
            if losses:
                self._zero.step()  # only counts a micro-batch; `publish` makes the call that ends the step
            loss = self._zero(batch)
            # A copy: given the module's own output, stage 1 in bf16 divides by the micro-batches all the same.
            self._zero.backward(loss.clone(), scale_wrt_gas=False)
            losses.append(loss.detach())
        for name, matrix in self._matrices.items():
            grad = safe_get_full_grad(matrix)  # a collective
            if name in self._mine:
                torch.mul(grad, self.layout.world.size, out=self._mine[name].grad)  # DeepSpeed averages over ranks
        self.layout.world.sum(self._vector_grads)
        return losses

    def publish(self) -> None:
        from deepspeed.utils import safe_set_full_fp32_param, safe_set_local_fp32_param

        world = self.layout.world
        for name, matrix in self._matrices.items():
            weight = matrix.new_empty(self._shapes[name])
            if name in self._mine:
                weight.copy_(self._mine[name].weight.tensor)
            world.broadcast(weight, self._owners[name])
            if self._zero is None:
                matrix.data = weight
            elif self.settings.parallel.zero < 3:
                safe_set_full_fp32_param(matrix, weight)
            else:
                # The setter for whole weights fails on the last rank unless they divide evenly.
                slices = F.pad(weight.flatten(), (0, -weight.numel() % world.size)).view(world.size, -1)
                safe_set_local_fp32_param(matrix, slices[world.rank].float())
        if self._zero is None:
            # Not before the weights are set: it cannot take new ones outside a step.
            self._zero = self._start()
        else:
            self._zero.step()

    def _take_ownership(self) -> list[Owned]:
        import_deepspeed(self.backend.device)
        world = self.layout.world
        self._matrices = {name: value for name, value in self.parameters.items() if value.ndim > 1}
        self._shapes = {name: matrix.shape for name, matrix in self._matrices.items()}
        self._owners = deal_largest_first({name: shape.numel() for name, shape in self._shapes.items()}, world.size)
        self._mine: dict[str, Owned] = {}
        for name, matrix in self._matrices.items():
            if self._owners[name] == world.rank:
                weight = torch.empty_like(matrix, dtype=torch.float32)
                self._mine[name] = Owned(name, Shard.whole(weight), torch.zeros_like(weight))
        return [*self._mine.values(), *self._keep_vectors_from_deepspeed()]

    def _keep_vectors_from_deepspeed(self) -> list[Owned]:
        """Hide scales and biases from DeepSpeed, which would cast them to bf16. Every rank updates all of them."""
        is_primary = self.layout.world.rank == 0
        vectors = {name: value for name, value in self.parameters.items() if value.ndim == 1}
        for path, tensor in self.stages[0].state_dict(keep_vars=True).items():
            if stored_name(path) in self._matrices:
                continue
            owner, _, attribute = path.rpartition(".")
            module = self.stages[0].get_submodule(owner)
            delattr(module, attribute)
            module.__dict__[attribute] = tensor  # a plain attribute, which `parameters()` does not list
        sizes = [len(vector) for vector in vectors.values()]
        self._vector_grads = torch.zeros(sum(sizes), device=self.backend.device)
        return [
            Owned(name, Shard.whole(vector.data, is_primary), accumulate_in_fp32(vector, grad))
            for (name, vector), grad in zip(vectors.items(), self._vector_grads.split(sizes), strict=True)
        ]

    def _start(self) -> Any:
        """Hand the model to DeepSpeed, and return its engine."""
        import deepspeed

        # A block's products read weights of its submodules without calling them, so it is gathered as a whole.
        deepspeed.utils.set_z3_leaf_modules(self.stages[0], [Block])
        # Likewise the loss reads the head's matrix.
        deepspeed.zero.register_external_parameter(self.stages[0], self.stages[0].output_matrix)
        bucket = min(sum(shape.numel() for shape in self._shapes.values()), _LARGEST_BUCKET)
        config = {
            "train_micro_batch_size_per_gpu": self.layout.micro_rows,
            "gradient_accumulation_steps": self.layout.micro_batches,
            "gradient_clipping": 0.0,
            "timers": {"throughput": {"enabled": False}},  # it waits for the GPU twice a micro-batch
            "bf16": {"enabled": self.backend.dtype == torch.bfloat16},
            "data_types": {"grad_accum_dtype": "fp32"},
            "communication_data_type": "fp32",
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {
                "stage": self.settings.parallel.zero,
                "reduce_bucket_size": bucket,
                "allgather_bucket_size": bucket,
                "stage3_param_persistence_threshold": 0,
                # It would replace F.linear for the whole process.
                "memory_efficient_linear": False,
            },
        }
        optimizer = _NoStep(self._matrices.values(), {"lr": 0.0})
        # The group that it would make for itself ignores our timeout.
        deepspeed.utils.groups._WORLD_GROUP = torch.distributed.new_group(timeout=self.layout.world.timeout)
        with lean_imports(), redirect_stdout(io.StringIO()):  # it reports its memory use there
            engine = deepspeed.initialize(model=self.stages[0], optimizer=optimizer, config=config)[0]
        self.layout.world.clean_up.callback(_release, weakref.ref(engine))
        return engine


def _release(engine: weakref.ref) -> None:
    """Make DeepSpeed let go of a model and its process groups, which its hooks and modules would keep alive."""
    import deepspeed

    if (alive := engine()) is not None:
        alive.destroy()
    deepspeed.utils.groups._WORLD_GROUP = None


def import_deepspeed(device: torch.device) -> None:
    """Import DeepSpeed for `device`. Call it before joining a job, or DeepSpeed holds the default group for good."""
    os.environ["DS_ACCELERATOR"] = device.type
    os.environ.setdefault("LOCAL_RANK", "0")
    with lean_imports():
        import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    # We use none of its compiled operators. It would probe for each, and spend minutes building one for CPU ranks.
    deepspeed.ops.__compatible_ops__ = {}
