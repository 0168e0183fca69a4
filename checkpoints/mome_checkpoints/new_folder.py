"""A folder that appears whole or not at all."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mome_checkpoints.errors import CheckpointError


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """A folder to write in, which becomes `out` only if all goes well."""
    out = out.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise CheckpointError(f"{out} exists and is not an empty folder; name a new one.")
    out.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(".partial", f".{out.name}.", out.parent))
    try:
        (scratch / "new").mkdir()  # with the user's umask, which mkdtemp ignores
        yield scratch / "new"
        (scratch / "new").rename(out)
    finally:
        shutil.rmtree(scratch)
