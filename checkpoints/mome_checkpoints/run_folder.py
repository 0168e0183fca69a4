"""A run's folder: where its checkpoints are, and which of them are kept."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from megatron_mome.settings.schema import CheckpointSettings
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.manifest import MANIFEST, Checkpoint, sync

_COMPLETE = re.compile(r"step-([1-9][0-9]*)")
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
            if not settings.keep_every or step % settings.keep_every:
                shutil.rmtree(self.complete(step).rename(self.partial(step)))

    def _steps_named(self, pattern: re.Pattern[str]) -> list[int]:
        names = [path.name for path in self.checkpoints.iterdir()] if self.checkpoints.is_dir() else []
        return sorted(int(match[1]) for name in names if (match := pattern.fullmatch(name)))


def find_checkpoint(path: Path) -> Checkpoint:
    """A checkpoint, or the newest one of a run."""
    if (path / MANIFEST).exists() or (path.is_dir() and _COMPLETE.fullmatch(path.name) and not RunFolder(path).steps()):
        return Checkpoint.open(path)
    checkpoint = RunFolder(path).latest()
    if checkpoint is None:
        problem = "holds no checkpoint" if path.exists() else "does not exist"
        raise CheckpointError(f"{path} {problem}; give a run's folder, or one of its checkpoints/step-N.")
    return checkpoint
