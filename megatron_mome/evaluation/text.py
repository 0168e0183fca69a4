"""Bits per byte of any model on any text, packed as training packs it."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import torch

from megatron_mome.evaluation.bpb import BitsPerByte
from megatron_mome.evaluation.packing import Candidate, branched_row, stack
from megatron_mome.evaluation.scorers import Codec, Scorer
from megatron_mome.model.loss import UNSCORED


class TextRows:
    """Yields documents, each led by BOS, as sequences of seq_len + 1 ids that overlap by one.

    It stops after `most_tokens` of text, unless that is 0. `text_bytes` counts the text that it has read.
    """

    def __init__(self, documents: Iterable[str], codec: Codec, seq_len: int, most_tokens: int) -> None:
        self._documents, self._codec, self._seq_len = documents, codec, seq_len
        self._tokens_left = most_tokens or math.inf
        self.text_bytes = 0

    def __iter__(self) -> Iterator[list[int]]:
        seq_len = self._seq_len
        pending: list[int] = []
        for text in self._documents:
            pending += [self._codec.bos_id, *self._take(text)]
            # The last id of one sequence is only a target, and stays to begin the next.
            filled = (len(pending) - 1) // seq_len * seq_len
            for start in range(0, filled, seq_len):
                yield pending[start : start + seq_len + 1]
            del pending[:filled]
            if not self._tokens_left:
                break
        if len(pending) > 1:
            yield pending

    def _take(self, text: str) -> list[int]:
        """Return as many of a document's ids as are still wanted, and count them and their bytes."""
        ids = self._codec.encode(text)
        if len(ids) > self._tokens_left:
            ids = ids[: int(self._tokens_left)]
            text = self._codec.decode(ids)
        self._tokens_left -= len(ids)
        self.text_bytes += len(text.encode())
        return ids


class StoredRows:
    """Yields sequences of a prepared data set without their padding. `text_bytes` counts what their targets spell."""

    def __init__(self, sequences: Iterable[np.ndarray], byte_lengths: np.ndarray) -> None:
        self._sequences, self._byte_lengths = sequences, byte_lengths
        self.text_bytes = 0

    def __iter__(self) -> Iterator[list[int]]:
        for padded in self._sequences:
            ids = padded[padded >= 0]
            self.text_bytes += int(self._byte_lengths[ids[1:]].sum())
            yield ids.tolist()


def score_text(sequences: TextRows | StoredRows, seq_len: int, scorer: Scorer, bos_id: int) -> BitsPerByte:
    """Score all sequences. Every rank must call it: each reads them all, and scores its share."""
    at_once = max(1, scorer.batch_tokens // seq_len) * scorer.shares
    stream = iter(sequences)
    totals = torch.zeros(2, dtype=torch.float64)  # nats and tokens
    while of_all_ranks := list(islice(stream, at_once)):
        mine = of_all_ranks[scorer.share :: scorer.shares]
        batch = stack([branched_row([Candidate(ids, first_scored=1)]).fields for ids in mine])
        # BOS spells no text, so it is not scored.
        batch.targets.masked_fill_(batch.targets == bos_id, UNSCORED)
        verdicts = scorer.verdicts(batch)
        if verdicts is not None:
            losses = verdicts[..., 0]
            totals += torch.stack([losses.sum(dtype=torch.float64), (batch.targets >= 0).sum()])
    nats, tokens = torch.stack(scorer.world.gather(totals)).sum(0).tolist()
    return BitsPerByte(nats / (math.log(2) * max(1, sequences.text_bytes)), int(tokens), sequences.text_bytes)
