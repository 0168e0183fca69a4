"""Reads the files that W&B writes offline. Only they know which steps a killed job had got onto the disk.

A file is a short header and then a LevelDB log: blocks of 32 KiB, over which each record is cut into fragments.
"""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 32 * 1024
_FRAGMENT_HEADER = struct.Struct("<IHB")  # checksum, length and kind
_WHOLE, _LAST = 1, 4  # the kinds of fragment that end a record


def last_offline_step(folder: Path, run_id: str) -> int:
    """Return the last step in the files of all of a run's offline jobs, or -1."""
    files = folder.glob(f"wandb/offline-run-*/run-{run_id}.wandb")
    steps = (record.history.step.num for file in files for record in read_records(file) if record.HasField("history"))
    return max(steps, default=-1)


def read_records(path: Path) -> Iterator[Record]:
    """Yield a file's records, up to where a kill has cut it off."""
    content = b""
    with path.open("rb") as file:
        file.seek(_FILE_HEADER_BYTES)
        while True:
            left_in_block = -file.tell() % _BLOCK_BYTES
            if left_in_block < _FRAGMENT_HEADER.size:
                file.read(left_in_block)  # padding
            header = file.read(_FRAGMENT_HEADER.size)
            if len(header) < _FRAGMENT_HEADER.size:
                return
            checksum, length, kind = _FRAGMENT_HEADER.unpack(header)
            fragment = file.read(length)
            if zlib.crc32(bytes([kind]) + fragment) != checksum:
                return
            content += fragment
            if kind in (_WHOLE, _LAST):
                yield Record.FromString(content)
                content = b""
