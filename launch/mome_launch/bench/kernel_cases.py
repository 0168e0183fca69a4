"""The sizes at which `mome bench kernel` times the read. Imports no torch."""

from collections.abc import Sequence
from typing import NamedTuple

TRAINING_TOKENS = 65_536
CPU_TOKENS = 8192


class Case(NamedTuple):
    shape: str
    heads: int
    width: int
    slots: int
    top_k: int
    tokens: int = TRAINING_TOKENS


SHAPES = {
    case.shape: case
    for case in (
        Case("d12", heads=6, width=128, slots=6, top_k=2),
        Case("d24", heads=12, width=128, slots=12, top_k=2),
        Case("llama125m", heads=3, width=64, slots=3, top_k=1),
        Case("llama350m", heads=5, width=64, slots=5, top_k=2),
        Case("qwen3", heads=8, width=128, slots=8, top_k=2),
    )
}


def choose_cases(shapes: Sequence[str], slots: Sequence[int], tokens: Sequence[int], on_gpu: bool) -> list[Case]:
    """Every combination of what is asked for; if nothing is, a sweep that suits the device."""
    if shapes or slots or tokens:
        return _combinations(shapes or ["d12"], slots, tokens or [TRAINING_TOKENS if on_gpu else CPU_TOKENS])
    if not on_gpu:
        return _combinations(["d12", "d24"], [], [CPU_TOKENS])
    return [
        *_combinations(list(SHAPES), [], [TRAINING_TOKENS]),
        *_combinations(["d12"], [3, 12, 24, 48], [TRAINING_TOKENS]),
        *_combinations(["d12"], [], [1, 1024, 16_384, 131_072]),
    ]


def _combinations(shapes: Sequence[str], slots: Sequence[int], tokens: Sequence[int]) -> list[Case]:
    return [
        paper._replace(slots=slot_count, top_k=min(paper.top_k, slot_count), tokens=token_count)
        for paper in (SHAPES[shape] for shape in shapes)
        for slot_count in slots or [paper.slots]
        for token_count in tokens
    ]
