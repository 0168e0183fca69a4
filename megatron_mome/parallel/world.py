"""The processes of a job, and the few collectives that they use."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")


@dataclass(frozen=True)
class World:
    """Without groups it is one process, and every collective returns its input."""

    rank: int = 0
    size: int = 1
    device_group: dist.ProcessGroup | None = None
    # Ids, counts and objects travel over gloo, so that planning a step never waits for a GPU.
    host_group: dist.ProcessGroup | None = None
    timeout: timedelta | None = None

    @property
    def distributed(self) -> bool:
        return self.device_group is not None

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a device tensor over the ranks, in place."""
        if self.distributed:
            dist.all_reduce(tensor, group=self.device_group)
        return tensor

    def sum_on_host(self, number: int) -> int:
        total = torch.tensor(number)
        if self.distributed:
            dist.all_reduce(total, group=self.host_group)
        return int(total)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank. It is also a barrier."""
        values = [value] * self.size
        if self.distributed:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def exchange(self, received: Tensor, sent: Tensor, receive_counts: list[int], send_counts: list[int]) -> None:
        """All-to-all of device rows."""
        dist.all_to_all_single(received, sent, receive_counts, send_counts, group=self.device_group)

    def exchange_ids(self, ids: np.ndarray, send_counts: list[int]) -> tuple[np.ndarray, list[int]]:
        """Send each rank its run of `ids`. Returns the runs that arrive, in rank order, and their lengths."""
        if not self.distributed:
            return ids, send_counts
        counts = torch.empty(self.size, dtype=torch.int64)
        dist.all_to_all_single(counts, torch.tensor(send_counts), group=self.host_group)
        sent = torch.from_numpy(ids)
        received = sent.new_empty(int(counts.sum()))
        dist.all_to_all_single(received, sent, counts.tolist(), send_counts, group=self.host_group)
        return received.numpy(), counts.tolist()

    def leave(self) -> None:
        if self.distributed:
            self.gather(None)
            dist.destroy_process_group()


def join_world(device: torch.device, timeout: timedelta) -> World:
    """Join the job that torchrun describes in the environment, or make a job of this one process."""
    backend = "nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend, timeout=timeout)
    else:
        dist.init_process_group(backend, timeout=timeout, store=dist.HashStore(), rank=0, world_size=1)
    host_group = dist.new_group(backend="gloo", timeout=timeout)
    return World(dist.get_rank(), dist.get_world_size(), dist.group.WORLD, host_group, timeout)


def share(count: int, rank: int, ranks: int) -> range:
    """A rank's part of `count` things. Parts differ in size by at most one."""
    return range(count * rank // ranks, count * (rank + 1) // ranks)
