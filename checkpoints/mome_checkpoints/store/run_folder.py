"""A run's folder: where its checkpoints are, and which of them are kept."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from megatron_mome.optim.timeline import Timeline
from megatron_mome.settings.schema import CheckpointSettings
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.store.hold import excluding_readers
from mome_checkpoints.store.manifest import LOCKED_BY_READERS, MANIFEST, Checkpoint, sync

_COMPLETE = re.compile(r"step-(0|[1-9][0-9]*)")
_PARTIAL = re.compile(_COMPLETE.pattern + r"\.partial")


@dataclass(frozen=True)
class RunFolder:
    """A checkpoint bears its final name only while it is complete: it is renamed after writing and before removal."""

    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def trunk(self) -> Path:
        """Where a branch keeps the checkpoint that it starts from."""
        return self.path / "trunk"

    def complete(self, step: int) -> Path:
        """Return the folder of a finished checkpoint."""
        return self.checkpoints / f"step-{step}"

    def partial(self, step: int) -> Path:
        """Return the folder that a checkpoint has while it is written or removed."""
        return self.checkpoints / f"step-{step}.partial"

    def steps(self) -> list[int]:
        """Return the steps of the complete checkpoints, oldest first."""
        return self._steps_named(_COMPLETE)

    def latest(self) -> Checkpoint | None:
        """Return the newest checkpoint without holding it. `find_checkpoint` is for reading another job's run."""
        while steps := self.steps():
            try:
                return Checkpoint.open(self.complete(steps[-1]))
            except CheckpointError:
                if steps[-1] in self.steps():  # Otherwise a newer one has just taken its place.
                    raise
        return None

    def commit(self, step: int) -> None:
        """Give a checkpoint that is wholly written its final name."""
        sync(self.partial(step))
        self.partial(step).rename(self.complete(step))
        sync(self.checkpoints)

    def remove_partial(self) -> None:
        """Remove unfinished checkpoints. Call it only before a run starts: later, other ranks may be writing one."""
        for step in self._steps_named(_PARTIAL):
            shutil.rmtree(self.partial(step))

    def prune(self, settings: CheckpointSettings) -> None:
        """Remove old checkpoints. One that is being read stays until a later call."""
        if not settings.keep:
            return
        for step in self.steps()[: -settings.keep]:
            if _keeps_for_good(settings.keep, settings.keep_every, step) or self._was_saved_for_good(step):
                continue
            with excluding_readers(self.complete(step) / LOCKED_BY_READERS) as is_free:
                if not is_free:
                    continue
                self.complete(step).rename(self.partial(step))
            # NFS keeps a folder in which a file is still open. The next start removes it.
            shutil.rmtree(self.partial(step), ignore_errors=True)

    def _was_saved_for_good(self, step: int) -> bool:
        """Return whether the settings that saved a checkpoint keep it.

        They decide too, so that neither a new rule of retention nor a longer schedule costs a model.
        """
        try:
            saved = Checkpoint.open(self.complete(step)).settings()
        except CheckpointError:
            return True  # it may not be ours
        # From the start of the fall, a finished run can be trained further. A cooldown has that in its trunk.
        starts_the_fall = not saved["train.cooldown"] and step == Timeline(saved).start_of_fall
        if starts_the_fall or step == saved["train.steps"]:
            return True
        return _keeps_for_good(saved["checkpoint.keep"], saved["checkpoint.keep_every"], step)

    def _steps_named(self, pattern: re.Pattern[str]) -> list[int]:
        if not self.checkpoints.is_dir():
            return []
        matches = (pattern.fullmatch(path.name) for path in self.checkpoints.iterdir())
        return sorted(int(match[1]) for match in matches if match)


def _keeps_for_good(keep: int, keep_every: int, step: int) -> bool:
    return keep == 0 or (keep_every > 0 and step % keep_every == 0)


def find_checkpoint(path: Path) -> Checkpoint:
    """Return a checkpoint, or the newest one of a run. Its model stays readable for as long as it is in use."""
    while True:
        checkpoint = _named_checkpoint(path).holding_its_model()
        try:
            if Checkpoint.open(checkpoint.folder).files == checkpoint.files:  # Otherwise its bank has just been edited.
                break
        except CheckpointError:
            continue  # It has just been removed. The next attempt finds a newer one, or says what is wrong.
    return checkpoint.with_later_writes()


def _named_checkpoint(path: Path) -> Checkpoint:
    """Open the checkpoint at `path`, or the newest one in a run's folder or in its checkpoints/."""
    # One that has lost its manifest is still known by its name, so that the error can say what is missing.
    is_named_as_one = path.is_dir() and _COMPLETE.fullmatch(path.name) and not RunFolder(path).steps()
    if (path / MANIFEST).exists() or is_named_as_one:
        return Checkpoint.open(path)
    checkpoint = RunFolder(path).latest()
    if checkpoint is None and path.name == "checkpoints":
        checkpoint = RunFolder(path.parent).latest()
    if checkpoint is None:
        problem = "holds no checkpoint" if path.exists() else "does not exist"
        raise CheckpointError(f"{path} {problem}; give a run's folder, or one of its checkpoints/step-N.")
    return checkpoint
