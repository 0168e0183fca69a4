"""How a pretrained model is spoken to, carried from import through training to export.

Only listed keys are kept: the files that they come from may also name code to run, and paths.
"""

import json
from pathlib import Path
from typing import Any

from mome_checkpoints.errors import CheckpointError

_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}. Copy or download it again.") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object. Copy or download it again.")
    return content


def read_conventions(folder: Path) -> dict[str, Any]:
    stated = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    tokenizer = {
        key: token["content"] if isinstance(token, dict) else token
        for key in (*_SPECIAL_TOKENS, "chat_template", "split_special_tokens")
        if (token := stated.get(key))
    }
    if (folder / "chat_template.jinja").is_file():
        tokenizer["chat_template"] = (folder / "chat_template.jinja").read_text("utf-8")
    stated = read_json(folder / "config.json") | read_json(folder / "generation_config.json")
    return {
        "tokenizer": tokenizer,
        "generation": {key: stated[key] for key in (*_TOKEN_IDS, *_SAMPLING) if stated.get(key) is not None},
        # Our tokenizer drops NFC, so that it changes no text.
        "normalizer": read_json(folder / "tokenizer.json").get("normalizer"),
    }


def stop_ids(conventions: dict[str, Any]) -> list[int]:
    ids = conventions.get("generation", {}).get("eos_token_id", [])
    return ids if isinstance(ids, list) else [ids]
