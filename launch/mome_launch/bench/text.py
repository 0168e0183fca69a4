"""Real text for benchmarks: a memory's speed depends on how often tokens repeat."""

import math
import os
import platform
from pathlib import Path

import numpy as np

from mome_data.dataset import Dataset
from mome_data.manifest import FORMAT_VERSION
from mome_data.named_corpora import PAPER_SEQ_LEN, PAPER_VOCAB_SIZE
from mome_data.python_text import prepare_python_text


def bench_dataset(data: Path | None, vocab_size: int = PAPER_VOCAB_SIZE, seq_len: int = PAPER_SEQ_LEN) -> Dataset:
    """Open `data`, or else Python's own text at these sizes, which is prepared once into the user's cache."""
    if data is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        name = f"python-{platform.python_version()}-text-{vocab_size}-{seq_len}-v{FORMAT_VERSION}"
        data = cache / "megatron-mome" / name
        prepare_python_text(data, vocab_size=vocab_size, seq_len=seq_len)
    return Dataset(data)


def token_ids(data: Path | None, count: int) -> np.ndarray:
    """Return the first `count` training tokens, as int32 [count]. A data set with fewer is repeated."""
    dataset = bench_dataset(data)
    sequences = min(math.ceil(count / dataset.seq_len), len(dataset.train))
    ids = dataset.train.rows(np.arange(sequences))[:, :-1]
    return np.resize(ids[ids >= 0], count)
