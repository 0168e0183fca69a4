"""Token shards that mosaicml-streaming's MDSWriter wrote. They take our row format as they enter the cache."""

from collections.abc import Iterator

import numpy as np

from mome_data.errors import DataError
from mome_data.mds import IndexEntry, RowFormat
from mome_data.mosaic import mosaic

_UINT32 = np.dtype("<u4")
_TOKEN_COLUMNS = ("tokens", "input_ids")
_WAY_OUT = "Write sequences of one length into a column `tokens` with an encoding such as ndarray:int32."


def token_rows(name: str, entry: IndexEntry, content: bytes) -> Iterator[np.ndarray]:
    """Yield the token column of a shard. No other column is decoded, since one may hold pickles."""
    column = _token_column(name, entry)
    fixed_sizes = entry["column_sizes"]
    varying = fixed_sizes.count(None)  # A sample starts with the size of each such column.
    # A shard starts with the number of its samples, and then the offset of each.
    starts = np.frombuffer(content, _UINT32, count=entry["samples"], offset=_UINT32.itemsize)
    for start in starts.tolist():
        given_sizes = iter(np.frombuffer(content, _UINT32, count=varying, offset=start).tolist())
        sizes = [next(given_sizes) if size is None else size for size in fixed_sizes]
        first = start + _UINT32.itemsize * varying + sum(sizes[:column])
        row = mosaic().decode(entry["column_encodings"][column], content[first : first + sizes[column]])
        if row.ndim != 1 or len(row) < 2 or row.dtype.kind not in "iu":
            raise DataError(f"{name} holds a {row.dtype} array of shape {row.shape}, not a sequence of ids. {_WAY_OUT}")
        yield row


def convert_shard(row_format: RowFormat, name: str, entry: IndexEntry, content: bytes) -> bytes:
    """Return a shard's rows as ours are stored, if they have one length and only ids of the vocabulary."""
    rows = list(token_rows(name, entry, content))
    if other_widths := {len(row) for row in rows} - {row_format.width}:
        raise DataError(
            f"{name} has a sequence of {min(other_widths)} ids, and the first has {row_format.width}. {_WAY_OUT}"
        )
    ids = np.stack(rows)
    for extreme in (int(ids.min()), int(ids.max())):
        if not 0 <= extreme < row_format.vocab_size:
            raise DataError(
                f"{name} holds the id {extreme}, and data.tokenizer has {row_format.vocab_size:,} tokens. "
                "Give the tokenizer that made these ids."
            )
    return ids.astype(row_format.dtype).tobytes()


def _token_column(name: str, entry: IndexEntry) -> int:
    """Return the number of the column of ids: an array with a usual name, or the only column."""
    names, encodings = entry.get("column_names", []), entry.get("column_encodings", [])
    arrays = [column for column, encoding in enumerate(encodings) if encoding.partition(":")[0] == "ndarray"]
    named = [column for wanted in _TOKEN_COLUMNS for column in arrays if names[column] == wanted]
    if entry["format"] != "mds" or not (named or len(arrays) == len(names) == 1):
        columns = ", ".join(f"{column} ({encoding})" for column, encoding in zip(names, encodings, strict=True))
        raise DataError(f"{name} has no column of token ids. Its columns are: {columns}. {_WAY_OUT}")
    return (named or arrays)[0]
