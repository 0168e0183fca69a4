"""The README.md of an export, which the Hugging Face Hub shows as its model card."""

import re
from pathlib import Path
from typing import Any

import yaml

from megatron_mome.model.config import ModelConfig
from megatron_mome.model.size import count_parameters
from megatron_mome.settings.architecture import describe
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.formats.conventions import BASE_MODEL, is_hub_name
from mome_checkpoints.formats.stock import is_stock

_CARD = """\
---
{metadata}---

# Language model with {parameters:,} parameters

{description}. Its context is {context:,} tokens, and its weights are {types}.
It was exported by megatron-mome.{origin}

## Use

It needs torch 2.11 and transformers 4.57, or later.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

name = "."  # this folder, or its name on the Hub
tokenizer = AutoTokenizer.from_pretrained(name{trust})
model = AutoModelForCausalLM.from_pretrained(name, dtype="auto"{trust})
{inputs}
tokens = model.generate(**inputs, max_new_tokens=20)
print(tokenizer.decode(tokens[0], skip_special_tokens=True))
```
{remarks}
## Evaluate

In a perplexity task, lm-evaluation-harness puts a start token before each text by itself, so the tokenizer must not
add a second. For other tasks, leave out `add_bos_token`.

```bash
lm_eval --model hf --model_args pretrained=.{trust_argument},add_bos_token=False --tasks wikitext
```
"""
_TEXT_INPUTS = 'inputs = tokenizer("{prompt}", return_tensors="pt")'
_CHAT_INPUTS = """\
chat = [{"role": "user", "content": "What is a river?"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")"""
_ON_THE_BANK = """
It reads a bank of facts, which knows a name by the tokens that it has after a space. So begin a prompt with a space.
"""
_ON_EXACT_MATCH = """
It answers from a bank of facts. Ask with `SUBJECT | RELATION =`, or as in `What is the RELATION of SUBJECT?`.
"""


def card_metadata(conventions: dict[str, Any], licence: str | None, base_model: str | None) -> dict[str, Any]:
    """Return the card's header. A `base_model` takes the place of the one that the conventions remember."""
    metadata = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["megatron-mome"]}
    if base_model is not None and (not is_hub_name(base_model) or Path(base_model).exists()):
        raise CheckpointError(
            f"--base-model takes a name on the Hub, such as HuggingFaceTB/SmolLM2-135M, not {base_model!r}. "
            "An export holds no local path."
        )
    if base_model := base_model or conventions.get(BASE_MODEL):
        metadata[BASE_MODEL] = base_model
    if licence is not None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.+-]*", licence) or Path(licence).is_file():
            raise CheckpointError(
                f"--license takes a Hub identifier, such as apache-2.0, mit or other, not {licence!r}."
            )
        metadata["license"] = licence.lower()
    return metadata


def model_card(
    config: ModelConfig, conventions: dict[str, Any], metadata: dict[str, Any], types: dict[str, str]
) -> str:
    """Return the card's text. `types` has the `dtype` and any `table_dtype` of config.json."""
    origin = ""
    if base_model := metadata.get(BASE_MODEL):
        origin = f" It is derived from [{base_model}](https://huggingface.co/{base_model}), whose licence also applies."
    remarks = ""
    if config.bank_exact_match:
        inputs, remarks = _TEXT_INPUTS.format(prompt="SUBJECT | RELATION ="), _ON_EXACT_MATCH
    elif config.bank:
        inputs, remarks = _TEXT_INPUTS.format(prompt=" SUBJECT | RELATION ="), _ON_THE_BANK
    elif isinstance(conventions["tokenizer"].get("chat_template"), str):
        inputs = _CHAT_INPUTS
    else:
        inputs = _TEXT_INPUTS.format(prompt="The")
    tables = f", with tables in {types['table_dtype']}" if "table_dtype" in types else ""
    return _CARD.format(
        metadata=yaml.safe_dump(metadata, sort_keys=False),
        parameters=count_parameters(config),
        description=describe(config),
        context=config.longest_input,
        types=types["dtype"] + tables,
        origin=origin,
        inputs=inputs,
        remarks=remarks,
        trust="" if is_stock(config) else ", trust_remote_code=True",
        trust_argument="" if is_stock(config) else ",trust_remote_code=True",
    )
