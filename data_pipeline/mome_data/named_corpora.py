"""The corpora of the MoME paper, and what its data looks like."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mome_data.errors import DataError

PAPER_VOCAB_SIZE = 32_768
PAPER_SEQ_LEN = 2048


@dataclass(frozen=True)
class Corpus:
    address: str
    files: int
    validation_file: int
    tokenizer_sha256: str | None  # Of the authors' tokenizer.pkl, where they have published it.

    def file_names(self, training_files: int) -> tuple[list[str], str]:
        """Return the names of the first `training_files` files to train on (all for 0), and of the validation file."""
        if not 0 <= training_files < self.files:
            raise DataError(
                f"data.shards={training_files} is out of range: the corpus has {self.files - 1} to train on."
            )
        names = [f"shard_{number:05}.parquet" for number in range(self.files)]
        validation = names.pop(self.validation_file)
        return names[: training_files or None], validation


CORPORA = {
    "fineweb-edu": Corpus(
        "hf://datasets/karpathy/fineweb-edu-100b-shuffle",
        files=1823,
        validation_file=369,
        tokenizer_sha256="c3945190ac5c38a6ac941480e21895763775619e756cde4d108cafb5a081e185",
    ),
    "climbmix": Corpus(
        "hf://datasets/karpathy/climbmix-400b-shuffle", files=6543, validation_file=6542, tokenizer_sha256=None
    ),
}


def differences_from_paper(inputs: Mapping[str, Any], vocab_size: int, corpus: str, shards: int) -> list[str]:
    """Return how data made from `inputs` differs from the first `shards` files of `corpus`, as the paper packs them."""
    found = []
    if inputs.get("corpus") != corpus:
        found.append(f"its text is {inputs.get('corpus') or 'from other files'}, not {corpus}")
    elif shards and inputs.get("max_tokens"):
        found.append(f"it stops at {inputs['max_tokens']:,} tokens, not after {shards} training files")
    elif shards and inputs.get("shards") != shards:
        found.append(f"it has {inputs.get('shards') or 'all'} training files, not {shards}")
    if not inputs.get("crop"):
        found.append("its sequences are not cropped to start at documents")
    if inputs.get("seq_len", PAPER_SEQ_LEN) != PAPER_SEQ_LEN:
        found.append(f"its sequences have {inputs['seq_len']:,} tokens, not {PAPER_SEQ_LEN:,}")
    if vocab_size != PAPER_VOCAB_SIZE:
        found.append(f"its vocabulary is {vocab_size:,}, not {PAPER_VOCAB_SIZE:,}")
    if CORPORA[corpus].tokenizer_sha256 not in (None, inputs.get("tokenizer_pickle")):
        found.append("its tokenizer was not read from the authors' tokenizer.pkl")
    return found
