"""Writes a model as a folder that transformers loads by itself."""

import json
import re
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from megatron_mome import model as model_package
from megatron_mome.architecture import describe
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.size import count_parameters
from mome_checkpoints.export_weights import write_weights
from mome_checkpoints.hub_format import CONFIG, EXPORT_VERSION, MODEL_TYPE
from mome_checkpoints.manifest import TOKENIZER
from mome_checkpoints.new_folder import new_folder
from mome_checkpoints.source import ModelSource
from mome_checkpoints.stock import is_stock, to_stock_config
from mome_data.bpe import leading_bos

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


def export_model(source: ModelSource, out: Path, dtype: torch.dtype, shard_bytes: int, with_text: bool = False) -> None:
    """Nothing of the run's settings goes in, so no path or address does. Nor, unless asked, does training text."""
    config, type_name = source.config, str(dtype).removeprefix("torch.")
    with new_folder(out) as folder:
        generation = _write_tokenizer(source, folder)
        token_ids = {key: value for key, value in generation.items() if key.endswith("_id")}
        described = to_stock_config(config) if is_stock(config) else _own_config(config)
        described |= {"facts_fingerprint": source.facts_fingerprint} if config.bank else {}
        _write_json(folder / CONFIG, described | {"bos_token_id": None, **token_ids, "dtype": type_name})
        _write_json(folder / "generation_config.json", generation)
        if not is_stock(config):
            _copy_code(folder)
        card = _CARD.format(
            parameters=count_parameters(config),
            description=describe(config),
            context=config.max_positions or config.context,
            dtype=type_name,
            prompt=" SUBJECT | RELATION =" if config.bank else "The",
            remarks=_ON_THE_BANK if config.bank else "",
            trust="" if is_stock(config) else ", trust_remote_code=True",
        )
        (folder / "README.md").write_text(card, encoding="utf-8")
        write_weights(source, folder, dtype, shard_bytes, with_text)


def _own_config(config: ModelConfig) -> dict[str, Any]:
    return {
        "model_type": MODEL_TYPE,
        "format_version": EXPORT_VERSION,
        "architectures": ["MomeForCausalLM"],
        "auto_map": {"AutoConfig": "hf.MomeConfig", "AutoModelForCausalLM": "hf.MomeForCausalLM"},
        "shape": asdict(config),
        # For tools that look for the usual names.
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "num_hidden_layers": config.layers,
        "max_position_embeddings": config.max_positions or config.context,
        "tie_word_embeddings": False,
    }


def _copy_code(folder: Path) -> None:
    """Our own files, never those that came with the source."""
    package = Path(model_package.__file__).parent
    for name in ["hf", *re.findall(r"^from \.(\w+) import", (package / "hf.py").read_text("utf-8"), re.MULTILINE)]:
        shutil.copyfile(package / f"{name}.py", folder / f"{name}.py")


def _write_tokenizer(source: ModelSource, folder: Path) -> dict[str, Any]:
    """Returns the generation config."""
    tokenizer, conventions = source.tokenizer(), source.conventions
    spec = json.loads(tokenizer.json)
    if conventions:
        spec["normalizer"] = conventions["normalizer"]
    else:
        # Trained here: every document began with BOS, which also ended the one before.
        bos = next(token["content"] for token in spec["added_tokens"] if token["id"] == tokenizer.bos_id)
        spec |= {"post_processor": leading_bos(tokenizer.bos_id, bos), "truncation": None, "padding": None}
        roles = ("bos_token", "eos_token", "pad_token")
        conventions = {
            "tokenizer": dict.fromkeys(roles, bos) | {"split_special_tokens": True},
            "generation": {f"{role}_id": tokenizer.bos_id for role in roles},
        }
    _write_json(folder / TOKENIZER, spec)
    fixed = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    _write_json(folder / "tokenizer_config.json", fixed | conventions["tokenizer"])
    return conventions["generation"]


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False), encoding="utf-8")
