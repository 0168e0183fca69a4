"""Builds a folder of facts from the user's files. It needs no torch."""

import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_mome.bank.entries import ALIAS, UNKNOWN, WORDING, Entry, Fact, encode_fact, entry_length
from megatron_mome.bank.fact_files import FACT_COLUMNS, NAME_COLUMNS, WORDING_COLUMNS, Columns, read_records
from megatron_mome.bank.fact_set import ANY_RELATION, TEXT, FactSet, Pattern
from megatron_mome.bank.python_facts import python_facts
from megatron_mome.bank.questions import PLAIN
from megatron_mome.settings.bank import LONGEST_ENTRY, PYTHON_FACTS
from mome_data.bpe import train_bpe
from mome_data.errors import DataError
from mome_data.prepare import prepare
from mome_data.tokenizer import Tokenizer

_EVERY_HELD_OUT_PATTERN = 5
# A sequence has room for the longest fact, in a wording of so many tokens.
_WORDING_TOKENS, _SHORTEST_SEQUENCE = 32, 64


@dataclass(frozen=True)
class BankInputs:
    files: Sequence[Path]
    templates: Path | None = None
    names: Sequence[Path] = ()
    tokenizer: str | Path | None = None
    vocab_size: int = 8192
    length: int = 0  # 0: it follows from the facts
    held_out: float = 0.1


@dataclass
class BankReport:
    facts: int = 0
    subjects: int = 0
    relations: int = 0
    repeated: int = 0
    first: str = ""
    refused: list[dict[str, str]] = field(default_factory=list)  # each with its source and a reason


class ReadInputs(NamedTuple):
    facts: dict[Fact, tuple[str, str]]  # each one's place in its file, and its source
    patterns: list[Pattern]
    report: BankReport  # so far


def read_inputs(inputs: BankInputs) -> ReadInputs:
    """Read the facts and wordings as text. Nothing is written yet."""
    report = BankReport()
    names = {key: name for path in inputs.names for _, (key, name) in _whole_records(path, NAME_COLUMNS)}
    read: dict[Fact, tuple[str, str]] = {}
    for path in inputs.files:
        for line, fields, source, problem in read_records(path, FACT_COLUMNS):
            place = f"{path.name}:{line}"
            if problem:
                report.refused.append({"source": place, "reason": problem})
            elif (fact := Fact(*(names.get(text, text) for text in fields))) in read:
                report.repeated += 1
            else:
                read[fact] = place, source or place
    patterns = list(_patterns(inputs.templates, names, {fact.relation for fact in read})) if inputs.templates else []
    return ReadInputs(read, patterns, report)


def write_fact_set(read: ReadInputs, inputs: BankInputs, folder: Path) -> BankReport:
    """Encode the facts and wordings, and save those that fit an entry in an empty folder."""
    facts, patterns, report = read
    _require_facts(facts, inputs, report)
    text = _text_without_names({fact.relation for fact in facts}, patterns)
    tokenizer = Tokenizer.find(inputs.tokenizer) if inputs.tokenizer else Tokenizer(train_bpe(text, inputs.vocab_size))

    # A wording is an entry too, so that the model's exact match has it and a user can change it.
    templates = inputs.templates.name if inputs.templates else ""
    wordings = {Fact(pattern.relation, WORDING, pattern.text): (templates, templates) for pattern in patterns}
    sources: dict[Entry, str] = {}
    for fact, (place, source) in (facts | wordings).items():
        try:
            sources[encode_fact(fact, tokenizer, inputs.length or LONGEST_ENTRY)] = source
        except DataError as error:
            report.refused.append({"source": place, "reason": f"{fact}: {error}"})
    longest = max((entry.size for entry in sources), default=0)
    length = inputs.length or entry_length(longest, by_byte=not inputs.tokenizer)
    rows = np.array([entry.row(length, tokenizer.bos_id) for entry in sources], np.int32)
    fact_set = FactSet(rows, list(sources.values()), patterns, inputs.held_out, tokenizer)
    entries = fact_set.statements
    _require_facts(entries, inputs, report)

    _prepare_text(text, tokenizer, length, folder / TEXT)
    fact_set.save(folder)
    report.facts, report.first = len(entries), str(entries[0].text(tokenizer))
    report.subjects = len({entry.subject for entry in entries})
    report.relations = len({entry.relation for entry in entries})
    return report


def measure_facts(path: str) -> tuple[int, int]:
    """Return how many facts the file in bank.path has, and the most tokens that any tokenizer can make of one."""
    if path == PYTHON_FACTS:
        facts = [[str(field) for field in fact] for fact in python_facts()]
    else:
        facts = [record.fields for record in read_records(Path(path).expanduser(), FACT_COLUMNS)]
    # A space begins each field, and the end token follows the last.
    return len(facts), max((len(" ".join(fields).encode()) + 2 for fields in facts), default=0)


def _require_facts(facts: Sized, inputs: BankInputs, report: BankReport) -> None:
    if not facts:
        why = "".join(f" {each['source']}: {each['reason']}." for each in report.refused[:3])
        raise DataError(f"{', '.join(map(str, inputs.files))} holds no usable fact.{why}")


def _whole_records(path: Path, columns: Columns) -> Iterator[tuple[int, list[str]]]:
    for line, fields, _, problem in read_records(path, columns):
        if problem:
            raise DataError(f"Line {line} of {path} cannot be used: {problem}.")
        yield line, fields


def _patterns(path: Path, names: dict[str, str], relations: set[str]) -> Iterator[Pattern]:
    counts: dict[str, int] = defaultdict(int)
    for line, (relation, text) in _whole_records(path, WORDING_COLUMNS):
        if "[X]" not in text or text.count("[Y]") > 1:
            raise DataError(f"Line {line} of {path} needs [X] for the subject, and at most one [Y] for the value.")
        relation = names.get(relation, relation)
        counts[relation] += 1
        yield Pattern(relation, text, counts[relation] % _EVERY_HELD_OUT_PATTERN == 0)
    if relations and ANY_RELATION not in counts and relations.isdisjoint(counts):
        raise DataError(f"{path} has no wording for any of the facts' relations, such as {min(relations)!r}.")


def _text_without_names(relations: set[str], patterns: list[Pattern]) -> list[str]:
    """Return the lines to train a tokenizer on. It learns no subject or value, so it cannot give away a deleted one."""
    wordings = [*PLAIN.values(), *(pattern.text for pattern in patterns if not pattern.held_out)]
    lines = [f"{UNKNOWN} {ALIAS} {WORDING} yes no _ ;", *sorted(relations), *wordings]
    return [re.sub(r" ?\[[XRY]\]", "", " " + line) for line in lines]


def _prepare_text(lines: list[str], tokenizer: Tokenizer, length: int, out: Path) -> None:
    """Write the data set that gives a run without other text its tokenizer and its sequence length."""
    seq_len = max(_SHORTEST_SEQUENCE, length + _WORDING_TOKENS)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "wordings.jsonl")
        # Each line has a token at least, so these fill a sequence.
        document = "\n".join(islice(cycle(lines), max(len(lines), seq_len)))
        source.write_text(json.dumps({"text": document}) + "\n")
        prepare([source], out, tokenizer=tokenizer, seq_len=seq_len, held_out_bytes=0, drop_unencodable=True, workers=1)
