"""Reads a pass's boundaries from the ways in which transformers' users mark padding and packed examples."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .boundaries import NOWHERE, Boundaries


def read_boundaries(tokens: Tensor, attention_mask: Tensor | None, cached: int = 0) -> Boundaries:
    """Describe new tokens [batch, seq] that follow `cached` others."""
    batch, length = tokens.shape
    boundaries = Boundaries(length, cached + length, tokens.device)
    if attention_mask is None:
        return boundaries
    _check_mask(attention_mask, batch, least=boundaries.keys, most=boundaries.keys)
    real = attention_mask != 0
    # Padding at the end is after every real token, and so hidden already.
    if not (real[:, 1:] & ~real[:, :-1]).any():
        return boundaries
    return replace(boundaries, positions=_positions(real))


def read_static_boundaries(tokens: Tensor, places: Tensor, capacity: int, attention_mask: Tensor | None) -> Boundaries:
    """Describe new tokens [batch, seq] that go to `places` [seq] of a static cache. No shape depends on the places."""
    batch, length = tokens.shape
    real = torch.arange(capacity, device=tokens.device)[None] <= places[-1]
    if attention_mask is not None:
        if attention_mask.shape[-1] > capacity:
            raise ValueError(f"This static cache holds only {capacity} tokens. Use the default, dynamic one.")
        _check_mask(attention_mask, batch, least=length, most=capacity)
        real = real & _real(attention_mask, capacity)
    return Boundaries(length, capacity, tokens.device, positions=_positions(real), query_keys=places, is_ring=False)


def number_examples(
    tokens: Tensor,
    boundaries: Boundaries,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    keywords: Mapping[str, Any],
) -> Tensor | None:
    """Return the number [batch, seq] of each new token's example, or None if every sequence is one example.

    `keywords` may have those of a padding-free collator.
    """
    if tokens.shape[1] == 1:
        return None
    starts = torch.zeros_like(tokens, dtype=torch.bool)
    if position_ids is not None:
        real = None if attention_mask is None else boundaries.of_queries(_real(attention_mask, boundaries.keys))
        starts[:, 1:] |= _breaks(position_ids.expand_as(tokens), real)
    if (numbers := keywords.get("seq_idx")) is not None:
        starts[:, 1:] |= numbers.diff() != 0
    if (offsets := keywords.get("cu_seq_lens_q")) is not None:
        # They count through all sequences of the batch.
        places = torch.arange(tokens.numel(), device=tokens.device).view(tokens.shape)
        starts[:, 1:] |= torch.isin(places[:, 1:], offsets.to(places))
    return starts.cumsum(1, dtype=torch.int32) if starts.any() else None


def _breaks(position_ids: Tensor, real: Tensor | None) -> Tensor:
    """Return [batch, seq - 1]: whether the position of each token but the first breaks with the one before."""
    if real is None:
        return position_ids.diff() != 1
    # Padding has any position, and may have been counted. So a real token must only rise above the last real one.
    places = torch.arange(real.shape[1], device=real.device)
    last_real = places.where(real, -1).cummax(1).values[:, :-1]
    rises = position_ids[:, 1:] > position_ids.gather(1, last_real.clamp(min=0))
    return real[:, 1:] & (last_real >= 0) & ~rises


def _real(attention_mask: Tensor, keys: int) -> Tensor:
    """Return [batch, keys], which is false for padding and for the empty end of a static cache."""
    return F.pad(attention_mask != 0, (0, keys - attention_mask.shape[1]))


def _positions(real: Tensor) -> Tensor:
    return torch.where(real, real.cumsum(1) - 1, NOWHERE).int()


def _check_mask(attention_mask: Tensor, batch: int, least: int, most: int) -> None:
    shape = list(attention_mask.shape)
    if len(shape) != 2 or shape[0] != batch or not least <= shape[1] <= most:
        raise ValueError(
            f"attention_mask must be {[batch, most]}, not {shape}: one flag for each token, cached or new. "
            "To pack examples, restart position_ids at each."
        )
