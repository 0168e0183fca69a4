"""Read documents from source files, a block at a time."""

import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from mome_data.errors import DataError
from mome_data.sources import SourceFile, SourcePath

PASSAGE_CHARS = 16_384
_BLOCK_BYTES = 2**19
_BLOCK_RECORDS = 4096
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")  # UTF-16 without a byte-order mark is valid UTF-8, but full of NULs.

Position = tuple[int, int]  # A file's number, and that of a record in it.
_Record = tuple[int, Any]  # A line or row number, and the value of the text field there.


@dataclass
class Block:
    """Consecutive documents of one file. `digests` identify their content, and `sizes` are in UTF-8 bytes."""

    path: SourcePath
    start: Position
    share_read: float = 0.0
    texts: list[str] = field(default_factory=list)
    digests: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    empty: int = 0
    null: int = 0

    def without(self, sorted_digests: np.ndarray) -> tuple[list[str], int]:
        """The texts whose digest is not among `sorted_digests`, and their size."""
        digests = np.array(self.digests, np.uint64)
        keep = np.flatnonzero(sorted_digests.searchsorted(digests) == sorted_digests.searchsorted(digests, "right"))
        return [self.texts[at] for at in keep], sum(self.sizes[at] for at in keep)


def read_blocks(
    files: Sequence[SourceFile], text_field: str, start: Position = (0, 0), scratch: Path | None = None
) -> Iterator[Block]:
    """All records from `start` on. Remote files pass through `scratch`, one at a time."""
    weights = [file.size or 1 for file in files]
    total, before = sum(weights), sum(weights[: start[0]])
    for number, file in enumerate(files[start[0] :], start[0]):
        try:
            with file.on_disk(scratch) as path, pa.OSFile(str(path)) as raw:
                for block in _file_blocks(file, raw, text_field, start if number == start[0] else (number, 0)):
                    block.share_read = (before + block.share_read * weights[number]) / total
                    yield block
        except (OSError, pa.ArrowInvalid) as error:
            if getattr(error, "errno", None):  # The system failed, and the file may be sound.
                raise
            raise DataError(
                f"{file.path} is not a whole {file.compression or file.kind} file ({error}). "
                "Copy it again, or give it the suffix of what it holds."
            ) from error
        before += weights[number]


def cut_passages(chunks: Iterable[str], limit: int = PASSAGE_CHARS) -> Iterator[str]:
    """Cut the text that `chunks` form into passages of at most `limit` characters, at paragraphs where it can."""
    text = ""
    for chunk in chunks:
        text += chunk
        start = 0
        while len(text) - start > limit:
            breaks = ((text.rfind(mark, start + limit // 2, start + limit), mark) for mark in ("\n\n", "\n", " "))
            stop = next((at + len(mark) for at, mark in breaks if at >= 0), start + limit)
            yield text[start:stop]
            start = stop
        text = text[start:]
    yield text


def _file_blocks(file: SourceFile, raw: pa.NativeFile, text_field: str, start: Position) -> Iterator[Block]:
    if file.kind == "parquet":
        table = pq.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
        records = _parquet_records(file, table, text_field)
    else:
        stream = pa.input_stream(raw, compression=file.compression, buffer_size=2**18)
        # Bad bytes pass as surrogates, so that the error can name their line.
        lines = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
        records = _text_records(file, lines) if file.kind == "text" else _json_records(file, lines, text_field)

    block, size = Block(file.path, start), 0
    for count, (line, text) in enumerate(islice(records, start[1], None), start[1] + 1):
        if text is None:
            block.null += 1
        elif text == "":
            block.empty += 1
        else:
            content = _utf8(file, line, text_field, text)
            block.texts.append(text)
            block.digests.append(xxhash.xxh3_64_intdigest(content))
            block.sizes.append(len(content))
            size += len(content)
        if size >= _BLOCK_BYTES or count - block.start[1] >= _BLOCK_RECORDS:
            block.share_read = count / table.metadata.num_rows if file.kind == "parquet" else raw.tell() / raw.size()
            yield block
            block, size = Block(file.path, (start[0], count)), 0
    block.share_read = 1.0
    yield block


def _text_records(file: SourceFile, stream: TextIO) -> Iterator[_Record]:
    line = 1
    for passage in cut_passages(iter(lambda: stream.read(2**18), "")):
        if "\0" in passage or not passage.isascii():
            _require_utf8(file, line, passage)
        yield line, passage
        line += passage.count("\n")


def _json_records(file: SourceFile, lines: TextIO, text_field: str) -> Iterator[_Record]:
    for number, line in enumerate(lines, 1):
        line = line.removeprefix("\ufeff")  # Files joined with `cat` keep their byte-order marks.
        if not line or line.isspace():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            _require_utf8(file, number, line)
            raise DataError(
                f"{_place(file, number)} is not valid JSON ({getattr(error, 'msg', error)}): {line.strip()[:60]!r}. "
                "Each line must hold one whole JSON object: fix or remove it."
            ) from error
        if record is None:
            yield number, None
        elif not isinstance(record, dict):
            raise DataError(
                f"{_place(file, number)} is not a JSON object: {line.strip()[:60]!r}. "
                f'Write one object a line, such as {{"{text_field}": "..."}}.'
            )
        elif text_field not in record:
            raise _missing_field(_place(file, number), text_field, list(record))
        else:
            yield number, record[text_field]


def _parquet_records(file: SourceFile, table: pq.ParquetFile, text_field: str) -> Iterator[_Record]:
    if text_field not in table.schema_arrow.names:
        raise _missing_field(str(file.path), text_field, table.schema_arrow.names)
    batches = table.iter_batches(batch_size=128, columns=[text_field], use_threads=False)
    try:
        yield from enumerate((text for batch in batches for text in batch.column(0).to_pylist()), 1)
    except UnicodeDecodeError as error:
        raise DataError(f"{file.path} holds text that is not UTF-8 ({error}). Write the file again.") from error


def _utf8(file: SourceFile, line: int, text_field: str, text: Any) -> bytes:
    if not isinstance(text, str):
        raise DataError(
            f"{_place(file, line)}: the field {text_field!r} holds {repr(text)[:60]}, which is not a string. "
            "Fix it, or choose another field with --text-field."
        )
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        _require_utf8(file, line, text[error.start])
        raise DataError(
            f"{_place(file, line)} holds {text[error.start]!r}, which is half of a character. Fix or remove it."
        ) from error


def _require_utf8(file: SourceFile, first_line: int, text: str) -> None:
    if bad := _NOT_UTF8.search(text):
        line = first_line + text.count("\n", 0, bad.start())
        raise DataError(
            f"{_place(file, line)} is not UTF-8 text (it has the byte 0x{ord(bad[0]) & 0xFF:02X}). "
            "Save the file as UTF-8, or convert it with `iconv -f ENCODING -t UTF-8`."
        )


def _missing_field(place: str, text_field: str, fields: list[str]) -> DataError:
    names = ", ".join(map(repr, fields)) or "none"
    return DataError(f"{place} has no field {text_field!r}. Its fields are: {names}. Choose one with --text-field.")


def _place(file: SourceFile, number: int) -> str:
    return f"{file.path}, {'row' if file.kind == 'parquet' else 'line'} {number}"
