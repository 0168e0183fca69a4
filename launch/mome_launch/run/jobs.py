"""Whole jobs from their settings, as the commands and the Python interface both run them.

Each refuses what it can before it imports torch, which takes seconds.
"""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import takewhile
from typing import TYPE_CHECKING, Any, TextIO

from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.schema import Settings
from mome_launch.cluster.failure import under_torchrun
from mome_launch.cluster.watchdog import Watchdog
from mome_launch.run.callbacks import Callbacks
from mome_launch.run.preflight import find_start, job_rank, job_size, preflight, refuse_stale_results
from mome_launch.trackers.requirements import require_trackers

if TYPE_CHECKING:
    from mome_launch.run.checking import Verdict


def require_startable(settings: Settings, ranks: int) -> None:
    """Refuse a run that could not start or resume on this many ranks, before any of them is started.

    A branch then links its checkpoint, which the trunk might otherwise prune in the meantime.
    """
    require_trackers(settings)
    folder, dataset = preflight(settings, ranks)
    start = find_start(settings, folder, dataset)
    if start.trunk:
        refuse_stale_results(settings, start, dataset)
        start.linked(folder)


def train_as_a_rank(
    settings: Settings,
    stream: TextIO,
    wants_stop: Callable[[], bool],
    *,
    on_started: Callable[[], object],
    watchdog: Watchdog | None = None,
    callbacks: Callbacks | None = None,
    clean_up: ExitStack | None = None,
) -> dict[str, Any]:
    """Train with the job's other ranks, if any, and return the summary. The arguments are those of `training.train`."""
    require_trackers(settings)
    folder, dataset = preflight(settings, job_size())
    from mome_launch.run.training import train

    watchdog = watchdog or Watchdog()
    state, summary = train(
        settings,
        folder,
        dataset,
        stream,
        wants_stop,
        watchdog=watchdog,
        on_started=on_started,
        callbacks=callbacks,
        clean_up=clean_up,
    )
    if job_rank() == 0 and state == "finished" and settings.run.sample_prompt and not wants_stop():
        watchdog.expect_long_work()
        summary["sample"] = _sample(settings, summary["run"], wants_stop)
    return summary


def check_as_a_rank(settings: Settings, clean_up: ExitStack | None = None) -> "Verdict | None":
    """Compare a step of the job that this process is a rank of with one process. Only rank 0 gets the verdict."""
    if not under_torchrun() and job_size() == 1:
        raise SettingsError("mome check needs a layout to check: add --nproc N, or start it under torchrun.")
    folder, dataset = preflight(settings, job_size())
    from mome_launch.run.checking import check

    return check(settings, folder, dataset, clean_up)


def _sample(settings: Settings, run: str, wants_stop: Callable[[], bool]) -> str:
    """Return run.sample_prompt with the model's continuation, which a request to stop cuts short."""
    from megatron_mome.generation.sampling import Sampling
    from mome_launch.inference.models import load_any
    from mome_launch.run.continuation import continue_text
    from mome_launch.run.training import backend_of_this_rank

    prompt = settings.run.sample_prompt
    pieces = continue_text(load_any(run, backend_of_this_rank(settings)), prompt, Sampling())
    return prompt + "".join(takewhile(lambda _: not wants_stop(), pieces))
