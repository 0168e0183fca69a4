"""Tokens as text, and text without its case and accents. A name is then the same however it was cut into tokens."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

# The room for the tokens' text, in int32. Vocabularies average 4 to 8 bytes a token, and this allows 16.
_ROOM_PER_TOKEN, _SPARE_ROOM = 4, 2**12
# Chinese and Japanese put no space between words, so each of their characters counts as one. So does any other sign.
_WORD = re.compile(r"[^\W_\u3040-\u9fff]+|\S")
_ACCENTS = dict.fromkeys(range(0x300, 0x370))
# Unicode does not take these letters apart, though people type them without their stroke.
_STROKED = dict(zip("łŁøØđĐħĦ\u0131\u2019", "lLoOdDhHi'", strict=True))
_LIGATURES = {"æ": "ae", "Æ": "Ae", "œ": "oe", "Œ": "Oe"}
_PLAIN_LETTERS = str.maketrans(_STROKED | _LIGATURES) | _ACCENTS


def spellings_size(vocab_size: int) -> int:
    """Return how many numbers `packed_spellings` gives."""
    return vocab_size * (1 + _ROOM_PER_TOKEN) + _SPARE_ROOM


def packed_spellings(tokens: Sequence[bytes], vocab_size: int) -> Tensor:
    """Return int32 numbers that hold the length of each token, and then all their bytes."""
    lengths = [len(token) for token in tokens] + [0] * (vocab_size - len(tokens))
    room = 4 * (spellings_size(vocab_size) - vocab_size)
    if sum(lengths) > room:
        raise ValueError(f"The tokenizer's tokens take {sum(lengths):,} bytes, and a bank has room for {room:,}.")
    text = torch.frombuffer(bytearray(b"".join(tokens).ljust(room, b"\0")), dtype=torch.int32)
    return torch.cat([torch.tensor(lengths, dtype=torch.int32), text])


def unpacked_spellings(packed: Tensor, vocab_size: int) -> list[bytes]:
    """Return the bytes of each token, from what `packed_spellings` gave."""
    text = bytes(packed[vocab_size:].clone().view(torch.uint8).tolist())
    ends = accumulate(packed[:vocab_size].tolist(), initial=0)
    return [text[start:end] for start, end in pairwise(ends)]


class Spellings:
    """Turns token ids into text. A special token, which has no text, reads as the end of a line."""

    def __init__(self, packed: Tensor, vocab_size: int) -> None:
        self._tokens = [token or b"\n" for token in unpacked_spellings(packed, vocab_size)]

    def text(self, ids: Sequence[int]) -> str:
        spelled = b"".join([self._tokens[token] for token in ids]).decode(errors="replace")
        return unicodedata.normalize("NFC", spelled)


class Words:
    """A line of text as its words and signs."""

    def __init__(self, text: str) -> None:
        self._text, self._found = text, list(_WORD.finditer(text))
        self.folded = [_fold(word[0]) for word in self._found]

    def key(self, span: slice) -> str:
        """Return `name_key` of some of the words."""
        return " ".join(self.folded[span])

    def spelled(self, span: slice) -> str:
        """Return some of the words as they were written."""
        return " ".join(self._text[self._found[span.start].start() : self._found[span.stop - 1].end()].split())


def folded_words(text: str) -> list[str]:
    """Return the words and signs of a text, in lower case and without accents."""
    if text.isascii():
        return _WORD.findall(text.lower())
    return [_fold(word) for word in _WORD.findall(text)]


def name_key(name: str) -> str:
    """Return what all spellings of a name share that differ only in case, accents and spacing."""
    return " ".join(folded_words(name))


def nearest_spellings(asked: str, spellings: Collection[str]) -> list[str]:
    """Of names with the key of `asked`, return itself, else those that share its accents or its case, else all."""
    if asked in spellings:
        return [asked]
    near = [
        spelling
        for spelling in spellings
        if spelling.casefold() == asked.casefold() or without_accents(spelling) == without_accents(asked)
    ]
    return near or list(spellings)


def _fold(word: str) -> str:
    return word.lower() if word.isascii() else without_accents(word.casefold())


def without_accents(text: str) -> str:
    """Return a text as it is typed on a keyboard without accents."""
    return unicodedata.normalize("NFD", text).translate(_PLAIN_LETTERS)
