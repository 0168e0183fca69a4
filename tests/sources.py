"""A model in memory as a stored one."""

from dataclasses import dataclass

from megatron_mome.model.layer import named_weights
from mome_checkpoints.source import ConvertedSource
from mome_data.tokenizer import Tokenizer
from runs import CPU
from variants import random_model


@dataclass
class MemorySource(ConvertedSource):
    model: object
    data: object

    def tokenizer(self):
        return Tokenizer.load(self.data / "tokenizer.json")

    def stored_shape(self, name):
        return tuple(named_weights(self.model)[name].shape)

    def read(self, name, rows):
        return named_weights(self.model)[name][rows]


def random_source(data, **changes):
    model = random_model(CPU.kernels.ops, vocab_size=331, **changes).requires_grad_(False)
    return MemorySource("random", model.config, {}, model, data)
