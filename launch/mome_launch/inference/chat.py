"""Puts a user's message in a model's chat template, as transformers does."""

import json
from collections.abc import Iterator
from typing import Any

import tokenizers
from jinja2 import TemplateError

from megatron_mome.generation.sampling import Sampling
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.formats.export_tokenizer import exported_conventions, tokenizer_settings, tokenizer_spec
from mome_launch.inference.models import AnyModel, TransformersModel
from mome_launch.run.continuation import continue_ids


def answer(model: AnyModel, message: str, sampling: Sampling) -> Iterator[str]:
    """Return the model's answer as a piece of text for each new token. The template decides on a start token."""
    tokenizer = _transformers_tokenizer(model)
    if not tokenizer.chat_template:
        raise CheckpointError("This model has no chat template. Leave out --chat, or tune it with one.")
    try:
        chat = [{"role": "user", "content": message}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    except (TemplateError, ValueError) as error:
        raise CheckpointError(f"The model's chat template cannot be applied to one message: {error}") from error
    # A tuning tool may have given the tokenizer another end token than the generation config has.
    end_ids = set() if tokenizer.eos_token_id is None else {tokenizer.eos_token_id}
    return continue_ids(model, ids, sampling, model.stop_ids | end_ids)


def _transformers_tokenizer(model: AnyModel) -> Any:
    """Return the tokenizer that an export of the model would have."""
    if isinstance(model, TransformersModel):
        return model.codec.tokenizer
    from transformers import PreTrainedTokenizerFast

    conventions = exported_conventions(model.source, model.codec)
    backend = tokenizers.Tokenizer.from_str(json.dumps(tokenizer_spec(model.codec, conventions)))
    return PreTrainedTokenizerFast(tokenizer_object=backend, **tokenizer_settings(conventions))
