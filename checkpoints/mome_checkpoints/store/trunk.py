"""The checkpoint that a branch starts from. The branch keeps its own links to it, so the trunk may be pruned."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.new_folder import new_folder
from mome_checkpoints.store.bank_log import LOG, log_of_checkpoint
from mome_checkpoints.store.manifest import Checkpoint
from mome_checkpoints.store.run_folder import RunFolder, find_checkpoint

_ORIGIN = "origin.json"


class Trunk(NamedTuple):
    checkpoint: Checkpoint
    named: str  # run.branch_from, as it was given
    origin: str  # the folder that the checkpoint had in its own run


def open_trunk(run: RunFolder, branch_from: str) -> Trunk:
    """Return the checkpoint that a run has linked, or else the one that `branch_from` names now."""
    try:
        if not run.trunk.exists():
            checkpoint = find_checkpoint(Path(branch_from).expanduser().resolve())
            return Trunk(checkpoint, branch_from, str(checkpoint.folder))
        trunk = Trunk(_linked(run), **json.loads((run.trunk / _ORIGIN).read_bytes()))
    except CheckpointError as error:
        raise CheckpointError(f"run.branch_from={branch_from}: {error}{_other_choices(branch_from)}") from error
    if not names_the_trunk(branch_from, trunk.named, trunk.origin):
        raise CheckpointError(
            f"run.branch_from={branch_from}, but {run.path} was branched from {trunk.origin}; set another run.dir."
        )
    return trunk


def _other_choices(branch_from: str) -> str:
    """Return a sentence on what could be named in place of a path that gives no checkpoint."""
    if steps := RunFolder(Path(branch_from).expanduser().parent.parent).steps():
        return f" That run has checkpoints at steps {', '.join(map(str, steps))}."
    return " To start from an export's weights, use run.init_from."


def names_the_trunk(branch_from: str, named: str, origin: str) -> bool:
    """Tell whether run.branch_from is what it was at first, or another path to that checkpoint or its run."""
    return branch_from == named or Path(branch_from).expanduser().resolve() in (Path(origin), *Path(origin).parents[:2])


def link_trunk(run: RunFolder, trunk: Trunk) -> Trunk:
    """Give a run its own links to a checkpoint's files, or copies where it cannot link. Neither is ever written to."""
    if trunk.checkpoint.folder == run.trunk:
        return trunk
    with new_folder(run.trunk) as folder:
        for name in trunk.checkpoint.files:
            source = trunk.checkpoint.folder / name
            try:
                (folder / name).hardlink_to(source)
            except OSError:  # it is on another file system, or belongs to another user
                shutil.copyfile(source, folder / name)
        replace(trunk.checkpoint, folder=folder).write()
        if trunk.checkpoint.later_writes:
            shutil.copy(log_of_checkpoint(trunk.checkpoint.folder), folder / LOG)
        (folder / _ORIGIN).write_text(json.dumps({"named": trunk.named, "origin": trunk.origin}))
    trunk.checkpoint.release()
    return trunk._replace(checkpoint=_linked(run))


def _linked(run: RunFolder) -> Checkpoint:
    return Checkpoint.open(run.trunk).with_later_writes()
