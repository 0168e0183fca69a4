import gzip
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import jsonl, make_documents, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

from mome_data.documents import PASSAGE_CHARS, cut_passages, read_blocks
from mome_data.errors import DataError
from mome_data.sources import find_files

TEXTS = ["café au lait", "two\nlines", "line\u2028separator \x85 and \0", "  🙂 "]
PLAIN = jsonl(TEXTS).encode()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, row_group_size=3)
    return sink.getvalue().to_pybytes()


def blocks_of(path, content, start=(0, 0)):
    path.write_bytes(content)
    return list(read_blocks(find_files([path], path.parent / "out")[0], "text", start))


def texts_of(*arguments):
    return [text for block in blocks_of(*arguments) for text in block.texts]


ORDINARY = {
    "plain.jsonl": PLAIN,
    "CAPITALS.JSONL": PLAIN,
    "bom.jsonl": b"\xef\xbb\xbf" + PLAIN,
    "joined-boms.jsonl": "".join("\ufeff" + jsonl([text]) for text in TEXTS).encode(),
    "crlf.jsonl": PLAIN.replace(b"\n", b"\r\n"),
    "blank-lines.jsonl": b"\n" + PLAIN.replace(b"\n", b"\n \n\n"),
    "no-last-newline.jsonl": PLAIN.rstrip(),
    "c4.json.gz": gzip.compress(PLAIN),
    "two-members.jsonl.gz": gzip.compress(PLAIN[:17]) + gzip.compress(PLAIN[17:]),
    "two-frames.jsonl.zst": zstd(PLAIN[:17]) + zstd(PLAIN[17:]),
    "plain.parquet": parquet(id=[1, 2, 3, 4], text=TEXTS),
    "dictionary.parquet": parquet(text=pa.array(TEXTS).dictionary_encode()),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_files_work_as_they_come(tmp_path, name):
    assert texts_of(tmp_path / name, ORDINARY[name]) == TEXTS


def test_a_windows_text_file_reads_like_any_other(tmp_path):
    assert texts_of(tmp_path / "a.txt", "\ufeffné\r\n\r\nend".encode()) == ["né\n\nend"]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.jsonl", jsonl(["", "x", None, None]).encode()), ("a.parquet", parquet(text=["", "x", None, None]))],
    ids=["jsonl", "parquet"],
)
def test_empty_and_null_documents_are_counted(tmp_path, name, content):
    (block,) = blocks_of(tmp_path / name, content)
    assert (block.texts, block.empty, block.null) == (["x"], 1, 2)


LONG = jsonl(make_documents(300)).encode()
BAD = {
    "cut-line.jsonl": (b'{"text": "a"}\n\n{"text": "b\n', "line 3 is not valid JSON"),
    "array.json": (b'[{"text": "a"}]', "line 1 is not a JSON object"),
    "field.jsonl": (b'{"text": "a"}\n{"id": 1, "body": "b"}', "line 2 has no field 'text'.*'id', 'body'"),
    "field.parquet": (parquet(body=["a"]), "no field 'text'.*'body'"),
    "number.jsonl": (b'{"text": 7}', "line 1: .* not a string"),
    "binary.parquet": (parquet(text=[b"a"]), "row 1: .* not a string"),
    "surrogate.jsonl": (rb'{"text": "\ud83d"}', "line 1 .* half of a character"),
    "latin1.jsonl": (jsonl(["a", "é"]).encode("latin-1"), "line 2 is not UTF-8"),
    "latin1.txt": (b"line\n" * 9000 + b"caf\xe9", "line 9001 is not UTF-8"),
    "utf16.jsonl": (jsonl(["a"]).encode("utf-16"), "line 1 is not UTF-8"),
    "utf16-no-bom.txt": ("plain".encode("utf-16-le"), "line 1 is not UTF-8"),
    "truncated.jsonl.gz": (gzip.compress(LONG)[:-40], "not a whole gzip file"),
    "truncated.jsonl.zst": (zstd(LONG)[:-40], "not a whole zstd file"),
    "truncated.parquet": (parquet(text=TEXTS)[:-9], "not a whole parquet file"),
    "uncompressed.jsonl.gz": (PLAIN, "not a whole gzip file"),
    "table.csv": (b"text\na\n", "rename or convert"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_its_line(tmp_path, name):
    content, message = BAD[name]
    with pytest.raises(DataError, match=f"{re.escape(name)}.*{message}"):
        texts_of(tmp_path / name, content)


def test_folders_and_globs_give_each_file_once_in_order(tmp_path):
    corpus = tmp_path / "corpus [v1]"
    for name in ["b.jsonl", "a/z.jsonl", "c.txt", "README.md", "info.json", ".cache/x.jsonl", "out/val.jsonl"]:
        write_jsonl(corpus / name, ["x"])
    (corpus / "a" / "loop").symlink_to(corpus)
    files, ignored = find_files([corpus, f"{tmp_path}/corpus*/b.*"], corpus / "out")
    assert [str(file.path.relative_to(corpus)) for file in files] == ["a/z.jsonl", "b.jsonl", "c.txt"]
    assert [path.name for path in ignored] == ["README.md", "info.json"]


@pytest.mark.parametrize(("source", "message"), [("nothing*.txt", "matches no file"), (".", "holds no source files")])
def test_a_source_without_files_is_an_error(tmp_path, source, message):
    with pytest.raises(DataError, match=message):
        find_files([tmp_path / source], tmp_path / "out")


def test_reading_can_start_at_any_block(tmp_path):
    texts = make_documents(9000, words=3)
    content = jsonl(texts).encode()
    first, second, *_ = blocks_of(tmp_path / "a.jsonl", content)
    assert first.texts + texts_of(tmp_path / "a.jsonl", content, second.start) == texts


def test_a_long_text_file_is_cut_at_paragraphs(tmp_path):
    text = "".join(f"{line}\nsecond line\n\n" for line in make_documents(3000))
    passages = texts_of(tmp_path / "a.txt", text.encode())
    assert "".join(passages) == text
    assert all(len(passage) <= PASSAGE_CHARS and passage.endswith("\n\n") for passage in passages)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("ab \n")), st.integers(2, 12))
def test_passages_lose_nothing_and_ignore_how_the_text_arrives(chunks, limit):
    passages = list(cut_passages(chunks, limit))
    assert "".join(passages) == "".join(chunks)
    assert max(map(len, passages)) <= limit
    assert passages == list(cut_passages(["".join(chunks)], limit))
