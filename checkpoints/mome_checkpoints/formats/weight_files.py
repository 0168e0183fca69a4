"""The files that hold a Hugging Face folder's weights, chosen as transformers chooses them."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensors import SafetensorError, safe_open

from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.formats.conventions import read_json
from mome_data.pretrained import CONFIG

if TYPE_CHECKING:
    from torch import Tensor

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_PICKLED = "pytorch_model.bin"
_PICKLED_INDEX = "pytorch_model.bin.index.json"
# As safetensors and torch name them. Any other type holds quantised weights, which mean nothing without their scales.
_PLAIN_TYPES = ("F64", "F32", "F16", "BF16", "torch.float64", "torch.float32", "torch.float16", "torch.bfloat16")


class StoredTensor(NamedTuple):
    """Says where a tensor is stored, without holding its values."""

    path: Path
    shape: tuple[int, ...]
    key: str
    type_name: str

    @property
    def is_plain_float(self) -> bool:
        return self.type_name in _PLAIN_TYPES

    @property
    def is_bytes(self) -> bool:
        return self.type_name in ("U8", "torch.uint8")

    @property
    def is_pickled(self) -> bool:
        return self.path.suffix != ".safetensors"

    def read(self, rows: slice) -> "Tensor":
        """Return some rows. The file is opened anew each time, so that what was read does not stay in memory."""
        if self.is_pickled:
            return load_pickled(self.path)[self.key][rows]
        with _opened(self.path, "pt") as stored:
            return stored.get_slice(self.key)[rows]

    def mapped(self, scattered: bool = False) -> "Tensor":
        """Return the whole tensor without reading it, even if it is larger than memory."""
        from megatron_mome.model.table_file import map_tensor

        return load_pickled(self.path)[self.key] if self.is_pickled else map_tensor(self.path, self.key, scattered)


def weight_file_names(folder: Path) -> list[str]:
    """Return the files to read. Saving into a folder again can leave others behind, so the order of choice matters."""
    present = (name for name in (WEIGHTS, INDEX, _PICKLED, _PICKLED_INDEX) if (folder / name).is_file())
    stated = read_json(folder / CONFIG).get("transformers_weights")
    chosen = _inside(folder, stated or next(present, _PICKLED))
    if not chosen.endswith(".index.json"):
        return [chosen]
    weight_map = read_json(folder / chosen).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise CheckpointError(f"{folder / chosen} is missing or has no weight_map. Copy or download it again.")
    return sorted({_inside(folder, name) for name in weight_map.values()})


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Return every tensor of the folder by its key. Of two files with one key, the later counts."""
    names = weight_file_names(folder)
    if names == [_PICKLED] and not (folder / _PICKLED).is_file():
        raise CheckpointError(f"{folder} has no {WEIGHTS} or {_PICKLED}. Save the model with save_pretrained.")
    return {tensor.key: tensor for name in names for tensor in _tensors_in(folder / name)}


def load_pickled(path: Path) -> dict[str, "Tensor"]:
    """Map the named tensors that torch.save wrote, and run nothing that the file asks for."""
    import torch

    try:
        stored = torch.load(path, "cpu", weights_only=True, mmap=True)
        return {key: tensor.detach() for key, tensor in stored.items()}
    except (pickle.UnpicklingError, RuntimeError, AttributeError, EOFError, OSError) as error:
        raise CheckpointError(f"{path} is damaged or holds more than named tensors, so it was not loaded.") from error


def _tensors_in(path: Path) -> list[StoredTensor]:
    if path.suffix != ".safetensors":
        return [
            StoredTensor(path=path, key=key, shape=tuple(tensor.shape), type_name=str(tensor.dtype))
            for key, tensor in load_pickled(path).items()
        ]
    with _opened(path, "numpy") as stored:  # For torch, it cannot open a file that is larger than memory.
        slices = {key: stored.get_slice(key) for key in stored.keys()}  # noqa: SIM118
        return [
            StoredTensor(path=path, key=key, shape=tuple(each.get_shape()), type_name=each.get_dtype())
            for key, each in slices.items()
        ]


def _inside(folder: Path, name: object) -> str:
    """Return the name of a weights file, unless it leads out of the folder."""
    if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
        raise CheckpointError(f"{folder} names {name!r} as its weights, which is not a file inside it.")
    return name


@contextmanager
def _opened(path: Path, framework: str) -> Iterator[Any]:
    try:
        with safe_open(path, framework=framework) as stored:
            yield stored
    except (SafetensorError, FileNotFoundError) as error:
        raise CheckpointError(f"{path} is missing or damaged ({error}). Copy or download it again.") from error
