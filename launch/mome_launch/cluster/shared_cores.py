"""Keeps training on a CPU at its fair speed when other programs use the same cores.

Between two operations, OpenMP's threads spin for milliseconds before they sleep. That is fastest on cores of their own.
On a shared core a thread spins its turn away, and all the others then wait for its next one, thousands of times a step.

GNU OpenMP reads its settings once, as torch is imported. But it hardly spins while it has more threads than there are
cores (see GOMP_SPINCOUNT in its manual). So a second team of threads, which only sleeps, turns spinning off for as long
as it lives. The threads that compute stay the same, and so do the bits of their results.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

_USERS_CHOICES = ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY")
_THREADS = Path("/proc/self/task")
_WATCH_SECONDS = 0.2
# Cores count as shared if this many of our threads were waiting for one, on average. One busy loop makes it 0.5 to 1.
_WAITING_THREADS = 0.25
# Sleeping threads wait for their cores even behind work of a low priority, so spinning is tried again after this long.
_NO_SPINNING_SECONDS = 5.0


@contextmanager
def spinning_only_on_free_cores() -> Iterator[None]:
    """Make torch's idle threads sleep in the block whenever cores are shared, unless the user has said how to wait."""
    openmp = _gnu_openmp()
    if openmp is None or torch.get_num_threads() == 1 or any(name in os.environ for name in _USERS_CHOICES):
        yield
        return
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(openmp, done), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _gnu_openmp() -> ctypes.CDLL | None:
    """Return the copy of GNU OpenMP that torch has loaded, or None if torch was built with another."""
    try:
        return ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None


def _watch(openmp: ctypes.CDLL, done: threading.Event) -> None:
    while not done.is_set():
        started, waited_before = time.monotonic(), _seconds_waited_for_cores()
        done.wait(_WATCH_SECONDS)
        waiting_threads = (_seconds_waited_for_cores() - waited_before) / (time.monotonic() - started)
        if waiting_threads > _WAITING_THREADS:
            # A team ends only with the thread that started it.
            leader = threading.Thread(target=_lead_idle_team, args=(openmp, done), daemon=True)
            leader.start()
            leader.join()


def _seconds_waited_for_cores() -> float:
    """Return how long this process's threads have been ready to run without a core, in all."""
    nanoseconds = 0
    for statistics in _THREADS.glob("*/schedstat"):
        with suppress(OSError):  # The thread has just ended.
            _running, waiting, _turns = statistics.read_text().split()
            nanoseconds += int(waiting)
    return nanoseconds / 1e9


def _lead_idle_team(openmp: ctypes.CDLL, done: threading.Event) -> None:
    """Start more OpenMP threads than there are cores, and keep them asleep for a while."""
    threads = len(os.sched_getaffinity(0)) + 1
    # This is the call that `#pragma omp parallel` compiles to. Each thread runs free(NULL), which does nothing.
    openmp.GOMP_parallel(ctypes.CDLL(None).free, None, threads, 0)
    done.wait(_NO_SPINNING_SECONDS)
