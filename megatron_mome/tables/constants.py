"""Makes the constants of a new model's indexer, which need the tokenizer and libraries that the model cannot import."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tokenizers
import torch
from tokenizers import normalizers
from torch import Tensor

from megatron_mome.model.config import ModelConfig
from megatron_mome.model.indexer import IndexerInputs
from megatron_mome.model.rows import empty_constants
from megatron_mome.settings.fields import SettingsError
from mome_data.tokenizer import Tokenizer

_BROKEN_CHARACTER = "\ufffd"


def new_constants(
    config: ModelConfig, tokenizer: Tokenizer, given_groups: Callable[[], np.ndarray]
) -> dict[str, Tensor]:
    """Return the constants for a memory that starts anew. `given_groups` reads the map in memory.groups."""
    return _make(config, _Inputs(config, tokenizer, given_groups))


def stand_in_constants(config: ModelConfig) -> dict[str, Tensor]:
    """Return constants for a plan or a benchmark that has no tokenizer. With them a step reads the most rows."""
    return _make(config.as_indexed, _StandInInputs(config.as_indexed))


def canonical_ids(tokenizer: Tokenizer) -> list[int]:
    """Return DeepSeek's id for each token. Those that differ only in case, accents or white space share one."""
    library = tokenizers.Tokenizer.from_str(tokenizer.json)
    fold = normalizers.Sequence(
        [
            normalizers.NFKC(),
            normalizers.NFD(),
            normalizers.StripAccents(),
            normalizers.Lowercase(),
            normalizers.Replace(tokenizers.Regex(r"[ \t\r\n]+"), " "),
        ]
    )
    strip = normalizers.Strip()

    def key_of(token: int) -> str:
        text = library.decode([token], skip_special_tokens=False)
        if _BROKEN_CHARACTER in text:  # a part of a character, which only its spelling tells from other parts
            return str(library.id_to_token(token))
        folded = fold.normalize_str(text)
        return folded if folded == " " else strip.normalize_str(folded) or text

    id_of_key: dict[str, int] = {}
    return [id_of_key.setdefault(key_of(token), len(id_of_key)) for token in range(tokenizer.vocab_size)]


@dataclass(frozen=True)
class _StandInInputs:
    config: ModelConfig

    @property
    def start_id(self) -> int:
        return 0

    def given_groups(self) -> list[int]:
        # Frequent tokens have low ids, and get different groups.
        groups = math.ceil(self.config.vocab_size / self.config.group_size)
        return [token % groups for token in range(self.config.vocab_size)]

    def canonical_ids(self) -> list[int]:
        return list(range(self.config.vocab_size))

    def draw(self, seed: int, bound: int, count: int) -> list[int]:
        return np.random.default_rng(seed).integers(0, bound, count, dtype=np.int64).tolist()


@dataclass(frozen=True)
class _Inputs(_StandInInputs):
    tokenizer: Tokenizer
    read_groups: Callable[[], np.ndarray]

    @property
    def start_id(self) -> int:
        return self.tokenizer.bos_id

    def given_groups(self) -> list[int]:
        return self.read_groups().tolist()

    def canonical_ids(self) -> list[int]:
        ids = canonical_ids(self.tokenizer)
        # A model may have more tokens than its tokenizer. No text holds those.
        return ids + [ids[self.start_id]] * (self.config.vocab_size - len(ids))


def _make(config: ModelConfig, inputs: IndexerInputs) -> dict[str, Tensor]:
    constants = empty_constants(config, "cpu")
    made = {name: torch.tensor(values) for name, values in config.indexer.make_constants(config, inputs).items()}
    if _shapes(made) != _shapes(constants):
        raise SettingsError(
            f"memory.rows={config.indexer.name} made the constants {_shapes(made)}, "
            f"but its `constant_shapes` declares {_shapes(constants)}. Make the two agree."
        )
    return {name: tensor.copy_(made[name]) for name, tensor in constants.items()}


def _shapes(tensors: dict[str, Tensor]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in tensors.items()}
