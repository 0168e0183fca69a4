"""Ways to get a model's verdict on each target of some sequences: whole, from transformers, or spread over a job.

A verdict is a target's loss, and whether another token was likelier.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

from megatron_mome.model.boundaries import Boundaries
from megatron_mome.model.branches import Branches
from megatron_mome.model.loss import judge
from megatron_mome.model.transformer import Transformer
from megatron_mome.parallel.world import World
from megatron_mome.training.trainer import Trainer

# transformers' models that take any mask and positions, and whose head is a plain product.
_TAKE_BRANCHES = ("gpt2", "llama")

# Tokens in a batch: enough to fill a GPU, and few enough for a CPU's cache.
_GPU_BATCH_TOKENS = 16_384
_CPU_BATCH_TOKENS = 1024
# The most for a model that gives the logits of every position.
_ALL_LOGITS_BATCH_TOKENS = 4096


class Codec(Protocol):
    """What scoring needs of a tokenizer."""

    bos_id: int

    def encode(self, text: str) -> list[int]:
        """Return the text's ids, without BOS."""

    def decode(self, ids: Sequence[int]) -> str: ...


class Scorer:
    """Work is dealt out in `shares`, and ranks with the same `share` pass the same sequences.

    Every rank of `world` must call `verdicts` equally often.
    """

    takes_branches = True  # whether one sequence may hold several candidates
    longest: int | None = None  # the most tokens that the model can read

    def __init__(self, world: World, device: torch.device) -> None:
        self.world, self.device = world, device
        self.share, self.shares = world.rank, world.size
        self.batch_tokens = _GPU_BATCH_TOKENS if device.type == "cuda" else _CPU_BATCH_TOKENS

    def verdicts(self, sequences: Branches) -> Tensor | None:
        """Return the verdicts [sequences, seq, 2] on the host, or None if another rank of this share gets them."""
        with torch.no_grad():
            verdicts = self._judge(sequences.to(self.device))
        return verdicts.view(*sequences.tokens.shape, 2).cpu()

    def _judge(self, sequences: Branches) -> Tensor:
        """Return the verdicts [sequences * seq, 2] for sequences that are on the device."""
        raise NotImplementedError


class ModelScorer(Scorer):
    """Runs one of our models, of which each rank holds the whole.

    Given `start_id`, a model that was trained with packed documents kept apart is scored that way too.
    """

    def __init__(self, model: Transformer, world: World, start_id: int | None = None) -> None:
        super().__init__(world, model.device)
        self.model = model
        self._document_start = start_id if model.config.document_mask else None

    def boundaries(self, tokens: Tensor) -> Boundaries:
        """Describe packed text [sequences, seq] as the model's training would."""
        return Boundaries.of_packed(tokens, self._document_start)

    def _judge(self, sequences: Branches) -> Tensor:
        # Without branches, attention needs no mask and skips the future.
        boundaries = sequences.boundaries() if _has_branches(sequences) else self.boundaries(sequences.tokens)
        output = self.model(sequences.tokens, boundaries).flat()
        return judge(lambda places: output.at(places).logits, sequences.targets.flatten())


class TransformersScorer(Scorer):
    """Runs any causal model of transformers, of which each rank holds the whole."""

    def __init__(self, model: Any, world: World) -> None:
        super().__init__(world, model.device)
        self.model = model
        self.takes_branches = model.config.model_type in _TAKE_BRANCHES
        self.longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        if not self.takes_branches:
            self.batch_tokens = min(self.batch_tokens, _ALL_LOGITS_BATCH_TOKENS)

    def _judge(self, sequences: Branches) -> Tensor:
        tokens, targets = sequences.tokens.long(), sequences.targets.flatten()
        if not self.takes_branches:
            logits = self.model(tokens, use_cache=False).logits.flatten(0, 1)
            return judge(lambda places: logits[places], targets)

        layout = self._mask_and_positions(sequences) if _has_branches(sequences) else {}
        hidden = self.model.base_model(tokens, use_cache=False, **layout).last_hidden_state.flatten(0, 1)
        head = self.model.get_output_embeddings()
        return judge(lambda places: head(hidden[places]), targets)

    def _mask_and_positions(self, sequences: Branches) -> dict[str, Tensor]:
        dtype = self.model.dtype
        visible = sequences.boundaries().visible(window=None)  # [sequences, 1, seq, seq]
        mask = torch.where(visible, 0, torch.finfo(dtype).min).to(dtype)
        return {"attention_mask": mask, "position_ids": sequences.positions.long()}


class TrainerScorer(Scorer):
    """Runs the model of a running job, with its tables, experts and stages where they are."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.world, trainer.backend.device)
        self.trainer = trainer
        layout = trainer.layout
        self.share, self.shares = layout.data_rank, layout.data_size
        # A batch is cut into a micro-batch for each stage, and none is larger than in training.
        training_tokens = layout.micro_rows * trainer.config.context
        self.batch_tokens = layout.stages * min(self.batch_tokens, training_tokens)

    def verdicts(self, sequences: Branches) -> Tensor | None:
        with eagerly(self.trainer):
            batch = self.trainer.batcher.prepare_branches(sequences)
            verdicts = self.trainer.evaluate(batch)
        if verdicts is None:
            return None
        # Sequences that only filled up the micro-batches come last.
        count, length = sequences.tokens.shape
        return verdicts.view(-1, length, 2)[:count].cpu()


def eagerly(trainer: Trainer) -> AbstractContextManager:
    """Return a context without compiled code, for passes whose shapes or hooks would make blocks compile anew."""
    return torch.compiler.set_stance("force_eager") if trainer.backend.compile else nullcontext()


def _has_branches(sequences: Branches) -> bool:
    return bool(sequences.branch.max() > 0)
