"""What a job tells the process that sends its records, and what that process needs of a tracker."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

# The W&B project or MLflow experiment, unless the user's environment names one.
DEFAULT_PROJECT = "megatron-mome"


class Progress(NamedTuple):
    """How far a job has come."""

    final_step: int  # the records up to this step will not change in this job
    ending: str = ""  # once the job is over: finished, stopped, preempted or failed


class Step(NamedTuple):
    """The numbers of one line of metrics.jsonl."""

    number: int
    values: dict[str, float]


class Identity(NamedTuple):
    """A run as a tracker knows it."""

    id: str  # the same in every job of the run
    name: str
    settings: dict[str, Any]  # by `section.key`
    folder: Path  # for the client's own files


class TrackedRun(Protocol):
    """A run in a tracker. Opening it finds out what the tracker holds, so no count of ours can be out of date."""

    place: str  # where a user finds the run

    def send(self, steps: Sequence[Step]) -> None:
        """Send what the tracker does not have yet of these steps, which are in order."""

    def end(self, ending: str) -> None:
        """Tell the tracker how the job ended, and return once it has everything."""
