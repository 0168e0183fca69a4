"""Ways to wait for other processes and to find them.

Nothing here has a deadline, so that no test depends on the machine's speed. The `timeout` in pyproject.toml ends a
test that hangs.
"""

import os
import socket
import time
from contextlib import suppress
from pathlib import Path

import psutil

# Each worker has its own ports. They lie below those that the system hands out, which another test's ranks might take.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PORTS = iter(range(12_000 + 200 * _WORKER, 12_200 + 200 * _WORKER))


def wait_until(condition, job=None, pause=0.005):
    """Return the first true value of `condition()`. Fail with the output of `job`, if that process ends first."""
    while not (result := condition()):
        assert job is None or job.poll() is None, job.stdout.read()
        time.sleep(pause)
    return result


def free_port():
    """Return a port on loopback that stays free while a server starts."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("This worker has no free port left.")


def steps_recorded(folder):
    """Return the number of whole lines in the metrics of a run, which may be writing them."""
    records = Path(folder, "metrics.jsonl")
    return records.read_text().count("\n") if records.exists() else 0


def ranks_of(argument):
    """Return the process ids, by rank, of the ranks that have `argument` on their command line."""
    found = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if os.fspath(argument) in process.cmdline() and "RANK" in (variables := process.environ()):
                found[int(variables["RANK"])] = process.pid
    return found


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def pausing_plugin(path, run_folder, rank, step):
    """Write a plug-in with which `rank` stops itself once, in its first forward pass after `step` is recorded.

    A test can then act at a known point of the run, and let it go on with SIGCONT.
    """
    path.write_text(_PAUSING_PLUGIN.format(run_folder=str(run_folder), rank=rank, step=step))
    return path


_PAUSING_PLUGIN = """
import os
import signal
from pathlib import Path

import torch

records, has_paused = Path({run_folder!r}, "metrics.jsonl"), Path(__file__).with_suffix(".paused")


def pause_when_due(module, arguments):
    if not has_paused.exists() and records.exists() and records.read_text().count("\\n") >= {step}:
        has_paused.touch()
        os.kill(os.getpid(), signal.SIGSTOP)


if os.environ.get("RANK") == "{rank}":
    torch.nn.modules.module.register_module_forward_pre_hook(pause_when_due)
"""
