"""Runs a `mome` command in a child. A launcher takes over its process's signals, logging and environment."""

import json
import os
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Sequence
from typing import Any, TextIO

from megatron_mome.settings.fields import SettingsError
from mome_launch.cluster.failure import LAUNCHER_VARIABLE, under_torchrun
from mome_launch.cluster.preemption import BorrowedSignals

# A job prints the cause of its failure last, in at most this many lines with its traceback.
_CAUSE_LINES = 200


class JobError(Exception):
    """The processes of a job failed. The message is the cause that the job printed."""


def run_command(command: str, arguments: Sequence[str], ranks: int | None, stream: TextIO) -> dict[str, Any]:
    """Run `mome COMMAND ARGUMENTS`, on `ranks` processes if given, copy its progress to `stream`, and return its JSON.

    Ctrl-C and the signals to stop reach the job as a request to save.
    """
    if under_torchrun():
        raise SettingsError(f"nproc={ranks} starts new ranks, but torchrun has started this process as one already.")
    options = ["--json"] if ranks is None else [f"--nproc={ranks}", "--json"]
    words = [sys.executable, "-m", "mome_launch", command, *options, *arguments]
    environment = os.environ | {LAUNCHER_VARIABLE: str(os.getpid()), "PYTHONIOENCODING": "utf-8"}
    lines: deque[str] = deque(maxlen=_CAUSE_LINES)
    with tempfile.TemporaryFile() as output, BorrowedSignals() as signals:
        # In a session of its own, so that the terminal's Ctrl-C does not end it unsaved.
        with subprocess.Popen(
            words,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        ) as job:
            try:
                signals.take(on_signal=job.terminate)
                for line in job.stderr or ():
                    stream.write(line)
                    lines.append(line)
                job.wait()
            finally:
                job.kill()  # if this process is leaving first; the ranks end with their launcher
        output.seek(0)
        printed = output.read().splitlines()
    signals.pass_on()

    # A plug-in may have printed lines of its own.
    if results := [line for line in printed if line.startswith(b'{"')]:
        return json.loads(results[-1])
    if command == "launch" and signals.wants_stop():
        return {"state": "preempted"}
    raise JobError(_cause_in(list(lines)) or f"mome {command} ended with status {job.returncode}.")


def _cause_in(lines: list[str]) -> str:
    """Return the job's last error: a message for users, or a rank's traceback."""
    starts = [number for number, line in enumerate(lines) if line.startswith(("error: ", "Traceback "))]
    return "".join(lines[max(starts, default=0) :]).removeprefix("error: ").strip()
