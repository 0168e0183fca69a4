"""What a position that reads the bank can see: the last tokens of its own document."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .bank_codes import running_hashes, span_hashes
from .rows import NO_TOKEN

WINDOW = 64


class Window(NamedTuple):
    """Each field is [positions, width], oldest first, and ends with the position itself."""

    keys: Tensor  # places among all [batch * keys]
    tokens: Tensor  # NO_TOKEN before the document
    running: Tensor  # see `running_hashes`

    def likeliest_names(self, weights: Tensor, longest: int, count: int) -> Tensor:
        """The hashes of the `count` spans whose summed codes are nearest to the sum with `weights`."""
        width = self.tokens.shape[1]
        longest = min(longest, width)
        totals = F.pad(F.pad(weights.cumsum(1), (1, 0)), (0, longest - 1), value=-torch.inf)
        lengths = torch.arange(1, longest + 1, device=weights.device)
        before = totals[:, :width].masked_fill(self.tokens == NO_TOKEN, torch.inf)
        nearness = (totals[:, 1:].unfold(1, longest, 1) - before[..., None]) * lengths.rsqrt()
        nearest, best = nearness.flatten(1).topk(min(count, width * longest))
        return span_hashes(self.running, best // longest, best % longest + 1) * nearest.isfinite()

    def holds(self, rows: Tensor, hashes: Tensor, lengths: Tensor) -> Tensor:
        """For hashes and lengths [n, fields]: whether each of `rows` [n] has such a span."""
        starts = torch.arange(self.tokens.shape[1], device=rows.device)
        shape = *hashes.shape, len(starts)
        spans = starts.repeat(shape[1])[None], lengths.long().repeat_interleave(len(starts), 1)
        return (span_hashes(self.running[rows], *spans).view(shape) == hashes[..., None]).any(2)


def window_of(tokens: Tensor, seq: int, at: Tensor, gaps: Tensor | None, start_id: Tensor) -> Window:
    """For the places `at` among [batch * seq] queries, which are the last of the keys with tokens [batch, keys]."""
    batch, count = tokens.shape
    width, row = min(WINDOW, count), at // seq
    if gaps is None:
        keys = (at % seq + count - seq)[:, None] + torch.arange(1 - width, 1, device=at.device)
    else:
        behind = gaps.expand(batch, seq, count)[row, at % seq].long()
        places = torch.where((behind >= 0) & (behind < width), width - 1 - behind, width)
        everyone = torch.arange(count, device=at.device).expand_as(places)
        keys = places.new_full((len(at), width + 1), -1).scatter_(1, places, everyone)[:, :width]
    flat = keys.clamp(min=0) + row[:, None] * count
    seen = tokens.flatten()[flat]
    outside = ((keys < 0) | (seen == start_id)).flip(1).cummax(1).values.flip(1)
    unused = min(width - 1, int(outside.all(0).sum()))
    seen = seen.masked_fill(outside, NO_TOKEN)[:, unused:]
    return Window(flat[:, unused:], seen, running_hashes(seen))
