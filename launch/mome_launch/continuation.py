"""Text from a checkpoint."""

import codecs
from collections.abc import Iterator

from megatron_mome.backend import Backend
from megatron_mome.generation.generate import generate
from megatron_mome.generation.sampling import Sampling
from mome_checkpoints.load_model import load_model
from mome_checkpoints.manifest import TOKENIZER, Checkpoint
from mome_data.tokenizer import Tokenizer


def continue_text(checkpoint: Checkpoint, prompt: str, sampling: Sampling, backend: Backend) -> Iterator[str]:
    """Loads the model at once, then yields a piece for each new token. The prompt starts a document."""
    tokenizer = Tokenizer.load(checkpoint.verified(TOKENIZER))
    model = load_model(checkpoint, backend)
    tokens = generate(model, [tokenizer.bos_id, *tokenizer.encode(prompt)], sampling, stop_id=tokenizer.bos_id)
    # A character's bytes may be spread over several tokens.
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    return (decoder.decode(tokenizer.token_bytes(token)) for token in tokens)
