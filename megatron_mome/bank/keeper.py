"""A training job's bank. Every rank holds the same one, and rounds fill its updatable region with spans of text."""

import json

import torch
from torch import Tensor

from megatron_mome.bank.entries import null_row
from megatron_mome.bank.fact_set import FactSet
from megatron_mome.bank.moving_average import MovingAverages
from megatron_mome.bank.spans import Spans
from megatron_mome.model.bank import Bank
from megatron_mome.model.config import ModelConfig
from megatron_mome.parallel.shard import Shard
from megatron_mome.parallel.world import World
from megatron_mome.settings.bank import BankSettings
from mome_data.tokenizer import Tokenizer

ENTRIES, ORIGINS, SOURCES = "bank.entries", "bank.origins", "bank.sources"
# In a checkpoint the bank has files of its own, so that an edit can replace them.
STORED_GROUP = "bank"


def packed_sources(sources: dict[str, str]) -> Tensor:
    """By entry id, as the bytes of JSON, so that they are saved and checked with the entries."""
    return torch.frombuffer(bytearray(json.dumps(sources).encode()), dtype=torch.uint8)


def unpacked_sources(packed: Tensor) -> dict[str, str]:
    return json.loads(packed.numpy().tobytes())


class BankKeeper:
    def __init__(self, config: ModelConfig, settings: BankSettings, world: World, device: torch.device) -> None:
        self.settings, self.world = settings, world
        self.bank = Bank(config).to(device)
        self.bank.entries.zero_()
        self.origins = self.bank.origins = torch.full((config.bank_entries,), -1, device=device)
        self.sources = packed_sources({})
        self.decides = world.rank == world.size - 1  # this rank's state is the one that is saved
        # Spans that are copied from are simply kept. Those that are picked by a query compete for their entries.
        self.averages = None if config.bank_copy_spans else MovingAverages(self.bank, settings, world)

    def state(self) -> dict[str, Shard]:
        tensors = {ENTRIES: self.bank.entries, ORIGINS: self.origins, SOURCES: self.sources}
        if self.bank.spellings is not None:
            tensors["bank.spellings"] = self.bank.spellings
        if self.averages is not None and self.decides:
            tensors |= self.averages.state()
        return {name: Shard.whole(tensor, self.decides) for name, tensor in tensors.items()}

    def stock(self, facts: FactSet | None, tokenizer: Tokenizer) -> None:
        """Prepare the bank for a new run. Only a bank that was not stored is given `facts`."""
        entries = self.bank.entries
        entries[-1] = entries.new_tensor(null_row(tokenizer, self.bank.length))
        self.bank.set_spellings([tokenizer.token_bytes(token) for token in range(tokenizer.vocab_size)])
        if facts is None or self.settings.mode == "prompt":
            return
        places = self.bank.room_for_facts(len(facts.rows))
        self.bank.write(places, torch.from_numpy(facts.rows))
        self.sources = packed_sources(dict(zip(map(str, places.tolist()), facts.sources, strict=True)))

    def is_due(self, step: int) -> bool:
        """Tell whether a round follows this step."""
        settings = self.settings
        has_text = settings.mode != "prompt" and (not settings.path or settings.questions < 1)
        has_room = settings.frozen_entries < self.bank.capacity
        return has_text and has_room and settings.every > 0 and step % settings.every == 0

    def write_spans(self, spans: Spans) -> None:
        """Write a round's spans, which must be the same on every rank."""
        self.bank.write(spans.ids, spans.entries)
        self.origins[spans.ids] = spans.origins.to(self.origins)
