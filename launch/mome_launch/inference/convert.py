"""What `mome export` and `mome import` do. A model that cannot be opened is refused before torch is imported."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from megatron_mome.model.table_options import TableDtype, require_choice
from megatron_mome.settings.architecture import describe
from megatron_mome.settings.fields import SettingsError

if TYPE_CHECKING:
    from mome_checkpoints.source import ModelSource

StoredType = Literal["fp32", "bf16", "fp16"]
DEFAULT_SHARD_MB = 5000

_TORCH_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def export_folder(
    model: str | Path,
    out: str | Path,
    *,
    dtype: StoredType = "fp32",
    table_dtype: TableDtype | None = None,
    shard_mb: int = DEFAULT_SHARD_MB,
    with_text: bool = False,
    license: str | None = None,
    base_model: str | None = None,
    transformers_serve: bool = False,
) -> dict[str, Any]:
    """Write a model as a folder that transformers loads by itself.

    `table_dtype` quantises the memory's tables, and `with_text` keeps a bank's spans of text. The model card states
    `license` and `base_model`, by their names on the Hub. `transformers_serve` is for that server.
    """
    if dtype not in _TORCH_NAMES:
        raise SettingsError(f"An export cannot be stored as {dtype}; use one of {', '.join(_TORCH_NAMES)}.")
    if table_dtype is not None:
        require_choice("table_dtype", table_dtype, TableDtype, SettingsError)
    from mome_checkpoints.open_model import open_model

    source = open_model(str(model))
    if table_dtype and source.config.memory is None:
        raise SettingsError(f"{model} has no memory, and so no table to quantise; leave out --table-dtype.")
    import torch

    from mome_checkpoints.formats.export import export_model

    export_model(
        source,
        Path(out),
        getattr(torch, _TORCH_NAMES[dtype]),
        shard_mb * 10**6,
        with_text,
        table_dtype=table_dtype,
        licence=license,
        base_model=base_model,
        transformers_serve=transformers_serve,
    )
    return _summary(source, Path(out))


def import_run(
    source: str | Path, out: str | Path, *, tokenizer: str | None = None, groups: Path | None = None
) -> dict[str, Any]:
    """Turn a model from elsewhere into a run. Only the authors' checkpoints take a `tokenizer` and `groups`."""
    from mome_checkpoints.formats.authors import AuthorsSource
    from mome_checkpoints.open_model import open_model

    opened = open_model(str(source), tokenizer, groups)
    if (tokenizer or groups) and not isinstance(opened, AuthorsSource):
        raise SettingsError(f"{source} brings its own tokenizer and groups; leave out --tokenizer and --groups.")
    from mome_checkpoints.formats.importing import import_model

    import_model(opened, Path(out))
    return _summary(opened, Path(out))


def _summary(source: "ModelSource", out: Path) -> dict[str, Any]:
    from megatron_mome.model.size import count_parameters

    files = [path for path in out.expanduser().rglob("*") if path.is_file()]
    return {
        "source": source.name,
        "out": str(out),
        "model": describe(source.config),
        "parameters": count_parameters(source.config),
        "bytes": sum(file.stat().st_size for file in files),
    }
