"""Find the files that a user's paths, folders, globs and addresses name."""

import glob
import hashlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import xxhash

from mome_data.errors import DataError, UnavailableError
from mome_data.files import fingerprint
from mome_data.named_corpora import CORPORA, Corpus
from mome_data.network import is_url, redact
from mome_data.remote_sources import RemotePath

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_KINDS = {".txt": "text", ".md": "text", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet"}
_METADATA_SUFFIXES = (".md", ".json")  # In a folder, these usually describe the corpus and are no part of it.
_SUPPORTED = "Sources are .txt or .jsonl files, plain or with .gz or .zst, and .parquet files"


SourcePath = Path | RemotePath


@dataclass(frozen=True)
class SourceFile:
    """`size` is 0 where it is not known."""

    path: SourcePath
    kind: str
    compression: str | None
    size: int

    @classmethod
    def at(cls, path: SourcePath) -> "SourceFile | None":
        """The file at `path`, or None if its name is not that of a source."""
        name = Path(path.name.lower())
        compression = _COMPRESSIONS.get(name.suffix)
        kind = _KINDS.get((name.with_suffix("") if compression else name).suffix)
        if kind is None or (kind == "parquet" and compression):
            return None
        return cls(path, kind, compression, path.stat().st_size if isinstance(path, Path) else path.size)

    @contextmanager
    def on_disk(self, scratch: Path | None) -> Iterator[Path]:
        """A remote file is downloaded into `scratch` or the temporary folder, and removed afterwards."""
        if isinstance(self.path, RemotePath):
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                self.path.download(Path(folder, "source"))
                yield Path(folder, "source")
        elif self.path.exists():
            yield self.path
        else:
            raise UnavailableError(f"{self.path} is missing. Put it there, and run the same command again.")


def find_files(sources: Sequence[str | Path], out: Path) -> tuple[list[SourceFile], list[SourcePath]]:
    """The files to read, each once and in a fixed order, and those passed over in folders. None lies in `out`."""
    files: dict[Path | str, SourceFile] = {}
    ignored: list[SourcePath] = []
    for source in sources:
        found, passed_over = [], []
        members = _remote_members(str(source)) if is_url(source) else _local_members(source, out)
        for member, in_folder in members:
            is_metadata = in_folder and member.name.lower().endswith(_METADATA_SUFFIXES)
            if not is_metadata and (file := SourceFile.at(member)):
                found.append(file)
            else:
                passed_over.append(member)
        if not found:
            hint = f" To read files such as {passed_over[0].name}, name them or use a glob." if passed_over else ""
            raise DataError(f"{redact(str(source))} holds no source files. {_SUPPORTED}.{hint}")
        files |= {_identity(file.path): file for file in found}
        ignored += passed_over
    return list(files.values()), [path for path in ignored if _identity(path) not in files]


def corpus_files(corpus: Corpus, mirror: str | Path | None, count: int) -> tuple[list[SourceFile], list[SourceFile]]:
    """The training files and the validation file. A mirror needs to hold only those that get read."""
    root = mirror or corpus.address
    folder = RemotePath.parse(str(root)) if is_url(root) else Path(root).expanduser()
    train, validation = corpus.file_names(count)
    for name in [*train[: count or 1], validation] if isinstance(folder, Path) else ():
        if not Path(str(folder), name).is_file():
            raise DataError(
                f"{folder} has no {name}. With --for, SOURCE is a folder that holds files of {corpus.address}: "
                "add that one, or leave SOURCE out to download them. For other text, add --data.corpus any."
            )
    *train_files, validation_file = (SourceFile(folder / name, "parquet", None, 0) for name in [*train, validation])
    return train_files, [validation_file]


def fingerprint_listing(files: Sequence[SourceFile]) -> str:
    """Identify files without reading them: by name, size and time or tag of their last change."""
    versions = (file.path.stat().st_mtime_ns if isinstance(file.path, Path) else file.path.version for file in files)
    return fingerprint(f"{fingerprint_names(files)} {[file.size for file in files]} {list(versions)}".encode())


def fingerprint_names(files: Sequence[SourceFile]) -> str:
    return fingerprint(ascii([file.path.name for file in files]).encode())


def fingerprint_files(files: Sequence[SourceFile], pool: Executor) -> str:
    """Identify files by their content and order, wherever they lie."""
    return fingerprint(" ".join(pool.map(_digest, files)).encode())


def _digest(file: SourceFile) -> str:
    with file.on_disk(None) as path, path.open("rb") as stream:
        return file.kind + hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


def _identity(path: SourcePath) -> Path | str:
    return path.resolve() if isinstance(path, Path) else path.system.unstrip_protocol(path.path)


def _local_members(source: str | Path, out: Path) -> Iterator[tuple[SourcePath, bool]]:
    """The files that `source` stands for, and whether each was only found in a folder."""
    path, inside_out = Path(source).expanduser(), out.resolve()
    if path.resolve().is_relative_to(inside_out):
        raise DataError(f"--out {out} holds the source {source}. Give a new or empty folder.")
    if path.is_file() and not SourceFile.at(path):
        raise DataError(f"Cannot tell from its name what {path} holds. {_SUPPORTED}: rename or convert it.")
    # Path.glob takes no absolute patterns.
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        raise DataError(
            f"{source} does not exist and matches no file. Give a file, a folder, a glob, an address such as "
            f"hf://datasets/OWNER/NAME, or one of {', '.join(CORPORA)} alone."
        )
    for match in matches:
        for member in _walk(match) if match.is_dir() else [match]:
            if not member.resolve().is_relative_to(inside_out):
                yield member, member != match


def _remote_members(url: str) -> Iterator[tuple[SourcePath, bool]]:
    path = RemotePath.parse(url)
    for match, is_folder in path.matches() if path.is_glob else [(path, not SourceFile.at(path))]:
        for member in match.walk() if is_folder else [match]:
            # A web server's listing gives no sizes.
            yield member.described() if SourceFile.at(member) and not member.size else member, is_folder


def _walk(folder: Path) -> Iterator[Path]:
    """The files under `folder` in order of name, without hidden ones. An unreadable folder is an error."""
    for path in sorted(folder.iterdir(), key=os.fsencode):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield path
        elif not folder.resolve().is_relative_to(path.resolve()):  # A link to a parent would never end.
            yield from _walk(path)
