"""Engram: the rows of a token's n-grams give a key and a value, and the value joins the state if the key agrees."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .memory import Memory, Site
from .parts import setting
from .weights import ZERO, Linear, Start, Weight, by_fan_in, gain

if TYPE_CHECKING:
    from torch import Tensor

    from .config import ModelConfig
    from .layer import Layer
    from .memory_layer import MemoryInputs

_LEAST_SCORE = 1e-6  # keeps the slope of the gate's square root finite
_TAPS = 4


class Engram(Memory, name="engram"):
    defaults = {"memory.layers": [1], "optim.table_decay": 0.0}
    only_indexer = "engram"
    reads_several_rows = True

    row_width: int = setting(64, "Channels in a row of Engram's table", least=1, most=4096)
    convolution: bool = setting(False, "Add a short causal convolution to Engram's output, as its paper and Qwen do")

    def site(self) -> Site:
        return "hidden"

    def row_shape(self, config: ModelConfig) -> tuple[int, int]:
        return 1, self.row_width

    def table_start(self, config: ModelConfig) -> Start:
        return ZERO

    def weights(self, config: ModelConfig) -> dict[str, Weight]:
        read_width = config.indexer.rows_per_token * self.row_width
        projection = Linear((config.width, read_width), start=by_fan_in(read_width), group="matrix")
        weights = {
            "memory_key": projection,
            "memory_value": projection,
            "query_gain": gain(config.width),
            "key_gain": gain(config.width),
        }
        if self.convolution:
            weights["convolution_gain"] = gain(config.width)
            weights["convolution"] = Weight((config.width, _TAPS), start=ZERO, group="vector")
        return weights

    def states(self, config: ModelConfig) -> dict[str, int]:
        return {"gated": max(_tap_distances(config))} if self.convolution else {}

    def forward(self, layer: Layer, target: Tensor, inputs: MemoryInputs) -> Tensor:
        rows = inputs.rows().flatten(-2)  # [batch, seq, heads * row_width]
        gate = _gate(layer, target, layer.memory_key(rows))
        gated = gate.to(target.dtype) * layer.memory_value(rows)
        if self.convolution:
            gated = gated + _convolved(layer, gated, inputs)
        return target + gated

    def describe(self) -> str:
        return "Engram with a convolution" if self.convolution else "Engram"


def _gate(layer: Layer, state: Tensor, key: Tensor) -> Tensor:
    """Return [batch, seq, 1] in fp32: the sigmoid of the signed square root of how well the key fits the state."""
    config = layer.config
    query = layer.ops.norm(state, layer.query_gain, config.norm_eps)
    key = layer.ops.norm(key, layer.key_gain, config.norm_eps)
    score = (query.float() * key.float()).sum(-1, keepdim=True) * config.width**-0.5
    root = score.abs().clamp(min=_LEAST_SCORE).sqrt()
    return root.where(score >= 0, -root).sigmoid()


def _convolved(layer: Layer, gated: Tensor, inputs: MemoryInputs) -> Tensor:
    """Return the SiLU of a causal convolution over the normed values, which takes each channel by itself."""
    normed = layer.ops.norm(gated, layer.convolution_gain, layer.config.norm_eps)
    taps = inputs.earlier("gated", normed, _tap_distances(layer.config))
    first, *others = [tap * layer.convolution[:, index] for index, tap in enumerate(taps)]
    return layer.ops.silu(sum(others, start=first))


def _tap_distances(config: ModelConfig) -> list[int]:
    """Return how far back each tap lies, farthest first. They are a longest n-gram apart, so they share no token."""
    longest_ngram = config.indexer.history + 1
    return [longest_ngram * tap for tap in reversed(range(_TAPS))]
