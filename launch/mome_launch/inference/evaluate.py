"""What `mome eval` does. A choice that makes no sense is refused before torch is imported."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_mome.model.table_options import TablePlace
from megatron_mome.settings.fields import SettingsError
from mome_launch.inference.devices import backend_for

if TYPE_CHECKING:
    from megatron_mome.evaluation.core_tasks import Task

_DEFAULT_FACT_ITEMS = 500


@dataclass(frozen=True, kw_only=True)
class Scores:
    """The scores to compute. The fields are the options of `mome eval`, and a limit of 0 is no limit."""

    bpb: Sequence[str] = ()
    max_tokens: int = 0
    seq_len: int | None = None
    text_field: str = "text"

    core: str | Path | None = None
    tasks: Sequence[str] = ()
    max_items: int = 0

    facts: str | Path | None = None
    sentences: bool = False
    search: str | None = None
    crowd: bool = False

    def __post_init__(self) -> None:
        has_subject = self.bpb or self.core or self.facts
        lacks_core = self.tasks and not self.core
        lacks_facts = (self.sentences or self.search or self.crowd) and not self.facts
        if not has_subject or lacks_core or lacks_facts:
            raise SettingsError(
                "Say what to score: --bpb TEXT, --core BUNDLE (with --tasks), or --facts BANK (with its options)."
            )

    def core_tasks(self) -> list["Task"]:
        """Read the chosen tasks from the bundle, which refuses a damaged bundle or an unknown task."""
        from megatron_mome.evaluation.core_tasks import read_tasks

        return read_tasks(Path(self.core).expanduser(), self.tasks, self.max_items) if self.core else []


def evaluate_model(
    model: str | Path, scores: Scores, *, device: str = "auto", dtype: str = "auto", table_place: TablePlace = "device"
) -> dict[str, Any] | None:
    """Score a stored model. Under torchrun every rank must call it, and all but rank 0 get None."""
    tasks = scores.core_tasks()
    backend = backend_for(device, dtype)
    from mome_launch.inference.scoring import FactChoice, TextChoice, score_model

    text = facts = None
    if scores.bpb:
        text = TextChoice(scores.bpb, scores.text_field, seq_len=scores.seq_len, most_tokens=scores.max_tokens)
    if scores.facts:
        facts = FactChoice(
            folder=Path(scores.facts).expanduser(),
            items=scores.max_items or _DEFAULT_FACT_ITEMS,
            sentences=scores.sentences,
            search=scores.search,
            crowd=scores.crowd,
        )
    return score_model(str(model), backend, text, tasks, facts, table_place)
