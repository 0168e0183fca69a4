"""A byte-level BPE tokenizer that loses no text, kept as one Hugging Face `tokenizer.json`."""

import hashlib
import json
from collections.abc import Iterable
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from mome_data.bpe import BOS, special_token, unspell
from mome_data.encoders import Encoder, encodable_pieces, fastest_encoder, tokenizers_encoder
from mome_data.errors import DataError
from mome_data.files import fingerprint
from mome_data.manifest import TOKENIZER_NAME
from mome_data.tiktoken_pickle import PICKLE_NAME, convert_pickle

# In order of preference. Models without a start token, such as GPT-2 and Qwen, put their end token between documents.
_BOS_NAMES = (
    BOS,
    "<|begin_of_text|>",
    "<\uff5cbegin\u2581of\u2581sentence\uff5c>",
    "<|startoftext|>",
    "<bos>",
    "<s>",
    "<|endoftext|>",
)
_PROBE = "Ab  cD\t1234 \n\n\r\n caf\u00e9 e\u0301 \ufb01 \u2581 \u4e2d\u6587 \U0001f642 "
_WAY_OUT = "Use a byte-level BPE tokenizer such as GPT-2's, Llama 3's or Qwen's, or let `mome prepare` train one."


class Tokenizer:
    """`json` is the text to save: that of the source, unless it had to be given a BOS or relieved of NFC."""

    def __init__(self, text: str, name: str = TOKENIZER_NAME) -> None:
        self._name = name
        self.pickle_sha256: str | None = None  # Of the tokenizer.pkl that it was read from.
        try:
            original = json.loads(text)
            self._refuse_other_kinds(original)
            self._spec = _adapt(original)
            self._token_bytes = _token_bytes(self._spec)
            self._encoder = tokenizers_encoder(self._spec)
        except DataError:
            raise
        except Exception as error:  # tokenizers raises the bare base class for a malformed file.
            raise DataError(f"{name} is not a tokenizer.json that can be read ({error!r}). {_WAY_OUT}") from error
        self.json = text if self._spec == original else json.dumps(self._spec, ensure_ascii=False)
        self.fingerprint = fingerprint(self.json.encode())
        self.vocab_size = len(self._token_bytes)
        specials = _special_ids(self._spec)
        self.bos_id = next(specials[name] for name in _BOS_NAMES if name in specials)
        self._byte_lengths = np.array([len(token) for token in self._token_bytes], np.int64)
        self.encode(_PROBE + " ".join(specials))

    @classmethod
    def load(cls, path: Path) -> "Tokenizer":
        path = Path(path)
        try:
            content = path.read_bytes()
            if path.suffix != ".pkl":
                return cls(content.decode("utf-8-sig"), str(path))
            tokenizer = cls(convert_pickle(content, str(path)), str(path))
            tokenizer.pickle_sha256 = hashlib.sha256(content).hexdigest()
            return tokenizer
        except (OSError, UnicodeDecodeError) as error:
            raise DataError(
                f"Cannot read the tokenizer {path} ({error}). "
                "Give a UTF-8 tokenizer.json, a tokenizer.pkl, or a folder that holds one, such as a data set."
            ) from error

    @classmethod
    def find(cls, name_or_path: str | Path) -> "Tokenizer":
        """Load a `tokenizer.json` or `.pkl`, the one in a folder, or that of a model on the Hugging Face Hub."""
        path = Path(name_or_path).expanduser()
        if path.is_dir():
            files = [path / TOKENIZER_NAME, path / PICKLE_NAME]
            return cls.load(next(filter(Path.exists, files), files[0]))
        if path.exists() or path.is_absolute() or path.suffix in (".json", ".pkl"):
            return cls.load(path)
        from huggingface_hub import hf_hub_download  # Slow to import, and needed only here.

        try:
            downloaded = Path(hf_hub_download(str(name_or_path), TOKENIZER_NAME))
        except Exception as error:  # The Hub's errors share no base class across its releases.
            raise DataError(
                f"The tokenizer {name_or_path} is not a file or folder, and its {TOKENIZER_NAME} could not be fetched "
                f"from the Hugging Face Hub. Check the name, or download the file and give its path. ({error})"
            ) from error
        return cls(downloaded.read_bytes().decode(), str(name_or_path))

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, without BOS. Text that spells a special token stays text."""
        try:
            expected = text.encode()
        except UnicodeEncodeError as error:
            raise DataError(f"The text is not valid Unicode at character {error.start}. Give it as UTF-8.") from error
        ids: list[int] = np.concatenate(self._encoder(encodable_pieces(text))).tolist()
        if (kept := self._join(ids)) != expected:
            at = next((at for at, (a, b) in enumerate(zip(expected, kept, strict=False)) if a != b), len(kept))
            near = expected[max(at - 10, 0) : at + 10].decode(errors="ignore")
            raise DataError(f"The tokenizer {self._name} would lose or change text near {near!r}. {_WAY_OUT}")
        return ids

    def encode_documents(self, texts: list[str], text_bytes: int) -> np.ndarray:
        """The ids of `texts`, each led by BOS, as one int64 array. `text_bytes` is their size in UTF-8."""
        documents = [encodable_pieces(text) for text in texts]
        encoded = iter(self._bulk_encoder([piece for pieces in documents for piece in pieces]))
        bos = np.array([self.bos_id], np.int64)
        parts = [bos[:0]]
        for pieces in documents:
            parts += [bos, *islice(encoded, len(pieces))]
        ids = np.concatenate(parts)
        # Some vocabularies lack a few rare bytes, and drop them without a word. `encode` finds and names the place.
        if self._byte_lengths[ids].sum() != text_bytes:
            for text in texts:
                self.encode(text)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without special tokens or padding. Bytes that form no character become U+FFFD."""
        return self._join(token_id for token_id in ids if 0 <= token_id < self.vocab_size).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        return self._token_bytes[token_id]

    def byte_lengths(self) -> np.ndarray:
        """How many bytes of text each id stands for: int64 [vocab_size], 0 for special tokens."""
        return self._byte_lengths.copy()

    @cached_property
    def vocabulary_fingerprint(self) -> str:
        """The same for two files whose ids spell the same bytes, however else they differ."""
        return fingerprint(repr(self._token_bytes).encode())

    def agrees_with(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self._token_bytes == other._token_bytes

    @cached_property
    def _bulk_encoder(self) -> Encoder:
        return fastest_encoder(self._spec, self._encoder)

    def _join(self, ids: Iterable[int]) -> bytes:
        return b"".join(self._token_bytes[token_id] for token_id in ids)

    def _refuse_other_kinds(self, spec: dict[str, Any]) -> None:
        if "merges" not in spec["model"] or (spec["decoder"] or {}).get("type") != "ByteLevel":
            raise DataError(f"The tokenizer {self._name} is not a byte-level BPE, so it would lose text. {_WAY_OUT}")


def _adapt(spec: dict[str, Any]) -> dict[str, Any]:
    # Text that is already in NFC, which is nearly all text, keeps its ids, and the rest is no longer rewritten.
    if spec["normalizer"] == {"type": "NFC"}:
        spec = spec | {"normalizer": None}
    if _special_ids(spec).keys().isdisjoint(_BOS_NAMES):
        spec = spec | {"added_tokens": [*spec["added_tokens"], special_token(BOS, len(_token_bytes(spec)))]}
    return spec


def _special_ids(spec: dict[str, Any]) -> dict[str, int]:
    return {token["content"]: token["id"] for token in spec["added_tokens"] if token["special"]}


def _token_bytes(spec: dict[str, Any]) -> list[bytes]:
    tokens = {token["id"]: b"" if token["special"] else token["content"].encode() for token in spec["added_tokens"]}
    tokens |= {index: unspell(token) for token, index in spec["model"]["vocab"].items() if index not in tokens}
    return [tokens.get(index, b"") for index in range(max(tokens) + 1)]
