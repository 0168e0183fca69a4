"""A group of processes, and the few collectives that they use."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_mome.parallel.process_groups import open_device_group

Value = TypeVar("Value")
# Waits for a collective that was started. On a GPU only the current stream waits, and not the host.
Wait = Callable[[], object]


@dataclass
class Traffic:
    """Bytes that this rank has sent to others. An all-reduce counts as a ring sends it."""

    sent: int = 0


@dataclass(frozen=True)
class World:
    """The job or a part of it. Without groups it is one process, and every collective returns its input."""

    rank: int = 0
    size: int = 1
    device_group: dist.ProcessGroup | None = None
    # Ids, counts and objects travel over gloo, so that planning a step never waits for a GPU.
    host_group: dist.ProcessGroup | None = None
    timeout: timedelta | None = None
    traffic: Traffic = field(default_factory=Traffic)
    # `leave` closes it. An engine adds what makes its library let go of the job's groups.
    clean_up: ExitStack = field(default_factory=ExitStack, compare=False)

    @classmethod
    def of(cls, device_group: dist.ProcessGroup) -> "World":
        """Wrap a group that a library made. The result serves only for collectives on the device."""
        return cls(device_group.rank(), device_group.size(), device_group)

    @property
    def distributed(self) -> bool:
        return self.device_group is not None

    def split(self, parts: Sequence[range]) -> "World":
        """Divide the whole job's ranks into `parts`, and return this rank's. Every rank must call it."""
        if len(parts) == 1:
            return replace(self, traffic=Traffic())
        if len(parts) == self.size:
            return World()
        ranks = [list(part) for part in parts]
        device_group, _ = dist.new_subgroups_by_enumeration(ranks, self.timeout)
        host_group, _ = dist.new_subgroups_by_enumeration(ranks, self.timeout, "gloo")
        return World(
            rank=device_group.rank(),
            size=device_group.size(),
            device_group=device_group,
            host_group=host_group,
            timeout=self.timeout,
        )

    def with_new_host_group(self) -> "World":
        """Return the whole job, for a thread whose host collectives must not mix with those of another.

        Every rank must call it.
        """
        if not self.distributed:
            return self
        return replace(self, host_group=dist.new_group(backend="gloo", timeout=self.timeout))

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a device tensor over the ranks, in place."""
        return self._sum(tensor, self.device_group)

    def start_sum(self, tensor: Tensor) -> Wait:
        return dist.all_reduce(tensor, group=self.device_group, async_op=True).wait

    def start_reduce_scatter(self, tensor: Tensor) -> Wait:
        """Start to sum a flat tensor over the ranks, in place. Each rank gets only its own equal part of the sum."""
        mine = tensor.view(self.size, -1)[self.rank]
        if self._has_reduce_scatter(tensor.device):
            return dist.reduce_scatter_tensor(mine, tensor, group=self.device_group, async_op=True).wait
        parts = torch.empty_like(tensor)
        work = dist.all_to_all_single(parts, tensor, group=self.device_group, async_op=True)

        def wait() -> None:
            work.wait()
            torch.sum(parts.view(self.size, -1), dim=0, out=mine)

        return wait

    def start_all_gather(self, tensor: Tensor) -> Wait:
        """Start to fill a flat tensor, in place, with each rank's own equal part of it."""
        mine = tensor.view(self.size, -1)[self.rank]
        return dist.all_gather_into_tensor(tensor, mine, group=self.device_group, async_op=True).wait

    def sum_on_host(self, number: int) -> int:
        return int(self._sum(torch.tensor(number), self.host_group))

    def any_on_host(self, flags: list[bool]) -> list[bool]:
        """Return True where any rank's flag is set."""
        return self._sum(torch.tensor(flags, dtype=torch.int32), self.host_group).bool().tolist()

    def broadcast(self, tensor: Tensor, source: int) -> None:
        if self.distributed:
            dist.broadcast(tensor, group=self.device_group, group_src=source)

    def gather(self, value: Value) -> list[Value]:
        """Return every rank's value, on every rank. It is also a barrier."""
        values = [value] * self.size
        if self.distributed:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def exchange(self, received: Tensor, sent: Tensor, receive_counts: list[int], send_counts: list[int]) -> Tensor:
        """Send each rank its run of the rows of `sent`, and fill `received` with those that arrive."""
        return self._all_to_all(received, sent, receive_counts, send_counts, self.device_group)

    def exchange_ids(self, ids: np.ndarray, send_counts: list[int]) -> tuple[np.ndarray, list[int]]:
        """Send each rank its run of `ids`. Return the runs that arrive, in rank order, and their lengths."""
        sizes, one_each = torch.tensor(send_counts), [1] * self.size
        counts = self._all_to_all(torch.empty_like(sizes), sizes, one_each, one_each, self.host_group).tolist()
        sent = torch.from_numpy(ids)
        received = self._all_to_all(sent.new_empty(sum(counts)), sent, counts, send_counts, self.host_group)
        return received.numpy(), counts

    def leave(self) -> None:
        """Wait for all ranks, and destroy the job's process groups. Every rank must call it."""
        self.gather(None)
        self.clean_up.close()

    def _has_reduce_scatter(self, device: torch.device) -> bool:
        """gloo's is an all-reduce, which sends twice the bytes."""
        return f"{device.type}:nccl" in dist.get_backend_config(self.device_group)

    def _sum(self, tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        if self.distributed:
            dist.all_reduce(tensor, group=group)
            self.traffic.sent += 2 * tensor.nbytes * (self.size - 1) // self.size
        return tensor

    def _all_to_all(
        self, received: Tensor, sent: Tensor, counts: list[int], send_counts: list[int], group: dist.ProcessGroup | None
    ) -> Tensor:
        if not self.distributed:
            return received.copy_(sent)
        dist.all_to_all_single(received, sent, counts, send_counts, group=group)
        self.traffic.sent += sent[: len(sent) - send_counts[self.rank]].nbytes
        return received


def join_world(device: torch.device, timeout: timedelta, clean_up: ExitStack | None = None) -> World:
    """Join the ranks of the program's own process group, or those that torchrun started, or else be a job of one.

    A caller that outlives errors gives a `clean_up`. Closing that leaves the job without waiting for other ranks.
    """
    # megatron-core and DeepSpeed call some collectives by their older names.
    warnings.filterwarnings("ignore", r"`torch\.distributed\..*deprecated", FutureWarning)
    clean_up = clean_up or ExitStack()
    group = open_device_group(device, timeout, clean_up)
    world = World(rank=group.rank(), size=group.size(), device_group=group, timeout=timeout, clean_up=clean_up)
    return world.with_new_host_group()


def share(count: int, rank: int, ranks: int) -> range:
    """Return a rank's part of `count` things. Parts differ in size by at most one."""
    return range(count * rank // ranks, count * (rank + 1) // ranks)
