"""Choose validation documents and the tokenizer's sample from a corpus of any size, in bounded memory."""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from mome_data.documents import Block, cut_passages
from mome_data.sources import SourceFile

HELD_OUT_SHARE = 0.05
HELD_OUT_BYTES = 2**24
TOKENIZER_SAMPLE_BYTES = 2**28
SURVEYED_FILE_BYTES = 2**29
_CANDIDATES = 20_000


@dataclass
class _Candidate:
    text: str
    size: int
    cost: int = 0  # The bytes that training gives up for it, which counts every copy.


class Survey:
    """One pass over a corpus: its size, and the documents with the lowest digests, up to `max_bytes` of them."""

    def __init__(self, blocks: Iterable[Block], max_bytes: int) -> None:
        self.text_bytes = 0
        self._max_bytes = max_bytes
        self._candidates: dict[int, _Candidate] = {}
        self._negated_digests: list[int] = []
        self._candidate_bytes = 0
        self._cutoff = 2**64
        for block in blocks:
            self.text_bytes += sum(block.sizes)
            for text, digest, size in zip(block.texts, block.digests, block.sizes, strict=True):
                if digest < self._cutoff and size <= max_bytes:
                    self._consider(text, digest, size)

    def held_out(self) -> list[str]:
        """Distinct documents for validation. Training keeps at least half of the text, so there may be none."""
        candidates = [candidate for _, candidate in sorted(self._candidates.items())]
        room = HELD_OUT_SHARE * self.text_bytes
        chosen = []
        for candidate in candidates:
            if candidate.cost <= room:
                chosen.append(candidate.text)
                room -= candidate.cost
        if chosen or not candidates:
            return chosen
        cheapest = min(candidates, key=lambda candidate: candidate.cost)
        return [cheapest.text] if 2 * cheapest.cost <= self.text_bytes else []

    def _consider(self, text: str, digest: int, size: int) -> None:
        if digest not in self._candidates:
            self._candidates[digest] = _Candidate(text, size)
            self._candidate_bytes += size
            heapq.heappush(self._negated_digests, -digest)
        self._candidates[digest].cost += size
        while self._candidate_bytes > self._max_bytes or len(self._candidates) > _CANDIDATES:
            self._cutoff = -heapq.heappop(self._negated_digests)
            self._candidate_bytes -= self._candidates.pop(self._cutoff).size


def sample_files(files: Sequence[SourceFile], from_the_start: bool) -> list[SourceFile]:
    """Files of about SURVEYED_FILE_BYTES that stand for a corpus too large to read more than once."""
    count = min(math.ceil(len(files) * SURVEYED_FILE_BYTES / max(sum(file.size for file in files), 1)), len(files))
    return [files[number if from_the_start else number * len(files) // count] for number in range(count)]


def spread_sample(texts: Iterable[str], share: float) -> Iterator[str]:
    """Passages that make up `share` of the text, evenly spaced, so that a sorted corpus is sampled fairly too."""
    owed = 0.0
    for text in texts:
        for passage in cut_passages([text]):
            owed += share * len(passage)
            if owed > 0:
                owed -= len(passage)
                yield passage
