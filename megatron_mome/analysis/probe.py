"""A model that has a router, with its tokenizer: what every analysis runs text through."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor, nn

from megatron_mome.analysis.routes import Routes, recording, routed_model
from megatron_mome.analysis.words import Mention, find_mention
from megatron_mome.evaluation.packing import Candidate, Row, batches, branched_row, stack
from megatron_mome.evaluation.scorers import ModelScorer
from megatron_mome.evaluation.text import TextRows
from megatron_mome.model.branches import Branches
from megatron_mome.model.layer import named_weights, stored_name
from megatron_mome.model.loss import UNSCORED
from megatron_mome.model.output import Output
from megatron_mome.model.rows import token_rows
from megatron_mome.model.transformer import Transformer, unallocated
from megatron_mome.parallel.world import World
from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.stored_config import read_config
from mome_data.tokenizer import Tokenizer

# Token ids in sequences that overlap by one, as `Probe.text` gives them.
Text = Iterable[Sequence[int]]


class Probe:
    """Runs sentences and texts through one of our models, or through an export that transformers has loaded."""

    def __init__(self, model: nn.Module, tokenizer: Tokenizer) -> None:
        self.model, self.tokenizer = _own_model(model), tokenizer
        self.config, self.device = self.model.config, self.model.device
        self.longest = self.config.longest_input
        scorer = ModelScorer(self.model, World(), tokenizer.bos_id)
        self._batch_tokens, self._boundaries = scorer.batch_tokens, scorer.boundaries

    def mentions(self, word: str, sentences: Sequence[str]) -> list[Mention]:
        """Find the word in each sentence. A sentence that is too long for the model is refused."""
        mentions = [find_mention(self.tokenizer, word, sentence) for sentence in sentences]
        for number, mention in enumerate(mentions, 1):
            if len(mention.tokens) > self.longest:
                raise SettingsError(
                    f"Sentence {number} has {len(mention.tokens):,} tokens, and this model reads at most "
                    f"{self.longest:,}; shorten it."
                )
        return mentions

    def routes(self, mentions: Sequence[Mention]) -> Routes:
        """Return the route of each mention's last token, on the host."""
        # The last token of a sequence is only a target, so one is added after the word.
        sequences = [self._sequence([*each.tokens[: each.place + 1], self.tokenizer.bos_id]) for each in mentions]
        parts, order = [], []
        for indices in batches(sequences, self._batch_tokens):  # by length, and so out of order
            batch = self._stack([sequences[index] for index in indices])
            length = batch.tokens.shape[1]
            flat_places = [at * length + mentions[index].place for at, index in enumerate(indices)]
            parts.append(self.record(batch)[flat_places])
            order += indices
        return Routes.joined(parts)[torch.tensor(order).argsort()].cpu()

    def text(self, documents: Iterable[str]) -> Text:
        """Tokenize one document or several, and cut them into sequences of the model's context."""
        if isinstance(documents, str):
            documents = [documents]
        return TextRows(documents, self.tokenizer, self.config.context, 0)

    def batches(self, text: Text) -> Iterator[Branches]:
        """Yield the text in batches on the model's device. Padding has a negative `branch`."""
        sequences = iter(text)
        count = 1  # until a sequence's length is known
        while some := list(islice(sequences, count)):
            yield self._stack([self._sequence(tokens) for tokens in some])
            count = max(1, self._batch_tokens // max(map(len, some)))

    def run(self, batch: Branches) -> Output:
        """Run a batch, with its documents kept apart if the model was trained so."""
        return self.model(batch.tokens, self._boundaries(batch.tokens))

    @torch.no_grad()
    def record(self, batch: Branches) -> Routes:
        """Return the routes of a batch's tokens, flattened."""
        with recording(self.model) as passes:
            self.run(batch)
        return passes[0]

    def table_rows(self, tokens: Tensor) -> Tensor:
        """Return the table's row that each of `tokens` [..., seq] reads."""
        sequences = tokens.to(self.device).view(-1, tokens.shape[-1])
        return token_rows(sequences, self.config, self._boundaries(sequences), self.model.constants).view(tokens.shape)

    def spell(self, tokens: Iterable[int]) -> list[str]:
        return [self.tokenizer.decode([token]) or "<special>" for token in tokens]

    def _sequence(self, tokens: Sequence[int]) -> Row:
        return branched_row([Candidate(tokens, 1)])

    def _stack(self, sequences: Sequence[Row]) -> Branches:
        batch = stack([sequence.fields for sequence in sequences])
        batch.targets.masked_fill_(batch.targets == self.tokenizer.bos_id, UNSCORED)
        return batch.to(self.device)


def _own_model(model: nn.Module) -> Transformer:
    """Return our model, which for an export in transformers is built around the same weights."""
    inner = routed_model(model)
    if inner is model:
        return inner
    own = unallocated(read_config(cast(Any, model).config.shape))
    weights = named_weights(inner)
    weights[own.embedding_name] = inner.input_matrix
    if "head" not in weights and not own.config.tied:
        weights["head"] = cast(Any, model).lm_head.weight
    for name in own.config.table_layers:
        table = attrgetter(name)(inner)
        if isinstance(table, nn.Module):  # In the code that export 2 carries, it is a bare weight.
            own.set_submodule(name, table)
    for path in own.state_dict():
        owner, _, attribute = path.rpartition(".")
        setattr(own.get_submodule(owner), attribute, weights[stored_name(path)])
    return own
