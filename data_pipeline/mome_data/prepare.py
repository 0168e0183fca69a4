"""Turn text files into a data set: set validation documents aside, get a tokenizer, encode and pack."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mome_data.bpe import MIN_VOCAB_SIZE, train_bpe
from mome_data.cores import usable_cores
from mome_data.dataset import Dataset
from mome_data.documents import Block, Position, read_blocks
from mome_data.errors import DataError
from mome_data.files import atomic_file
from mome_data.manifest import TOKENIZER_NAME, Manifest, SplitCounts, content_fingerprint
from mome_data.mds import RowFormat, Shard
from mome_data.packing import SHARD_BYTES, Packer
from mome_data.sampling import HELD_OUT_BYTES, TOKENIZER_SAMPLE_BYTES, Survey, spread_sample
from mome_data.sources import SourceFile, find_files, fingerprint_files
from mome_data.tokenizer import Tokenizer
from mome_data.workspace import Bookmark, Workspace

DEFAULT_VOCAB_SIZE = 32_768
_MAX_SEQ_LEN = 2**24

Progress = Callable[[str, float], None]  # A stage's name, and the share of it that is done.


@dataclass(frozen=True)
class Report:
    status: str  # "prepared", "resumed", or "unchanged" if the folder was already finished.
    fingerprint: str
    seq_len: int
    vocab_size: int
    requested_vocab_size: int | None
    train: SplitCounts
    val: SplitCounts | None
    ignored_files: list[str]


class _Encoded(NamedTuple):
    """A block, and the number, size and ids of the documents that are kept."""

    block: Block
    documents: int
    text_bytes: int
    ids: np.ndarray


def prepare(
    sources: Path | Sequence[str | Path],
    out: Path,
    *,
    val: Path | Sequence[str | Path] = (),
    tokenizer: str | Path | None = None,
    vocab_size: int | None = None,
    seq_len: int = 2048,
    text_field: str = "text",
    workers: int | None = None,
    held_out_bytes: int = HELD_OUT_BYTES,
    shard_bytes: int = SHARD_BYTES,
    wait: bool = False,
    progress: Progress = lambda stage, share: None,
) -> Report:
    """Write the data set `out`, or go on with it. The result does not depend on `workers` or on interruptions.

    Without `tokenizer`, one of `vocab_size` tokens is trained. Without `val`, up to `held_out_bytes` are held out.
    With `wait`, another writer of `out` is waited for instead of being an error.
    """
    out = Path(out).expanduser()
    sources, val = ([given] if isinstance(given, str | Path) else given for given in (sources, val))
    workers = usable_cores() if workers is None else workers
    if tokenizer is None and vocab_size is None:
        vocab_size = DEFAULT_VOCAB_SIZE
    _check_settings(vocab_size, seq_len, workers)
    try:
        train_files, ignored = find_files(sources, out)
        val_files, ignored_val = find_files(val, out)
        given = None if tokenizer is None else _load_tokenizer(tokenizer, vocab_size)
        with ThreadPoolExecutor(workers) as pool:
            progress("Checking files", 0.0)
            inputs = {
                "sources": fingerprint_files(train_files, pool),
                "val": fingerprint_files(val_files, pool) if val_files else None,
                "tokenizer": given.fingerprint if given else None,
                "vocab_size": None if given else vocab_size,
                "seq_len": seq_len,
                "text_field": text_field,
                "held_out_bytes": 0 if val_files else held_out_bytes,
                "shard_bytes": shard_bytes,
            }
            workspace = Workspace(out, inputs)
            with workspace.claim(wait) as started:
                status = "unchanged" if workspace.finished else "resumed" if started else "prepared"
                if not workspace.finished:
                    _Job(workspace, train_files, val_files, pool, workers, progress).run(given)
    except OSError as error:
        raise DataError(f"Could not prepare {out}: {error}. Fix that and run the same command again.") from error
    manifest = Dataset(out).manifest
    return Report(
        status=status,
        fingerprint=manifest.fingerprint,
        seq_len=seq_len,
        vocab_size=manifest.vocab_size,
        requested_vocab_size=vocab_size,
        train=manifest.splits["train"],
        val=manifest.splits.get("val"),
        ignored_files=[str(path) for path in ignored + ignored_val],
    )


class _Job:
    """Each stage leaves its result on disk, and is skipped or picked up if that is already there."""

    def __init__(
        self,
        workspace: Workspace,
        train_files: list[SourceFile],
        val_files: list[SourceFile],
        pool: Executor,
        workers: int,
        progress: Progress,
    ) -> None:
        self._workspace = workspace
        self._inputs = workspace.inputs
        self._train_files = train_files
        self._given_val_files = val_files
        self._pool = pool
        self._blocks_ahead = 2 * workers
        self._progress = progress

    def run(self, given: Tokenizer | None) -> None:
        val_files = self._given_val_files or [self._hold_out()]
        val_blocks = self._read("Reading validation text", val_files)
        val_digests = np.sort(np.concatenate([np.array(block.digests, np.uint64) for block in val_blocks]))
        if self._given_val_files and not val_digests.size:
            raise DataError("The files of --val hold no text. Give others, or leave --val out to hold text out.")
        tokenizer = self._save_tokenizer(given, val_digests)

        splits = {}
        if val_digests.size:
            splits["val"] = self._write_split("val", val_files, tokenizer, np.empty(0, np.uint64))
        splits["train"] = self._write_split("train", self._train_files, tokenizer, val_digests)
        train, _ = splits["train"]
        if not train.documents:
            raise DataError(
                f"There is no text to train on: {train.empty_documents:,} documents are empty, "
                f"{train.null_documents:,} are null and {train.validation_duplicates:,} are also in --val. "
                "Check the sources, --val and --text-field."
            )
        if not self._given_val_files:
            train.validation_duplicates -= len(val_digests)  # The first copy of each was moved, not left out.

        content = {name: (counts.tokens, shards) for name, (counts, shards) in splits.items()}
        Manifest(
            fingerprint=content_fingerprint(tokenizer.fingerprint, self._inputs["seq_len"], content),
            tokenizer_fingerprint=tokenizer.fingerprint,
            seq_len=self._inputs["seq_len"],
            vocab_size=tokenizer.vocab_size,
            splits={name: counts for name, (counts, _) in splits.items()},
            inputs=self._inputs,
        ).write(self._workspace.out)

    @cached_property
    def _survey(self) -> Survey:
        return Survey(self._read("Reading text", self._train_files), self._inputs["held_out_bytes"])

    def _hold_out(self) -> SourceFile:
        path = self._workspace.scratch / "held-out.jsonl"
        if not path.exists():
            texts = self._survey.held_out()
            with atomic_file(path) as file:
                file.writelines(json.dumps({self._inputs["text_field"]: text}).encode() + b"\n" for text in texts)
        return SourceFile(path, "jsonl", None, path.stat().st_size)

    def _save_tokenizer(self, given: Tokenizer | None, val_digests: np.ndarray) -> Tokenizer:
        path = self._workspace.out / TOKENIZER_NAME
        if path.exists():
            return given or Tokenizer.load(path)
        tokenizer = given or self._train_tokenizer(val_digests)
        with atomic_file(path) as file:
            file.write(tokenizer.json.encode())
        return tokenizer

    def _train_tokenizer(self, val_digests: np.ndarray) -> Tokenizer:
        share = TOKENIZER_SAMPLE_BYTES / max(self._survey.text_bytes, TOKENIZER_SAMPLE_BYTES)
        blocks = self._read("Training the tokenizer", self._train_files)
        texts = (text for block in blocks for text in block.without(val_digests)[0])
        return Tokenizer(train_bpe(spread_sample(texts, share), self._inputs["vocab_size"]))

    def _write_split(
        self, name: str, files: list[SourceFile], tokenizer: Tokenizer, excluded: np.ndarray
    ) -> tuple[SplitCounts, list[Shard]]:
        bookmark = self._workspace.load_bookmark(name)
        counts = bookmark.counts
        row_format = RowFormat(self._inputs["seq_len"], tokenizer.vocab_size)
        blocks = self._read(f"Encoding {name}", files, bookmark.block)
        with (self._workspace.scratch / "rows").open("w+b") as scratch:
            folder = self._workspace.out / name
            packer = Packer(folder, scratch, row_format, self._inputs["shard_bytes"], bookmark.shards, bookmark.ids)
            for block, documents, text_bytes, ids in self._encode_in_order(blocks, tokenizer, excluded):
                ids_before, shards_before = packer.position, len(packer.shards)
                packer.add(ids)
                # This block completed a shard, so the next shard's first id lies in it too.
                if len(packer.shards) > shards_before:
                    self._workspace.save_bookmark(name, Bookmark(block.start, ids_before, counts, packer.shards))
                counts.documents += documents
                counts.text_bytes += text_bytes
                counts.empty_documents += block.empty
                counts.null_documents += block.null
                counts.validation_duplicates += len(block.texts) - documents
            packer.finish()
        rows = sum(shard.rows for shard in packer.shards)
        return replace(counts, tokens=packer.position - 1, rows=rows), packer.shards

    def _encode_in_order(
        self, blocks: Iterable[Block], tokenizer: Tokenizer, excluded: np.ndarray
    ) -> Iterator[_Encoded]:
        tokenizer.encode_documents([], 0)  # Builds the encoder once, and not in every thread.
        # Executor.map would read the whole corpus ahead.
        pending: deque[Future[_Encoded]] = deque()
        for block in blocks:
            pending.append(self._pool.submit(_encode, block, tokenizer, excluded))
            if len(pending) > self._blocks_ahead:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)

    def _read(self, stage: str, files: list[SourceFile], start: Position = (0, 0)) -> Iterator[Block]:
        for block in read_blocks(files, self._inputs["text_field"], start):
            self._progress(stage, block.share_read)
            yield block


def _encode(block: Block, tokenizer: Tokenizer, excluded: np.ndarray) -> _Encoded:
    texts, text_bytes = block.without(excluded)
    try:
        return _Encoded(block, len(texts), text_bytes, tokenizer.encode_documents(texts, text_bytes))
    except DataError as error:
        raise DataError(f"{block.path}: {error}") from error


def _check_settings(vocab_size: int | None, seq_len: int, workers: int) -> None:
    if vocab_size is not None and not MIN_VOCAB_SIZE <= vocab_size < 2**31:
        raise DataError(
            f"--vocab-size {vocab_size} is out of range. The bytes and special tokens alone take {MIN_VOCAB_SIZE} "
            f"ids; {DEFAULT_VOCAB_SIZE} is usual."
        )
    if not 1 <= seq_len <= _MAX_SEQ_LEN:
        raise DataError(f"--seq-len {seq_len} is out of range. Give 1 to {_MAX_SEQ_LEN}.")
    if workers < 1:
        raise DataError(f"--workers {workers} is out of range. Give 1 or more, or leave it out to use all cores.")


def _load_tokenizer(name_or_path: str | Path, vocab_size: int | None) -> Tokenizer:
    tokenizer = Tokenizer.find(name_or_path)
    if vocab_size not in (None, tokenizer.vocab_size):
        raise DataError(
            f"--vocab-size is {vocab_size}, but the tokenizer {name_or_path} has {tokenizer.vocab_size} tokens. "
            "Leave out one of the two options."
        )
    return tokenizer
