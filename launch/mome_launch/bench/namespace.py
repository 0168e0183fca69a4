"""A private network namespace, whose loopback can be slowed down without touching the machine's own."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from mome_launch.cluster.failure import LAUNCHER_VARIABLE

# Holds the id of the namespace that `run_in_private_network` made. No other namespace is ever throttled.
_NAMESPACE_VARIABLE = "MOME_PRIVATE_NETWORK"
_OWN_NAMESPACE = "/proc/self/ns/net"
# As root of a new user namespace, anyone may set up a network of their own. Its loopback starts switched off.
_SET_UP = f'ip link set lo up && export {_NAMESPACE_VARIABLE}="$(readlink {_OWN_NAMESPACE})" && exec "$@"'
_ENTER = ("unshare", "--user", "--map-root-user", "--net", "sh", "-c", _SET_UP, "sh")
_NEEDS = "Linux, `unshare`, `ip` and `tc` (util-linux and iproute2), and the right to make user namespaces"


def in_private_network() -> bool:
    """Tell whether this process runs in a namespace that `run_in_private_network` made."""
    made = os.environ.get(_NAMESPACE_VARIABLE)
    return made is not None and made == str(Path(_OWN_NAMESPACE).readlink())


def require_private_network() -> None:
    """Raise an OSError unless this machine lets us make a namespace and throttle its loopback."""
    _run([*_ENTER, *_throttle_command(bytes_per_s=1e6)])


def run_in_private_network(arguments: Sequence[str]) -> int:
    """Run `mome ARGUMENTS` in a new namespace that has only a loopback, and return its exit status."""
    environment = _environment() | {LAUNCHER_VARIABLE: str(os.getpid()), "GLOO_SOCKET_IFNAME": "lo"}
    environment.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or each rank warns that it reaches no name server
    return subprocess.call([*_ENTER, sys.executable, "-m", "mome_launch", *arguments], env=environment)


class Loopback:
    """The private namespace's only link. All ranks send through its one queue, so they share its rate."""

    def __init__(self) -> None:
        if not in_private_network():
            raise OSError("Only a network that `mome bench link --nproc N` has made for itself is throttled.")
        self._throttled = False

    def throttle(self, bytes_per_s: float | None) -> None:
        """Limit what all ranks send together, or with None lift the limit."""
        if bytes_per_s is not None:
            _run(_throttle_command(bytes_per_s))
        elif self._throttled:
            _run(["tc", "qdisc", "delete", "dev", "lo", "root"])
        self._throttled = bytes_per_s is not None

    def bytes_sent(self) -> int:
        """Return the kernel's count of all that has been sent so far, with headers and acknowledgements."""
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def _throttle_command(bytes_per_s: float) -> list[str]:
    # The burst holds a few of the loopback's 64 kB packets. The queue is long, so that packets wait and are not lost.
    token_bucket = ["tbf", "rate", f"{round(8 * bytes_per_s)}bit", "burst", "256kb", "latency", "2s"]
    return ["tc", "qdisc", "replace", "dev", "lo", "root", *token_bucket]


def _environment() -> dict[str, str]:
    """Return this process's environment, with the folders of `ip` and `tc`, which only root's PATH tends to have."""
    return os.environ | {"PATH": os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])}


def _run(command: list[str]) -> None:
    try:
        subprocess.run(command, env=_environment(), capture_output=True, text=True, check=True)
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        reason = error.stderr.strip() if isinstance(error, subprocess.CalledProcessError) else error
        raise OSError(f"Could not throttle a private network: {reason}. It takes {_NEEDS}.") from None
