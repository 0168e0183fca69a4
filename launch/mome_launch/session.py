"""Wires one rank's trainer to the job's data and checkpoints."""

import math
from collections.abc import Iterator
from dataclasses import asdict

import numpy as np

from megatron_mome.backend import Backend
from megatron_mome.evaluation.bpb import BitsPerByte, bits_per_byte, held_out_batch
from megatron_mome.evaluation.usage import MemoryUsage, memory_usage
from megatron_mome.parallel.world import World
from megatron_mome.settings.schema import Settings
from megatron_mome.training.loop import StepResult, run_steps
from megatron_mome.training.trainer import Trainer, model_config
from mome_checkpoints.manifest import TOKENIZER, Provenance
from mome_checkpoints.run_folder import RunFolder
from mome_checkpoints.store import load_shards, save_checkpoint
from mome_data.dataset import Dataset
from mome_data.order import SampleOrder
from mome_data.tokenizer import Tokenizer
from mome_launch.preflight import Start


class Session:
    """Every rank makes the same calls."""

    def __init__(self, settings: Settings, dataset: Dataset, start: Start, world: World, backend: Backend) -> None:
        self.settings, self.dataset, self.world = settings, dataset, world
        self.trainer = Trainer(settings, model_config(settings, dataset.vocab_size, dataset.seq_len), world, backend)
        self._order = SampleOrder(dataset.train, settings.run.seed)
        self._byte_lengths = Tokenizer.load(dataset.tokenizer_path).byte_lengths()
        self._restore(start)

    def samples(self, numbers: range) -> np.ndarray:
        return self.dataset.train.rows(self._order.rows(numbers.start, numbers.stop))

    def steps(self, last_step: int) -> Iterator[StepResult]:
        return run_steps(self.trainer, self.samples, last_step)

    def validate(self) -> tuple[BitsPerByte, dict[int, MemoryUsage]]:
        val, limit = self.dataset.val, self.settings.eval.tokens
        assert val is not None
        row_count = min(len(val), math.ceil(limit / self.dataset.seq_len) or len(val))

        def rows(numbers: range) -> np.ndarray:
            # Evenly spaced, so that a part stands for the whole split.
            return val.rows(np.arange(numbers.start, numbers.stop) * len(val) // row_count)

        score = bits_per_byte(self.trainer, rows, row_count, self._byte_lengths)
        if not self.trainer.tables:
            return score, {}
        return score, memory_usage(self.trainer, held_out_batch(self.trainer, rows, row_count, 0))

    def save(self, run: RunFolder) -> None:
        trainer, dataset = self.trainer, self.dataset
        provenance = Provenance(
            trainer.steps_done,
            trainer.updates_done,
            asdict(trainer.config),
            dataset.fingerprint,
            dataset.tokenizer_fingerprint,
        )
        groups = {"weights": trainer.weights(), "optimizer": trainer.optimizer_state()}
        save_checkpoint(run, provenance, groups, self.settings.flat(), dataset.tokenizer_path, self.world)
        if self.world.rank == 0:
            run.prune(self.settings.checkpoint)

    def _restore(self, start: Start) -> None:
        trainer = self.trainer
        if start.checkpoint is None:
            trainer.initialise()
            return
        start.checkpoint.verified(TOKENIZER)  # unused here, but damage to one file makes all suspect
        load_shards(start.checkpoint, trainer.weights() | (trainer.optimizer_state() if start.resumes else {}))
        trainer.engine.publish()
        if start.resumes:
            trainer.steps_done = start.checkpoint.provenance.step
            trainer.updates_done = start.checkpoint.provenance.updates
