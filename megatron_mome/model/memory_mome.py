"""MoME: a router picks slots of the token's row for each head, and a gate adds their mix."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from .memory import RoutedMemory, Site, gate, require_whole_heads
from .parts import setting
from .weights import Weight

if TYPE_CHECKING:
    from torch import Tensor

    from .config import ModelConfig
    from .layer import Layer
    from .memory_layer import MemoryInputs


class MoME(RoutedMemory, name="mome"):
    injection: Literal["value", "hidden"] = setting(
        "value", "Whether MoME's output is added to attention's values or to the hidden state"
    )

    def site(self) -> Site:
        return self.injection

    def check(self, config: ModelConfig) -> None:
        super().check(config)
        if self.injection == "hidden":
            require_whole_heads(config, config.kv_heads)

    def row_shape(self, config: ModelConfig) -> tuple[int, int]:
        channels = config.head_dim if self.injection == "value" else config.width // config.kv_heads
        return self.slots, channels

    def weights(self, config: ModelConfig) -> dict[str, Weight]:
        return {"gate": gate(config, config.kv_heads)}

    def forward(self, layer: Layer, target: Tensor, inputs: MemoryInputs) -> Tensor:
        heads = target if self.injection == "value" else target.unflatten(-1, (layer.config.kv_heads, -1))
        return inputs.add_routed_slots(heads, inputs.projected["gate"]).view(target.shape)

    def describe(self) -> str:
        return f"MoME, {self.top_k} of {self.slots} slots"
