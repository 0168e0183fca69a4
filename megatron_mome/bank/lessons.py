"""Training sequences for a run with a bank or with facts. Each is a function of the seed and its sample number."""

import random
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from megatron_mome.bank.entries import Entry, Ids, row_width
from megatron_mome.bank.fact_set import FactSet
from megatron_mome.bank.questions import Wording, Wordings
from megatron_mome.model.bank_choice import HIDE, OFFER
from megatron_mome.model.loss import UNSCORED
from megatron_mome.settings.bank import BankSettings
from megatron_mome.settings.fields import SettingsError
from megatron_mome.training.hook import Text

_PLAIN_SHARE, _RENAMED_SHARE, _REORDERED_SHARE = 0.25, 0.2, 0.2
# How many questions may be too long for what is left of a sequence, before it counts as full or as too short for any.
_MISSES_WHEN_FULL, _MISSES_WHEN_EMPTY = 2, 100
_LARGEST_INT64 = 2**63 - 1


class GuidedSequences(NamedTuple):
    """Sequences [n, seq, ...] with their targets and the fields of a Guide."""

    inputs: np.ndarray
    targets: np.ndarray
    action: np.ndarray
    entry: np.ndarray
    seed: np.ndarray
    origin: np.ndarray


class Lesson(NamedTuple):
    prompt: list[int]
    answer: Ids
    entry: Entry
    action: int


class Lessons:
    """Draws questions on the facts that are not held out."""

    def __init__(self, facts: FactSet, settings: BankSettings, seed: int) -> None:
        self.settings, self.seed, self.length = settings, seed, facts.length
        self.wordings = Wordings(facts.tokenizer, facts.patterns, settings.sentences)
        self.entries = facts.split(held_out=False)
        if not self.entries:
            raise SettingsError("Every fact is held out; build the bank with a lower --held-out.")
        self.values: dict[Ids, list[Ids]] = defaultdict(list)
        for entry in self.entries:
            self.values[entry.relation].append(entry.value)
        self._true = set(facts.entries)
        self._vocabulary = np.flatnonzero(facts.tokenizer.byte_lengths()).tolist()

    def draw(self, draw: random.Random) -> Lesson:
        settings, wordings = self.settings, self.wordings
        pick = random.Random(f"{self.seed} {draw.randrange(settings.samples)}") if settings.samples else draw
        entry, task = pick.choice(self.entries), pick.choice(settings.tasks)
        given = wordings.given(entry.relation) if task == "object" else []
        reorder = not settings.sentences and draw.random() < _REORDERED_SHARE
        plain = not given or pick.random() < _PLAIN_SHARE
        wording = wordings.plain[task] if plain else pick.choice(given).jumbled(draw, self._vocabulary, reorder)
        # A model without a content search could not know what was changed.
        sees_entry = settings.mode in ("content", "prompt")
        hidden = sees_entry and draw.random() < settings.hide
        if sees_entry and not (hidden and wording.ending != wordings.end):
            entry = self._renamed(entry, draw, plain)
        prompt, answer = self._ask(entry, task, wording, pick)
        if hidden and wording.ending == wordings.end:  # a plain sentence goes on as the model itself would
            answer = wordings.unknown
        if settings.mode == "prompt":
            prompt = wordings.retrieved(None if hidden else entry) + prompt
        action = (HIDE if hidden else OFFER) if settings.mode == "content" else 0
        return Lesson(prompt, (*answer, *wording.ending), entry, action)

    def _ask(self, entry: Entry, task: str, wording: Wording, draw: random.Random) -> tuple[list[int], Ids]:
        """Return the prompt and the answer. Half of the claims to verify have another value of the relation."""
        if task != "verification":
            return wording.prompt(entry), entry.value if task == "object" else entry.relation
        claim = entry._replace(value=draw.choice(self.values.get(entry.relation) or [self._name(draw)]))
        if draw.random() < 0.5 or claim == entry or claim in self._true:
            return wording.prompt(entry), self.wordings.yes
        return wording.prompt(claim), self.wordings.no

    def _renamed(self, entry: Entry, draw: random.Random, relation_is_asked: bool) -> Entry:
        """Return the entry with fields that are new in this sample, so that learning facts by heart does not pay."""
        shares = _RENAMED_SHARE, _RENAMED_SHARE * relation_is_asked, self.settings.swap
        renamed = Entry(
            *(self._name(draw) if draw.random() < share else ids for ids, share in zip(entry, shares, strict=True))
        )
        return renamed if renamed.size <= self.length else entry

    def _name(self, draw: random.Random) -> Ids:
        """Return some fact's subject or value, or else random tokens."""
        if draw.random() < 0.5:
            return draw.choice(draw.choice(self.entries)[::2])
        return tuple(draw.choices(self._vocabulary, k=draw.choice((1, 1, 2, 2, 3, 4, 6))))


class GuidedSamples:
    """A share of the sample numbers are sequences of questions. The others are text, in its usual order."""

    def __init__(self, lessons: Lessons | None, share: float, seq_len: int, length: int, seed: int) -> None:
        self._lessons, self._share = lessons, share if lessons else 0.0
        self._seq_len, self._length, self._seed = seq_len, length, seed

    def __call__(self, numbers: range, read_text: Text) -> GuidedSequences:
        shape, places = (len(numbers), self._seq_len), np.arange(self._seq_len)
        lessons_before = (np.arange(numbers.start, numbers.stop + 1) * self._share).astype(np.int64)
        is_text = np.diff(lessons_before) == 0
        token_numbers = np.array(numbers, np.int64)[:, None] * self._seq_len + places
        seed_bits = (self._seed << 32) & _LARGEST_INT64
        sequences = GuidedSequences(
            inputs=np.zeros(shape, np.int32),
            targets=np.full(shape, UNSCORED, np.int32),
            action=np.zeros(shape, np.int32),
            entry=np.zeros((*shape, row_width(self._length)), np.int32),
            seed=token_numbers ^ seed_bits,
            origin=np.full(shape, -1, np.int64),
        )
        if is_text.any():
            text, indices = read_text(range(numbers.start - lessons_before[0], numbers.stop - lessons_before[-1]))
            sequences.inputs[is_text], sequences.targets[is_text] = text[:, :-1].clip(0), text[:, 1:]
            sequences.origin[is_text] = indices[:, None] * self._seq_len + places
        for index in np.flatnonzero(~is_text):
            self._fill(GuidedSequences(*(part[index] for part in sequences)), numbers[index])
        return sequences

    def _fill(self, sequence: GuidedSequences, number: int) -> None:
        """Write questions one after another, each as a document, with only the answers scored."""
        assert self._lessons is not None
        draw, end_id = random.Random(f"{self._seed} row {number}"), self._lessons.wordings.end[0]
        used = misses = 0
        while misses < (_MISSES_WHEN_FULL if used else _MISSES_WHEN_EMPTY):
            prompt, answer, entry, action = self._lessons.draw(draw)
            tokens = [end_id, *prompt, *answer[:-1]]
            if used + len(tokens) > self._seq_len:
                misses += 1
                continue
            sequence.inputs[used : used + len(tokens)] = tokens
            used += len(tokens)
            scored = slice(used - len(answer), used)
            sequence.targets[scored] = answer
            sequence.action[scored] = action
            sequence.entry[scored] = entry.row(self._length, end_id)
            if answer[-1] != end_id:
                # What follows a sentence's value is text. A read there would put a full stop after every such name.
                sequence.action[used - 1] = 0
        if not used:
            raise SettingsError(
                f"Questions do not fit sequences of {self._seq_len} tokens; prepare data with longer ones."
            )
