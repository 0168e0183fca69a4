"""Opens the data that a run's settings name. It needs no torch."""

from functools import partial
from pathlib import Path

from megatron_mome.settings.data import PYTHON_TEXT
from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.schema import Settings
from mome_checkpoints.store.manifest import MANIFEST, SETTINGS, TOKENIZER
from mome_checkpoints.store.run_folder import RunFolder, find_checkpoint
from mome_data.cache import ShardCache
from mome_data.dataset import Dataset, cached_tokenizer
from mome_data.errors import DataError
from mome_data.manifest import TOKENIZER_NAME
from mome_data.mixture import Corpus, Mixture
from mome_data.named_corpora import differences_from_paper

_PYTHON_TEXT_SIZE = {"vocab_size": 2048, "seq_len": 128, "max_bytes": 5_000_000}


def open_data(settings: Settings, run: RunFolder) -> Corpus:
    """Open data.path or data.mix."""
    data = settings.data
    if not data.paths:
        raise SettingsError(
            f"data.path is not set. Add --data.path with a folder from `mome prepare`, or with {PYTHON_TEXT}."
        )
    # Half of run.timeout, so that an outage is named before other ranks report this one as stalled.
    cache = ShardCache(Path(data.cache) if data.cache else None, int(data.cache_gb * 1e9), settings.run.timeout / 2)
    open_set = partial(_open_set, run=run, cache=cache, tokenizer=data.tokenizer and _tokenizer_of(run, data.tokenizer))
    if data.mix:
        try:
            return Mixture({path: (open_set(path), weight) for path, weight in data.mix.items()})
        except DataError as error:
            raise DataError(f"data.mix: {error}") from error
    dataset = open_set(data.path)
    if data.corpus != "any" and not run.steps():
        _require_paper_data(settings, dataset)
    return dataset


def _open_set(path: str, run: RunFolder, cache: ShardCache, tokenizer: str | Path) -> Dataset:
    """Open one data set. The built-in text is first prepared in the run's folder."""
    if path != PYTHON_TEXT:
        return Dataset(path, cache, tokenizer)
    from mome_data.python_text import prepare_python_text

    prepare_python_text(run.path / "data", **_PYTHON_TEXT_SIZE)
    return Dataset(run.path / "data")


def locate_tokenizer(name_or_path: str) -> str | Path:
    """Return what to give `Tokenizer.find`. For a run or a checkpoint it is a checked copy, which outlasts pruning."""
    path = Path(name_or_path).expanduser()
    is_run = RunFolder(path).checkpoints.is_dir() and not (path / TOKENIZER_NAME).exists()
    is_checkpoint = (path / MANIFEST).is_file() and (path / SETTINGS).is_file()
    if not (is_run or is_checkpoint):
        return name_or_path
    checkpoint = find_checkpoint(path)
    return cached_tokenizer(checkpoint.verified(TOKENIZER).read_bytes(), ShardCache())


def _tokenizer_of(run: RunFolder, given: str) -> str | Path:
    """Locate data.tokenizer. A resumed run keeps its own copy, since what a name gives depends on transformers."""
    checkpoint = run.latest()
    if checkpoint and checkpoint.settings().get("data.tokenizer") == given:
        return locate_tokenizer(str(run.path))
    return locate_tokenizer(given)


def _require_paper_data(settings: Settings, dataset: Dataset) -> None:
    """Refuse data that is not the corpus, or the share of it, that a recipe of the paper asks for."""
    data, train, inputs = settings.data, settings.train, dataset.manifest.inputs
    differences = differences_from_paper(inputs, dataset.vocab_size, data.corpus, data.shards)
    # A budget of FLOPs cannot be counted without torch, and a budget of tokens is rounded to steps.
    step_tokens = train.batch_rows * dataset.seq_len
    needed = (train.steps or round(train.tokens / step_tokens)) * step_tokens
    token_limit = inputs.get("max_tokens")
    was_cut_short = token_limit < needed if token_limit else bool(inputs.get("shards"))
    if not data.shards and dataset.train.tokens < needed and was_cut_short:
        differences.append(f"it was cut at {dataset.train.tokens:,} tokens, and this run takes {needed:,}")
    if differences:
        raise SettingsError(
            f"data.path={data.path} is not the data of this recipe (data.corpus={data.corpus}): "
            f"{'; '.join(differences)}. Build that with `mome prepare --for RECIPE --out DIR`, "
            "or add --data.corpus any to train on this."
        )
