"""The machines that a plan is for, and how long their links take. It needs no torch."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from megatron_mome.planning.gpus import DISK_GB_PER_S, GPUS_PER_NODE, HOST_GB, Gpu

DEFAULT_LINK_USE = 0.7
DEFAULT_LATENCY_US = 15
ROW_COPY_RATE = 4e9  # bytes per second at which a rank's thread gathers or scatters rows in host memory
_USABLE_MEMORY = 0.85  # the share that is left beside CUDA, NCCL and temporaries
_LATENCY_IN_A_NODE = 5e-6


class Transfer(NamedTuple):
    """Some bytes that a rank sends to the others of a group in a step."""

    kind: str
    size: float  # of the mean rank
    messages: float  # that follow one another, so that each pays a latency
    ranks: int  # of the group that it stays within
    stride: int = 1  # between those ranks
    ring: bool = False
    most: float = 0  # bytes through the busiest rank, where that has more than the mean
    # The pass that runs while it travels: the first micro-batch's forward pass, or the last one's backward pass.
    behind: Literal["forward", "backward", None] = None


@dataclass(frozen=True)
class Cluster:
    """Some GPUs, and how well they are assumed to be used."""

    gpus: int
    gpu: Gpu
    mfu: float
    network_gbit: float
    gpus_per_node: int = GPUS_PER_NODE
    link_use: float = DEFAULT_LINK_USE  # the share of a link's rate that is reached
    latency: float = DEFAULT_LATENCY_US * 1e-6  # seconds of a message between nodes
    host_memory: float = HOST_GB * 1e9  # bytes of a node
    disk_rate: float = DISK_GB_PER_S * 1e9  # bytes per second at which a node writes a checkpoint

    @property
    def usable_bytes(self) -> int:
        return round(_USABLE_MEMORY * self.gpu.memory)

    @property
    def flop_rate(self) -> float:
        return self.mfu * self.gpu.flops

    def seconds(self, transfer: Transfer) -> float:
        """Return how long a transfer takes on its slowest link, if nothing else is sent."""
        rate, latency = self.gpu.link_rate, _LATENCY_IN_A_NODE
        on_one_node = max(1, self.gpus_per_node // transfer.stride)  # ranks of the group
        nodes = math.ceil(transfer.ranks / on_one_node)
        if nodes > 1:
            # Rings leave a node through the ports of all their ranks on it.
            ports = on_one_node if transfer.ring else 1
            rate = min(rate, ports * self.network_gbit * 1e9 / 8)
            between_nodes = (nodes - 1) / (transfer.ranks - 1)  # the share of the hops along the group
            latency += between_nodes * (self.latency - latency)
        return max(transfer.size, transfer.most) / (self.link_use * rate) + transfer.messages * latency

    def assumptions(self) -> list[str]:
        gpu = self.gpu
        return [
            f"A GPU has {gpu.memory / 1e9:.0f} GB and {gpu.flops / 1e12:g} TFLOP/s (--gpu, --tflops), and computes at "
            f"{self.mfu:.0%} of that (--mfu).",
            f"A layout fits in {_USABLE_MEMORY:.0%} of the memory; the rest is for CUDA, NCCL and temporaries. "
            "Activations are those of compiled blocks.",
            f"A GPU sends {gpu.link_rate / 1e9:.0f} GB/s within its node of {self.gpus_per_node} (--gpus-per-node) and "
            f"{self.network_gbit:g} Gbit/s beyond (--network), and reaches {self.link_use:.0%} of that (--link-use). "
            f"A message takes {1e6 * _LATENCY_IN_A_NODE:g} microseconds within a node and {1e6 * self.latency:g} "
            "beyond (--latency).",
            f"A node has {self.host_memory / 1e9:,.0f} GB of host memory (--host-memory), and writes "
            f"{self.disk_rate / 1e9:g} GB/s (--disk). A GPU's link to it carries {gpu.host_rate / 1e9:.0f} GB/s, but a "
            f"rank moves scattered rows at {ROW_COPY_RATE / 1e9:.0f} GB/s, beside the step's other work.",
        ]
