"""A stored model as one whole module, for inference."""

import torch

from megatron_mome.backend import Backend
from megatron_mome.model.layer import named_weights
from megatron_mome.model.table_options import TablePlace
from megatron_mome.model.transformer import Transformer, unallocated
from megatron_mome.parallel.shard import Shard
from mome_checkpoints.source import ModelSource


def load_model(source: ModelSource, backend: Backend, table_place: TablePlace = "device") -> Transformer:
    """Return the model on the backend's device and in its compute type, with no gradients.

    Quantised tables stay quantised, and `table_place` says where tables are held.
    """
    model = unallocated(source.config, backend.kernels.ops, tables=False)
    model.add_tables(source.table_dtype)
    tables = model.tables()
    if table_place != "device":
        for name, table in tables.items():
            if table_place == "disk":
                table.keep_on_host(source.mapped_table(name, scattered=True))
            else:
                dtype = table.weight.dtype if source.table_dtype else backend.dtype
                table.keep_on_host(torch.empty(table.weight.shape, dtype=dtype))
    model.allocate(backend.device, backend.dtype)

    weights = named_weights(model)
    for name in tables:
        if table_place == "disk":
            del weights[name]
        elif source.table_dtype:
            stored = source.mapped_table(name)
            weights.pop(name)[: len(stored)] = stored  # Any rows after these only pad the vocabulary.
    source.fill({name: Shard.whole(tensor) for name, tensor in weights.items()})
    return model.requires_grad_(False).eval()
