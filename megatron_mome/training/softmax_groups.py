"""The groups of the vocabulary within which a step scores its targets, for train.softmax_groups."""

import numpy as np

from megatron_mome.backend import Backend
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.loss import VocabularyGroups
from megatron_mome.parallel.world import share
from megatron_mome.settings.schema import Settings


def draw_groups(settings: Settings, config: ModelConfig, step: int, backend: Backend) -> VocabularyGroups | None:
    """Return the groups of a step, which counts from 0, or None if it scores the whole vocabulary.

    They follow from the seed and the step alone, so neither a layout nor a resume changes them.
    """
    train, vocab_size = settings.train, config.vocab_size
    count = min(train.softmax_groups, vocab_size // 2)  # a token alone in its group would learn nothing
    if count <= 1 or step >= train.steps - round(train.full_softmax * train.steps):
        return None
    tokens = np.random.default_rng([settings.run.seed, step]).permutation(vocab_size)
    sizes = [len(share(vocab_size, group, count)) for group in range(count)]
    return VocabularyGroups(backend.upload(tokens), sizes)
