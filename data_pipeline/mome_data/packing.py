"""Pack a stream of ids into the rows and shards of one split."""

from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mome_data.mds import RowFormat, Shard, write_index, write_shard

SHARD_BYTES = 2**26
_MAX_SHARD_ROWS = 2**15  # Bounds the memory that shuffling a window of shards takes when rows are short.


class Packer:
    """Rows overlap by one id, so every id but the first is a target exactly once.

    A shard's header depends on its row count, so its rows wait in the file `scratch` until that is known. To go on
    from earlier work, give its `shards` and add the stream again from id number `position`.
    """

    def __init__(
        self,
        folder: Path,
        scratch: BinaryIO,
        row_format: RowFormat,
        shard_bytes: int,
        shards: list[Shard],
        position: int,
    ) -> None:
        folder.mkdir(exist_ok=True)
        self.shards = list(shards)
        self.position = position
        self._folder = folder
        self._scratch = scratch
        self._format = row_format
        self._shard_rows = min(max(shard_bytes // row_format.row_bytes, 1), _MAX_SHARD_ROWS)
        self._resume_at = sum(shard.rows for shard in shards) * row_format.seq_len
        self._waiting_rows = 0
        self._tail = np.empty(0, row_format.dtype)

    def add(self, ids: np.ndarray) -> None:
        new = ids[max(self._resume_at - self.position, 0) :]
        self.position += len(ids)
        self._pack(new)

    def finish(self) -> None:
        """Pad the last row, and write the last shard and the index."""
        if len(self._tail) > 1:
            self._pack(np.full(self._format.width - len(self._tail), self._format.padding))
        if self._waiting_rows:
            self._close_shard()
        write_index(self._folder, self.shards, self._format)

    def _pack(self, ids: np.ndarray) -> None:
        self._tail = np.concatenate([self._tail, ids.astype(self._format.dtype)])
        if len(self._tail) < self._format.width:
            return
        rows = sliding_window_view(self._tail, self._format.width)[:: self._format.seq_len]
        self._tail = self._tail[len(rows) * self._format.seq_len :]
        while len(rows):
            fitting, rows = np.split(rows, [self._shard_rows - self._waiting_rows])
            self._scratch.write(fitting.tobytes())
            self._waiting_rows += len(fitting)
            if self._waiting_rows == self._shard_rows:
                self._close_shard()

    def _close_shard(self) -> None:
        path = self._folder / f"shard.{len(self.shards):05}.mds"
        self._scratch.seek(0)
        self.shards.append(write_shard(path, self._scratch, self._waiting_rows, self._format))
        self._scratch.seek(0)
        self._scratch.truncate()
        self._waiting_rows = 0
