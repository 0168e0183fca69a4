"""Reads a folder in Hugging Face's format: one of our exports, or a stock Llama or Qwen3."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from megatron_mome.model.config import ModelConfig
from mome_checkpoints.conventions import read_conventions, read_json
from mome_checkpoints.errors import CheckpointError, UnsupportedModelError
from mome_checkpoints.manifest import TOKENIZER
from mome_checkpoints.source import ConvertedSource
from mome_checkpoints.stock import from_stock_config, is_stock, stock_name
from mome_data.errors import DataError
from mome_data.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torch import Tensor

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
MODEL_TYPE, EXPORT_VERSION = "mome", 1


def exported_name(name: str, config: ModelConfig) -> str:
    return stock_name(name) if is_stock(config) else f"model.{name}"


@dataclass
class HubSource(ConvertedSource):
    folder: Path
    tensors: dict[str, tuple[Path, tuple[int, ...]]]  # each one's file and shape

    def tokenizer(self) -> Tokenizer:
        try:
            return Tokenizer.load(self.folder / TOKENIZER)
        except DataError as error:
            raise UnsupportedModelError(str(error)) from error

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        return self.tensors.get(exported_name(name, self.config), (None, None))[1]

    def read(self, name: str, rows: slice) -> "Tensor":
        key = exported_name(name, self.config)
        with _opened(self.tensors[key][0], "pt") as stored:
            return stored.get_slice(key)[rows]


def download(name: str) -> Path:
    """The files of a Hub repository that hold a model, and none of its code."""
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.jinja", "model*.safetensors", "*model_[0-9]*.pt", "*tokenizer.pkl"]
    try:
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["onnx/*", "runs/*"]))
    except Exception as error:  # the Hub's errors share no base class across its releases
        raise CheckpointError(
            f"{name} does not exist here, and could not be fetched from the Hugging Face Hub ({error})."
        ) from error


def open_folder(folder: Path, name: str) -> HubSource:
    stated = read_json(folder / CONFIG)
    try:
        if stated.get("model_type") != MODEL_TYPE:
            config = from_stock_config(stated, folder / CONFIG)
        elif stated["format_version"] > EXPORT_VERSION:
            raise CheckpointError(f"{name} has export version {stated['format_version']}, past this release; upgrade.")
        else:
            config = ModelConfig(**stated["shape"])
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise CheckpointError(f"{folder / CONFIG} does not describe a whole model ({error!r}).") from error
    files = {Path(file).name for file in read_json(folder / INDEX).get("weight_map", {}).values()} or {WEIGHTS}
    if files == {WEIGHTS} and not (folder / WEIGHTS).is_file():
        raise UnsupportedModelError(f"{name} has no {WEIGHTS}. Save the model with transformers' save_pretrained.")
    tensors: dict[str, tuple[Path, tuple[int, ...]]] = {}
    for file in files:
        with _opened(folder / file, "numpy") as stored:
            tensors |= {key: (folder / file, tuple(stored.get_slice(key).get_shape())) for key in stored.keys()}  # noqa: SIM118
    return HubSource(
        name, config, read_conventions(folder), folder, tensors, facts_fingerprint=stated.get("facts_fingerprint", "")
    )


@contextmanager
def _opened(path: Path, framework: str) -> Iterator[Any]:
    try:
        with safe_open(path, framework=framework) as stored:
            yield stored
    except (SafetensorError, FileNotFoundError) as error:
        raise CheckpointError(f"{path} is missing or damaged ({error}). Copy or download it again.") from error
