"""Reads a folder in Hugging Face's format: one of our exports, or a stock Llama or Qwen3.

What transformers computes from the folder, we compute, or we refuse with the reason.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_mome.model.config import ModelConfig
from megatron_mome.model.table_options import TableDtype, require_choice
from megatron_mome.settings.stored_config import read_config
from mome_checkpoints.errors import CheckpointError, UnsupportedModelError
from mome_checkpoints.formats.conventions import read_conventions, read_json
from mome_checkpoints.formats.stock import is_stock, read_stock_config, stock_name
from mome_checkpoints.formats.weight_files import WEIGHTS, StoredTensor, stored_tensors, weight_file_names
from mome_checkpoints.source import ConvertedSource
from mome_data.errors import DataError
from mome_data.pretrained import (
    CONFIG,
    HUB_PATTERNS,
    OWN_MODEL_TYPE,
    TOKENIZER_CONFIG,
    PretrainedTokenizer,
    read_pretrained,
)
from mome_data.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_mome.model.quantise import Quantiser
    from megatron_mome.parallel.shard import Shard

EXPORT_VERSION = 3
_ADAPTER_CONFIG = "adapter_config.json"
_AUTHORS_PATTERNS = ("*meta_[0-9]*.json", "*model_[0-9]*.pt", "*tokenizer.pkl")
_HEAD = stock_name("head")
# The weights of our own class whose keys do not follow from their paths.
_OWN_KEYS = {
    "embedding.weight": "model.transformer.embed_tokens.weight",
    "tied_embedding.weight": "model.transformer.embed_tokens.weight",
    "head.weight": _HEAD,
}
_ROWS_COMPARED_AT_ONCE = 4096
_VALUES_DEQUANTISED_AT_ONCE = 2**22


def exported_name(path: str, config: ModelConfig) -> str:
    """Return the key in an export of the tensor at a path within our model."""
    if is_stock(config):
        return stock_name(path.removesuffix(".weight"))
    return _OWN_KEYS.get(path, f"model.transformer.{path}")


def _key_among(tensors: Mapping[str, StoredTensor], name: str, config: ModelConfig) -> str:
    """Return the key of the weight that checkpoints call `name`, which may be a layer or a bare tensor."""
    keys = [
        exported_name(f"{name}.weight", config),
        exported_name(name, config),
        f"model.transformer.{name}.weight",  # the embedding in export 2
        f"model.{name}",  # every weight in export 1
    ]
    return next((key for key in keys if key in tensors), keys[0])


@dataclass
class HubSource(ConvertedSource):
    """A folder in Hugging Face's format, whose weights are read as they are asked for."""

    folder: Path
    tensors: dict[str, StoredTensor]  # by exported name
    _tokenizer: Tokenizer

    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    def key_of(self, name: str) -> str:
        """Return the key under which the folder holds the weight that checkpoints call `name`."""
        return _key_among(self.tensors, name, self.config)

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        tensor = self.tensors.get(self.key_of(name))
        if tensor is None:
            return None
        return self._table_shape(tensor) if name in self.config.table_layers else tensor.shape

    def read(self, name: str, rows: slice) -> "Tensor":
        tensor = self.tensors[self.key_of(name)]
        if name not in self.config.table_layers:
            return tensor.read(rows)
        stored = tensor.mapped()[rows]
        return self._quantiser().dequantise(stored) if self.table_dtype else stored

    def fill(self, shards: Mapping[str, "Shard"]) -> None:
        """Dequantise a block of rows at a time, so that a table is never in memory twice."""
        for name, shard in shards.items():
            is_quantised = self.table_dtype and name in self.config.table_layers
            blocks = _in_blocks(shard) if is_quantised else [shard]
            for block in blocks:
                super().fill({name: block})

    def mapped_table(self, name: str, scattered: bool = False) -> "Tensor":
        self._stored_rows(name, self.config.table_shape)
        return self.tensors[self.key_of(name)].mapped(scattered)

    def _quantiser(self) -> "Quantiser":
        from megatron_mome.model.quantise import Quantiser

        assert self.table_dtype is not None
        return Quantiser.of(self.table_dtype, channels=self.config.table_shape[-1])

    def _table_shape(self, table: StoredTensor) -> tuple[int, ...]:
        """Return the shape of a table's values. Refuse one that is not stored as the config says."""
        if self.table_dtype is None and table.is_plain_float:
            return table.shape
        if self.table_dtype and table.is_bytes and table.shape[-1:] == (self._quantiser().vector_bytes,):
            return *table.shape[:-1], self._quantiser().channels
        raise CheckpointError(
            f"{table.path} holds {table.key} as {table.type_name} {list(table.shape)}, "
            f"which does not fit table_dtype={self.table_dtype} in its {CONFIG}."
        )


def download(name: str) -> Path:
    """Fetch the files of a Hub repository that hold a model, and none of its code."""
    folder = _fetch(name, [*HUB_PATTERNS, *_AUTHORS_PATTERNS, _ADAPTER_CONFIG, WEIGHTS, "*.index.json"])
    if (folder / CONFIG).is_file():
        # Many repositories hold their weights in several formats, and one is enough.
        return _fetch(name, weight_file_names(folder))
    return folder


def open_folder(folder: Path, name: str, hub_name: str | None = None) -> HubSource:
    """Open the model in `folder`, which is the download of `hub_name` if that is given."""
    stated = read_json(folder / CONFIG)
    config, tensors = _read_tensors(_read_shape(stated, folder, name), folder, name)
    pretrained, tokenizer = _read_tokenizer(folder, name, hub_name)
    refuse_larger_tokenizer(tokenizer, config, name)
    return HubSource(
        name=name,
        config=config,
        conventions=read_conventions(folder, pretrained),
        facts_fingerprint=stated.get("facts_fingerprint", ""),
        table_dtype=_read_table_dtype(stated, folder),
        folder=folder,
        tensors=tensors,
        _tokenizer=tokenizer,
    )


def refuse_adapter(folder: Path, name: str) -> None:
    """Refuse a folder with an adapter, which transformers applies or ignores by whether peft is installed."""
    if (folder / _ADAPTER_CONFIG).is_file():
        raise CheckpointError(
            f"{name} holds a PEFT adapter ({_ADAPTER_CONFIG}). "
            "Merge it into its model with merge_and_unload(), and save that in a new folder."
        )


def refuse_larger_tokenizer(tokenizer: Tokenizer, config: ModelConfig, name: str) -> None:
    """Refuse a tokenizer that gives ids for which the model has no row."""
    if tokenizer.vocab_size > config.vocab_size:
        raise CheckpointError(
            f"The tokenizer has {tokenizer.vocab_size:,} tokens, and {name} only {config.vocab_size:,}."
        )


def _fetch(name: str, patterns: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=["onnx/*", "runs/*"]))
    except Exception as error:  # the Hub's errors share no base class across its releases
        raise CheckpointError(
            f"{name} does not exist here, and could not be fetched from the Hugging Face Hub ({error})."
        ) from error


def _read_shape(stated: dict[str, Any], folder: Path, name: str) -> ModelConfig:
    if stated.get("quantization_config"):
        raise UnsupportedModelError(f"{folder / CONFIG} has a quantization_config. Give the unquantised model.")
    try:
        is_ours = stated.get("model_type") == OWN_MODEL_TYPE
        return _own_config(stated, name) if is_ours else read_stock_config(folder / CONFIG)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise CheckpointError(f"{folder / CONFIG} does not describe a whole model ({error!r}).") from error


def _read_table_dtype(stated: dict[str, Any], folder: Path) -> str | None:
    table_dtype = stated.get("table_dtype")
    if table_dtype is not None:
        require_choice(f"table_dtype in {folder / CONFIG}", table_dtype, TableDtype, CheckpointError)
    return table_dtype


def _in_blocks(shard: "Shard") -> Iterator["Shard"]:
    step = max(1, _VALUES_DEQUANTISED_AT_ONCE // shard.tensor.shape[1:].numel())
    for start in range(0, len(shard.tensor), step):
        yield shard._replace(tensor=shard.tensor.detach()[start : start + step], first_row=shard.first_row + start)


def _read_tensors(config: ModelConfig, folder: Path, name: str) -> tuple[ModelConfig, dict[str, StoredTensor]]:
    """Return the folder's tensors by exported name, after the config that they bear out."""
    tensors = stored_tensors(folder)
    if config.bank and any(tensor.is_pickled for tensor in tensors.values()):
        raise CheckpointError(f"{name} has a bank, which is edited in place and so must be saved as safetensors.")
    return _settle_tying(config, _stock_tensors(tensors) if is_stock(config) else tensors)


def _read_tokenizer(folder: Path, name: str, hub_name: str | None) -> tuple[PretrainedTokenizer, Tokenizer]:
    """Return the tokenizer as transformers builds it, and our copy of it."""
    try:
        pretrained = read_pretrained(folder, hub_name)
        tokenizer = Tokenizer(pretrained.text, f"in {name}", pretrained.start_id)
    except DataError as error:
        raise UnsupportedModelError(str(error)) from error
    if tokenizer.lacked_bos:
        raise CheckpointError(
            f"{name} declares no start or end token to begin a document with. Set bos_token in its {TOKENIZER_CONFIG}."
        )
    return pretrained, tokenizer


def _own_config(stated: dict[str, Any], name: str) -> ModelConfig:
    if stated["format_version"] > EXPORT_VERSION:
        raise CheckpointError(f"{name} has export version {stated['format_version']}, past this release; upgrade.")
    return read_config(stated["shape"])


def _stock_tensors(stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Return the tensors under the causal model's keys. As in transformers, a key may lack `model.` or repeat it."""
    tensors = {}
    for key, tensor in stored.items():
        if key.endswith(".weight") and not tensor.is_plain_float:
            raise UnsupportedModelError(f"{tensor.path} holds {key} as {tensor.type_name}. Give the unquantised model.")
        bare = key.removeprefix("model.").removeprefix("model.")
        tensors[bare if bare == _HEAD else f"model.{bare}"] = tensor
    return tensors | stored


def _settle_tying(config: ModelConfig, tensors: dict[str, StoredTensor]) -> tuple[ModelConfig, dict[str, StoredTensor]]:
    """Return the config and tensors as transformers ties them.

    A tied pair may be stored under either key. If both are stored and differ, the model is not tied after all.
    """
    if not config.tied or _HEAD not in tensors:
        return config, tensors
    head = tensors[_HEAD]
    embedding = tensors.get(_key_among(tensors, "tied_embedding", config), head)
    is_tied = embedding is head or _are_equal(embedding, head)
    return replace(config, tied=is_tied), tensors | {exported_name("embedding.weight", config): embedding}


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    """Compare two stored matrices without holding either whole."""
    if first.shape != second.shape:
        return False
    rows = first.shape[0]
    blocks = (slice(at, min(at + _ROWS_COMPARED_AT_ONCE, rows)) for at in range(0, rows, _ROWS_COMPARED_AT_ONCE))
    return all(first.read(block).float().equal(second.read(block).float()) for block in blocks)
