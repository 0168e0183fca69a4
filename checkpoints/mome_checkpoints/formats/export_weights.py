"""Writes sharded safetensors. The library's own writer wants each tensor whole in memory, and a table may not fit."""

import json
import math
from pathlib import Path
from typing import NamedTuple

import torch

from megatron_mome.bank.keeper import ENTRIES
from megatron_mome.model.bank import is_span
from megatron_mome.model.quantise import Quantiser
from megatron_mome.model.table_file import TYPE_NAMES
from mome_checkpoints.bank_store import export_metadata
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.formats.hub_format import exported_name
from mome_checkpoints.formats.stock import is_stock
from mome_checkpoints.formats.streamed import StreamedWeight, streamed_weights
from mome_checkpoints.formats.weight_files import INDEX, WEIGHTS
from mome_checkpoints.source import ModelSource


class _Entry(NamedTuple):
    weight: StreamedWeight
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    quantiser: Quantiser | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_weights(
    source: ModelSource,
    folder: Path,
    dtype: torch.dtype,
    shard_bytes: int,
    with_text: bool,
    table_dtype: str | None = None,
) -> None:
    """A tensor above `shard_bytes` gets a file of its own. So does the bank, whose file an edit replaces."""
    files: list[list[_Entry]] = [[]]
    for weight in streamed_weights(source):
        entry = _entry(weight, dtype, table_dtype)
        names = [weight.name, *(each.weight.name for each in files[-1])]
        if files[-1] and (sum(each.size for each in files[-1]) + entry.size > shard_bytes or ENTRIES in names):
            files.append([])
        files[-1].append(entry)
    if len(files) == 1:
        _write_file(folder / WEIGHTS, files[0], with_text)
        return
    named = {f"model-{number:05}-of-{len(files):05}.safetensors": file for number, file in enumerate(files, 1)}
    for name, entries in named.items():
        _write_file(folder / name, entries, with_text)
    index = {
        "metadata": {"total_size": sum(entry.size for entries in files for entry in entries)},
        "weight_map": {entry.name: name for name, entries in named.items() for entry in entries},
    }
    (folder / INDEX).write_text(json.dumps(index, indent=2))


def _entry(weight: StreamedWeight, dtype: torch.dtype, table_dtype: str | None) -> _Entry:
    """Return the name, shape and type under which a weight is stored."""
    config = weight.source.config
    name = exported_name(weight.path, config)
    rows, *others = weight.shape
    if table_dtype and weight.name in config.table_layers:
        vectors, channels = others
        quantiser = Quantiser.of(table_dtype, channels)
        return _Entry(
            weight, name, shape=(rows, vectors, quantiser.vector_bytes), dtype=torch.uint8, quantiser=quantiser
        )
    if weight.name in ("embedding", "tied_embedding", "head"):  # without the rows that pad the vocabulary
        rows = config.vocab_size
    # As in training, our scales and biases stay fp32.
    stored = dtype if (others or is_stock(config)) and weight.dtype.is_floating_point else weight.dtype
    return _Entry(weight, name, shape=(rows, *others), dtype=stored)


def _write_file(path: Path, entries: list[_Entry], with_text: bool) -> None:
    entries = sorted(entries, key=lambda entry: -entry.dtype.itemsize)  # so that each starts aligned
    metadata = {"format": "pt"}
    for entry in entries:
        if entry.weight.name == ENTRIES:
            metadata |= export_metadata(entry.weight.source)
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for entry in entries:
        span = [end, end := end + entry.size]
        header[entry.name] = {"dtype": TYPE_NAMES[entry.dtype], "shape": entry.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for entry in entries:
            for block in entry.weight.blocks(entry.shape[0]):
                stored = block if entry.quantiser else block.to(entry.dtype)
                if entry.weight.name == ENTRIES and not with_text:
                    stored[is_span(stored)] = 0
                if not torch.stack(stored.aminmax()).isfinite().all():
                    raise CheckpointError(
                        f"{entry.weight.name} is not finite in {stored.dtype}; export fp32, or an earlier checkpoint."
                    )
                if entry.quantiser:
                    stored = entry.quantiser.quantise(stored)
                file.write(stored.view(torch.uint8).numpy().data)
