"""The settings of a run's data."""

from dataclasses import dataclass
from typing import Literal

from megatron_mome.model.parts import setting

PYTHON_TEXT = "builtin:python"
MIX = "data.mix"
# Each keeps two folders open, and many systems allow a process 1,024 files.
MOST_SOURCES = 400


class Weights(dict[str, float]):
    """A weight for each path. Like every setting's value, it is never changed."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


@dataclass(frozen=True)
class DataSettings:
    path: str = setting(
        "", f"A folder or s3:// address with data from `mome prepare`, or {PYTHON_TEXT} for Python's own text"
    )
    mix: Weights = setting(  # noqa: RUF009
        Weights(), 'In place of data.path, several data sets with weights, such as { "data/web" = 3, "data/code" = 1 }'
    )
    corpus: Literal["any", "fineweb-edu", "climbmix"] = setting(
        "any", "The MoME paper's corpus that the data must be, from `mome prepare --for`; any takes all data"
    )
    shards: int = setting(
        0, "How many training files of data.corpus `mome prepare --for` reads; 0 is as many as the run needs"
    )
    tokenizer: str = setting("", "Only for shards from mosaicml-streaming's MDSWriter: the tokenizer that made them")
    cache: str = setting("", "A folder on each machine for remote or compressed shards; by default in TMPDIR")
    cache_gb: float = setting(16.0, "The most that data.cache holds, in GB, for all ranks and jobs that share it")

    @property
    def paths(self) -> list[str]:
        """The data sets that are named, of which a run on facts alone has none."""
        return [self.path] if self.path else list(self.mix)
