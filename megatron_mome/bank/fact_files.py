"""Reads facts, names and wordings from CSV, TSV and JSONL files."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from megatron_mome.bank.entries import tidy
from mome_data.errors import DataError

# Each field, and the column names that stand for it.
Columns = Mapping[str, Sequence[str]]
FACT_COLUMNS: Columns = {
    "subject": ("subject", "sub_label", "head", "entity"),
    "relation": ("relation", "predicate", "property", "attribute"),
    "value": ("value", "object", "obj_label", "tail", "answer"),
}
NAME_COLUMNS: Columns = {"id": ("id",), "name": ("name", "label")}
WORDING_COLUMNS: Columns = {"relation": FACT_COLUMNS["relation"], "pattern": ("pattern", "template", "question")}
# Such as the NUL that pads a fixed-width export. It cannot be seen, and would make another name.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class Record(NamedTuple):
    line: int
    fields: list[str]
    source: str = ""
    problem: str = ""  # why there are no fields


def read_records(path: Path, columns: Columns) -> Iterator[Record]:
    """A table without a header has just those columns, in that order. A `source` column is kept too."""
    kinds = {suffix.lower() for suffix in path.suffixes[-2:]}
    if not kinds & {".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json"}:
        raise DataError(f"Cannot tell from its name what {path} holds. Save it as .csv, .tsv or .jsonl.")
    try:
        with io.TextIOWrapper(pa.input_stream(str(path)), "utf-8-sig", newline="") as lines:
            is_json = kinds & {".jsonl", ".ndjson", ".json"}
            records = _json_records(path, lines, columns) if is_json else _table_records(path, lines, columns)
            for record in records:
                if control := _CONTROL_CHARACTER.search("".join(record.fields)):
                    yield Record(record.line, [], problem=f"it holds the control character U+{ord(control[0]):04X}")
                else:
                    yield record
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8).") from error
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error}") from error


def _json_records(path: Path, lines: Iterator[str], columns: Columns) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = {_plain(key): value for key, value in json.loads(line, parse_float=str, parse_int=str).items()}
        except (ValueError, AttributeError) as error:
            raise DataError(f"Line {number} of {path} is not one JSON object in UTF-8, as JSONL needs.") from error
        keys = _find(list(row), columns)
        if None in keys:
            yield Record(number, [], problem=f"it has the fields {', '.join(row)}, and needs {', '.join(columns)}")
            continue
        *names, values = (list(row.values())[key] for key in keys if key is not None)
        for value in values if isinstance(values, list) and values else [values]:
            if any(isinstance(field, list | dict) for field in (*names, value)):
                yield Record(number, [], problem="one of its fields is not text")
            else:
                yield Record(number, [_text(field) for field in (*names, value)], _text(row.get("source")))


def _table_records(path: Path, lines: Iterator[str], columns: Columns) -> Iterator[Record]:
    skipped, first = next(((n, line) for n, line in enumerate(lines) if line.strip() and line[:4] != "sep="), (0, ""))
    if "\0" in first:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8).")
    # Spreadsheets write semicolons where the comma is the decimal mark.
    widths = {mark: len(next(csv.reader([first], delimiter=mark, skipinitialspace=True), [])) for mark in "\t;,"}
    delimiter = next((mark for mark, width in widths.items() if width >= len(columns)), ",")
    rows = _rows(path, chain([first], lines), delimiter, skipped)
    number, top = next(rows, (0, []))
    names = [_plain(name) for name in top]
    places, width = _find(names, columns), len(top)
    if None in places:
        if top and (len(list(filter(None, top))) > len(columns) or len(places) - places.count(None) > 1):
            raise DataError(f"{path} begins with {top}. Name its columns {', '.join(columns)}, or keep only those.")
        rows, places, width, names = chain([(number, top)], rows), list(range(len(columns))), len(columns), []
    for number, row in rows if top else ():
        if None not in _find(plain := [_plain(field) for field in row], columns):
            if plain != names:  # files that were joined repeat their header
                raise DataError(f"Line {number} of {path} is a header. Remove the lines above it.")
        elif any(row[width:]) or len(row) <= max(place or 0 for place in places):
            yield Record(number, [], problem=f"it has {len(row)} columns, not {width}")
        else:
            source = dict(zip(names, row, strict=False)).get("source", "")
            yield Record(number, [row[place or 0] for place in places], source)


def _rows(path: Path, lines: Iterator[str], delimiter: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    if delimiter == "\t":
        # Programs write quotes in these as they are, and spreadsheets quote whole fields.
        rows = (
            (number, [_unquoted(field) for field in line.rstrip("\r\n").split("\t")])
            for number, line in enumerate(lines, skipped + 1)
        )
    else:
        reader = csv.reader(
            (line.rstrip(" \t\r\n") + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        rows = ((skipped + reader.line_num, row) for row in reader)
    number = skipped
    try:
        for number, row in rows:
            if any(fields := [tidy(field) for field in row]):
                yield number, fields
    except csv.Error as error:
        raise DataError(f"After line {number} of {path}, quotes do not pair up ({error}).") from error


def _unquoted(field: str) -> str:
    quoted = len(field) > 1 and field[0] == field[-1] == '"' and '"' not in field[1:-1].replace('""', "")
    return field[1:-1].replace('""', '"') if quoted else field


def _find(names: list[str], columns: Columns) -> list[int | None]:
    return [next((names.index(name) for name in known if name in names), None) for known in columns.values()]


def _plain(name: str) -> str:
    return tidy(name).lower()


def _text(value: Any) -> str:
    return "" if value is None else tidy(json.dumps(value) if isinstance(value, bool) else str(value))
