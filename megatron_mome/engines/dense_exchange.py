"""Sends dense gradients to their owners behind the backward pass, and new weights to all behind the forward pass."""

import weakref
from collections import Counter, deque
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from megatron_mome.engines.buckets import Buckets
from megatron_mome.engines.dense_sets import DenseSet
from megatron_mome.engines.single import accumulate_in_fp32
from megatron_mome.parallel.world import Wait, World


class GradientSum:
    """The fp32 gradients of some weights, summed over a step's micro-batches and over the ranks that hold them.

    If the set is sharded, only the rows that a rank owns get the whole sum.
    """

    def __init__(
        self, buckets: Buckets, parameters: Mapping[str, Tensor], replicas: World, micro_batches: int, kind: DenseSet
    ) -> None:
        self._buckets, self._replicas, self._micro_batches, self.kind = buckets, replicas, micro_batches, kind
        self.buffer = next(iter(parameters.values())).new_zeros(buckets.size, dtype=torch.float32)
        self.grads = {name: self.buffer[buckets.places[name]].view(each.shape) for name, each in parameters.items()}
        for name, parameter in parameters.items():
            accumulate_in_fp32(parameter, self.grads[name])
            if kind.leaves_early:
                # A strong reference from a tensor's hook would keep the process group alive for good.
                parameter.register_post_accumulate_grad_hook(partial(GradientSum._count, weakref.proxy(self), name))
        self._passes: Counter[str] = Counter()
        self._unsent = list(buckets.in_order)
        self._waits: list[Wait] = []

    def begin_step(self) -> None:
        self.buffer.zero_()
        self._passes.clear()
        self._unsent = list(self._buckets.in_order)

    def send_the_rest(self) -> None:
        """Start the buckets that are left, such as those with a weight that some micro-batch did not use."""
        while self._unsent:
            self._send_next()

    def wait(self) -> None:
        while self._waits:
            self._waits.pop(0)()
        if self.kind.sharded:
            _hand_over(self.buffer, self._buckets, self._replicas, to_owners=True)

    def _count(self, name: str, _: Tensor) -> None:
        """Count a backward pass of one weight, and start the buckets that are complete, in one order on all ranks."""
        self._passes[name] += 1
        if self._passes[name] > self._micro_batches:
            raise RuntimeError(
                f"{name} got two gradients from one micro-batch. A part that recomputes needs use_reentrant=False."
            )
        while self._unsent and all(self._passes[each.name] == self._micro_batches for each in self._unsent[-1].weights):
            self._send_next()

    def _send_next(self) -> None:
        start = self._replicas.start_reduce_scatter if self.kind.sharded else self._replicas.start_sum
        self._waits.append(start(self.buffer[self._unsent.pop().place]))


class WeightGather:
    """Makes some weights views of one buffer, and fills that on every rank with what their owners wrote there."""

    def __init__(self, buckets: Buckets, parameters: Mapping[str, Tensor], replicas: World) -> None:
        self._buckets, self._replicas = buckets, replicas
        self._buffer = next(iter(parameters.values())).new_zeros(buckets.size)
        for name, parameter in parameters.items():
            parameter.data = self._buffer[buckets.places[name]].view(parameter.shape)
        self._on_their_way: deque[tuple[int, Wait]] = deque()  # each with its bucket's first use

    def start(self) -> None:
        _hand_over(self._buffer, self._buckets, self._replicas, to_owners=False)
        for bucket in self._buckets.in_order:
            wait = self._replicas.start_all_gather(self._buffer[bucket.place])
            self._on_their_way.append((bucket.weights[0].use, wait))

    def wait(self, use: float) -> None:
        """Wait for the weights that the forward pass needs up to its place `use`."""
        while self._on_their_way and self._on_their_way[0][0] <= use:
            _, wait = self._on_their_way.popleft()
            wait()


def _hand_over(buffer: Tensor, buckets: Buckets, replicas: World, to_owners: bool) -> None:
    """Copy what lies outside its owner's slot from holders to owners, or back, in one all-to-all."""
    if not buckets.handovers:
        return
    outgoing: list[list[Tensor]] = [[] for _ in range(replicas.size)]
    incoming: list[list[Tensor]] = [[] for _ in range(replicas.size)]
    for place, holder, owner in buckets.handovers:
        sender, receiver = (holder, owner) if to_owners else (owner, holder)
        if sender == replicas.rank:
            outgoing[receiver].append(buffer[place])
        elif receiver == replicas.rank:
            incoming[sender].append(buffer[place])

    send_counts, receive_counts = ([sum(map(len, parts)) for parts in by_rank] for by_rank in (outgoing, incoming))
    sent = torch.cat([buffer[:0], *(part for parts in outgoing for part in parts)])
    received = replicas.exchange(buffer.new_empty(sum(receive_counts)), sent, receive_counts, send_counts)
    if targets := [part for parts in incoming for part in parts]:
        torch._foreach_copy_(targets, received.split([len(target) for target in targets]))
