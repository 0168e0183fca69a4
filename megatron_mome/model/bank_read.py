"""One read of the bank: choose an entry, attend over its tokens, add that to the state, and offer them for copying."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .bank import FIELDS, Bank, fields_of
from .bank_choice import GUIDED, NULL, Choice, ContentChoice, Guide, Rules, pooled
from .bank_citation import cite
from .bank_codes import KEY_WIDTH, span_starts
from .bank_slots import SlotChoice
from .bank_span_copy import SpanCopy
from .bank_weights import BankLayer, bank_embedding, projection
from .bank_window import Window, window_of
from .boundaries import Boundaries
from .cache import Cache, layer_of_bank_read
from .config import ModelConfig
from .copies import Copies
from .extra_loss import WithLoss
from .ops import Ops, norm
from .weights import ZERO, Constant, Linear, Weight

# How many of the context's last tokens are compared with those before each token of an entry.
_LONGEST_RUN = 4
_NEVER = -30.0  # as log-odds of copying


class BankUse(NamedTuple):
    bank: Bank
    guide: Guide | None = None
    rules: Rules = Rules()


class BankRead(BankLayer):
    def __init__(self, config: ModelConfig, ops: Ops, layer: int) -> None:
        super().__init__(config, ops)
        self.layer, self.mode, self.length = layer, config.bank, config.bank_length
        self.last = layer == config.layers - 1
        # After the blocks' own, and the one that keeps tokens for an indexer.
        self.cache_layer = layer_of_bank_read(config, layer)
        # Called with the places [batch * seq] that read, their choice, and the entries' embedding.
        self.observer: Callable[[Tensor, Choice, Tensor], None] | None = None
        self.by_slot = SlotChoice(config, ops) if self.mode == "slot" else None
        self.by_content = ContentChoice(config, ops) if self.mode == "content" else None
        self.span_copy = SpanCopy(config, ops) if self.last and config.bank_copy_spans else None
        joined = config.width + KEY_WIDTH
        self.declare(
            {
                # Not the model's own embedding, which only the first pipeline stage holds.
                "entry_embedding": bank_embedding(config.padded_vocab, KEY_WIDTH),
                "fuse_swish": projection(config.width, joined),
                "fuse_up": projection(config.width, joined),
                "fuse_down": Linear((config.width, joined), start=ZERO, group="matrix"),
            }
        )
        if self.mode != "slot":
            tags = bank_embedding((FIELDS + 1) * self.length + _LONGEST_RUN + 4, KEY_WIDTH)
            self.declare({"tag_embedding": tags, "pointer": projection(KEY_WIDTH, config.width)})
        self.offers_copies = self.last and self.mode != "slot"
        if self.offers_copies:
            # In a trained model, copying starts too unlikely to change its predictions much.
            bias = Weight((1,), start=ZERO, start_if_added=Constant(-6.0), group="vector")
            self.declare({"copy_gate": Linear((1, joined), start=ZERO, group="matrix"), "copy_bias": bias})

    def forward(
        self, x: Tensor, tokens: Tensor, boundaries: Boundaries, cache: Cache | None, use: BankUse
    ) -> tuple[Tensor, Copies | None]:
        """Return the new state and, from the last read, the tokens that it offers for copying."""
        bank, guide, rules = use
        at = torch.arange(tokens.numel(), device=x.device)
        if guide is not None:
            at = guide.wanted.flatten().nonzero().flatten() if self.last else at
            guide = guide.take(at)
            guide = guide._replace(seed=guide.seed + (self.layer << 52))
        normed, embedding = norm(x), self.entry_embedding.float()
        state = normed.flatten(0, 1).index_select(0, at)
        if self.by_slot is not None:
            choice = self.by_slot(state, embedding, bank, guide, rules)
            read = pooled(choice.entries, embedding)
        else:
            marks, window = self._look_back(normed, tokens, at, boundaries, cache, bank)
            if self.by_content is None:
                choice = _start_of_prompt(window, self.length)
            else:
                choice = self.by_content(state, marks, window, embedding, bank, guide, rules)
            read, attention = self._attend(state, choice, window, embedding, bank)
        spans = citations = None
        if self.span_copy is not None:
            spans = self.span_copy(state, window.tokens, choice.ids == NULL, bank, guide, rules)
        if self.last and bank.spellings is not None and not rules.loss_scale:  # training is for the learned reader
            citations = cite(self.config, bank, tokens, boundaries, cache, at=at, choice=choice, guide=guide)
        if self.observer is not None:
            ids = choice.ids if spans is None else torch.where(choice.ids == NULL, spans.spans_read(), choice.ids)
            ids = ids if citations is None else ids.index_put((citations.reads,), citations.ids)
            self.observer(at, choice._replace(ids=ids), embedding)
        read = norm(read + choice.soft, eps=1e-2).to(x.dtype)  # an empty entry must not blow up its gradient
        joined = torch.cat([state, read], 1)
        fused = torch.cat([F.silu(self.fuse_swish(joined)) * self.fuse_up(joined), read], 1)
        # Where it reads no entry, a pretrained model is left as it was.
        is_idle = ((choice.ids == NULL) & self.config.bank_sentences)[:, None]
        change = self.fuse_down(fused).to(x.dtype).masked_fill(is_idle, 0)
        x = x.flatten(0, 1).index_add(0, at, change).view(x.shape)
        if rules.loss_scale and choice.losses.requires_grad:
            counted = choice.losses if guide is None else choice.losses * guide.wanted
            x = WithLoss.apply(x, counted.sum() * rules.loss_scale)
        if not self.offers_copies:
            return x, None
        odds = (self.copy_gate(fused).float() + self.copy_bias).masked_fill(is_idle, _NEVER)
        offered = Copies(odds, attention.float(), choice.entries[:, :-FIELDS].long())
        if spans is not None:
            offered = offered.joined_with(spans.copies)
        if citations is not None:
            offered = citations.put_in(offered)
        everywhere = (part.new_zeros(tokens.numel(), part.shape[1]).index_copy(0, at, part) for part in offered)
        return x, Copies(*(part.unflatten(0, tokens.shape) for part in everywhere))

    def _look_back(
        self, normed: Tensor, tokens: Tensor, at: Tensor, boundaries: Boundaries, cache: Cache | None, bank: Bank
    ) -> tuple[Tensor, Window]:
        """The marks of all keys, cached or new, and each reading position's window on them."""
        ids = tokens[..., None].float()  # exact: a cache holds one type
        marks = ids if self.by_content is None else self.by_content.marks(normed)
        if cache is not None:
            marks, ids = (part[:, 0] for part in cache.update(marks[:, None], ids[:, None], self.cache_layer))
        return marks.flatten(0, 1), window_of(ids[..., 0].long(), at, boundaries, bank.end_id)

    def _attend(
        self, state: Tensor, choice: Choice, window: Window, embedding: Tensor, bank: Bank
    ) -> tuple[Tensor, Tensor]:
        """What the position reads of its entry, and its attention to each token there."""
        entries = choice.entries.long()
        # Entries have room to spare, so the columns that none of these uses are left out.
        used = 1 + int(F.pad(entries[:, -FIELDS:].sum(1), (0, 1)).max())
        entries = torch.cat([entries[:, :used], entries[:, -FIELDS:]], 1)
        ids, lengths, fields = entries[:, :-FIELDS], entries[:, -FIELDS:], fields_of(entries)
        places = torch.arange(used, device=ids.device)
        starts = F.pad(lengths.cumsum(1), (1, 0))
        # Where the context ends as the entry does before a token, that token is the one to go on with.
        recent = F.pad(window.tokens, (_LONGEST_RUN, 0), value=-1)[:, None, -_LONGEST_RUN:]
        before = F.pad(ids, (_LONGEST_RUN, 0), value=-2).unfold(1, _LONGEST_RUN, 1)[:, :-1]
        runs = (before == recent).flip(2).cumprod(2).sum(2)
        named = 0 if self.config.bank_exact_match else _names_value(window, choice, bank)
        status = torch.where(choice.ids == NULL, 2, named)[:, None].expand_as(runs)
        first = (FIELDS + 1) * self.length
        tags = [
            fields * self.length + places - starts.gather(1, fields),
            first + runs,
            first + _LONGEST_RUN + 1 + status,
        ]
        tagged = F.embedding_bag(torch.stack(tags, 2).flatten(0, 1), self.tag_embedding.float(), mode="sum")
        tokens = norm(F.embedding(ids, embedding) + tagged.unflatten(0, ids.shape))
        logits = (tokens * self.pointer(state).float()[:, None]).sum(2) * KEY_WIDTH**-0.5
        attention = logits.masked_fill(places > starts[:, -1:], -torch.inf).softmax(1)
        return (attention[..., None] * tokens).sum(1), F.pad(attention, (0, self.length - used))


def _names_value(window: Window, choice: Choice, bank: Bank) -> Tensor:
    """Return 1 where the context spells out the chosen entry's value. Models without the exact match are told so."""
    values = bank.index.describe(choice.entries).hashes[:, 2:]
    positions = torch.arange(len(values), device=values.device)
    return span_starts(window.running, positions, values, choice.entries[:, -1:]).amax((1, 2)).long()


def _start_of_prompt(window: Window, length: int) -> Choice:
    """For the control that has its fact in the prompt: the same pointer, over the document's first tokens."""
    count = (window.tokens >= 0).sum(1, keepdim=True)
    places = window.tokens.shape[1] - count + torch.arange(length, device=count.device)
    ids = F.pad(window.tokens, (0, length)).gather(1, places)
    entries = torch.cat([ids, F.pad(count.clamp(max=length - 1), (FIELDS - 1, 0))], 1).int()
    nothing = count.new_zeros(len(count), dtype=torch.float32)
    return Choice(torch.full_like(count[:, 0], GUIDED), entries, nothing, nothing[:, None], nothing)
