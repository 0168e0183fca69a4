"""How the rates and Muon's decay rise and fall over a run, as shares of their settings. It needs no torch."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Inherited(NamedTuple):
    """What a branch takes over from its trunk's timeline."""

    warmup_steps: int
    # The trunk would have taken its next step with these two.
    rate: float
    decay: float


class Timeline:
    """Steps count from 0 here."""

    def __init__(self, values: Mapping[str, Any], inherited: Inherited | None = None) -> None:
        """`values` are a run's settings by `section.key`, with its budget turned into train.steps."""
        self.steps: int = values["train.steps"]
        self._warmup_steps = round(values["optim.warmup"] * self.steps)
        self._falling_steps = round(values["optim.warmdown"] * self.steps)
        self._cools_from = inherited if values["train.cooldown"] else None
        if inherited:
            # A share of a longer run would be a second warm-up.
            self._warmup_steps = min(self._warmup_steps, inherited.warmup_steps)
        if self._cools_from:
            self._falling_steps = values["train.cooldown"]

    @property
    def start_of_fall(self) -> int:
        """The steps that are done when the rates start to fall."""
        return self.steps - self._falling_steps

    def rate(self, step: int) -> float:
        """Return the factor on all rates, which rises, stays at 1 and then falls towards 0."""
        if self._cools_from:
            return self._cools_from.rate * self._left_of_fall(step)
        if step < self._warmup_steps:
            return (step + 1) / self._warmup_steps
        return 1.0 if step <= self.start_of_fall else self._left_of_fall(step)

    def decay(self, step: int) -> float:
        """Return the factor on Muon's decay, which falls to 0 over the whole run."""
        if self._cools_from:
            return self._cools_from.decay * self._left_of_fall(step)
        return 1 - step / self.steps

    def handed_on(self, step: int) -> Inherited:
        """Return what a branch inherits after `step` steps."""
        return Inherited(self._warmup_steps, self.rate(step), self.decay(step))

    def _left_of_fall(self, step: int) -> float:
        return (self.steps - step) / self._falling_steps
