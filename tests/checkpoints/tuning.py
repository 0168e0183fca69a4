"""The exports on which transformers, PEFT and TRL are tried. They have every backbone, site and indexer."""

import pytest
import torch
import transformers

from megatron_mome.model.hf import MomeForCausalLM
from megatron_mome.model.indexer import Indexer
from megatron_mome.model.router import Router
from megatron_mome.settings.plugins import load_plugins
from mome_checkpoints.formats.export import export_model
from mome_checkpoints.formats.importing import import_model
from mome_checkpoints.load_model import load_model
from mome_checkpoints.open_model import open_model
from runs import CPU
from sources import random_source
from variants import BANKS, EXAMPLE_PLUGIN, QWEN3, VARIANTS

# Trainers take longer, and so get these only.
TRAINED = ["mome", "experts_bigram_rows", "engram_convolution", "ngram_copy_head", "citing_bank", "plugin"]
MODELS = [*TRAINED, "windows", "grouped", "llama_stem", "slot_bank"]
VOCAB = 331
TOKENS = torch.randint(VOCAB - 11, (2, 46), generator=torch.manual_seed(1))
TOKENS[:, 10:] %= 12  # the tokens of the banks' entries, which also repeat enough to be copied


class Exports:
    """Exports random models by name, each when it is first asked for."""

    def __init__(self, data, folder):
        self._data, self._folder = data, folder
        load_plugins([EXAMPLE_PLUGIN["run__plugins"]])
        plugin = QWEN3 | {"router": Router.registered()["softmax"](), "indexer": Indexer.registered()["trigram"]()}
        citing = BANKS["content_bank"] | {"bank_exact_match": True, "bank_only_questions": True}
        self._shapes = VARIANTS | BANKS | {"plugin": plugin, "citing_bank": citing}

    def folder(self, name):
        if not (self._folder / name).exists():
            with torch.random.fork_rng():  # A test gets the same random numbers whether or not it is the first to ask.
                source = random_source(self._data, **self._shapes[name])
            if source.config.bank:  # With an exact match, tokens 1 and 2 then end a question.
                source.model.bank.set_spellings([b" |", b" =", b"?", *(b" w%d" % token for token in range(3, 100))])
            export_model(source, self._folder / name, torch.float32, 10**9, with_text=True)
        return self._folder / name

    def model(self, name, **options):
        """Load with the class that the export has a copy of, which spares importing each copy."""
        return MomeForCausalLM.from_pretrained(self.folder(name), **options)

    def tokenizer(self, name):
        return transformers.PreTrainedTokenizerFast.from_pretrained(self.folder(name))


def imported(model, tokenizer, folder):
    """Save a model as a user would, and return what `mome import` makes of it."""
    model.save_pretrained(folder / "saved")
    tokenizer.save_pretrained(folder / "saved")
    import_model(open_model(str(folder / "saved")), folder / "imported")
    return load_model(open_model(str(folder / "imported")), CPU)


@torch.no_grad()
def logits(model, tokens=TOKENS, **inputs):
    return model(tokens, **inputs).logits


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=2e-4, rtol=1e-4)


def over(names):
    return pytest.mark.parametrize("name", names)
