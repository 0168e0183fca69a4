"""Read a prepared data set."""

from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from mome_data.files import fingerprint
from mome_data.manifest import TOKENIZER_NAME, Manifest, content_fingerprint, damaged
from mome_data.mds import INDEX_NAME, RowFormat, map_shard, read_index

MAX_OPEN_SHARDS = 64  # Each map holds a file descriptor. This is two windows of the sample order.


class Split:
    """Rows of seq_len + 1 ids, where each row starts with the last id of the one before."""

    def __init__(self, folder: Path, row_format: RowFormat, tokens: int) -> None:
        self.tokens = tokens
        self._format = row_format
        try:
            self.shards = read_index(folder)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise damaged(folder / INDEX_NAME, f"it cannot be read ({error!r})") from error
        self._check_sizes(folder)
        self.shard_starts = np.cumsum([0, *(shard.rows for shard in self.shards)])
        self._map = lru_cache(MAX_OPEN_SHARDS)(partial(map_shard, folder.absolute(), row_format=row_format))

    def __len__(self) -> int:
        return int(self.shard_starts[-1])

    def rows(self, indices: np.ndarray) -> np.ndarray:
        """The rows at `indices` [n], as int32 [n, seq_len + 1] with -1 for padding."""
        indices = np.asarray(indices, dtype=np.int64)
        if indices.size and not 0 <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"rows {indices.min()} to {indices.max()} were asked of a split with {len(self)}")
        rows = np.empty((len(indices), self._format.width), np.int32)
        owners = np.searchsorted(self.shard_starts, indices, side="right") - 1
        for owner in set(owners.tolist()):
            here = owners == owner
            rows[here] = self._map(self.shards[owner])[indices[here] - self.shard_starts[owner]]
        # uint32's padding has already wrapped round to -1.
        if self._format.dtype.itemsize == 2:
            for padded in np.flatnonzero(rows[:, -1] == self._format.padding):
                rows[padded, rows[padded] == self._format.padding] = -1
        return rows

    def _check_sizes(self, folder: Path) -> None:
        for shard in self.shards:
            path = folder / shard.name
            try:
                size = path.stat().st_size
            except OSError as error:
                raise damaged(path, f"it cannot be opened ({error.strerror})") from error
            if size != shard.size:
                raise damaged(path, f"it has {size:,} bytes and should have {shard.size:,}")


class Dataset:
    """A folder written by `mome prepare`. `fingerprint` identifies its content, wherever it lies."""

    def __init__(self, path: Path) -> None:
        self.path = path = Path(path)
        self.manifest = manifest = Manifest.read(path)
        self.seq_len = manifest.seq_len
        self.vocab_size = manifest.vocab_size
        self.fingerprint = manifest.fingerprint
        self.tokenizer_path = path / TOKENIZER_NAME
        self.tokenizer_fingerprint = manifest.tokenizer_fingerprint
        if not self.tokenizer_path.is_file():
            raise damaged(self.tokenizer_path, "it is missing")
        if fingerprint(self.tokenizer_path.read_bytes()) != self.tokenizer_fingerprint:
            raise damaged(self.tokenizer_path, "it is not the tokenizer that made these tokens")

        row_format = RowFormat(self.seq_len, self.vocab_size)
        splits = {name: Split(path / name, row_format, counts.tokens) for name, counts in manifest.splits.items()}
        content = {name: (split.tokens, split.shards) for name, split in splits.items()}
        if content_fingerprint(self.tokenizer_fingerprint, self.seq_len, content) != self.fingerprint:
            raise damaged(path, "its shards are not the ones that were prepared")
        self.train: Split = splits["train"]
        self.val: Split | None = splits.get("val")
