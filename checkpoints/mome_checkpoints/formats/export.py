"""Writes a model as a folder that transformers loads by itself."""

import json
from pathlib import Path
from typing import Any

import torch

from megatron_mome.model.config import ModelConfig
from megatron_mome.model.size import count_parameters
from megatron_mome.settings.architecture import describe
from mome_checkpoints.formats.export_code import ENTRY, write_code
from mome_checkpoints.formats.export_tokenizer import exported_conventions, tokenizer_settings, tokenizer_spec
from mome_checkpoints.formats.export_weights import write_weights
from mome_checkpoints.formats.hub_format import EXPORT_VERSION
from mome_checkpoints.formats.stock import is_stock, to_stock_config
from mome_checkpoints.new_folder import new_folder
from mome_checkpoints.source import ModelSource
from mome_checkpoints.store.manifest import TOKENIZER
from mome_data.pretrained import CONFIG, GENERATION_CONFIG, OWN_MODEL_TYPE, START_KEY, TOKENIZER_CONFIG

_CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags: [megatron-mome]
---

# Language model with {parameters:,} parameters

{description}. Its context is {context:,} tokens, and its weights are {dtype}. It was exported by megatron-mome.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

name = "."  # this folder, or its name on the Hub
tokenizer = AutoTokenizer.from_pretrained(name{trust})
model = AutoModelForCausalLM.from_pretrained(name, dtype="auto"{trust})
tokens = model.generate(**tokenizer("{prompt}", return_tensors="pt"), max_new_tokens=20)
print(tokenizer.decode(tokens[0], skip_special_tokens=True))
```

It needs torch 2.11 and transformers 4.57, or later.
{remarks}"""
_ON_THE_BANK = """
It reads a bank of facts, which knows a name by the tokens that it has after a space. So begin a prompt with a space.
"""


def export_model(
    source: ModelSource,
    out: Path,
    dtype: torch.dtype,
    shard_bytes: int,
    with_text: bool = False,
    table_dtype: str | None = None,
) -> None:
    """Write `source` into the new or empty folder `out`.

    Nothing of the run's settings goes in, so no path or address does. A bank's training text needs `with_text`.
    """
    config = source.config
    type_name = str(dtype).removeprefix("torch.")
    with new_folder(out) as folder:
        tokenizer = source.tokenizer()
        conventions = exported_conventions(source, tokenizer)
        _write_json(folder / TOKENIZER, tokenizer_spec(tokenizer, conventions))
        _write_json(folder / TOKENIZER_CONFIG, tokenizer_settings(conventions))
        types = {"dtype": type_name} | ({"table_dtype": table_dtype} if table_dtype else {})
        _write_json(folder / CONFIG, _config_json(source, conventions, tokenizer.bos_id) | types)
        _write_json(folder / GENERATION_CONFIG, conventions["generation"])
        if not is_stock(config):
            write_code(config, folder)
        (folder / "README.md").write_text(_model_card(config, type_name), encoding="utf-8")
        write_weights(source, folder, dtype, shard_bytes, with_text, table_dtype)


def _config_json(source: ModelSource, conventions: dict[str, Any], start_id: int) -> dict[str, Any]:
    config = source.config
    content = to_stock_config(config) if is_stock(config) else _own_config(config)
    if config.bank:
        content["facts_fingerprint"] = source.facts_fingerprint
    # Without the None, transformers would fill in the default id of the config's class.
    return content | {"bos_token_id": None, **conventions["token_ids"], START_KEY: start_id}


def _model_card(config: ModelConfig, type_name: str) -> str:
    return _CARD.format(
        parameters=count_parameters(config),
        description=describe(config),
        context=config.longest_input,
        dtype=type_name,
        prompt=" SUBJECT | RELATION =" if config.bank else "The",
        remarks=_ON_THE_BANK if config.bank else "",
        trust="" if is_stock(config) else ", trust_remote_code=True",
    )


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
