"""Records the collectives that a rank issues, and plays a job's records back under the strictest rules."""

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode


class Recorder(TorchDispatchMode):
    """`calls` are (operation, group, the ranks that must meet), whichever library issued them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            names = [argument.name for argument in function._schema.arguments]
            place = names.index("process_group")
            group = dist.ProcessGroup.unbox(args[place])
            name, members = function._opname, dist.get_process_group_ranks(group)
            if name in ("send", "recv_"):
                pair = dist.get_rank(), members[args[place + 1]]
                name, members = "transfer", pair if name == "send" else pair[::-1]
            self.calls.append((name, group.group_name, tuple(members)))
        return function(*args, **kwargs or {})


class BytesSent(TorchDispatchMode):
    """Adds up the bytes that this rank sends, through any library. A ring counts as its mean rank does."""

    total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            given = dict(zip((argument.name for argument in function._schema.arguments), args, strict=False))
            self.total += self._size(function._opname, given, dist.ProcessGroup.unbox(given["process_group"]))
        return function(*args, **kwargs or {})

    def _size(self, name, given, group):
        others = (group.size() - 1) / group.size()
        if name == "alltoall_base_":
            sent, counts = given["input"], given["input_split_sizes"]
            return sent[counts[group.rank()] :].nbytes if counts else others * sent.nbytes
        if name == "_allgather_base_":
            return others * given["output_tensor"].nbytes
        if name == "allgather_":
            return others * sum(tensor.nbytes for tensor in given["output_tensors"][0])
        if name == "_reduce_scatter_base_":
            return others * given["input_tensor"].nbytes
        passes = {"allreduce_": 2 * others, "allreduce_coalesced_": 2 * others, "broadcast_": others}
        return (passes | {"send": 1, "recv_": 0})[name] * sum(tensor.nbytes for tensor in given["tensors"])


def stuck_calls(calls_by_rank):
    """Where each rank would hang if every call blocked until all its members had reached it; empty if none would.

    gloo buffers messages and runs groups side by side. NCCL promises neither, and is safe if this order is.
    """
    queues = [list(reversed(calls)) for calls in calls_by_rank]
    while True:
        heads = [queue[-1] if queue else None for queue in queues]
        ready = {call for call in heads if call and all(heads[rank] == call for rank in call[2])}
        if not ready:
            return {rank: call for rank, call in enumerate(heads) if call}
        for call in ready:
            for rank in call[2]:
                queues[rank].pop()
