"""Text from a model."""

from collections.abc import Iterator

from megatron_mome.generation.generate import generate
from megatron_mome.generation.sampling import Sampling
from mome_launch.inference.models import AnyModel

_CONTEXT_TOKENS = 4  # of the prompt, with which the first new token is decoded
_MOST_PENDING_TOKENS = 8  # past these, bytes that make no character are shown as they are


def continue_text(model: AnyModel, prompt: str, sampling: Sampling) -> Iterator[str]:
    """Return the model's continuation as a piece of text for each new token. The prompt starts a document."""
    return continue_ids(model, model.start_of(prompt), sampling, model.stop_ids)


def continue_ids(model: AnyModel, ids: list[int], sampling: Sampling, stop_ids: set[int]) -> Iterator[str]:
    """Return a piece of text for each token that the model adds to `ids`, up to one of `stop_ids`."""
    tokens = generate(model.decoder(len(ids) + sampling.max_tokens), ids, sampling, stop_ids)

    def pieces() -> Iterator[str]:
        # A token's text may depend on the one before, and a character's bytes may be spread over several.
        before, pending = ids[-_CONTEXT_TOKENS:], []
        for token in tokens:
            pending.append(token)
            text = model.codec.decode(before + pending)[len(model.codec.decode(before)) :]
            complete = not text.endswith("\ufffd") or len(pending) > _MOST_PENDING_TOKENS
            if complete:
                before, pending = pending, []
            yield text if complete else ""
        if pending:
            yield text

    return pieces()
