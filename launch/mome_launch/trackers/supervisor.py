"""The training side of `run.trackers`. Each client runs in a process of its own, which follows metrics.jsonl.

So a client that hangs, crashes or prints cannot touch training, and a step costs one assignment.
"""

import json
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from megatron_mome.settings.schema import Settings
from mome_launch.trackers.tracked_run import Progress

_POLL_SECONDS = 0.2
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2.0, 120.0
# A job that fails or is asked to stop must leave soon. Its next job sends the rest.
_HURRIED_WAIT_SECONDS = 5.0
# Other ranks give rank 0 up after half of run.timeout.
_MOST_TIMEOUT_SHARE = 0.25


class Trackers:
    """Keeps a sender running for each tracker. Leaving it as a context waits a limited time for the last steps."""

    def __init__(self, settings: Settings, records: Path, steps_done: int, say: Callable[[str], None]) -> None:
        self._wait_seconds = min(settings.run.tracker_wait, _MOST_TIMEOUT_SHARE * settings.run.timeout)
        # The step that is resumed may still be owed its scores.
        self._progress = Progress(final_step=steps_done - 1)
        values = settings.flat()
        del values["run.sample_prompt"]  # the one setting that may hold anything, and so a password too
        job = {"records": str(records.absolute()), "settings": values}
        self._senders = [
            _Sender(name, job, lambda: self._progress, say) for name in dict.fromkeys(settings.run.trackers)
        ]

    def __enter__(self) -> "Trackers":
        for sender in self._senders:
            sender.start()
        return self

    def step_recorded(self, step: int, awaits_scores: bool) -> None:
        """Release a step. One that awaits scores goes with the next, since W&B takes each step only once."""
        self._progress = Progress(final_step=step - 1 if awaits_scores else step)

    def job_ended(self, state: str, step: int) -> None:
        """Say how the job ended. Only a pre-empted one can have left its last step without scores."""
        self._progress = Progress(self._progress.final_step if state == "preempted" else step, ending=state)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if not self._progress.ending:
            self._progress = self._progress._replace(
                ending="preempted" if error_type is KeyboardInterrupt else "failed"
            )
        seconds = self._wait_seconds
        if self._progress.ending in ("preempted", "failed"):
            seconds = min(seconds, _HURRIED_WAIT_SECONDS)
        deadline = time.monotonic() + seconds
        try:
            for sender in self._senders:
                sender.join(max(0.0, deadline - time.monotonic()))
        finally:
            for sender in self._senders:
                sender.close()


class _Sender(threading.Thread):
    """Starts one tracker's process, keeps it informed, and starts it again whenever it fails."""

    def __init__(self, tracker: str, job: dict, progress: Callable[[], Progress], say: Callable[[str], None]) -> None:
        super().__init__(daemon=True)
        self._tracker, self._job, self._progress, self._say = tracker, job, progress, say
        self._closed = threading.Event()
        self._process: subprocess.Popen[bytes] | None = None
        self._last_note = ""
        self._sent_all = False

    def run(self) -> None:
        # The process inherits this thread's mask, so a scheduler's signal to the whole job leaves it sending.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP})
        pause = _FIRST_PAUSE_SECONDS
        while not self._closed.is_set():
            is_last_try, started = bool(self._progress().ending), time.monotonic()
            try:
                self._sent_all = self._try()
            except OSError as error:
                self._note(f"could not start sending: {error}")
            if self._sent_all or is_last_try:
                return
            if time.monotonic() - started > _LONGEST_PAUSE_SECONDS:  # this is a new outage
                pause = _FIRST_PAUSE_SECONDS
            next_try = time.monotonic() + pause
            while time.monotonic() < next_try and not self._progress().ending:
                time.sleep(_POLL_SECONDS)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def close(self) -> None:
        """End the process, whatever it is doing."""
        self._closed.set()
        if self._process:
            self._process.kill()
        self.join(_HURRIED_WAIT_SECONDS)
        if not self._sent_all:
            self._note("may lack the last steps. The same command sends them, also after the run has finished.")

    def _try(self) -> bool:
        """Run the process to its end, and tell whether it sent everything."""
        # What a client prints may hold credentials, so it goes nowhere. The session keeps Ctrl-C away from it.
        with subprocess.Popen(
            [sys.executable, "-m", "mome_launch.trackers.sender", self._tracker],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        ) as process:
            self._process = process
            assert process.stdout is not None
            notes = select.poll()
            notes.register(process.stdout, select.POLLIN)
            _tell(process, self._job)
            told = None
            while not self._closed.is_set():
                if (progress := self._progress()) != told:
                    _tell(process, progress)
                    told = progress
                if notes.poll(1000 * _POLL_SECONDS):
                    if not (line := process.stdout.readline()):
                        return process.wait() == 0
                    self._note(line.decode(errors="replace").strip())
            process.kill()
        return False

    def _note(self, text: str) -> None:
        if text != self._last_note:
            self._say(f"{self._tracker} {text}")
        self._last_note = text


def _tell(process: subprocess.Popen[bytes], message: object) -> None:
    assert process.stdin is not None
    unsent = json.dumps(message).encode() + b"\n"
    with suppress(BrokenPipeError):  # it has ended, and its status says how
        while unsent:
            unsent = unsent[process.stdin.write(unsent) :]
