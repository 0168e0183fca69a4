"""Choosing tokens."""

from collections.abc import Container, Iterator, Sequence

import torch
from torch import Tensor

from megatron_mome.errors import DivergedError
from megatron_mome.generation.decoder import Feeds
from megatron_mome.generation.sampling import Sampling


def generate(decoder: Feeds, prompt: Sequence[int], sampling: Sampling, stop_ids: Container[int]) -> Iterator[int]:
    """New token ids, up to but without one of `stop_ids`."""
    generator = torch.Generator(decoder.device).manual_seed(sampling.seed)
    tokens = torch.tensor(prompt, device=decoder.device)
    for index in range(sampling.max_tokens):
        logits = decoder.feed(tokens)
        if index == 0 and not logits.isfinite().all():
            raise DivergedError("The model's logits are not finite, so its run diverged. Use an earlier checkpoint.")
        tokens = _choose(logits, sampling, generator)
        if (token := int(tokens)) in stop_ids:
            return
        yield token


def _choose(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> Tensor:
    if sampling.temperature == 0:
        return logits.argmax().view(1)
    best, tokens = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    shares = ((best - best[0]).double() / sampling.temperature).softmax(0)
    return tokens[torch.multinomial(shares, 1, generator=generator)]
