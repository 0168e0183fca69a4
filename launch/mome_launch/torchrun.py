"""Starts a run's ranks on this machine."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure

from mome_data.cores import usable_cores
from mome_launch.failure import USER_ERRORS
from mome_launch.preemption import PREEMPTED, STOP_FILE_VARIABLE, on_stop_signal

_HINTS: dict[int, str] = {
    signal.SIGKILL: ", perhaps for want of memory",
    signal.SIGABRT: ", as NCCL does when another rank has stalled for half of run.timeout",
}


def launch_ranks(arguments: Sequence[str], ranks: int, as_json: bool) -> int:
    """Run `mome ARGUMENTS` under torchrun, and return the exit status."""
    arguments = [*arguments, "--json"] if as_json else arguments
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // ranks)))
    # One machine needs no other interface, and its host name may not resolve.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    logging.disable(logging.ERROR)  # torchrun's account of a failure would bury the cause
    with tempfile.TemporaryDirectory(prefix="mome-") as logs:
        options = [f"--nproc-per-node={ranks}", f"--log-dir={logs}", "--local-addr=127.0.0.1"]
        if arguments[0] == "train":
            # torchrun would kill the ranks 30 s after a SIGTERM, so we take that signal, and a save has its time.
            stop_file = Path(logs, "stop")
            os.environ[STOP_FILE_VARIABLE] = str(stop_file)
            on_stop_signal(stop_file.touch)
            options.append("--signals-to-handle=SIGINT,SIGHUP,SIGQUIT")
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=true"]
        try:
            # torchrun reads a `$` in an argument as the start of a macro.
            torchrun.main(
                [*options, *rendezvous, "-m", "--", "mome_launch", *(a.replace("$", "$$") for a in arguments)]
            )
        except ChildFailedError as error:
            if any(failure.exitcode == PREEMPTED for failure in error.failures.values()):
                return PREEMPTED
            print(_cause(list(error.failures.values())), file=sys.stderr)
            return 1
        except SignalException as error:
            return 128 + error.sigval
    return 0


def _cause(failures: list[ProcessFailure]) -> str:
    recorded = [failure for failure in failures if isinstance(failure.message, dict)]
    silent = [failure for failure in failures if failure not in recorded]
    # A stalled rank, once woken, fails in the same second as those that gave it up.
    first = min(recorded, key=lambda each: (each.timestamp, "Timed out" not in str(each.message)), default=None)
    # torchrun ends bystanders with SIGTERM and, 30 s later, SIGKILL. A death that came first is the cause.
    killed = [each for each in silent if each.exitcode != -signal.SIGTERM]
    killed = [each for each in killed if first is None or each.timestamp < first.timestamp + 5]
    if killed or first is None:
        failure = min(killed or silent, key=lambda each: each.timestamp)
        how = f"was killed by {failure.signal_name()}" if failure.exitcode < 0 else f"exited with {failure.exitcode}"
        return f"error: rank {failure.local_rank} {how}{_HINTS.get(-failure.exitcode, '')}. Run it again to resume."
    record: dict = first.message  # type: ignore[assignment]
    kind, _, text = record["message"].partition(": ")
    if kind in {error.__name__ for error in (*USER_ERRORS, *OSError.__subclasses__())}:
        return f"error: {text}"
    cause = f"{record['extraInfo']['py_callstack']}error on rank {first.local_rank}: {record['message']}"
    if "Timed out" in text:
        cause += "\nA rank stalled: the others waited half of run.timeout for it. Run the command again to resume."
    return cause
