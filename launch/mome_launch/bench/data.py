"""`prepare` beside the tokenizer alone, and the loader. Each is measured in a new process, for its peak memory."""

import json
import multiprocessing
import os
import resource
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from typing import Any, TypeVar

from mome_data.errors import DataError

T = TypeVar("T")

_BATCH_DOCUMENTS = 1024
_BATCH_SEQUENCES = 256
_CHARS_BETWEEN_NUMBERS = 160  # Less than the shortest repeat of validation text that `prepare` leaves out.
_TIMED_BATCHES = 400
_MOST_SHARDS = 100_000
_MIXED_SETS = 100


@dataclass
class _Clock:
    seconds: float = 0.0
    cpu_seconds: float = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        started, cpu_started = time.perf_counter(), time.process_time()
        yield
        self.seconds += time.perf_counter() - started
        self.cpu_seconds += time.process_time() - cpu_started

    def result(self, text_bytes: int) -> dict[str, float]:
        return {"megabytes": text_bytes / 1e6, **vars(self), "peak_megabytes": _peak_megabytes()}


def measure(sources: list[str], text_bytes: int, workers: int, index_tokens: int, scratch: Path) -> dict[str, Any]:
    """Run the whole benchmark on `text_bytes` of the sources' text, with its files in `scratch`."""
    whole, tenth, trained = scratch / "whole.jsonl", scratch / "tenth.jsonl", scratch / "trained"
    _apart("Writing the input", _write_inputs, sources, {whole: text_bytes, tenth: text_bytes // 10})
    _apart("Training a tokenizer on a tenth of it", _prepare, tenth, trained, None, workers)
    baseline = _apart("Timing tiktoken", _encode_only, whole, trained, workers)
    ours = _apart("Timing prepare", _prepare, whole, scratch / "whole", trained, workers)
    small = _apart("Timing prepare on a tenth", _prepare, tenth, scratch / "tenth", trained, workers)
    alone, mixed = [scratch / "large"], [scratch / f"part-{number}" for number in range(_MIXED_SETS)]
    for folders in (alone, mixed):
        _apart("Writing the loader's index", _write_large_sets, scratch / "whole", folders, index_tokens)
    return {
        "workers": workers,
        "tiktoken": baseline,
        "prepare": ours,
        "prepare_tenth": small,
        "speed_ratio": baseline["seconds"] / ours["seconds"],
        "cpu_ratio": baseline["cpu_seconds"] / ours["cpu_seconds"],
        "loader": _apart("Timing the loader", _load, alone),
        "mixture_loader": _apart(f"Timing it on {_MIXED_SETS} data sets", _load, mixed),
    }


def _apart(stage: str, function: Callable[..., T], *arguments: Any) -> T:
    """Announce a stage, and call its function in a new process."""
    print(stage, file=sys.stderr, flush=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _write_inputs(sources: list[str], sizes: dict[Path, int]) -> None:
    for path, size in sizes.items():
        with path.open("w", encoding="utf-8") as file:
            for text in _endless_text(sources):
                file.write(json.dumps({"text": text}) + "\n")
                size -= len(text.encode())
                if size <= 0:
                    break


def _endless_text(sources: list[str]) -> Iterator[str]:
    from mome_data.documents import read_blocks
    from mome_data.python_text import python_documents
    from mome_data.sources import find_files
    from mome_data.text_files import cut_passages

    files, _ = find_files(sources, Path(os.devnull))
    for repeat in count():
        texts = (text for block in read_blocks(files, "text") for text in block.texts) if files else python_documents()
        text = None
        # Numbered throughout, or every repeat of held-out text would be left out instead of encoded.
        for number, text in enumerate(texts):
            yield f"{repeat}.{number} " + f"{repeat} ".join(cut_passages([text], _CHARS_BETWEEN_NUMBERS))
        if text is None:
            raise DataError("The sources hold no text. Give others, or none.")


def _prepare(source: Path, out: Path, tokenizer: Path | None, workers: int) -> dict[str, float]:
    """Time all of `prepare`: imports, the checksum, holding text out, encoding and writing."""
    clock = _Clock()
    with clock.running():
        from mome_data.encoders import limit_threads
        from mome_data.prepare import prepare

        limit_threads(workers)
        report = prepare([source], out, tokenizer=tokenizer, workers=workers)
    train_bytes = report.train.text_bytes + report.train.validation_overlap_bytes
    return clock.result(train_bytes + (report.val.text_bytes if report.val else 0))


def _encode_only(source: Path, tokenizer: Path, workers: int) -> dict[str, float]:
    """Time only the calls to tiktoken."""
    from mome_data.encoders import tiktoken_encoding
    from mome_data.tokenizer import Tokenizer

    encoding = tiktoken_encoding(json.loads(Tokenizer.find(tokenizer).json))
    assert encoding is not None
    clock, text_bytes = _Clock(), 0
    with source.open(encoding="utf-8") as lines:
        while texts := [json.loads(line)["text"] for line in islice(lines, _BATCH_DOCUMENTS)]:
            text_bytes += len("".join(texts).encode())
            with clock.running():
                encoding.encode_ordinary_batch(texts, num_threads=workers)
    return clock.result(text_bytes)


def _write_large_sets(prepared: Path, folders: list[Path], tokens: int) -> None:
    for folder in folders:
        _write_large_index(prepared, folder, -(-tokens // len(folders)))


def _write_large_index(prepared: Path, out: Path, tokens: int) -> None:
    """Write a data set whose shards all link to the first of `prepared`, so that they take no disk and stay cached."""
    from mome_data.manifest import TOKENIZER_NAME, Manifest, SplitCounts, content_fingerprint
    from mome_data.mds import CHECKSUMS_SUFFIX, INDEX_NAME, RowFormat, Shard, parse_index, write_index

    manifest = Manifest.read(prepared)
    first = Shard.of(parse_index((prepared / "train" / INDEX_NAME).read_bytes())[0])
    shard_tokens = first.rows * manifest.seq_len
    if tokens > _MOST_SHARDS * shard_tokens:
        raise DataError(
            "The input is too small to fill a shard of that index. Raise --megabytes or lower --index-tokens."
        )
    shards = [replace(first, name=f"{out.name}.{number:05}.mds") for number in range(-(-tokens // shard_tokens))]
    (out / "train").mkdir(parents=True)
    for shard in shards:
        for suffix in ("", CHECKSUMS_SUFFIX):
            (out / "train" / (shard.name + suffix)).symlink_to(prepared / "train" / (first.name + suffix))
    write_index(out / "train", shards, RowFormat(manifest.seq_len, manifest.vocab_size))
    shutil.copy(prepared / TOKENIZER_NAME, out)
    counts = SplitCounts(tokens=len(shards) * shard_tokens, rows=len(shards) * first.rows)
    identity = content_fingerprint(manifest.tokenizer_fingerprint, manifest.seq_len, {"train": (counts.tokens, shards)})
    replace(manifest, fingerprint=identity, splits={"train": counts}).write(out)


def _load(folders: list[Path]) -> dict[str, float]:
    """Time the loader's start, from its imports to the first batch of a run under way, and then its reads."""
    start, reading, memory_before = _Clock(), _Clock(), _peak_megabytes()
    with start.running():
        from mome_data.dataset import Dataset
        from mome_data.mixture import MixedOrder, Mixture, Places

        mixture = Mixture({str(folder): (Dataset(folder), 1) for folder in folders})
        splits = [source.dataset.train for source in mixture.sources]
        # At a third of an epoch. At half of one, all sets would begin a new band of their order at once.
        order, start_at = MixedOrder(mixture, 0, Places()), sum(map(len, splits)) // 3
        batches = (order.read(range(at, at + _BATCH_SEQUENCES))[0] for at in count(start_at, _BATCH_SEQUENCES))
        next(batches)
    with reading.running():
        tokens = sum(len(batch) for batch in islice(batches, _TIMED_BATCHES)) * mixture.seq_len
    return {
        "sets": len(splits),
        "index_tokens": sum(split.tokens for split in splits),
        "shards": sum(len(split.shard_starts) - 1 for split in splits),
        "start_seconds": start.seconds,
        "start_cpu_seconds": start.cpu_seconds,
        "added_megabytes": _peak_megabytes() - memory_before,
        "tokens_per_s": tokens / reading.seconds,
        "tokens_per_cpu_s": tokens / reading.cpu_seconds,
    }


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
