"""Starts a run's ranks on this machine."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure

from mome_data.cores import usable_cores
from mome_launch.failure import LOGS_VARIABLE, USER_ERRORS
from mome_launch.preemption import PREEMPTED, STOP_FILE_VARIABLE, on_stop_signal

_HINTS: dict[int, str] = {
    signal.SIGKILL: ", perhaps for want of memory",
    signal.SIGABRT: ", as NCCL does when another rank has stalled for half of run.timeout",
}


class Node(NamedTuple):
    """This machine's place in a job."""

    rank: int = 0
    total: int = 1
    rendezvous: str = ""  # HOST:PORT of node 0


class Cause(NamedTuple):
    """Why this machine's ranks failed. The earliest of all machines is why the job did."""

    time: float
    text: str


def launch_ranks(arguments: Sequence[str], ranks: int, as_json: bool) -> int:
    """Run `mome ARGUMENTS` under torchrun on this machine alone, and return the exit status."""
    outcome = run_ranks([*arguments, "--json"] if as_json else arguments, ranks, Node())
    if not isinstance(outcome, Cause):
        return outcome
    print(outcome.text, file=sys.stderr)
    return 1


def run_ranks(arguments: Sequence[str], ranks: int, node: Node) -> int | Cause:
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // ranks)))
    logging.disable(logging.ERROR)  # torchrun's account of a failure would bury the cause
    with tempfile.TemporaryDirectory(prefix="mome-") as scratch:
        options = [f"--nproc-per-node={ranks}", f"--log-dir={scratch}", *_rendezvous(node)]
        if arguments[0] == "train":
            # torchrun would kill the ranks 30 s after a SIGTERM, so we take that signal, and a save has its time.
            on_stop_signal(Path(os.environ.setdefault(STOP_FILE_VARIABLE, str(Path(scratch, "stop")))).touch)
            options.append("--signals-to-handle=SIGINT,SIGHUP,SIGQUIT")
        command = [sys.executable, "-u", "-m", "mome_launch", *arguments]
        if os.environ.get(LOGS_VARIABLE):
            command = ["sh", "-c", f'exec "$@" >>"${LOGS_VARIABLE}/rank-$RANK.log" 2>&1', "sh", *command]
        try:
            # torchrun reads a `$` in an argument as the start of a macro.
            torchrun.main([*options, "--no-python", "--", command[0], *(a.replace("$", "$$") for a in command[1:])])
        except ChildFailedError as error:
            failures = {node.rank * ranks + each.local_rank: each for each in error.failures.values()}
            return PREEMPTED if any(each.exitcode == PREEMPTED for each in failures.values()) else _cause(failures)
        except SignalException as error:
            return 128 + error.sigval
    return 0


def _rendezvous(node: Node) -> list[str]:
    if node.total > 1:
        # The static kind keeps the scheduler's order of machines, so ranks that are neighbours share a switch.
        return [f"--nnodes={node.total}", f"--node-rank={node.rank}", f"--rdzv-endpoint={node.rendezvous}"]
    # One machine needs no other interface, and its host name may not resolve.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    return ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=true"]


def _cause(failures: Mapping[int, ProcessFailure]) -> Cause:
    """`failures` are by rank."""
    recorded = {rank: each for rank, each in failures.items() if isinstance(each.message, dict)}
    # A stalled rank, once woken, fails in the same second as those that gave it up.
    times = {rank: each.timestamp - 0.5 * ("Timed out" in str(each.message)) for rank, each in recorded.items()}
    # torchrun ends bystanders with SIGTERM and, 30 s later, SIGKILL. A death that came first is the cause, but
    # torchrun may notice it only after the ranks that it brought down.
    silent = {rank: each for rank, each in failures.items() if rank not in recorded}
    times |= {
        rank: each.timestamp + (60 if each.exitcode == -signal.SIGTERM else -4.8) for rank, each in silent.items()
    }
    rank = min(times, key=times.__getitem__)
    return Cause(times[rank], _death(rank, silent[rank]) if rank in silent else _error(rank, recorded[rank]))


def _death(rank: int, failure: ProcessFailure) -> str:
    how = f"was killed by {failure.signal_name()}" if failure.exitcode < 0 else f"exited with {failure.exitcode}"
    return f"error: rank {rank} {how}{_HINTS.get(-failure.exitcode, '')}. Run it again to resume."


def _error(rank: int, failure: ProcessFailure) -> str:
    record: dict = failure.message  # type: ignore[assignment]
    kind, _, text = record["message"].partition(": ")
    if kind in {error.__name__ for error in (*USER_ERRORS, *OSError.__subclasses__())}:
        return f"error: {text}"
    cause = f"{record['extraInfo']['py_callstack']}error on rank {rank}: {record['message']}"
    if "Timed out" in text:
        cause += "\nA rank stalled: the others waited half of run.timeout for it. Run the command again to resume."
    return cause
