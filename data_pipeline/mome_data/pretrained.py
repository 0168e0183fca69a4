"""The tokenizer of a Hugging Face folder, as transformers builds it.

`tokenizer.json` is only part of it. Up to five other files add tokens, say what they are for, and name a class that may
replace whole steps. So transformers reads them, and we keep what it made of them.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import tokenizers

from mome_data.errors import DataError
from mome_data.manifest import TOKENIZER_NAME

CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG = "config.json", "generation_config.json", "tokenizer_config.json"
DESCRIBING_FILES = (CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")
# The files of a Hub repository that a tokenizer is built from. None of them is code.
HUB_PATTERNS = (*DESCRIBING_FILES, "config.*.json", "tokenizer*.json", "vocab.json", "merges.txt", "*.jinja")
# In the config.json of our exports: the model_type of our own class, and the id that documents began with in training.
OWN_MODEL_TYPE, START_KEY = "mome", "document_start_id"

# The parts of a tokenizer.json that our copy may change or ignore, and that an export puts back.
RESTORED_PARTS = ("added_tokens", "normalizer", "post_processor", "decoder", "truncation", "padding")
# Only listed settings are kept, since tokenizer_config.json may also name code to run, and paths.
_SETTINGS = (
    "model_max_length",
    "padding_side",
    "truncation_side",
    "clean_up_tokenization_spaces",
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
    "response_template",
    "chat_control_tokens",
    "sanitize_control_tokens",
)
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


@dataclass(frozen=True)
class PretrainedTokenizer:
    text: str  # a tokenizer.json that gives transformers' ids by itself
    start_id: int | None  # None leaves the choice to the tokenizer.json
    parts: dict[str, Any]  # the RESTORED_PARTS
    settings: dict[str, Any]  # a tokenizer_config.json that transformers 4.57 and 5 read alike
    hub_name: str | None  # of the model, if it was fetched from the Hub


def read_pretrained(folder: Path, hub_name: str | None = None) -> PretrainedTokenizer:
    """Read the tokenizer in `folder`, which is the download of `hub_name` if that is given."""
    loaded = load_auto_tokenizer(folder, hub_name)
    if not hasattr(loaded, "backend_tokenizer"):
        raise DataError(f"{folder} has a {type(loaded).__name__}, which cannot be written as a {TOKENIZER_NAME}.")
    built = json.loads(loaded.backend_tokenizer.to_str())
    usable = _without_spare_specials(built, read_json(folder / CONFIG).get("vocab_size"))
    return PretrainedTokenizer(
        # A file that needs no change is kept to the byte, and so keeps its fingerprint.
        text=_equivalent_text(folder / TOKENIZER_NAME, usable) or json.dumps(usable, ensure_ascii=False),
        start_id=declared_start(loaded, folder),
        parts={part: built[part] for part in RESTORED_PARTS},
        settings=_settings(loaded),
        hub_name=hub_name,
    )


def load_auto_tokenizer(folder: Path, hub_name: str | None = None) -> Any:
    """Return transformers' tokenizer for a folder, and run none of the folder's code.

    transformers corrects a few repositories by their name, so a download is loaded by that.
    """
    import transformers  # It loads torch, which nothing else in this package needs.

    for file in DESCRIBING_FILES:
        # transformers calls whichever of its classes is named here, and some of them offer to run the folder's code.
        class_name = read_json(folder / file).get("tokenizer_class")
        if not _is_tokenizer_or_unknown(getattr(transformers, str(class_name), None)):
            raise DataError(f"{folder / file} has the tokenizer_class {class_name}, which is not a tokenizer.")
    try:
        with quiet_transformers():
            loaded = transformers.AutoTokenizer.from_pretrained(hub_name or folder, trust_remote_code=False)
    except Exception as error:  # A malformed file may raise anything.
        if not read_json(folder / TOKENIZER_NAME):
            raise DataError(f"{hub_name or folder} has no {TOKENIZER_NAME}. Save the tokenizer there too.") from error
        raise DataError(f"transformers cannot load the tokenizer of {hub_name or folder}: {error!r}") from error
    if not isinstance(loaded.model_max_length, int | float):
        raise DataError(f"{folder / TOKENIZER_CONFIG} has model_max_length={loaded.model_max_length!r}, not a number.")
    return loaded


def declared_start(loaded: Any, folder: Path) -> int | None:
    """Return the id that begins a document, by what transformers' tokenizer `loaded` and its folder declare.

    A model without a start token, such as GPT-2, was trained with its end token between documents.
    """
    config, generation = read_json(folder / CONFIG), read_json(folder / GENERATION_CONFIG)
    if START_KEY not in config and _is_our_export(config):
        return None  # It was trained with the BOS that its tokenizer.json gives by itself.
    probe = loaded("a", return_special_tokens_mask=True)
    leading = probe["input_ids"][: len(list(takewhile(bool, probe["special_tokens_mask"])))]
    if len(leading) > 1:
        tokens = loaded.convert_ids_to_tokens(leading)
        raise DataError(f"The tokenizer of {folder} begins every text with {tokens}. We can begin with one token only.")

    def configured(key: str) -> list[int]:
        # A config holds its class's default id unless its author set one, so only a special token is believed.
        specials = {index for index, token in loaded.added_tokens_decoder.items() if token.special}
        return [index for stated in (generation, config) for index in listed_ids(stated.get(key)) if index in specials]

    candidates = [
        *leading,
        config.get(START_KEY),
        loaded.bos_token_id,
        *configured("bos_token_id"),
        loaded.eos_token_id,
        *configured("eos_token_id"),
    ]
    rows = config.get("vocab_size") or len(loaded)
    return next((index for index in candidates if index is not None and index < rows), None)


def listed_ids(ids: int | list[int] | None) -> list[int]:
    """Return a config's token id, which may also be a list of them or None, as a list."""
    if ids is None:
        return []
    listed = ids if isinstance(ids, list) else [ids]
    if not all(isinstance(index, int) for index in listed):
        raise DataError(f"The model's {CONFIG} or {GENERATION_CONFIG} has the token id {ids!r}, not a whole number.")
    return listed


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a UTF-8 JSON file, or an empty one if there is no such file."""
    try:
        content = json.loads(path.read_text("utf-8")) if path.is_file() else {}
    except ValueError as error:
        raise DataError(f"{path} is not valid JSON in UTF-8: {error}. Mend it, or download it again.") from error
    if not isinstance(content, dict):
        raise DataError(f"{path} does not hold a JSON object. Copy or download it again.")
    return content


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' warnings, which speak of calls that our user did not make."""
    from transformers import logging

    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(before)


def _is_our_export(config: dict[str, Any]) -> bool:
    """Our stock exports state an option of Llama's beside one of Qwen3's, and no release of transformers."""
    is_stock_export = {"mlp_bias", "use_sliding_window"} <= config.keys() and "transformers_version" not in config
    return is_stock_export or config.get("model_type") == OWN_MODEL_TYPE


def _is_tokenizer_or_unknown(named: object) -> bool:
    from transformers import PreTrainedTokenizerBase

    return named is None or (isinstance(named, type) and issubclass(named, PreTrainedTokenizerBase))


def _without_spare_specials(spec: dict[str, Any], rows: int | None) -> dict[str, Any]:
    """Drop the last special tokens if the model has no row for them, as for a padding token added after training."""
    added = sorted(spec["added_tokens"], key=lambda token: token["id"])
    while rows and added and added[-1]["special"] and added[-1]["id"] >= rows:
        added.pop()
    return spec | {"added_tokens": added}


def _equivalent_text(path: Path, spec: dict[str, Any]) -> str | None:
    """Return the text of the tokenizer.json at `path`, if it gives the ids that `spec` gives."""
    if not path.is_file():
        return None
    text = path.read_bytes().decode()
    # The library fills in defaults, and renumbers added tokens whose ids have gaps.
    filled = json.loads(tokenizers.Tokenizer.from_str(text).to_str())
    stated = filled | {"added_tokens": json.loads(text)["added_tokens"]}
    return text if _what_decides_ids(stated) == _what_decides_ids(spec) else None


def _what_decides_ids(spec: dict[str, Any]) -> list[Any]:
    # We never match a special token in text, so its options do not count.
    added = {token["id"]: token["content"] if token["special"] else token for token in spec["added_tokens"]}
    model = {option: value for option, value in spec["model"].items() if value}  # None, "" and False all mean off.
    return [added, model, spec["normalizer"], _without_offsets(spec["pre_tokenizer"])]


def _without_offsets(step: dict[str, Any] | None) -> dict[str, Any] | None:
    if step is None:
        return None
    inner = [_without_offsets(each) for each in step.get("pretokenizers", [])]
    return step | {"trim_offsets": None, "pretokenizers": inner}


def _settings(loaded: Any) -> dict[str, Any]:
    settings = {key: value for key in _SETTINGS if (value := getattr(loaded, key, None))}
    named = {role: str(token) for role, token in loaded.special_tokens_map.items() if role.endswith("_token")}
    settings |= {role: token for role, token in named.items() if role in _ROLES}
    if own_roles := {role: token for role, token in named.items() if role not in _ROLES}:
        settings["extra_special_tokens"] = own_roles
    # Release 5 renamed this list, and still reads the old name.
    unnamed = getattr(loaded, "additional_special_tokens", None) or list(loaded.extra_special_tokens)
    if unnamed := [str(token) for token in unnamed if token not in own_roles]:
        settings["additional_special_tokens"] = unnamed
    if isinstance(loaded.chat_template, dict):
        settings["chat_template"] = [{"name": name, "template": text} for name, text in loaded.chat_template.items()]
    elif loaded.chat_template:
        settings["chat_template"] = loaded.chat_template
    return settings
