"""Facts as questions. Each field is encoded by itself, so that a prompt holds an entry's own tokens."""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from megatron_mome.bank.entries import UNKNOWN, Entry, Ids, encode_field
from megatron_mome.bank.fact_set import ANY_RELATION, Pattern
from mome_data.tokenizer import Tokenizer

# Every model that is trained on facts knows these.
PLAIN = {"object": "[X] | [R] =", "relation": "[X] | ? | [Y] =", "verification": "[X] | [R] | [Y] ?"}
_NOISE, _REORDERED_NOISE = 0.1, 0.3
_PLACES = {"[X]": 0, "[R]": 1, "[Y]": 2}


class Wording(NamedTuple):
    parts: tuple[Ids | int, ...]  # fixed ids, or the number of a field
    ending: Ids  # follows the answer

    def prompt(self, entry: Entry) -> list[int]:
        return [token for part in self.parts for token in (entry[part] if isinstance(part, int) else part)]

    def jumbled(self, draw: random.Random, vocabulary: Sequence[int], reorder: bool) -> "Wording":
        """With some of its own tokens dropped or replaced, so that a model copes with wordings that it never saw.

        The last token stays, since it calls for the answer. `reorder` also shuffles the parts, with noise between them.
        """

        def noise(most: int) -> Ids:
            return tuple(draw.choices(vocabulary, k=draw.randint(0, most)))

        def jumble(ids: Ids) -> Ids:
            share = _REORDERED_NOISE if reorder else _NOISE
            return tuple(new for token in ids for new in (noise(2) if draw.random() < share else (token,)))

        *parts, last = self.parts
        ending = last if isinstance(last, int) else last[-1:]
        parts += [] if isinstance(last, int) else [last[:-1]]
        parts = [part if isinstance(part, int) else jumble(part) for part in parts]
        if reorder:
            parts += [noise(3), noise(3)]
            draw.shuffle(parts)
        return self._replace(parts=(*parts, ending))


class Wordings:
    """A pattern is a question with a blank for the value or, with `sentences`, its start up to the value."""

    def __init__(self, tokenizer: Tokenizer, patterns: Sequence[Pattern] = (), sentences: bool = False) -> None:
        self.tokenizer, self.end = tokenizer, (tokenizer.bos_id,)
        self.plain = {task: self.parse(text, self.end) for task, text in PLAIN.items()}
        self.unknown, self.yes, self.no, self._stop = (encode_field(w, tokenizer) for w in (UNKNOWN, "yes", "no", ";"))
        self._given: dict[tuple[Ids, bool], list[Wording]] = defaultdict(list)
        for relation, text, held_out in patterns:
            before, _, after = text.partition("[Y]")
            if sentences and "[X]" in before and not before.rstrip().endswith("[X]"):
                wording = self.parse(before, tuple(tokenizer.encode(after.replace(" .", ".") or "."))[:1])
            elif sentences:
                continue
            else:
                wording = self.parse(text.replace("[Y]", "_").rstrip() + " =", self.end)
            self._given[() if relation == ANY_RELATION else encode_field(relation, tokenizer), held_out].append(wording)

    def given(self, relation: Ids, held_out: bool = False) -> list[Wording]:
        return self._given.get((relation, held_out), []) + self._given.get(((), held_out), [])

    def retrieved(self, entry: Entry | None) -> list[int]:
        """For the control that has its fact in the prompt."""
        return [*(self.unknown if entry is None else (*entry.value, *self._stop, *entry.relation)), *self._stop]

    def parse(self, text: str, ending: Ids) -> Wording:
        """Return the wording of a text with [X], [R] and [Y], whose answer is followed by `ending`."""
        pieces = re.split(r" ?(\[[XRY]\])", " " + text.strip())
        parts = (
            _PLACES[piece] if piece in _PLACES else tuple(self.tokenizer.encode(piece)) for piece in pieces if piece
        )
        return Wording(tuple(parts), ending)
