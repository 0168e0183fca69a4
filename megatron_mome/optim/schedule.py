"""The rates, betas and decay of every group of parameters at every step."""

import math
from dataclasses import dataclass
from typing import Any

from megatron_mome.model.config import ModelConfig
from megatron_mome.model.weights import Group
from megatron_mome.optim.rates import Rates
from megatron_mome.optim.timeline import Inherited, Timeline
from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.schema import Settings

# The paper's rates were tuned at this size.
_BASE_WIDTH, _BASE_LAYERS, _BASE_BATCH_TOKENS = 768, 12, 524_288
_ADAM_EPS = 1e-10
# Muon's momentum rises linearly over the first steps.
_FIRST_MOMENTUM, _MOMENTUM_RISE, _MOMENTUM_STEPS = 0.85, 0.10, 300


@dataclass(frozen=True)
class AdamGroup:
    lr: float
    betas: tuple[float, float] = (0.8, 0.95)
    weight_decay: float = 0.0


class Schedule:
    """Gives each optimizer its arguments for a step, which counts from 0 here."""

    def __init__(self, settings: Settings, config: ModelConfig, inherited: Inherited | None = None) -> None:
        optim = settings.optim
        batch = width = depth = 1.0
        if optim.scale:
            batch = math.sqrt(settings.train.batch_rows * config.context / _BASE_BATCH_TOKENS)
            width = math.sqrt(_BASE_WIDTH / config.width)
            depth = (_BASE_LAYERS / config.layers) ** 2
        self.timeline = Timeline(settings.flat(), inherited)
        self.matrix_lr, self.matrix_decay = optim.matrix_lr * batch, optim.matrix_decay * depth
        self._backbone_scale = optim.backbone_scale
        self.adam_groups: dict[Group, AdamGroup] = {
            "embedding": AdamGroup(optim.embedding_lr * batch * width),
            "head": AdamGroup(optim.head_lr * batch * width),
            "table": AdamGroup(optim.table_lr * batch * width, (0.8, optim.table_beta), optim.table_decay),
            "bank": AdamGroup(optim.bank_lr * batch * width),
            "vector": AdamGroup(optim.vector_lr * batch * width),
            "residual": AdamGroup(optim.residual_lr * batch),
            "skip": AdamGroup(optim.skip_lr * batch, (0.96, 0.95)),
        }

    def adam(self, name: Group, step: int, in_memory: bool = True) -> dict[str, Any]:
        group = self.adam_groups[name]
        lr = group.lr * self._factor(step, in_memory)
        return {"lr": lr, "betas": group.betas, "eps": _ADAM_EPS, "weight_decay": group.weight_decay}

    def table_rates(self, step: int) -> Rates:
        return Rates(**self.adam("table", step))

    def muon(self, step: int, in_memory: bool = True) -> dict[str, float]:
        return {
            "lr": self.matrix_lr * self._factor(step, in_memory),
            "momentum": _FIRST_MOMENTUM + _MOMENTUM_RISE * min(step / _MOMENTUM_STEPS, 1),
            "decay": self.matrix_decay * self.timeline.decay(step),
        }

    def _factor(self, step: int, in_memory: bool) -> float:
        return self.timeline.rate(step) * (1.0 if in_memory else self._backbone_scale)


def check_host_rates(settings: Settings, config: ModelConfig) -> None:
    """Refuse rates at which AdamW updates every row in every step, if that would bring all of them from host memory."""
    optim = settings.optim
    if settings.memory.place != "host" or optim.table != "adamw" or config.memory is None:
        return
    table = Schedule(settings, config).adam_groups["table"]
    if not Rates(table.lr, table.betas, _ADAM_EPS, table.weight_decay).can_be_caught_up:
        raise SettingsError(
            f"With optim.table_beta={optim.table_beta} and optim.table_decay={optim.table_decay}, idle rows cannot be "
            "caught up. Use a beta of at least 0.9 and a decay of at most 0.1 over the rate, or memory.place=device."
        )
