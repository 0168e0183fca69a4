"""Wires one rank's trainer to the job's data and checkpoints."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from megatron_mome.backend import Backend
from megatron_mome.bank.evaluation.accuracy import held_out_accuracy
from megatron_mome.bank.hook import BankHook, QuestionsHook
from megatron_mome.evaluation.bpb import BitsPerByte, bits_per_byte, evenly_spaced, held_out_batch, of_mixture
from megatron_mome.evaluation.core import CoreScore, score_core
from megatron_mome.evaluation.core_tasks import read_tasks
from megatron_mome.evaluation.scorers import TrainerScorer
from megatron_mome.evaluation.usage import MemoryUsage, memory_usage
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.indexer import GROUPS
from megatron_mome.model.layer import named_weights
from megatron_mome.model.transformer import unallocated
from megatron_mome.optim.history import History
from megatron_mome.parallel.shard import Shard
from megatron_mome.parallel.world import World
from megatron_mome.settings.architecture import model_config
from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.schema import Settings
from megatron_mome.tables.constants import new_constants
from megatron_mome.training.build import with_steps
from megatron_mome.training.hook import Hook, StoredState
from megatron_mome.training.loop import Samples, StepResult, run_steps
from megatron_mome.training.trainer import Trainer
from mome_checkpoints.source import CheckpointSource
from mome_checkpoints.store.background import in_background, snapshot
from mome_checkpoints.store.manifest import HISTORY, TOKENIZER, Checkpoint, Provenance
from mome_checkpoints.store.run_folder import RunFolder
from mome_checkpoints.store.shards import load_shards, save_checkpoint
from mome_checkpoints.store.tables import load_state
from mome_data.errors import DataError
from mome_data.mixture import Corpus, MixedOrder, Places, sources_of, weights_of
from mome_data.tokenizer import Tokenizer
from mome_launch.cluster.fit import copy_fits_in_host_memory
from mome_launch.run.facts import open_facts
from mome_launch.run.preflight import Start, given_groups


class Validation(NamedTuple):
    """What was measured on the validation split."""

    score: BitsPerByte
    usage: dict[int, MemoryUsage]  # by layer, if the memory has slots
    by_source: dict[str, float]  # the bpb of each source of a mixture


class Scores(NamedTuple):
    """What was measured after a step."""

    validation: Validation | None = None
    core: CoreScore | None = None
    fact_accuracy: float | None = None


class Session:
    """One rank's trainer, at the point from which the run goes on. Every rank must make the same calls."""

    def __init__(self, settings: Settings, dataset: Corpus, start: Start, world: World, backend: Backend) -> None:
        settings = with_steps(settings, dataset.vocab_size, dataset.seq_len)
        self.settings, self.dataset, self.world = settings, dataset, world

        # What it trains on, and is scored on.
        self.branch = branch = start.branch
        self.first_step = branch.step if branch else 0  # the steps up to here are another run's
        self._order = MixedOrder(dataset, settings.run.seed, branch.places if branch else Places())
        self._tokenizer = Tokenizer.load(dataset.tokenizer_path)
        core = settings.eval.core
        self._core_tasks = read_tasks(Path(core).expanduser(), (), settings.eval.core_items) if core else []
        self.facts = open_facts(settings)
        self._facts_fingerprint = self.facts.fingerprint if self.facts else ""
        self.has_text = self.facts is None or settings.bank.questions < 1
        self.validated_sources = [each for each in sources_of(dataset) if each.dataset.val and self.has_text]
        self._require_same_inputs()

        # What trains.
        config = model_config(settings, dataset.vocab_size, dataset.seq_len)
        hook = self._build_hook(config, start, backend.device)
        timeline = branch.timeline if branch else None
        self.trainer = Trainer(settings, config, world, backend, hook, timeline, start_id=self._tokenizer.bos_id)
        self.samples: Samples = partial(hook.sequences, text=self._order.read)

        # How it saves. The thread that writes needs a group of its own, to keep the ranks' collectives in one order.
        self._conventions = start.checkpoint.provenance.conventions if start.checkpoint else {}
        if start.source:
            self._conventions = start.source.conventions_for(config)
        # A new run or a branch has a bank log of its own, which starts empty.
        self._bank_write = start.checkpoint.last_write if start.checkpoint and not start.trunk else ""
        self.on_saved: Callable[[int], None] = lambda step: None
        self._savers = world.with_new_host_group()
        self._saving: Future[None] | None = None

        self._restore(start)
        if isinstance(hook, QuestionsHook):
            self.facts = hook.facts  # as edits have left them
        if start.bank and world.rank == 0:
            print(*(f"bank   {note}\n" for note in start.bank.notes), sep="", end="", file=sys.stderr)
        if start.source:
            start.source.release()

    def steps(self, last_step: int, wants_stop: Callable[[], bool] = lambda: False) -> Iterator[StepResult]:
        """Train up to `last_step`, or until any rank wants to stop, and yield after each step."""
        return run_steps(self.trainer, self.samples, last_step, wants_stop)

    def validate(self, between_batches: Callable[[], None] = lambda: None) -> Validation:
        """Score each source's validation split. Like the other scores, it is given up if `between_batches` raises."""
        sources, byte_lengths = self.validated_sources, self._tokenizer.byte_lengths()
        most_sequences = math.ceil(self.settings.eval.tokens / self.dataset.seq_len / len(sources))
        parts = [evenly_spaced(source.dataset.val, most_sequences) for source in sources if source.dataset.val]
        scores: list[BitsPerByte] = []
        for samples, count in parts:
            if scores:
                between_batches()
            scores.append(bits_per_byte(self.trainer, samples, count, byte_lengths, between_batches))

        weights = [source.weight for source in sources]
        usage = {}
        if self.trainer.config.slots:
            heaviest = parts[weights.index(max(weights))]
            usage = memory_usage(self.trainer, held_out_batch(self.trainer, *heaviest, index=0))
        by_source = {source.name: score.bpb for source, score in zip(sources, scores, strict=True)}
        return Validation(of_mixture(scores, weights), usage, by_source if self.settings.data.mix else {})

    def score_core(self, between_batches: Callable[[], None]) -> CoreScore:
        """Score the tasks of `eval.core`."""
        return score_core(self._core_tasks, TrainerScorer(self.trainer), self._tokenizer, lambda *_: between_batches())

    def score_facts(self, between_batches: Callable[[], None]) -> float | None:
        """Return the share of questions on held-out facts that are answered, or None if no fact is held out."""
        assert self.facts is not None
        return held_out_accuracy(self.facts, self.settings.bank, TrainerScorer(self.trainer), between_batches)

    def state(self) -> dict[str, dict[str, Shard]]:
        """Return this rank's live tensors, in the groups in which a checkpoint holds them."""
        trainer = self.trainer
        optimizer = trainer.optimizer_state() | self._history_state(trainer.table_optimizer.history)
        return {"weights": trainer.weights(), "optimizer": optimizer, **trainer.hook.state()}

    def save(self, run: RunFolder, groups: Mapping[str, Mapping[str, Shard]] | None = None) -> None:
        """Write a checkpoint of `groups`, by default of the state, and wait for it."""
        self.wait_for_save()
        # Weights that give no finite gradient must not push the last good checkpoint out.
        self._write(run, self._provenance(), groups or self.state(), prune=not self.trainer.skipped_last)

    def save_in_background(self, run: RunFolder, on_no_room: Callable[[], None] = lambda: None) -> None:
        """Copy the state, and write the copy while training goes on. Without room for a copy, do as `save` does."""
        self.wait_for_save()
        state = self.state()
        size = sum(shard.tensor.nbytes for shards in state.values() for shard in shards.values() if shard.primary)
        if not copy_fits_in_host_memory(size, self.world):
            on_no_room()
            self.save(run)
            return
        copies = {group: snapshot(shards) for group, shards in state.items()}
        self._saving = in_background(partial(self._write, run, self._provenance(), copies, prune=True))

    def wait_for_save(self, only_if_done: bool = False) -> None:
        """Wait for the background save, if there is one, and raise what it raised."""
        saving = self._saving
        if saving is None or (only_if_done and not saving.done()):
            return
        self._saving = None
        saving.result()

    def _require_same_inputs(self) -> None:
        fingerprints = self.dataset.fingerprint, tuple(weights_of(self.dataset)), self._facts_fingerprint
        if len(set(self.world.gather(fingerprints))) > 1:
            raise DataError(
                "The ranks have opened different data or facts. Give every node the same data.path and bank.path, "
                "and leave them as they are while a job starts."
            )

    def _build_hook(self, config: ModelConfig, start: Start, device: torch.device) -> Hook:
        if config.bank:
            return BankHook(
                self.settings,
                config,
                self.facts,
                update=start.bank.update if start.bank else None,
                tokenizer=self._tokenizer,
                world=self.world,
                device=device,
            )
        if self.facts:
            return QuestionsHook(self.settings, config, self.facts)
        return Hook()

    def _history_state(self, history: History) -> dict[str, Shard]:
        return {HISTORY: Shard.whole(history.lines, primary=self.world.rank == 0)} if self.trainer.tables else {}

    def _provenance(self) -> Provenance:
        return Provenance(
            step=self.trainer.steps_done,
            updates=self.trainer.updates_done,
            model=self.trainer.config.to_stored(),
            data_fingerprint=self.dataset.fingerprint,
            tokenizer_fingerprint=self.dataset.tokenizer_fingerprint,
            conventions=self._conventions,
            facts_fingerprint=self._facts_fingerprint,
            data_weights=weights_of(self.dataset),
            branch=self.branch.to_stored() if self.branch else {},
            bank_write=self._bank_write,
        )

    def _write(
        self, run: RunFolder, provenance: Provenance, groups: Mapping[str, Mapping[str, Shard]], prune: bool
    ) -> None:
        save_checkpoint(run, provenance, groups, self.settings.flat(), self.dataset.tokenizer_path, self._savers)
        if self.world.rank == 0:
            if prune:
                run.prune(self.settings.checkpoint)
            self.on_saved(provenance.step)

    def _restore(self, start: Start) -> None:
        """Set all state: from the run's own checkpoint, or else from another model and the seed."""
        stored = _stored_state(start)
        if start.checkpoint:
            self._resume(start.checkpoint)
        else:
            self._start_anew(stored)
        self.trainer.hook.restore(stored)
        self._require_learned_groups()
        self.trainer.engine.publish()

    def _resume(self, checkpoint: Checkpoint) -> None:
        trainer = self.trainer
        checkpoint.verified(TOKENIZER)  # unused here, but damage to one file makes all suspect
        history = History(checkpoint.provenance.updates)
        load_state(checkpoint, trainer.weights() | trainer.optimizer_state() | self._history_state(history))
        trainer.table_optimizer.restore(history)
        trainer.steps_done = checkpoint.provenance.step
        trainer.updates_done = checkpoint.provenance.updates

    def _start_anew(self, stored: StoredState) -> None:
        """Take the weights that are stored, and initialise the others."""
        trainer = self.trainer
        trainer.initialise(given=stored.shapes)
        stored.fill({name: shard for name, shard in trainer.weights().items() if name in stored.shapes})
        if trainer.constants.keys() - stored.shapes.keys():
            for name, constant in new_constants(trainer.config, self._tokenizer, self._given_groups).items():
                trainer.constants[name].copy_(constant)

    def _require_learned_groups(self) -> None:
        """Refuse a map of tokens to groups that differs from the stored one. A file that is gone is not needed."""
        path = self.settings.memory.groups
        if self.trainer.config.group_size == 1 or not Path(path).expanduser().is_file():
            return
        if not np.array_equal(self._given_groups(), self.trainer.constants[GROUPS].numpy()):
            raise SettingsError(f"memory.groups={path} is not the map that the tables learned.")

    def _given_groups(self) -> np.ndarray:
        return given_groups(self.settings, self.trainer.config, self.dataset)


def _stored_state(start: Start) -> StoredState:
    """Describe the tensors of the checkpoint that a run resumes, or of the model that it starts from."""
    checkpoint, source = start.checkpoint, start.source
    if checkpoint:
        return StoredState(checkpoint.shapes, fill=partial(load_shards, checkpoint), resumes=True)
    if source is None:
        return StoredState(shapes={}, fill=lambda shards: None, resumes=False)
    # The model's config says which weights it must have, so a missing one is an error when it is filled.
    weights = named_weights(unallocated(source.config))
    shapes: dict[str, Sequence[int]] = {name: weight.shape for name, weight in weights.items()}
    if isinstance(source, CheckpointSource):
        shapes |= source.checkpoint.shapes
    return StoredState(shapes, fill=source.fill, resumes=False)
