"""Find the files that a user's paths, folders and globs name."""

import glob
import hashlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

import xxhash

from mome_data.errors import DataError
from mome_data.files import fingerprint

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_KINDS = {".txt": "text", ".md": "text", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet"}
_METADATA_SUFFIXES = (".md", ".json")  # In a folder, these usually describe the corpus and are no part of it.
_SUPPORTED = "Sources are .txt or .jsonl files, plain or with .gz or .zst, and .parquet files"


@dataclass(frozen=True)
class SourceFile:
    path: Path
    kind: str
    compression: str | None
    size: int

    @classmethod
    def at(cls, path: Path) -> "SourceFile | None":
        """The file at `path`, or None if its name is not that of a source."""
        compression = _COMPRESSIONS.get(path.suffix.lower())
        kind = _KINDS.get((path.with_suffix("") if compression else path).suffix.lower())
        if kind is None or (kind == "parquet" and compression):
            return None
        return cls(path, kind, compression, path.stat().st_size)


def find_files(sources: Sequence[str | Path], out: Path) -> tuple[list[SourceFile], list[Path]]:
    """The files to read, each once and in a fixed order, and those passed over in folders. None lies in `out`."""
    files: dict[Path, SourceFile] = {}
    ignored: list[Path] = []
    for source in sources:
        if Path(source).expanduser().resolve().is_relative_to(out.resolve()):
            raise DataError(f"--out {out} holds the source {source}. Give a new or empty folder.")
        found, passed_over = _expand(source, out.resolve())
        if not found:
            hint = f" To read files such as {passed_over[0].name}, name them or use a glob." if passed_over else ""
            raise DataError(f"{source} holds no source files. {_SUPPORTED}.{hint}")
        files |= {file.path.resolve(): file for file in found}
        ignored += passed_over
    return list(files.values()), [path for path in ignored if path.resolve() not in files]


def fingerprint_files(files: Sequence[SourceFile], pool: Executor) -> str:
    """Identify files by their content and order, wherever they lie."""
    return fingerprint(" ".join(pool.map(_digest, files)).encode())


def _digest(file: SourceFile) -> str:
    with file.path.open("rb") as stream:
        return file.kind + hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


def _expand(source: str | Path, out: Path) -> tuple[list[SourceFile], list[Path]]:
    path = Path(source).expanduser()
    if path.is_file():
        if file := SourceFile.at(path):
            return [file], []
        raise DataError(f"Cannot tell from its name what {path} holds. {_SUPPORTED}: rename or convert it.")
    # Path.glob takes no absolute patterns.
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        raise DataError(f"{source} does not exist and matches no file. Give a local file, a folder or a glob.")
    found, ignored = [], []
    for match in matches:
        for member in _walk(match) if match.is_dir() else [match]:
            if member.resolve().is_relative_to(out):
                continue
            is_metadata = member != match and member.suffix.lower() in _METADATA_SUFFIXES
            if not is_metadata and (file := SourceFile.at(member)):
                found.append(file)
            else:
                ignored.append(member)
    return found, ignored


def _walk(folder: Path) -> Iterator[Path]:
    """The files under `folder` in order of name, without hidden ones. An unreadable folder is an error."""
    for path in sorted(folder.iterdir(), key=os.fsencode):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield path
        elif not folder.resolve().is_relative_to(path.resolve()):  # A link to a parent would never end.
            yield from _walk(path)
