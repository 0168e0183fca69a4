"""A checkpoint as one whole model, for inference."""

from megatron_mome.backend import Backend
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.transformer import Transformer
from megatron_mome.parallel.shard import Shard
from mome_checkpoints.manifest import Checkpoint
from mome_checkpoints.store import load_shards


def load_model(checkpoint: Checkpoint, backend: Backend) -> Transformer:
    with backend.device:
        model = Transformer(ModelConfig(**checkpoint.provenance.model), backend.kernels.ops)
    model.compute_in(backend.dtype)
    model.add_tables()
    load_shards(checkpoint, {name: Shard.whole(tensor) for name, tensor in model.state_dict().items()})
    return model.requires_grad_(False).eval()
