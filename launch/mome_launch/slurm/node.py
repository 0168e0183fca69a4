"""What srun starts on each node of a training job: `python -m mome_launch.slurm.node RANKS ARGUMENTS...`."""

import os
import sys
from pathlib import Path

from mome_launch.failure import LOGS_VARIABLE
from mome_launch.preemption import STOP_FILE_VARIABLE, on_stop_signal


def main(ranks: str, *arguments: str) -> int:
    on_stop_signal(Path(os.environ[STOP_FILE_VARIABLE]).touch)  # before the seconds that torch takes to load
    from mome_launch.torchrun import Cause, Node, run_ranks

    names = os.environ["MOME_NODES"].split()
    node = Node(names.index(os.environ["SLURMD_NODENAME"]), len(names), os.environ["MOME_RENDEZVOUS"])
    outcome = run_ranks(["train", *arguments], int(ranks), node)
    if not isinstance(outcome, Cause):
        return outcome
    record = Path(os.environ[LOGS_VARIABLE], f"cause-{outcome.time:.1f}-{node.rank}")
    record.write_text(f"On {names[node.rank]}:\n{outcome.text}\n", "utf-8")
    return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
