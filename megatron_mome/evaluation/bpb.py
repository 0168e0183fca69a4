"""Bits per byte of a job's model on its validation split."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from megatron_mome.training.batches import Batch
from megatron_mome.training.loop import Samples
from megatron_mome.training.trainer import Trainer
from mome_data.dataset import Split


class BitsPerByte(NamedTuple):
    bpb: float
    # It was measured on these.
    tokens: int
    text_bytes: int


def of_mixture(scores: Sequence[BitsPerByte], weights: Sequence[float]) -> BitsPerByte:
    """Return the score of a text whose tokens come from the scored ones in these proportions, or else evenly."""
    if len(scores) == 1:
        return scores[0]
    bpb, tokens, text_bytes = np.array(scores).T
    byte_shares = text_bytes / tokens * (weights if any(weights) else 1)
    return BitsPerByte(float(np.average(bpb, weights=byte_shares)), int(tokens.sum()), int(text_bytes.sum()))


def evenly_spaced(split: Split, most: int) -> tuple[Samples, int]:
    """Return up to `most` samples that stand for a whole split, and their number. 0 takes all."""
    count = min(len(split), most or len(split))
    return lambda numbers: split.rows(np.arange(numbers.start, numbers.stop) * len(split) // count), count


def held_out_batch(trainer: Trainer, samples: Samples, sample_count: int, index: int) -> Batch:
    """Return batch `index` of the first `sample_count` samples. The last is filled up with unscored sequences."""
    mine = trainer.batcher.samples(index)
    numbers = range(min(mine.start, sample_count), min(mine.stop, sample_count))
    return trainer.batcher.prepare(samples(numbers))


def bits_per_byte(
    trainer: Trainer, samples: Samples, sample_count: int, byte_lengths: np.ndarray, between_batches: Callable[[], None]
) -> BitsPerByte:
    """Score the first `sample_count` samples, shared between the ranks. Every rank must call it.

    `byte_lengths` has the bytes that each token spells. Special tokens have none, and their loss is left out.
    """
    # An unscored target is -1, and so takes the length that is appended.
    lengths = trainer.backend.upload(np.append(byte_lengths, 0).astype(np.int64))
    nats = torch.zeros((), dtype=torch.float64, device=lengths.device)
    text_bytes = torch.zeros_like(nats)
    tokens = 0
    for index in range(math.ceil(sample_count / trainer.batcher.batch_rows)):
        if index > 0:
            between_batches()
        batch = held_out_batch(trainer, samples, sample_count, index)
        tokens += batch.scored_tokens
        losses = trainer.evaluate(batch)
        if losses is not None:  # only the last stage of a pipeline has them
            target_bytes = lengths[batch.targets.flatten()]
            nats += (losses * (target_bytes > 0)).sum(dtype=torch.float64)
            text_bytes += target_bytes.sum()
    nats, text_bytes = trainer.world.sum(torch.stack([nats, text_bytes]))
    return BitsPerByte(float(nats / (math.log(2) * text_bytes)), tokens, int(text_bytes))
