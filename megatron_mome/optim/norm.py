"""The global gradient norm."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_mome.parallel.world import World


def reduce_loss_and_norm(loss: Tensor, replicated: Sequence[Tensor], sharded: Sequence[Tensor], world: World) -> Tensor:
    """[loss summed over ranks, global norm] from one all-reduce, so that all ranks see a non-finite value together."""
    counted = [*sharded, *(replicated if world.rank == 0 else [])]
    # Row by row and then in float64: one fp32 sum over a large tensor is off by 1e-4 on a CPU.
    row_norms = [torch.linalg.vector_norm(grad, dim=-1).flatten() for grad in counted]
    squares = torch.cat([loss.new_zeros(1, dtype=torch.float32), *row_norms]).double().square().sum()
    totals = world.sum(torch.stack([loss.double(), squares]))
    totals[1].sqrt_()
    return totals
