"""The settings of a run's data."""

from dataclasses import dataclass
from typing import Literal

from megatron_mome.settings.fields import setting

PYTHON_TEXT = "builtin:python"


@dataclass(frozen=True)
class DataSettings:
    path: str = setting("", f"A folder from `mome prepare`, or {PYTHON_TEXT} for this Python's own text")
    corpus: Literal["any", "fineweb-edu", "climbmix"] = setting(
        "any", "The text that `mome prepare --for` packs as the paper does; data made otherwise is refused"
    )
    shards: int = setting(0, "Training files of data.corpus; 0 takes as many as the run needs")
