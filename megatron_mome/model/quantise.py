"""Table rows as 8-bit or 4-bit integers.

Each vector of a row is cut into *groups* of at most 32 channels. A group is stored as a bf16 scale and then its
integers, all as bytes. So a row is one stretch of a file, no cast of a model can round its scales, and zero bytes are
a row of zeros. Exports hold these bytes: a change to them needs a new export version.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .table_options import TableDtype, require_choice

_BITS = {"int8": 8, "int4": 4}
_LARGEST_GROUP = 32
_SCALE_BYTES = 2


class Quantiser(NamedTuple):
    """Converts between vectors [..., channels] and their bytes [..., vector_bytes]."""

    bits: int
    channels: int
    groups: int
    group_size: int  # even, so that 4-bit integers fill their bytes; the last group is padded with zeros

    @classmethod
    def of(cls, table_dtype: str, channels: int) -> "Quantiser":
        require_choice("table_dtype", table_dtype, TableDtype)
        groups = -(-channels // _LARGEST_GROUP)
        pairs = -(-channels // (2 * groups))
        return cls(bits=_BITS[table_dtype], channels=channels, groups=groups, group_size=2 * pairs)

    @property
    def vector_bytes(self) -> int:
        return self.groups * (_SCALE_BYTES + self.group_size * self.bits // 8)

    def quantise(self, vectors: Tensor) -> Tensor:
        """Return the bytes of finite vectors. What `dequantise` gave is stored again without further loss."""
        padding = self.groups * self.group_size - self.channels
        values = F.pad(vectors.float(), (0, padding)).unflatten(-1, (self.groups, self.group_size))

        # The value farthest from zero becomes the lowest integer, whatever its sign. So no integer goes unused.
        lowest = -(2 ** (self.bits - 1))
        farthest = values.gather(-1, values.abs().argmax(-1, keepdim=True))
        scales = (farthest / lowest).bfloat16()
        steps = torch.where(scales == 0, 0, values / scales)
        integers = steps.round_().clamp_(lowest, -lowest - 1).to(torch.int8)

        if self.bits == 4:
            high, low = integers.chunk(2, dim=-1)
            integers = (high << 4) | (low & 0xF)
        return torch.cat([scales.view(torch.uint8), integers.view(torch.uint8)], dim=-1).flatten(-2)

    def dequantise(self, stored: Tensor) -> Tensor:
        """Return the vectors in fp32, which holds them exactly."""
        groups = stored.unflatten(-1, (self.groups, -1))
        # A copy, since a group may begin at an odd byte.
        scales = groups[..., :_SCALE_BYTES].clone(memory_format=torch.contiguous_format).view(torch.bfloat16)
        integers = groups[..., _SCALE_BYTES:].view(torch.int8)
        if self.bits == 4:
            # Shifting to the right keeps the sign.
            integers = torch.cat([integers, integers << 4], dim=-1) >> 4
        return (integers * scales.float()).flatten(-2)[..., : self.channels]
