"""The dense weights of one pipeline stage, and the share of their state that its fullest rank owns."""

from functools import cache
from typing import NamedTuple

import torch

from megatron_mome.engines.single import assign_owners
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.feed_forward import is_routed_experts
from megatron_mome.model.init import is_memory, role
from megatron_mome.model.transformer import Part, Transformer


class DenseSizes(NamedTuple):
    """In parameters, on one rank."""

    held: int
    trained: int
    trained_experts: int  # of `trained`, the routed experts that are spread over ranks
    owned: int
    moments: int  # the optimizer's numbers for the owned weights


@cache
def dense_sizes(
    config: ModelConfig, parts: tuple[Part, ...], owners: int, adam_roles: frozenset[str], frozen: bool
) -> DenseSizes:
    """`owners` is the number of ranks among which ZeRO deals out a weight that all of them hold."""
    weights = {name: weight for part in parts for name, weight in _weights(config, part).items()}
    sizes = {name: weight.numel() for name, weight in weights.items()}
    trained = {name for name in weights if not frozen or is_memory(name)}
    expert_ranks = config.experts // len(parts[0].experts) if config.experts else 1
    spread = {name for name in weights if expert_ranks > 1 and is_routed_experts(name)}
    owned, moments = [0] * owners, [0] * owners
    for names, neighbours in ((weights.keys() - spread, 1), (spread, min(expert_ranks, owners))):
        dealt = assign_owners(((name, weights[name]) for name in sorted(names)), owners // neighbours)
        for name, owner in dealt.items():
            for rank in range(owner * neighbours, (owner + 1) * neighbours):
                owned[rank] += sizes[name]
                # Muon has one moment, and a variance for each row that is too small to count.
                moments[rank] += sizes[name] * (name in trained) * (2 if role(name) in adam_roles else 1)
    fullest = max(zip(owned, moments, strict=True), key=sum)
    counts = (sum(sizes[name] for name in names) for names in (weights, trained, trained & spread))
    return DenseSizes(*counts, *fullest)  # type: ignore[call-arg]


@cache
def _weights(config: ModelConfig, part: Part) -> dict[str, torch.nn.Parameter]:
    with torch.device("meta"):
        return dict(Transformer(config, part=part).named_parameters())
