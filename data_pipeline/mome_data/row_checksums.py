"""A checksum for each row of a shard, so that a shuffled batch is checked without reading its shards whole.

The checksums are seeded with the shard's identity. Those of another shard therefore match no row, and need no check of
their own: a row that matches is the row that was prepared.
"""

import os
from collections.abc import Sequence

import numpy as np
import xxhash

CHECKSUM = np.dtype("<u4")
_LOW_BITS = int(np.iinfo(CHECKSUM).max)

# The number of each row in its shard, and the array [seq_len + 1] to read it into.
WantedRows = Sequence[tuple[int, np.ndarray]]


def seed_of(identity: str) -> int:
    return xxhash.xxh3_64_intdigest(identity.encode())


def checksum_rows(rows: bytes | memoryview, row_bytes: int, seed: int) -> bytes:
    """Return the checksums of consecutive rows, as they are stored."""
    view = memoryview(rows)
    starts = range(0, len(view), row_bytes)
    digests = [xxhash.xxh3_64_intdigest(view[start : start + row_bytes], seed) & _LOW_BITS for start in starts]
    return np.array(digests, CHECKSUM).tobytes()


def read_checked(descriptor: int, first_byte: int, wanted: WantedRows, checksums: Sequence[bytes], seed: int) -> bool:
    """Read rows from a file whose row 0 starts at `first_byte`. Return whether each matches its checksum."""
    for (number, row), checksum in zip(wanted, checksums, strict=True):
        if os.preadv(descriptor, [row.data], first_byte + number * row.nbytes) != row.nbytes:
            return False
        digest = xxhash.xxh3_64_intdigest(row.data, seed) & _LOW_BITS
        if digest.to_bytes(CHECKSUM.itemsize, "little") != checksum:
            return False
    return True
