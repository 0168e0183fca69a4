"""Several data sets as the text of one run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from mome_data.dataset import Dataset, as_ids
from mome_data.errors import DataError
from mome_data.files import fingerprint
from mome_data.interleave import Interleave, exact_shares
from mome_data.order import SampleOrder

# More than a data set has. Source n's rows are numbered from n times this.
ROWS_PER_SOURCE = 2**36


class Source(NamedTuple):
    name: str  # in reports and records
    dataset: Dataset
    weight: float  # 0 if it is only validated on


class Mixture:
    """Data sets of one tokenizer and length, each with a weight. It describes itself as a `Dataset` does."""

    def __init__(self, sets: Mapping[str, tuple[Dataset, float]]) -> None:
        """`sets` are by their paths, as the user gave them."""
        _require_alike({path: dataset for path, (dataset, _) in sets.items()})
        self.sources = [Source(name, *each) for name, each in zip(short_names(list(sets)), sets.values(), strict=True)]
        first = self.sources[0].dataset
        self.seq_len, self.vocab_size = first.seq_len, first.vocab_size
        self.tokenizer_fingerprint = first.tokenizer_fingerprint
        # It identifies the stream of samples, so one set alone has its own.
        shares = sorted(exact_shares(weights_of(self)).items())
        listed = " ".join(f"{name} {share}" for name, share in shares)
        self.fingerprint = shares[0][0] if len(shares) == 1 else fingerprint(listed.encode())

    @property
    def tokenizer_path(self) -> Path:
        return self.sources[0].dataset.tokenizer_path


Corpus = Dataset | Mixture


def sources_of(corpus: Corpus) -> list[Source]:
    return corpus.sources if isinstance(corpus, Mixture) else [Source(short_names([str(corpus.path)])[0], corpus, 1)]


def weights_of(corpus: Corpus) -> dict[str, float]:
    """Return the weights by the sources' fingerprints, which stay when a data set is moved."""
    return {source.dataset.fingerprint: source.weight for source in sources_of(corpus)}


def heaviest_set(corpus: Corpus) -> Dataset:
    """Return the data set that stands for all, where a sample of the text is enough."""
    return max(sources_of(corpus), key=lambda source: source.weight).dataset


@dataclass(frozen=True)
class Places:
    """Where a run's mixture took over from another: at which sample, and how many each source had given by then."""

    sample: int = 0
    taken: Mapping[str, int] = field(default_factory=dict)  # by fingerprint

    def at(self, sample: int, weights: Mapping[str, float]) -> "Places":
        """Return the places that a run with these weights has reached at a later sample."""
        since = Interleave(weights).counts(sample - self.sample)
        return Places(sample, {name: self.taken.get(name, 0) + since.get(name, 0) for name in self.in_order(weights)})

    def in_order(self, weights: Mapping[str, float]) -> list[str]:
        """Return the sources that have had a weight. Each keeps its number in this list through all later branches."""
        return list(dict.fromkeys([*self.taken, *sorted(exact_shares(weights))]))


class MixedOrder:
    """A run's training sequences. Each source is read in the order that it would have alone."""

    def __init__(self, corpus: Corpus, seed: int, places: Places) -> None:
        datasets = [source.dataset for source in sources_of(corpus)]
        self._format, self._places = datasets[0].train.format, places
        self._interleave = Interleave(weights_of(corpus))
        self._splits = {dataset.fingerprint: dataset.train for dataset in datasets}
        self._orders = {name: SampleOrder(split, seed) for name, split in self._splits.items()}
        self._first_rows = {name: n * ROWS_PER_SOURCE for n, name in enumerate(places.in_order(weights_of(corpus)))}

    def read(self, numbers: range) -> tuple[np.ndarray, np.ndarray]:
        """Return the sequences [n, seq_len + 1] of some samples, and a number [n] for the source and row of each."""
        stored, rows = np.empty((len(numbers), self._format.width), self._format.dtype), [0] * len(numbers)
        start = numbers.start - self._places.sample
        for name, (before, places) in self._interleave.deal(start, start + len(numbers)).items():
            first = self._places.taken.get(name, 0) + before
            indices = self._orders[name].rows(first, first + len(places)).tolist()
            self._splits[name].fill(indices, [stored[place] for place in places])
            for place, index in zip(places, indices, strict=True):
                rows[place] = self._first_rows[name] + index
        return as_ids(stored, self._format), np.array(rows, np.int64)


def short_names(paths: Sequence[str]) -> list[str]:
    """Return the last part of each path, or as many parts as tell it from the others."""
    parts = [PurePosixPath(path).parts or (path,) for path in paths]
    names = []
    for index, own in enumerate(parts):
        others = parts[:index] + parts[index + 1 :]
        unique = (size for size in range(1, len(own)) if all(other[-size:] != own[-size:] for other in others))
        names.append(str(PurePosixPath(*own[-next(unique, len(own)) :])))
    return names


def _require_alike(datasets: Mapping[str, Dataset]) -> None:
    first_path, first = next(iter(datasets.items()))
    seen: dict[str, str] = {}
    for path, dataset in datasets.items():
        if dataset.tokenizer_fingerprint != first.tokenizer_fingerprint:
            raise DataError(
                f"{path} has another tokenizer than {first_path}. "
                f"Prepare its text again with `--tokenizer {first_path}`."
            )
        if dataset.seq_len != first.seq_len:
            raise DataError(
                f"{path} has sequences of {dataset.seq_len:,} tokens, and {first_path} of {first.seq_len:,}. "
                f"Prepare its text again with `--seq-len {first.seq_len}`."
            )
        if seen.setdefault(dataset.fingerprint, path) != path:
            raise DataError(f"{path} is the same data set as {seen[dataset.fingerprint]}; name it once.")
