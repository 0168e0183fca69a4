"""Choosing tokens."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from megatron_mome.errors import DivergedError
from megatron_mome.generation.decoder import Decoder
from megatron_mome.generation.sampling import Sampling
from megatron_mome.model.transformer import Transformer


def generate(model: Transformer, prompt: Sequence[int], sampling: Sampling, stop_id: int) -> Iterator[int]:
    """New token ids, up to but without `stop_id`."""
    decoder = Decoder(model, len(prompt) + sampling.max_tokens)
    generator = torch.Generator(decoder.device).manual_seed(sampling.seed)
    tokens = torch.tensor(prompt, device=decoder.device)
    for index in range(sampling.max_tokens):
        logits = decoder.feed(tokens)
        if index == 0 and not logits.isfinite().all():
            raise DivergedError("The model's logits are not finite, so its run diverged. Use an earlier checkpoint.")
        tokens = _choose(logits, sampling, generator)
        if (token := int(tokens)) == stop_id:
            return
        yield token


def _choose(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> Tensor:
    if sampling.temperature == 0:
        return logits.argmax().view(1)
    best, tokens = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    shares = ((best - best[0]).double() / sampling.temperature).softmax(0)
    return tokens[torch.multinomial(shares, 1, generator=generator)]
