"""Writes a model as a folder that transformers loads by itself."""

import json
from pathlib import Path
from typing import Any

import torch

from megatron_mome.model.config import ModelConfig
from mome_checkpoints.bank_store import export_config
from mome_checkpoints.formats.conventions import BASE_MODEL, BASE_MODEL_KEY
from mome_checkpoints.formats.export_code import ENTRY, write_code
from mome_checkpoints.formats.export_tokenizer import exported_conventions, tokenizer_settings, tokenizer_spec
from mome_checkpoints.formats.export_weights import write_weights
from mome_checkpoints.formats.hub_format import EXPORT_VERSION
from mome_checkpoints.formats.model_card import card_metadata, model_card
from mome_checkpoints.formats.stock import is_stock, to_stock_config
from mome_checkpoints.new_folder import new_folder
from mome_checkpoints.source import ModelSource
from mome_checkpoints.store.manifest import TOKENIZER
from mome_data.pretrained import CONFIG, GENERATION_CONFIG, OWN_MODEL_TYPE, START_KEY, TOKENIZER_CONFIG


def export_model(
    source: ModelSource,
    out: Path,
    dtype: torch.dtype,
    shard_bytes: int,
    with_text: bool = False,
    table_dtype: str | None = None,
    licence: str | None = None,
    base_model: str | None = None,
    transformers_serve: bool = False,
) -> None:
    """Write `source` into the new or empty folder `out`.

    Nothing of the run's settings goes in, so no path or address does. A bank's training text needs `with_text`.
    `licence` and `base_model` are for the model card. `transformers_serve` names a class that this server can find.
    """
    config = source.config
    type_name = str(dtype).removeprefix("torch.")
    metadata = card_metadata(source.conventions, licence, base_model)
    with new_folder(out) as folder:
        tokenizer = source.tokenizer()
        conventions = exported_conventions(source, tokenizer)
        _write_json(folder / TOKENIZER, tokenizer_spec(tokenizer, conventions))
        _write_json(folder / TOKENIZER_CONFIG, tokenizer_settings(conventions))
        types = {"dtype": type_name} | ({"table_dtype": table_dtype} if table_dtype else {})
        # Unlike the card, the config outlasts tuning in transformers.
        origin = {BASE_MODEL_KEY: metadata[BASE_MODEL]} if BASE_MODEL in metadata else {}
        stated = _config_json(source, conventions, tokenizer.bos_id) | types | origin
        if transformers_serve and not is_stock(config):
            # That server looks for the first among transformers' own names. vLLM then needs our plug-in.
            stated["architectures"] = ["AutoModelForCausalLM", *stated["architectures"]]
        _write_json(folder / CONFIG, stated)
        _write_json(folder / GENERATION_CONFIG, conventions["generation"])
        if not is_stock(config):
            write_code(config, folder)
        (folder / "README.md").write_text(model_card(config, conventions, metadata, types), encoding="utf-8")
        write_weights(source, folder, dtype, shard_bytes, with_text, table_dtype)


def _config_json(source: ModelSource, conventions: dict[str, Any], start_id: int) -> dict[str, Any]:
    config = source.config
    content = to_stock_config(config) if is_stock(config) else _own_config(config)
    if config.bank:
        content |= export_config(source)
    # Without the None, transformers would fill in the default id of the config's class.
    return content | {"bos_token_id": None, **conventions["token_ids"], START_KEY: start_id}


def _own_config(config: ModelConfig) -> dict[str, Any]:
    """Return the config.json of a model that needs our own class."""
    classes = {"AutoConfig": "MomeConfig", "AutoModel": "MomeModel", "AutoModelForCausalLM": "MomeForCausalLM"}
    return {
        "model_type": OWN_MODEL_TYPE,
        "format_version": EXPORT_VERSION,
        "architectures": ["MomeForCausalLM"],
        "auto_map": {auto: f"{ENTRY}.{name}" for auto, name in classes.items()},
        "shape": config.to_stored(),
        **config.transformers_fields(),
    }


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False), encoding="utf-8")
