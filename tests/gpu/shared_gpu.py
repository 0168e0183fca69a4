"""What each of several ranks runs on one GPU. NCCL refuses to share a GPU, so they talk over gloo."""

import os

import torch
import torch.distributed as dist

from megatron_mome.engines.deepspeed import import_deepspeed
from mome_checkpoints.store.run_folder import RunFolder
from mome_launch.run.check import record_step
from runs import open_session


class Arrival:
    """A message that is copied to the GPU once it has reached the host."""

    def __init__(self, receive, tensor, *arguments, **options):
        self.tensor, self.on_host = tensor, tensor.detach().cpu()
        self.work = receive(self.on_host, *arguments, **options)

    def wait(self):
        self.work.wait()
        self.tensor.data.copy_(self.on_host)


def send_through_the_host():
    """gloo takes CUDA tensors in collectives, but not in the messages between a pipeline's stages."""
    send, receive = dist.isend, dist.irecv
    dist.isend = lambda tensor, *arguments, **options: send(tensor.detach().cpu(), *arguments, **options)
    dist.irecv = lambda tensor, *arguments, **options: Arrival(receive, tensor, *arguments, **options)


def keep_deepspeeds_sums():
    """For gloo, DeepSpeed copies a collective's tensors to the host, and then copies them all back.

    ZeRO 3's result lies within its input, so the input's old values would overwrite it.
    """
    import_deepspeed(torch.device("cuda"))
    from deepspeed import comm

    reduce_scatter = comm.reduce_scatter_fn
    comm.reduce_scatter_fn = lambda out, terms, **options: reduce_scatter(out, terms.clone(), **options)


def steps_on_one_gpu(joined, data, start, out, variants):
    """Record a step under each of `variants`, which map a name to settings."""
    os.environ["LOCAL_RANK"] = "0"  # DeepSpeed picks its GPU by this
    send_through_the_host()
    if any(changes.get("parallel__zero") == 3 for changes in variants.values()):
        keep_deepspeeds_sums()
    steps = {}
    for name, changes in variants.items():
        session = open_session(data, start, joined, **changes)
        # Gradient reduction overlaps the backward pass from the second step on.
        list(session.steps(session.trainer.steps_done + 1))
        steps[name] = record_step(session, RunFolder(out / name))
    return steps
