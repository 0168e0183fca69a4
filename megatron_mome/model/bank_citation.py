"""Citing a fact: where a text asks for one, its value is copied token by token, for as long as the text follows it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .bank import FIELDS, Bank
from .bank_choice import FORCE, GUIDED, NULL, Choice, Guide
from .bank_question import asked_by
from .boundaries import Boundaries
from .cache import Cache, keep, layers_of_citations
from .config import ModelConfig
from .copies import Copies
from .indexer import NO_TOKEN

# The log-odds of copying. An answer is certain, also when it is sampled. A sentence may go on otherwise than with the
# value, and then costs 5 nats.
_ANSWER_ODDS, _SENTENCE_ODDS = 30.0, 5.0
# What a position begins.
_NOTHING, _SENTENCE, _ANSWER = 0, 1, 2


class Citations(NamedTuple):
    """The reads whose next token is that of a cited value."""

    reads: Tensor  # places among the reading positions
    ids: Tensor  # of the cited entries
    tokens: Tensor  # that come next
    odds: Tensor

    def put_in(self, copies: Copies) -> Copies:
        """Return copies [reads, ...] in which these reads offer their one token."""
        only_first = torch.zeros_like(copies.attention[:1])
        only_first[:, 0] = 1
        return Copies(
            odds=copies.odds.index_put((self.reads,), self.odds[:, None]),
            attention=copies.attention.index_put((self.reads,), only_first),
            ids=copies.ids.index_put((self.reads,), self.tokens[:, None]),
        )


def cite(
    config: ModelConfig,
    bank: Bank,
    tokens: Tensor,
    boundaries: Boundaries,
    cache: Cache | None,
    *,
    at: Tensor,
    choice: Choice,
    guide: Guide | None,
) -> Citations:
    """Return the citations of the places `at` among tokens [batch, seq], where the learned reader made `choice`."""
    token_layer, citation_layer = layers_of_citations(config)
    held = tokens if cache is None else keep(cache, tokens[..., None], token_layer)[..., 0]
    keys = _keys_in_document(held, at, boundaries, config.citation_reach, bank.end_id)
    recent = held.flatten()[keys].long().masked_fill(keys < 0, NO_TOKEN)  # [reads, reach], newest first

    # For each token: whether it begins a citation, and of which entry.
    begun = at.new_zeros(tokens.numel(), 2)
    begun[at] = _begun(recent, choice, guide, bank, config.bank_only_questions)
    begun = begun.unflatten(0, tokens.shape)
    if cache is not None:
        begun = keep(cache, begun, citation_layer)
    keys = keys[:, : bank.length]
    kinds, ids = begun.flatten(0, 1)[keys].unbind(2)  # [reads, length]

    # A pair of a read and a citation that began some tokens ago is live if those tokens are the value's.
    reads, copied = ((kinds != _NOTHING) & (keys >= 0)).nonzero().unbind(1)
    ids, is_answer = ids[reads, copied], kinds[reads, copied] == _ANSWER
    entries = bank.entries[ids]
    if guide is not None:
        entries = torch.where((ids == GUIDED)[:, None], guide.entry[reads], entries)
    value_length = entries[:, -1]
    next_place = (entries[:, -FIELDS:-1].sum(1) + copied).clamp(max=bank.length - 1)
    back = torch.arange(keys.shape[1], device=keys.device)
    expected = entries.gather(1, (next_place[:, None] - 1 - back).clamp(min=0))
    follows = ((expected == recent[reads, : len(back)]) | (back >= copied[:, None])).all(1)
    # An answer also copies the end token, which stands after the value. A deleted entry has no value.
    live = (follows & (copied < value_length + is_answer) & (value_length > 0)).nonzero().flatten()

    # The oldest citation of each read holds, so a value that looks like a question is still copied whole.
    live = live[reads[live] != F.pad(reads[live], (0, 1), value=-1)[1:]]
    return Citations(
        reads=reads[live],
        ids=ids[live],
        tokens=entries[live, next_place[live]].long(),
        odds=torch.where(is_answer[live], _ANSWER_ODDS, _SENTENCE_ODDS).float(),
    )


def _keys_in_document(held: Tensor, at: Tensor, boundaries: Boundaries, reach: int, start_id: Tensor) -> Tensor:
    """Return [reads, reach]: places among the tokens `held` [batch, keys], newest first, or -1 before the document."""
    batch, count = held.shape
    sequence, query = at // boundaries.queries, at % boundaries.queries
    keys = boundaries.last_keys(min(reach, count)).expand(batch, -1, -1)[sequence, query]
    places = keys.clamp(min=0) + sequence[:, None] * count
    outside = ((keys < 0) | (held.flatten()[places] == start_id)).cummax(1).values
    return places.masked_fill(outside, -1)


def _begun(recent: Tensor, choice: Choice, guide: Guide | None, bank: Bank, only_questions: bool) -> Tensor:
    """Return [reads, 2]: what each read begins, and the id of the entry that it cites."""
    names = bank.names
    begun = [[_NOTHING, NULL] for _ in range(len(recent))]
    actions = [0] * len(recent) if guide is None else guide.action.tolist()
    worth_matching = [
        read
        for read, token in enumerate(recent[:, 0].tolist())
        if token != NO_TOKEN and actions[read] in (0, FORCE) and names.may_end_wording(token)
    ]
    for read, newest_first in zip(worth_matching, recent[worth_matching].tolist(), strict=True):
        text = names.spellings.text([token for token in reversed(newest_first) if token != NO_TOKEN])
        asked = asked_by(text, names, only_questions)
        if asked is None:
            continue
        if asked.is_unlisted or actions[read] == FORCE:
            cited = int(choice.ids[read])
        else:
            cited = NULL if asked.fact is None else asked.fact
        begun[read] = [_ANSWER if asked.is_question else _SENTENCE, cited]
    return recent.new_tensor(begun).view(-1, 2)
