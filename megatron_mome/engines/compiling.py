"""What torch.compile gets to see: one block at a time, without the experts' dispatch."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from megatron_mome.model.dispatch import RunExperts


def compile_blocks(blocks: Iterable[nn.Module], whole: bool) -> None:
    """Blocks of one kind share their compiled code. `whole` is false if they dispatch tokens or fetch slots."""
    # Kinds of block, training and evaluation, and a table of one row each count against a limit of 8.
    torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
    for block in blocks:
        # Only `forward`, so that an engine's hooks on the module stay outside.
        block.forward = torch.compile(block.forward, fullgraph=whole, dynamic=False)


def around_compiled_experts(dispatch: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`dispatch` run eagerly, with the experts' own work compiled for any number of rows.

    Between ranks it holds collectives. On one H100, a block that torch 2.11 compiled with it had wrong gradients.
    """
    run = torch.compile(_run, dynamic=False)

    @torch.compiler.disable
    def eager(x: Tensor, scores: Tensor, chosen: Tensor, run_experts: RunExperts) -> Tensor:
        def compiled(rows: Tensor, row_scores: Tensor, counts: Tensor) -> Tensor:
            for tensor in (rows, row_scores):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
            return run(run_experts, rows, row_scores, counts)

        return dispatch(x, scores, chosen, compiled)

    return eager


def _run(run_experts: RunExperts, rows: Tensor, scores: Tensor, counts: Tensor) -> Tensor:
    return run_experts(rows, scores, counts)
