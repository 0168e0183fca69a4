"""Bits per byte of any model on any text, packed as training packs it."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import torch

from megatron_mome.evaluation.bpb import BitsPerByte
from megatron_mome.evaluation.packing import Candidate, branched_row, stack
from megatron_mome.evaluation.scorers import Codec, Scorer


class TextRows:
    """Documents, each led by BOS, in rows of seq_len + 1 ids that overlap by one. It counts the bytes as it goes."""

    def __init__(self, documents: Iterable[str], codec: Codec, seq_len: int, most_tokens: int) -> None:
        self._documents, self._codec, self._seq_len = documents, codec, seq_len
        self._room = most_tokens or math.inf
        self.text_bytes = 0

    def __iter__(self) -> Iterator[list[int]]:
        pending: list[int] = []
        for text in self._documents:
            ids = self._codec.encode(text)
            if len(ids) > self._room:
                ids = ids[: int(self._room)]
                text = self._codec.decode(ids)
            self._room -= len(ids)
            self.text_bytes += len(text.encode())
            pending += [self._codec.bos_id, *ids]
            whole = (len(pending) - 1) // self._seq_len * self._seq_len
            yield from (pending[start : start + self._seq_len + 1] for start in range(0, whole, self._seq_len))
            del pending[:whole]
            if not self._room:
                break
        if len(pending) > 1:
            yield pending


class StoredRows:
    """Rows of a prepared data set, padded with negative ids."""

    def __init__(self, rows: Iterable[np.ndarray], byte_lengths: np.ndarray) -> None:
        self._rows, self._byte_lengths = rows, byte_lengths
        self.text_bytes = 0

    def __iter__(self) -> Iterator[list[int]]:
        for padded in self._rows:
            row = padded[padded >= 0]
            self.text_bytes += int(self._byte_lengths[row[1:]].sum())
            yield row.tolist()


def score_text(rows: TextRows | StoredRows, seq_len: int, scorer: Scorer, bos_id: int) -> BitsPerByte:
    """A collective: every rank reads all rows, and scores its share. BOS spells no text, so it is not scored."""
    totals, stream = torch.zeros(2, dtype=torch.float64), iter(rows)
    while some := list(islice(stream, max(1, scorer.batch_tokens // seq_len) * scorer.shares)):
        batch = stack([branched_row([Candidate(row, 1)]).fields for row in some[scorer.share :: scorer.shares]])
        batch.targets.masked_fill_(batch.targets == bos_id, -1)
        if (verdicts := scorer.verdicts(batch)) is not None:
            totals += torch.stack([verdicts[..., 0].sum(dtype=torch.float64), (batch.targets >= 0).sum()])
    nats, tokens = torch.stack(scorer.world.gather(totals)).sum(0).tolist()
    return BitsPerByte(nats / (math.log(2) * max(1, rows.text_bytes)), int(tokens))
