"""Training and loading from Python. Errors are exceptions, and the calling process is left as it was.

torch is imported inside the functions, so that a mistake in the settings is reported at once.
"""

import gc
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, cast

from megatron_mome.compilers import CACHE_VARIABLES, keep_caches_on_this_machine
from megatron_mome.model.table_options import TablePlace
from megatron_mome.planning.gpus import GPUS_PER_NODE
from megatron_mome.settings.build import build_settings
from megatron_mome.settings.plugins import load_plugins
from mome_data.network import refuse_credentials
from mome_launch.cluster.child_command import JobError as JobError
from mome_launch.cluster.child_command import run_command
from mome_launch.cluster.failure import under_torchrun
from mome_launch.cluster.memory_limits import explaining_out_of_memory
from mome_launch.cluster.preemption import BorrowedSignals, StopRequested
from mome_launch.cluster.streams import ForgivingStream
from mome_launch.recipes.files import as_arguments, load_recipe
from mome_launch.reports.ending import describe_ending
from mome_launch.run.callbacks import ActiveRun as ActiveRun
from mome_launch.run.callbacks import Callback as Callback
from mome_launch.run.callbacks import CallbackError as CallbackError
from mome_launch.run.callbacks import Callbacks
from mome_launch.run.jobs import check_as_a_rank, require_startable, train_as_a_rank
from mome_launch.run.preflight import job_rank, preflight
from mome_launch.slurm.queueing import queue_training
from mome_launch.slurm.request import Request

if TYPE_CHECKING:
    import torch

Overrides = Mapping[str, Any] | None

# The environment variables that a job sets for its libraries.
_JOB_VARIABLES = (
    *CACHE_VARIABLES,
    "GLOO_SOCKET_IFNAME",
    "LOCAL_RANK",
    "DS_ACCELERATOR",
    "PYTORCH_NVML_BASED_CUDA_CHECK",  # DeepSpeed sets it as it is imported
)


def train(
    recipe: str | Path, overrides: Overrides = None, callbacks: Iterable[Callback] = (), *, quiet: bool = False
) -> dict[str, Any]:
    """Train or resume a run in this process, and return the summary that `mome train --json` prints.

    `overrides` changes settings by `section.key`. Under torchrun, every rank must call it.
    Ctrl-C saves and then raises KeyboardInterrupt. SIGTERM saves and returns, with the state "preempted".
    """
    settings = load_recipe(recipe, overrides or {})
    listeners, stream = Callbacks(callbacks), _progress_stream(quiet)
    with _as_a_guest() as clean_up, BorrowedSignals() as signals:
        try:
            # Start-up has nothing to save, so until its end a signal has its usual effect.
            summary = train_as_a_rank(
                settings, stream, signals.wants_stop, on_started=signals.take, callbacks=listeners, clean_up=clean_up
            )
        except StopRequested:
            summary = {"state": "preempted"}
        else:
            if job_rank() == 0:
                print(describe_ending(summary, settings), file=stream)
    listeners.raise_failure()
    signals.pass_on()
    return summary


def load_model(
    path: str | Path,
    *,
    device: "str | torch.device" = "cpu",
    dtype: "str | torch.dtype" = "auto",
    table_place: TablePlace = "device",
    plugins: Iterable[str | Path] | str | Path = (),
) -> "torch.nn.Module":
    """Return the model of a run, a checkpoint, an export or a Hugging Face model, ready for inference.

    `model(tokens).logits` is [batch, seq, vocabulary], and `model.tokenizer` has `encode`, `decode` and `bos_id`.
    `table_place` keeps the memory's tables in "host" memory, or an export's on "disk", wherever the rest is.
    """
    # A Path is always local, while a string that names no folder may be a model on the Hub.
    name = path if isinstance(path, str) else str(Path(path).expanduser().absolute())
    refuse_credentials("The model's name", name)
    load_plugins([plugins] if isinstance(plugins, str | Path) else plugins)
    device_type, _, gpu = str(device).partition(":")
    dtype_name = str(dtype).removeprefix("torch.").replace("bfloat16", "bf16").replace("float32", "fp32")
    settings = build_settings({"run.device": device_type, "train.dtype": dtype_name})

    from megatron_mome.backend import choose_backend
    from mome_launch.inference.models import load_any

    with explaining_out_of_memory():
        loaded = load_any(name, choose_backend(settings, int(gpu or os.environ.get("LOCAL_RANK", "0"))), table_place)
    module: Any = loaded.module
    module.tokenizer = loaded.codec
    return module


def launch(recipe: str | Path, overrides: Overrides = None, *, nproc: int, quiet: bool = False) -> dict[str, Any]:
    """Train on `nproc` new processes of this machine, as `mome launch` does, and return the run's summary."""
    with explaining_out_of_memory():
        require_startable(load_recipe(recipe, overrides or {}), nproc)
    return run_command("launch", as_arguments(recipe, overrides or {}), nproc, _progress_stream(quiet))


def check(recipe: str | Path, overrides: Overrides = None, *, nproc: int | None = None) -> dict[str, Any] | None:
    """Compare one step of a layout with one process, and return what `mome check --json` prints.

    It starts `nproc` processes. Under torchrun, leave that out and call it on every rank; rank 0 gets the result.
    """
    settings = load_recipe(recipe, overrides or {})
    if nproc is not None:
        preflight(settings, nproc)
        return run_command("check", as_arguments(recipe, overrides or {}), nproc, _progress_stream(quiet=True))
    with _as_a_guest() as clean_up:
        verdict = check_as_a_rank(settings, clean_up)
    return verdict.summary() if verdict else None


def submit(
    recipe: str | Path,
    overrides: Overrides = None,
    *,
    nodes: int = 1,
    nproc: int = GPUS_PER_NODE,
    gpu: str | None = None,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    dry_run: bool = False,
    **request: Any,
) -> dict[str, Any]:
    """Submit a SLURM job, as `mome launch --slurm` does, and return its id, its runs' folders and its script.

    `sweep` has the values to try for each key. Other keywords, such as `partition`, are the fields of `Request`.
    """
    sweeps = [f"{key}={','.join(map(str, values))}" for key, values in (sweep or {}).items()]
    arguments = as_arguments(recipe, overrides or {})
    return queue_training(Request(**request), arguments, sweeps, nodes=nodes, ranks=nproc, gpu=gpu, dry_run=dry_run)


def _progress_stream(quiet: bool) -> TextIO:
    return cast(TextIO, ForgivingStream(None if quiet else sys.stdout))


@contextmanager
def _as_a_guest() -> Iterator[ExitStack]:
    """Run a job in the caller's process, and then undo what it set up there. The job adds to the stack."""
    import torch

    with ExitStack() as clean_up:
        # A model's modules refer to each other, so its memory and its process groups would otherwise stay a while.
        clean_up.callback(gc.collect)
        for name in _JOB_VARIABLES:
            if name not in os.environ:
                clean_up.callback(os.environ.pop, name, None)
        if under_torchrun():
            keep_caches_on_this_machine()
        with ExitStack() as job, torch.enable_grad(), explaining_out_of_memory():
            yield job
