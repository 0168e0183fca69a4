"""How a pretrained model is spoken to, carried from import through training to export.

The conventions are plain data with these keys, of which a checkpoint may hold only some:

- `tokenizer`: the content of `tokenizer_config.json`
- `generation`: the content of `generation_config.json`
- `token_ids`: the special ids of `config.json`
- `base_model`: the name on the Hub of the model that this one is derived from
- each of the `RESTORED_PARTS` of `tokenizer.json`
"""

import re
from pathlib import Path
from typing import Any

from mome_checkpoints.errors import CheckpointError
from mome_data import pretrained
from mome_data.errors import DataError
from mome_data.pretrained import CONFIG, GENERATION_CONFIG, PretrainedTokenizer, listed_ids
from mome_data.tokenizer import without_nfc

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
BASE_MODEL, BASE_MODEL_KEY = "base_model", "base_model_on_hub"  # among the conventions, and in config.json
# These only record who wrote the file or choose how fast to run, and our own class takes no other cache.
_NOT_CARRIED = (
    "transformers_version",
    "cache_implementation",
    "cache_config",
    "compile_config",
    "continuous_batching_config",
)


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty one if there is no such file."""
    try:
        return pretrained.read_json(path)
    except DataError as error:
        raise CheckpointError(str(error)) from error


def is_hub_name(name: object) -> bool:
    """Return whether `name` has the form NAME or OWNER/NAME."""
    return isinstance(name, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII) is not None


def read_conventions(folder: Path, tokenizer: PretrainedTokenizer) -> dict[str, Any]:
    """Return a folder's conventions. Only settings that transformers knows are kept, as others may name code."""
    from transformers import GenerationConfig

    config = read_json(folder / CONFIG)
    # As in transformers, the model's config counts only where there is no generation config at all.
    stated = read_json(folder / GENERATION_CONFIG) if (folder / GENERATION_CONFIG).is_file() else config
    known = [key for key in vars(GenerationConfig()) if not key.startswith("_") and key not in _NOT_CARRIED]
    base_model = tokenizer.hub_name or config.get(BASE_MODEL_KEY)
    return {
        **({BASE_MODEL: base_model} if is_hub_name(base_model) else {}),
        "tokenizer": tokenizer.settings,
        "generation": {key: stated[key] for key in known if stated.get(key) is not None},
        "token_ids": {key: config[key] for key in TOKEN_IDS if key in config},
        **tokenizer.parts,
    }


def with_longer_limits(conventions: dict[str, Any], before: int, now: int) -> dict[str, Any]:
    """Return the conventions of a model whose longest input was `before` tokens, once it is trained for `now`.

    A limit that has stayed at the old length would cut off what the model can now read.
    """
    if now <= before:
        return conventions
    longer = dict(conventions)
    if conventions.get("tokenizer", {}).get("model_max_length", now) < now:
        longer["tokenizer"] = conventions["tokenizer"] | {"model_max_length": now}
    # A lower one is a choice of how much to generate.
    if conventions.get("generation", {}).get("max_length") == before:
        longer["generation"] = conventions["generation"] | {"max_length": now}
    return longer


def stop_ids(conventions: dict[str, Any]) -> list[int]:
    """Return the ids at which the model ends what it generates."""
    return listed_ids(conventions.get("generation", {}).get("eos_token_id"))


def composes_text(conventions: dict[str, Any]) -> bool:
    """Return whether the model's own tokenizer puts text in NFC. Our copy does not, to keep training text as is."""
    normalizer = conventions.get("normalizer")
    return without_nfc(normalizer) != normalizer
