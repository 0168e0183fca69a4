"""What a forward pass returns."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from .config import ModelConfig
from .copies import Copies
from .loss import cap_logits


@dataclass(frozen=True)
class Output:
    """Its tensors begin with [batch, seq], until `at` or `flat` changes that."""

    config: ModelConfig
    hidden: Tensor  # [..., width]: the head's input or, from a piece without the last norm, the state so far
    head: Callable[[Tensor], Tensor] | None = None
    copies: Copies | None = None  # the tokens that a bank or the copy head offers in place of the head's prediction
    embedded: Tensor | None = None  # the normed embedding, if the next piece's blocks read it
    extra_loss: Tensor | None = None  # [2]: see `extra_loss.summed`
    states: list[Tensor] = field(default_factory=list)  # each block's input, if that was asked for

    @property
    def logits(self) -> Tensor:
        """fp32 [..., vocabulary]. They are computed on each access, so pick the positions first."""
        assert self.head is not None
        logits = cap_logits(self.head(self.hidden)[..., : self.config.vocab_size], self.config.backbone.logit_cap)
        return logits if self.copies is None else self.copies.mixed_with(logits)

    def at(self, *index: Any) -> "Output":
        """Return the output at some positions, indexed as a tensor's first dimensions are."""
        return self._map(lambda tensor: tensor[index])

    def flat(self) -> "Output":
        """Return the output with one dimension for the positions of all sequences."""
        return self._map(lambda tensor: tensor.flatten(0, 1))

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Output":
        copies = None if self.copies is None else Copies(*map(change, self.copies))
        return replace(self, hidden=change(self.hidden), copies=copies)
