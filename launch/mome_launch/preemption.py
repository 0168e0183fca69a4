"""SIGTERM and SIGUSR1 ask a job to save and stop."""

import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path

# The exit status of a run that saved and stopped on request: EX_TEMPFAIL, "try again later".
PREEMPTED = 75
# Names a file by which `mome launch` passes a request on, even to ranks that are still starting.
STOP_FILE_VARIABLE = "MOME_STOP_FILE"


def on_stop_signal(action: Callable[[], object]) -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: action())


def listen_for_stop() -> Callable[[], bool]:
    """Returns a function that tells whether this rank has been asked to stop."""
    # One rank of each machine looks, since the file may be on a cluster's file system.
    file = os.environ.get(STOP_FILE_VARIABLE) if os.environ.get("LOCAL_RANK", "0") == "0" else None
    signalled = threading.Event()
    on_stop_signal(signalled.set)
    return lambda: signalled.is_set() or bool(file and Path(file).exists())
