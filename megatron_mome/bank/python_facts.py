"""Facts that need no download, from the tables of Python's standard library."""

import csv
import errno
import html.entities
import http
import mimetypes
import unicodedata
from collections.abc import Iterator
from pathlib import Path


def write_python_facts(path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("subject", "relation", "value"), *python_facts()])


def python_facts() -> Iterator[tuple[str, str, object]]:
    for status in http.HTTPStatus:
        yield status.phrase, "status code", status.value
        yield f"HTTP {status.value}", "meaning", status.phrase
    for number, name in errno.errorcode.items():
        yield name, "error number", number
    for suffix, media_type in mimetypes.MimeTypes().types_map[True].items():
        yield suffix, "media kind", media_type.partition("/")[0]
    for point, name in html.entities.codepoint2name.items():
        character = unicodedata.name(chr(point)).lower()
        yield character, "HTML entity", name
        yield character, "code point", f"{point:04X}"
        yield name, "meaning", character
