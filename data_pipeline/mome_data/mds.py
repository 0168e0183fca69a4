"""MosaicML's MDS format, for uncompressed shards with one fixed-size column of token ids.

A shard is a uint32 row count, count + 1 uint32 offsets from the start of the file, then the rows.
"""

import json
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from mome_data.files import atomic_file, write_json

INDEX_NAME = "index.json"


@dataclass(frozen=True)
class RowFormat:
    seq_len: int
    vocab_size: int

    @property
    def dtype(self) -> np.dtype:
        # The type's largest value marks padding, so it must not be a token.
        return np.dtype("<u2" if self.vocab_size < 2**16 else "<u4")

    @property
    def padding(self) -> int:
        return int(np.iinfo(self.dtype).max)

    @property
    def width(self) -> int:
        return self.seq_len + 1

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize


@dataclass(frozen=True)
class Shard:
    name: str
    rows: int
    size: int
    checksum: str


def write_shard(path: Path, body: BinaryIO, rows: int, row_format: RowFormat) -> Shard:
    """Write a header followed by the rest of `body`, which holds `rows` rows."""
    offsets = 4 * (rows + 2) + row_format.row_bytes * np.arange(rows + 1)
    header = np.concatenate([[rows], offsets]).astype("<u4").tobytes()
    checksum = xxhash.xxh64()
    with atomic_file(path) as file:
        for chunk in chain([header], iter(lambda: body.read(2**20), b"")):
            checksum.update(chunk)
            file.write(chunk)
    return Shard(path.name, rows, int(offsets[-1]), checksum.hexdigest())


def map_shard(folder: Path, shard: Shard, row_format: RowFormat) -> np.ndarray:
    """The shard's rows, [rows, seq_len + 1], memory-mapped."""
    first_row = shard.size - shard.rows * row_format.row_bytes
    return np.asarray(np.memmap(folder / shard.name, row_format.dtype, "r", first_row, (shard.rows, row_format.width)))


def write_index(folder: Path, shards: list[Shard], row_format: RowFormat) -> None:
    write_json(folder / INDEX_NAME, {"shards": [_index_entry(shard, row_format) for shard in shards], "version": 2})


def read_index(folder: Path) -> list[Shard]:
    shards = []
    for entry in json.loads((folder / INDEX_NAME).read_bytes())["shards"]:
        file = entry["raw_data"]
        shards.append(Shard(file["basename"], entry["samples"], file["bytes"], file["hashes"]["xxh64"]))
    return shards


def _index_entry(shard: Shard, row_format: RowFormat) -> dict[str, Any]:
    return {
        "column_encodings": [f"ndarray:{row_format.dtype.name}:{row_format.width}"],
        "column_names": ["tokens"],
        "column_sizes": [row_format.row_bytes],
        "compression": None,
        "format": "mds",
        "hashes": ["xxh64"],
        "raw_data": {"basename": shard.name, "bytes": shard.size, "hashes": {"xxh64": shard.checksum}},
        "samples": shard.rows,
        "size_limit": None,
        "version": 2,
        "zip_data": None,
    }
