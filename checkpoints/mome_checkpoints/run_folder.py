"""A run's folder: where its checkpoints are, and which of them are kept."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from megatron_mome.settings.schema import CheckpointSettings
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.manifest import MANIFEST, Checkpoint, sync

_COMPLETE = re.compile(r"step-(0|[1-9][0-9]*)")
_PARTIAL = re.compile(_COMPLETE.pattern + r"\.partial")


@dataclass(frozen=True)
class RunFolder:
    """A checkpoint bears its final name only while it is complete: it is renamed after writing and before removal."""

    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def complete(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def partial(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}.partial"

    def steps(self) -> list[int]:
        return self._steps_named(_COMPLETE)

    def latest(self) -> Checkpoint | None:
        steps = self.steps()
        return Checkpoint.open(self.complete(steps[-1])) if steps else None

    def commit(self, step: int) -> None:
        sync(self.partial(step))
        self.partial(step).rename(self.complete(step))
        sync(self.checkpoints)

    def remove_partial(self) -> None:
        """Only before a run starts: later, other ranks may be writing one."""
        for step in self._steps_named(_PARTIAL):
            shutil.rmtree(self.partial(step))

    def prune(self, settings: CheckpointSettings) -> None:
        for step in self.steps()[: -settings.keep]:
            if not _keeps_for_good(settings.keep, settings.keep_every, step) and not self._was_saved_for_good(step):
                shutil.rmtree(self.complete(step).rename(self.partial(step)))

    def _was_saved_for_good(self, step: int) -> bool:
        """Leaving a retention setting out of a resuming command must not cost what it kept."""
        try:
            saved = Checkpoint.open(self.complete(step)).settings()
        except CheckpointError:
            return True  # it may not be ours
        return _keeps_for_good(saved["checkpoint.keep"], saved["checkpoint.keep_every"], step)

    def _steps_named(self, pattern: re.Pattern[str]) -> list[int]:
        names = [path.name for path in self.checkpoints.iterdir()] if self.checkpoints.is_dir() else []
        return sorted(int(match[1]) for name in names if (match := pattern.fullmatch(name)))


def _keeps_for_good(keep: int, keep_every: int, step: int) -> bool:
    return keep == 0 or (keep_every > 0 and step % keep_every == 0)


def find_checkpoint(path: Path) -> Checkpoint:
    """A checkpoint, or the newest one of a run."""
    if (path / MANIFEST).exists() or (path.is_dir() and _COMPLETE.fullmatch(path.name) and not RunFolder(path).steps()):
        return Checkpoint.open(path)
    checkpoint = RunFolder(path).latest() or (RunFolder(path.parent).latest() if path.name == "checkpoints" else None)
    if checkpoint is None:
        problem = "holds no checkpoint" if path.exists() else "does not exist"
        raise CheckpointError(f"{path} {problem}; give a run's folder, or one of its checkpoints/step-N.")
    return checkpoint
