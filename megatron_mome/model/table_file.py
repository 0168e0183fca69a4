"""Maps a table from a safetensors file. The library's own mapping fails for a file that is larger than memory."""

import json
import math
import mmap
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.uint8: "U8",
}
_TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}
_LENGTH_BYTES = 8  # A file begins with the length of its header.
_MAP_NORESERVE = 0x4000  # Linux then sets no memory aside for writes. Python has this name only from 3.13 on.


def map_tensor(path: str | Path, key: str, scattered: bool = False) -> Tensor:
    """Return a tensor whose pages are read when they are used, and shared with other processes.

    A write to it never reaches the file. For `scattered` reads, the system fetches no more than each page in use.
    """
    with Path(path).open("rb") as file:
        header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        entry: dict[str, Any] = json.loads(file.read(header_bytes))[key]
        if sys.platform == "linux":
            pages = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
            pages.madvise(mmap.MADV_RANDOM if scattered else mmap.MADV_NORMAL)
        else:
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    start = _LENGTH_BYTES + header_bytes + entry["data_offsets"][0]
    flat = torch.frombuffer(pages, dtype=_TYPES[entry["dtype"]], count=math.prod(entry["shape"]), offset=start)
    return flat.view(entry["shape"])
