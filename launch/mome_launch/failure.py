"""How a failure ends the whole job, with its cause as the last thing printed."""

import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NoReturn

from megatron_mome.errors import DivergedError
from megatron_mome.settings.fields import SettingsError
from mome_checkpoints.errors import CheckpointError
from mome_data.errors import DataError

if TYPE_CHECKING:
    from megatron_mome.parallel.world import World

# Names the folder in which each rank of a batch job keeps a log of its own.
LOGS_VARIABLE = "MOME_LOGS"


class LayoutError(Exception):
    """A layout does not give the numbers of one process."""


# Their messages are written for users, so they are shown without a traceback.
USER_ERRORS: tuple[type[Exception], ...] = (
    SettingsError,
    DataError,
    CheckpointError,
    DivergedError,
    LayoutError,
    OSError,
)


def under_torchrun() -> bool:
    return bool(os.environ.get("TORCHELASTIC_ERROR_FILE"))


def exit_with(error: Exception) -> NoReturn:
    """Call while handling `error`."""
    if under_torchrun():
        from torch.distributed.elastic.multiprocessing.errors import get_error_handler

        get_error_handler().record_exception(error)
        if os.environ.get(LOGS_VARIABLE):
            traceback.print_exc()
        # torchrun blames the earliest record, in whole seconds. The other ranks fail only once this one is gone.
        time.sleep(1)
    elif isinstance(error, USER_ERRORS):
        print(f"error: {error}", file=sys.stderr)
    else:
        traceback.print_exc()
    exit_at_once(1)


def exit_at_once(status: int) -> NoReturn:
    """An orderly exit would wait for collectives that failed ranks never join, or abort beside their threads."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)


def end_with_launcher() -> None:
    """torchrun's workers outlive its SIGKILL, and would keep the run's lock and their GPUs."""
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os._exit(1)

    if under_torchrun():
        threading.Thread(target=watch, daemon=True).start()


@contextmanager
def waking_peers_on_error(world: "World") -> Iterator[None]:
    """torchrun waits 30 s for a stopped process to end. Woken, it finds its peers gone and ends at once."""
    host = socket.gethostname()
    peers = [pid for peer_host, pid in world.gather((host, os.getpid())) if peer_host == host and pid != os.getpid()]
    try:
        yield
    except Exception:
        for pid in peers:
            with suppress(OSError):
                os.kill(pid, signal.SIGCONT)
        raise
