"""The process that sends a run's records to one tracker.

It reads lines of JSON from the job: what to send, and then each `Progress`. It answers with notes for the user.
On any error it exits, and the job starts another, which goes on from what the tracker holds.
"""

import json
import math
import os
import re
import sys
import threading
import uuid
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import unquote

from mome_data.files import atomic_file
from mome_data.network import passwords_in, redact
from mome_launch.trackers.tracked_run import Identity, Progress, Step, TrackedRun

_SEND_EVERY_SECONDS = 2.0
_STEPS_AT_ONCE = 100
_LONGEST_NOTE = 300
_SECRET_NAME = re.compile("KEY|TOKEN|PASSWORD|SECRET")
# Hiding a shorter value, such as a switch's 0 or 1, would garble the note.
_SHORTEST_SECRET = 4


class Records:
    """Reads each line of metrics.jsonl once, while the job writes the file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = self._last_step = 0

    def up_to(self, final_step: int) -> Iterator[Step]:
        """Yield the steps that have not been read, as far as `final_step`. Later lines may be half written."""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            while self._last_step < final_step and (line := file.readline()).endswith(b"\n"):
                if line.strip():
                    step = _numbers_of(json.loads(line))
                    if step.number > final_step:  # a branch's records do not start at 1
                        return
                    self._last_step = step.number
                    yield step
                self._offset += len(line)


def _numbers_of(record: dict[str, Any]) -> Step:
    """Return a record's numbers. It has null for one that is not finite."""
    number = record.pop("step")
    values = {key: math.nan if value is None else value for key, value in record.items()}
    return Step(number, {key: float(value) for key, value in values.items() if isinstance(value, int | float)})


class _Job(threading.Thread):
    """Listens to the job, and ends this process as soon as the job is gone."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.progress = Progress(final_step=0)
        self.ended = threading.Event()

    def run(self) -> None:
        try:
            for line in sys.stdin:
                self.progress = Progress(*json.loads(line))
                if self.progress.ending:
                    self.ended.set()
        finally:
            os._exit(1)


def _open(tracker: str, run_folder: Path, settings: dict[str, Any]) -> TrackedRun:
    """Open the run in the tracker, under the id that its first job made up."""
    folder = run_folder / "trackers" / tracker
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "id").exists():
        with atomic_file(folder / "id") as file:
            file.write(uuid.uuid4().hex.encode())
    identity = Identity(id=(folder / "id").read_text().strip(), name=run_folder.name, settings=settings, folder=folder)

    # The clients read these as they are imported.
    os.environ.update(WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")
    if tracker == "wandb":
        from mome_launch.trackers.wandb_run import WandbRun

        return WandbRun(identity)
    from mome_launch.trackers.mlflow_run import MlflowRun

    return MlflowRun(identity)


def without_secrets(text: str) -> str:
    """Return `text` without the credentials of any address, and without those in the environment."""
    secrets = []
    for name, value in os.environ.items():
        for password in passwords_in(value):
            secrets += [password, unquote(password)]
        if _SECRET_NAME.search(name) and len(value.strip()) >= _SHORTEST_SECRET:
            secrets.append(value.strip())
    text = redact(text)
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def _describe(error: Exception) -> str:
    """Return an error in one line, which is the same each time that it recurs."""
    text = without_secrets(f"{type(error).__name__}: {error}")
    return " ".join(re.sub(r" at 0x[0-9a-f]+", "", text).split())[:_LONGEST_NOTE]


def _send(tracker: str, notes: TextIO) -> None:
    given = json.loads(sys.stdin.readline())
    job, path = _Job(), Path(given["records"])
    job.start()
    run, records = _open(tracker, path.parent, given["settings"]), Records(path)
    print(f"tracks this run in {without_secrets(run.place)}", file=notes, flush=True)
    while True:
        progress = job.progress
        unread = records.up_to(progress.final_step)
        while steps := list(islice(unread, _STEPS_AT_ONCE)):
            run.send(steps)
        if progress.ending:
            return run.end(progress.ending)
        job.ended.wait(_SEND_EVERY_SECONDS)


def main() -> None:
    # The notes keep standard output to themselves. What the client prints there joins standard error.
    notes = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace")
    os.dup2(2, 1)
    status = 1
    try:
        _send(sys.argv[1], notes)
        status = 0
    except Exception as error:
        print(f"failed, which does not affect training: {_describe(error)}", file=notes, flush=True)
    finally:
        os._exit(status)  # a client's exit handlers would wait for its server


if __name__ == "__main__":
    main()
