"""What `mome profile` and each `mome bench` command do. A wrong setting is refused before torch is imported.

`data` is a prepared data set, and by default this Python's own text. `overrides` apply to every recipe.
"""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_mome.settings.architecture import model_config
from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.layout import check_layout
from megatron_mome.settings.schema import Settings
from mome_launch.bench.kernel_cases import SHAPES, TRAINING_TOKENS, choose_cases
from mome_launch.inference.devices import backend_for
from mome_launch.recipes.files import load_recipe

if TYPE_CHECKING:
    from mome_data.dataset import Dataset
    from mome_data.mixture import Corpus

ROUTED_RECIPE = "d12_mome_c1_m6"
DEFAULT_RECIPES = ("d12_base", ROUTED_RECIPE)
DEFAULT_SHARES = (0.01, 0.1, 0.9)
DEFAULT_BANK_SIZES = (2**16, 2**20)
# The step that `bench_link` times unless it is given a recipe, and the sizes of the text that it prepares.
_LINK_RECIPE = "small"
_LINK_STEP = {"model.layers": 8, "model.width": 256, "train.batch_rows": 64, "train.micro_rows": 32}
_LINK_VOCAB_SIZE, _LINK_SEQ_LEN = 1024, 48

Overrides = Mapping[str, Any] | None
Result = dict[str, Any]


def profile(recipe: str, overrides: Overrides = None, *, steps: int = 5, out: Path | None = None) -> Result | None:
    """Measure a run's speed and memory, split each rank's step into its parts, and write traces into `out`.

    Under torchrun every rank must call it, and all but rank 0 get None.
    """
    settings, dataset = check_profile(recipe, overrides, out=out)
    from mome_launch.bench.profile import profile_job

    return profile_job(settings, dataset, steps, out)


def check_profile(
    recipe: str, overrides: Overrides, *, out: Path | None, ranks: int | None = None
) -> tuple[Settings, "Corpus"]:
    """Refuse a profile that cannot run on `ranks`, or else on this job's ranks. Return its settings and data."""
    settings = _settings(recipe, overrides)
    from mome_checkpoints.store.run_folder import RunFolder
    from mome_launch.run.data import open_data
    from mome_launch.run.preflight import job_size

    check_layout(settings, ranks or job_size())
    traces = out.expanduser() if out else None
    if traces and traces.exists() and (not traces.is_dir() or any(traces.iterdir())):
        raise SettingsError(f"--out {out} is a file or holds files; name a new or empty folder.")
    return settings, open_data(settings, RunFolder(Path(settings.run.dir).expanduser()))


def bench_train(
    recipes: Sequence[str] = DEFAULT_RECIPES,
    overrides: Overrides = None,
    *,
    data: Path | None = None,
    rounds: int = 5,
    hidden: bool = True,
    after: int = 0,
) -> Result:
    """Time training steps on one device, `after` some untimed ones.

    With `hidden`, each MoME is also timed as it joins the hidden state.
    """
    settings = {recipe: _settings(recipe, overrides) for recipe in recipes}
    from mome_launch.bench.model import time_training

    return time_training(settings, _dataset(data), rounds, hidden=hidden, after=after)


def bench_score(
    recipes: Sequence[str] = DEFAULT_RECIPES, overrides: Overrides = None, *, data: Path | None = None, rounds: int = 5
) -> Result:
    """Time the loss of whole sequences, without gradients."""
    settings = {recipe: _settings(recipe, overrides) for recipe in recipes}
    from mome_launch.bench.model import time_training

    return time_training(settings, _dataset(data), rounds, hidden=False, scoring=True)


def bench_decode(
    recipes: Sequence[str] = DEFAULT_RECIPES,
    overrides: Overrides = None,
    *,
    data: Path | None = None,
    rounds: int = 5,
    hidden: bool = True,
) -> Result:
    """Time decoding, one token at a time."""
    settings = {recipe: _settings(recipe, overrides) for recipe in recipes}
    from mome_launch.bench.model import time_decoding

    return time_decoding(settings, _dataset(data), rounds, hidden=hidden)


def bench_exchange(
    recipe: str = ROUTED_RECIPE, overrides: Overrides = None, *, data: Path | None = None, rounds: int = 20
) -> Result | None:
    """Measure one table's traffic, memory and time. Every rank of a torchrun job must call it; rank 0 gets a result."""
    settings, dataset = check_exchange(recipe, overrides, data=data)
    from mome_launch.bench.exchange import time_exchange

    return time_exchange(settings, dataset, rounds)


def check_exchange(
    recipe: str, overrides: Overrides, *, data: Path | None, ranks: int | None = None
) -> tuple[Settings, "Dataset"]:
    """Refuse an exchange that cannot run on `ranks`, or else on this job's ranks. Return its settings and data."""
    settings = _settings(recipe, overrides)
    from mome_launch.run.preflight import job_size

    if not _is_routed(settings) or (ranks or job_size()) < 2:
        raise SettingsError(
            "mome bench exchange needs a routed memory such as MoME, and --nproc 2 or more, or torchrun."
        )
    return settings, _dataset(data)


def bench_link(
    recipe: str | None, overrides: Overrides, *, data: Path | None, shares: Sequence[float], rounds: int, steps: int
) -> Result | None:
    """Time training steps on throttled links, as a rank that `mome bench link` has started. Rank 0 gets a result."""
    from mome_launch.run.preflight import job_size

    settings, dataset = check_link(recipe, overrides, data=data, ranks=job_size())
    from mome_launch.bench.link import time_links

    return time_links(settings, dataset, shares, rounds, steps)


def check_link(
    recipe: str | None, overrides: Overrides, *, data: Path | None, ranks: int
) -> tuple[Settings, "Dataset"]:
    """Refuse a run that cannot be timed on `ranks` CPU ranks. Return its settings and data."""
    defaults = {"run.device": "cpu"} | ({} if recipe else _LINK_STEP)
    settings = _settings(recipe or _LINK_RECIPE, defaults | dict(overrides or {}))
    if settings.run.device != "cpu":
        raise SettingsError(f"mome bench link runs on CPU ranks; leave out run.device={settings.run.device}.")
    check_layout(settings, ranks)
    from mome_launch.bench.text import bench_dataset

    return settings, bench_dataset(data, vocab_size=_LINK_VOCAB_SIZE, seq_len=_LINK_SEQ_LEN)


def bench_memory(
    recipe: str = ROUTED_RECIPE, overrides: Overrides = None, *, data: Path | None = None, rounds: int = 5
) -> Result:
    """Time all that one table adds to a training step, beside the authors' formulation with dense AdamW."""
    settings = _settings(recipe, overrides)
    if not _is_routed(settings):
        raise SettingsError("mome bench memory needs a recipe with a routed memory, such as MoME.")
    from mome_launch.bench.exchange import time_memory

    return time_memory(settings, _dataset(data), rounds)


def bench_update(
    *, parameters: int = 2**27, row_width: int = 128, shares: Sequence[float] = DEFAULT_SHARES, rounds: int = 9
) -> Result:
    """Time a table's update when some `shares` of its rows have a gradient, beside PyTorch's optimizers."""
    backend = backend_for()
    from mome_launch.bench.update import time_updates

    return time_updates(parameters, row_width, shares, rounds, backend)


def bench_inference(model: str | Path, *, core: Path | None = None, max_items: int = 20, rounds: int = 5) -> Result:
    """Time generation beside transformers on the same export, and with a bundle CORE beside scoring item by item."""
    from megatron_mome.evaluation.core_tasks import read_tasks
    from mome_checkpoints.open_model import open_model

    source = open_model(str(model))
    tasks = read_tasks(core, (), max_items) if core else []
    from mome_launch.bench.inference import time_inference
    from mome_launch.inference.models import OwnModel

    backend = backend_for()
    return time_inference(OwnModel(source, backend), tasks, rounds, backend)


def bench_bank(
    model: str | Path, facts: Path, text: str, *, entries: Sequence[int] = DEFAULT_BANK_SIZES, rounds: int = 5
) -> Result:
    """Time reads and writes in banks of each size in `entries`, which are filled with `facts` and spans of `text`."""
    import numpy as np

    from megatron_mome.bank.fact_set import FactSet
    from mome_checkpoints.open_model import open_model
    from mome_launch.bench.bank import time_bank
    from mome_launch.inference.models import OwnModel
    from mome_launch.inference.texts import read_texts

    backend = backend_for()
    built, source = FactSet.load(facts), open_model(str(model))
    has_such_a_bank = source.config.bank == "content" and source.config.bank_length == built.length
    if not has_such_a_bank or not built.tokenizer.agrees_with(source.tokenizer()):
        raise SettingsError(f"{model} was not trained with bank.mode=content on {facts}.")

    documents = list(read_texts([text]))
    text_bytes = sum(len(document.encode()) for document in documents)
    tokens = built.tokenizer.encode_documents(documents, text_bytes).astype(np.int32)
    if len(tokens) < built.length:
        raise SettingsError(f"{text} is shorter than one entry; give more text.")
    return time_bank(OwnModel(source, backend).module, built, tokens, entries, rounds, backend)


def bench_kernel(
    *,
    shapes: Sequence[str] = (),
    slots: Sequence[int] = (),
    tokens: Sequence[int] = (),
    data: Path | None = None,
    compiled: bool | None = None,
) -> Result:
    """Time the table's reads and its update beside their baselines. Without sizes, sweep the paper's.

    `compiled` also times the baselines compiled, as is done by default on a GPU.
    """
    if unknown := [name for name in shapes if name not in SHAPES]:
        raise SettingsError(f"The shape {unknown[0]!r} is not one of {', '.join(SHAPES)}.")
    from megatron_mome.device import choose_device
    from mome_launch.bench.kernel import time_kernels
    from mome_launch.bench.text import token_ids

    device = choose_device("auto")
    on_gpu = device.type == "cuda"
    cases = choose_cases(list(shapes), list(slots), list(tokens), on_gpu)
    ids = token_ids(data, max(TRAINING_TOKENS, *(case.tokens for case in cases)))
    return time_kernels(cases, ids, _dataset(data).vocab_size, device, on_gpu if compiled is None else compiled)


def bench_data(
    sources: Sequence[str] = (), *, megabytes: float = 300, workers: int = 2, index_tokens: float = 100e9
) -> Result:
    """Time `prepare` beside tiktoken alone, and the loader on a data set of `index_tokens` tokens."""
    from mome_launch.bench.data import measure

    with tempfile.TemporaryDirectory(prefix="mome-bench-") as scratch:
        return measure(list(sources), int(megabytes * 1e6), workers, int(index_tokens), Path(scratch))


def _settings(recipe: str, overrides: Overrides) -> Settings:
    return load_recipe(recipe, dict(overrides or {}))


def _dataset(data: Path | None) -> "Dataset":
    from mome_launch.bench.text import bench_dataset

    return bench_dataset(data)


def _is_routed(settings: Settings) -> bool:
    return model_config(settings, vocab_size=1, seq_len=1).slots > 0
