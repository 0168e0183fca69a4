"""All that training does for a bank, or for a control that is asked about facts without one."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_mome.bank.entries import Entry
from megatron_mome.bank.fact_set import FactSet
from megatron_mome.bank.keeper import ENTRIES, SOURCES, STORED_GROUP, BankKeeper, packed_sources
from megatron_mome.bank.lessons import GuidedSamples, Lessons
from megatron_mome.bank.marks import MARKS, Marks
from megatron_mome.bank.moving_average import Observer
from megatron_mome.bank.spans import Sequences, consecutive_spans
from megatron_mome.model.bank import Bank
from megatron_mome.model.bank_choice import Guide, Rules
from megatron_mome.model.bank_read import BankUse
from megatron_mome.model.config import ModelConfig
from megatron_mome.parallel.shard import Shard
from megatron_mome.parallel.world import World
from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.schema import Settings
from megatron_mome.training.batches import AnnotatedSequences, Batch
from megatron_mome.training.hook import Hook, StoredState, Text
from megatron_mome.training.trainer import Trainer
from mome_data.files import fingerprint
from mome_data.tokenizer import Tokenizer


class BankUpdate(NamedTuple):
    """What must change in a stored bank before a run goes on with it."""

    ids: Tensor
    rows: Tensor  # [len(ids), length + 3]
    sources: dict[str, str]  # of all entries
    marks: Marks


class QuestionsHook(Hook):
    """Mixes questions on the facts into the text, and annotates each position with the fields of a `Guide`."""

    def __init__(self, settings: Settings, config: ModelConfig, facts: FactSet | None) -> None:
        self._settings, self._seq_len = settings, config.context
        self.facts = facts  # after `restore`, those that are asked about

    def restore(self, stored: StoredState) -> None:
        self._ask_about(self.facts)

    def _ask_about(self, facts: FactSet | None) -> None:
        bank, seed = self._settings.bank, self._settings.run.seed
        lessons = Lessons(facts, bank, seed) if facts else None
        self.facts = facts
        self._samples = GuidedSamples(
            lessons, share=bank.questions, seq_len=self._seq_len, length=bank.length, seed=seed
        )

    def sequences(self, numbers: range, text: Text) -> AnnotatedSequences:
        guided = self._samples(numbers, text)
        annotations = {
            "wanted": guided.targets >= 0,
            "action": guided.action,
            "entry": guided.entry,
            "seed": guided.seed,
            "origin": guided.origin,
        }
        return AnnotatedSequences(guided.inputs, guided.targets, annotations)


class BankHook(QuestionsHook):
    """Also holds the bank: it hands it to the model, writes spans of text into it, and saves and restores it."""

    def __init__(
        self,
        settings: Settings,
        config: ModelConfig,
        facts: FactSet | None,
        *,
        update: BankUpdate | None,
        tokenizer: Tokenizer,
        world: World,
        device: torch.device,
    ) -> None:
        super().__init__(settings, config, facts)
        self.keeper = BankKeeper(config, settings.bank, world, device)
        self._update, self._tokenizer = update, tokenizer
        self._marks = packed_marks(
            Marks(file_name=file_name(settings), file_digest=file_digest(facts) if facts else "")
        )

    def model_arguments(self, annotations: Mapping[str, Tensor], loss_scale: float) -> dict[str, Any]:
        settings = self.keeper.settings
        rules = Rules(
            sharpness=settings.sharpness,
            temperature=settings.temperature,
            similarity=settings.similarity,
            diversity=settings.diversity,
            loss_scale=loss_scale,
        )
        guide = Guide(**annotations) if annotations else None
        return {"use": BankUse(self.keeper.bank, guide, rules)}

    def after_step(self, trainer: Trainer, batch: Batch) -> None:
        """Hold a round if one is due: write spans of the step's text into the bank."""
        keeper = self.keeper
        if not batch.annotations or not keeper.is_due(trainer.steps_done):
            return

        def by_sequence(tensor: Tensor) -> Tensor:
            return tensor.reshape(-1, trainer.config.context).cpu()

        sequences = Sequences(*map(by_sequence, (batch.inputs, batch.targets, batch.annotations["origin"])))
        if keeper.averages is None:
            keeper.write_spans(consecutive_spans(sequences, keeper.bank, keeper.settings, keeper.world))
            return

        # The moving averages look at the batch again, with no noise and the new weights.
        observer = Observer()
        last_reads = [read for stage in trainer.engine.stages for read in stage.reads() if read.last]
        for read in last_reads:
            read.observer = observer
        losses = trainer.evaluate(batch)
        for read in last_reads:
            read.observer = None
        losses = None if losses is None else by_sequence(losses)
        keeper.write_spans(keeper.averages.choose_spans(sequences, losses, observer))

    def state(self) -> dict[str, dict[str, Shard]]:
        return {STORED_GROUP: self.keeper.state() | {MARKS: Shard.whole(self._marks, self.keeper.decides)}}

    def restore(self, stored: StoredState) -> None:
        """Load what is stored, which for an export is only the entries, and bring that up to date."""
        keeper = self.keeper
        if SOURCES in stored.shapes:
            keeper.sources = torch.empty(*stored.shapes[SOURCES], dtype=torch.uint8)
        if MARKS in stored.shapes:
            self._marks = torch.empty(*stored.shapes[MARKS], dtype=torch.uint8)
        has_bank = ENTRIES in stored.shapes
        if has_bank:
            stored.fill({name: shard for name, shard in self.state()[STORED_GROUP].items() if name in stored.shapes})
        if not stored.resumes:
            keeper.stock(None if has_bank else self.facts, self._tokenizer)
        if update := self._update:
            keeper.bank.write(update.ids, update.rows)
            keeper.origins[update.ids] = -1
            keeper.sources, self._marks = packed_sources(update.sources), packed_marks(update.marks)

        facts = self.facts
        if facts and has_bank and keeper.settings.mode != "prompt":
            facts = _as_in_the_bank(facts, keeper.bank)
        self._ask_about(facts)


def _as_in_the_bank(facts: FactSet, bank: Bank) -> FactSet:
    """Return the file's facts as edits have left them, in the file's order, so that no old value is trained on."""
    rows = bank.facts().cpu().numpy()
    places = {Entry.of(row): place for place, row in enumerate(rows.tolist())}
    kept = [index for index, entry in enumerate(facts.entries) if places.pop(entry, None) is not None]
    in_the_file = {entry.key for entry in facts.entries}
    written = [place for entry, place in places.items() if entry.key in in_the_file]
    if not kept and not written:
        raise SettingsError("Every fact of bank.path has been deleted from the bank, so there is nothing to ask about.")
    sources = [facts.sources[index] for index in kept] + [""] * len(written)
    return replace(facts, rows=np.concatenate([facts.rows[kept], rows[written]]), sources=sources)


def packed_marks(marks: Marks) -> Tensor:
    """Return the bytes of their JSON, so that they are saved and checked with the entries."""
    return torch.frombuffer(bytearray(marks.to_json().encode()), dtype=torch.uint8)


def unpacked_marks(packed: Tensor) -> Marks:
    return Marks.from_json(packed.numpy().tobytes())


def file_name(settings: Settings) -> str:
    return Path(settings.bank.path).name


def file_digest(facts: FactSet) -> str:
    """Return a digest of the facts alone. Their `fingerprint` also covers wordings and the tokenizer's file."""
    return fingerprint(facts.rows.tobytes())
