"""nanochat's BOS-aligned best fit: every row starts with a document, and one that does not fit loses its end."""

import base64
from bisect import bisect_left, bisect_right, insort_right
from collections import deque
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

import numpy as np

BUFFER_DOCUMENTS = 1000
REFILL_DOCUMENTS = 128

_Document = tuple[int, np.ndarray]  # Its length, and as many of its ids as a row can hold.
_length = itemgetter(0)


@dataclass
class Cropper:
    """Turns documents into a stream of ids that is to be cut into rows of `width`, without overlap."""

    width: int
    room: int  # What the current row still takes.
    buffer: list[_Document]  # By length, then by arrival.
    queue: deque[_Document]

    @classmethod
    def restore(cls, width: int, saved: dict[str, Any] | None) -> "Cropper":
        if saved is None:
            return cls(width, width, [], deque())
        ids = np.frombuffer(base64.b64decode(saved["ids"]), "<u4")
        edges = pairwise(accumulate((min(length, width) for length in saved["lengths"]), initial=0))
        documents = [(length, ids[start:stop]) for length, (start, stop) in zip(saved["lengths"], edges, strict=True)]
        return cls(width, saved["room"], documents[: saved["buffered"]], deque(documents[saved["buffered"] :]))

    def saved(self) -> dict[str, Any]:
        documents = [*self.buffer, *self.queue]
        return {
            "room": self.room,
            "buffered": len(self.buffer),
            "lengths": list(map(_length, documents)),
            "ids": base64.b64encode(b"".join(ids.tobytes() for _, ids in documents)).decode(),
        }

    def copy(self) -> "Cropper":
        return Cropper(self.width, self.room, self.buffer.copy(), self.queue.copy())

    @property
    def waiting_tokens(self) -> int:
        return sum(map(_length, [*self.buffer, *self.queue]))

    def add(self, ids: np.ndarray, bos_id: int) -> tuple[np.ndarray, int]:
        """Take whole documents. Returns the ids that can now be placed, and how many were cropped."""
        for start, stop in pairwise([*np.flatnonzero(ids == bos_id).tolist(), len(ids)]):
            self.queue.append((stop - start, ids[start : min(stop, start + self.width)].astype("<u4")))
        return self._place(to_the_end=False)

    def finish(self) -> tuple[np.ndarray, int]:
        return self._place(to_the_end=True)

    def _place(self, to_the_end: bool) -> tuple[np.ndarray, int]:
        placed, cropped = [np.empty(0, "<u4")], 0
        while self._top_up(to_the_end):
            fitting = bisect_right(self.buffer, self.room, key=_length)
            # The earliest of the longest that fit, or else of the shortest.
            chosen = bisect_left(self.buffer, self.buffer[fitting - 1][0], key=_length) if fitting else 0
            length, ids = self.buffer.pop(chosen)
            placed.append(ids[: self.room])
            cropped += length - len(placed[-1])
            self.room = self.room - len(placed[-1]) or self.width
        return np.concatenate(placed), cropped

    def _top_up(self, to_the_end: bool) -> bool:
        """Whether a document can be picked now."""
        while len(self.buffer) < BUFFER_DOCUMENTS and len(self.queue) >= (1 if to_the_end else REFILL_DOCUMENTS):
            for _ in range(min(REFILL_DOCUMENTS, len(self.queue))):
                insort_right(self.buffer, self.queue.popleft(), key=_length)
        return len(self.buffer) >= (1 if to_the_end else BUFFER_DOCUMENTS)
