"""The tokenizer of an export, in which special tokens behave as they do in any tokenizer of transformers."""

import json
import re
from typing import Any

from mome_checkpoints.formats.conventions import TOKEN_IDS, stop_ids
from mome_checkpoints.source import ModelSource
from mome_data.bpe import leading_bos
from mome_data.pretrained import RESTORED_PARTS
from mome_data.tokenizer import Tokenizer

# Names of special tokens that no tuning teaches a model to write, best first. The last ends what a tool printed.
_SPARE_NAMES = (r"(?<![a-z])pad", r"reserved|unused|place.?holder", r"<unk>", r"empty_output|output_end")


def exported_conventions(source: ModelSource, tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the source's conventions as an export states them. See `conventions.py` for the keys."""
    conventions = source.conventions or _own_conventions(tokenizer)
    generation = conventions["generation"]
    token_ids = conventions.get("token_ids") or {key: generation[key] for key in TOKEN_IDS if key in generation}
    # Tools append the end token and chat markers as text, which this setting would spell out.
    settings = {key: value for key, value in conventions["tokenizer"].items() if key != "split_special_tokens"}

    # Collators take the padding token out of the loss, so a model that pads with its end token never learns to stop.
    if settings.get("pad_token") in (None, settings.get("eos_token")):
        settings.pop("pad_token", None)
        if spare := _spare_token(conventions, tokenizer, source.config.vocab_size):
            settings["pad_token"] = spare["content"]
            generation = generation | {"pad_token_id": spare["id"]}
            token_ids = token_ids | {"pad_token_id": spare["id"]}
    # Without a pad_token among the settings, transformers takes the one that tokenizer.json last padded with.
    if (padding := conventions.get("padding")) and padding["pad_token"] == settings.get("eos_token"):
        conventions = conventions | {"padding": None}
    return conventions | {"tokenizer": settings, "generation": generation, "token_ids": token_ids}


def tokenizer_spec(tokenizer: Tokenizer, conventions: dict[str, Any]) -> dict[str, Any]:
    """Return the content of tokenizer.json, with the parts put back that our copy of it had changed."""
    spec = json.loads(tokenizer.json) | {part: conventions[part] for part in RESTORED_PARTS if part in conventions}
    # The data's tokenizer may call a special token by another name than the model's, which would move it to a new id.
    names = {token["id"]: token["content"] for token in conventions.get("added_tokens", []) if token["special"]}
    spec["model"]["vocab"] = {names.get(index, token): index for token, index in spec["model"]["vocab"].items()}
    return spec


def tokenizer_settings(conventions: dict[str, Any]) -> dict[str, Any]:
    """Return the content of tokenizer_config.json."""
    fixed = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # It takes tokenizer.json as it is, in every release.
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    return fixed | conventions["tokenizer"]


def _own_conventions(tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the conventions of a model trained here: BOS began every document, and so ended the one before."""
    added = json.loads(tokenizer.json)["added_tokens"]
    bos = next(token["content"] for token in added if token["id"] == tokenizer.bos_id)
    return {
        "tokenizer": {"bos_token": bos, "eos_token": bos},
        "generation": {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.bos_id},
        "post_processor": leading_bos(tokenizer.bos_id, bos),
        "truncation": None,
        "padding": None,
    }


def _spare_token(conventions: dict[str, Any], tokenizer: Tokenizer, rows: int) -> dict[str, Any] | None:
    """Return a special token to pad with: one that has a row, and neither begins, ends nor marks up a text."""
    settings = conventions["tokenizer"]
    ids_in_use = {tokenizer.bos_id, *stop_ids(conventions)}
    names_in_use = " ".join(str(settings.get(key)) for key in ("bos_token", "eos_token", "chat_template"))
    added = conventions.get("added_tokens") or json.loads(tokenizer.json)["added_tokens"]
    unused = [
        token
        for token in reversed(added)  # Reserved tokens are taken into use from the first on.
        if token["special"] and token["id"] < rows
        if token["id"] not in ids_in_use and token["content"] not in names_in_use
    ]
    matches = (token for name in _SPARE_NAMES for token in unused if re.search(name, token["content"].lower()))
    return next(matches, None)
