"""Data parallelism on megatron-core's process groups and gradient buffers."""

from torch import Tensor

from megatron_mome.backend import Backend
from megatron_mome.engines.megatron_shim import buffers_on, quiet
from megatron_mome.engines.single import Engine
from megatron_mome.model.transformer import Transformer
from megatron_mome.parallel.world import World

with quiet():
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.transformer import TransformerConfig


class MegatronEngine(Engine):
    def __init__(self, model: Transformer, backend: Backend, world: World) -> None:
        assert world.timeout is not None
        if not parallel_state.model_parallel_is_initialized():
            parallel_state.initialize_model_parallel(
                distributed_timeout_minutes=world.timeout.total_seconds() / 60, create_gloo_process_groups=False
            )
        super().__init__(model, backend)

    def _allocate_grads(self) -> list[Tensor]:
        shape = self.model.config
        with quiet(), buffers_on(self.backend.device):
            config = TransformerConfig(
                num_layers=shape.layers,
                hidden_size=shape.width,
                num_attention_heads=shape.heads,
                calculate_per_token_loss=True,  # sum over ranks: the loss arrives divided by the global token count
            )
            self._buffers = DistributedDataParallel(
                config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), self.model
            )
        return [parameter.main_grad for parameter in self._buffers.params_with_grad]

    def _zero_grads(self) -> None:
        self._buffers.zero_grad_buffer()

    def _reduce_grads(self) -> None:
        self._buffers.finish_grad_sync()
