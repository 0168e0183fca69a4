"""The fixed, integer side of the bank's keys. Trained weights depend on it, so it is part of the stored formats."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

KEY_WIDTH = 64
_BASE = 0x9E3779B97F4A7C15


def scrambled(numbers: Tensor) -> Tensor:
    """SplitMix64, in wrapping int64."""
    bits = (numbers.long() + 1) * _signed(_BASE)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> shift & (1 << 64 - shift) - 1)) * _signed(factor)
    return bits


def token_codes(vocab_size: int, device: torch.device) -> Tensor:
    """[vocab_size, KEY_WIDTH] of 1 and -1. Sums of them are exact, so a key is the same however it is computed."""
    bits = scrambled(torch.arange(vocab_size, device=device))[:, None] >> torch.arange(KEY_WIDTH, device=device)
    return (bits & 1).float() * 2 - 1


def running_hashes(tokens: Tensor) -> Tensor:
    """[n, length + 1], from which `span_hashes` finds that of any span of tokens [n, length]."""
    return F.pad((scrambled(tokens) * _powers(_BASE, tokens.shape[1], tokens.device)).cumsum(1), (1, 0))


def span_hashes(running: Tensor, starts: Tensor, lengths: Tensor) -> Tensor:
    """The same for the same tokens in the same order, wherever they stand. A span is cut short at the end."""
    ends = (starts + lengths).clamp(max=running.shape[1] - 1)
    undo = _powers(pow(_BASE, -1, 2**64), running.shape[1], running.device)
    return (running.gather(1, ends) - running.gather(1, starts.expand_as(ends))) * undo[starts]


def span_sums(running: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
    """[n, k, starts]: from running sums, the sums over all spans of lengths [n, k] in `rows` [n]."""
    width = running.shape[1] - 1
    ends = torch.cat([running, running[:, -1:].expand(-1, width - 1)], 1).unfold(1, width, 1)
    return ends[rows[:, None], lengths.long().clamp(max=width)].sub_(running[rows, None, :-1])


def span_starts(running: Tensor, rows: Tensor, hashes: Tensor, lengths: Tensor) -> Tensor:
    """[n, k, starts]: 1 where a span of hashes and lengths [n, k] starts. The low 32 bits are several times faster."""
    undo = _powers(pow(_BASE, -1, 2**64), running.shape[1] - 1, rows.device).int()
    return span_sums(running.int(), rows, lengths).mul_(undo).eq_(hashes.int()[..., None])


def best_pairs(queries: Tensor, half_keys: Tensor, count: int) -> Tensor:
    """Product-key search: the best a * S + b for queries [n, 2d] and keys [half_keys[0, a]; half_keys[1, b]]."""
    side = half_keys.shape[1]
    best, places = (queries.unflatten(1, (2, -1)).transpose(0, 1) @ half_keys.mT).topk(min(count, side))
    # The i-th best of one half and the j-th of the other are beaten by (i + 1)(j + 1) - 1 pairs.
    ranks = torch.arange(1, best.shape[-1] + 1, device=queries.device)
    first, second = (ranks[:, None] * ranks <= count).nonzero().unbind(1)
    chosen = (best[0][:, first] + best[1][:, second]).topk(min(count, len(first))).indices
    return places[0].gather(1, first[chosen]) * side + places[1].gather(1, second[chosen])


def gumbel_noise(seeds: Tensor, count: int) -> Tensor:
    """[n, count], from seeds [n] alone, so that it does not depend on the layout."""
    bits = scrambled(scrambled(seeds)[:, None] + torch.arange(count, device=seeds.device))
    return -(-(((bits & 2**23 - 1) + 0.5) / 2**23).log()).log()


@lru_cache(256)
def _powers(base: int, count: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor([_signed(pow(base, power, 2**64)) for power in range(count)], device=device)


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63
