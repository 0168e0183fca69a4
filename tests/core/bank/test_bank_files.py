import gzip
import json

import pytest

from megatron_mome.bank.building import BankInputs
from megatron_mome.bank.fact_files import FACT_COLUMNS, read_records
from megatron_mome.bank.fact_set import FactSet
from mome_data.errors import DataError
from mome_launch.run.bank_build import build_bank

FACTS = [["Café, Old", "size", '12" wide'], ["NA", "code", "007"]]
CSV = '"Café, Old",size,"12"" wide"\nNA,code,007\n'
SAVED = {
    "plain.csv": CSV,
    "windows.CSV": "\ufeff Subject ,Relation,Object\r\n" + CSV.replace("\n", "\r\n") + ",,\r\n\r\n",
    "mac.csv": CSV.replace("\n", "\r"),
    "joined.csv": "".join(f"subject,relation,value\n{line}\n" for line in CSV.splitlines()),
    "european.csv": 'sep=;\nCafe\u0301, Old;size;"12"" wide";\nNA; code ;007;',
    "reordered.tsv": 'note\tvalue\tsubject\trelation\nx\t12" wide\tCafé,\u00a0Old\tsize\n\t"007"\tNA\tcode',
    "rows.jsonl.gz": '{"head": "Café, Old", "relation": "size", "tail": ["12\\" wide"]}\n\n'
    '{"Subject": "NA", "relation": "code", "value": "007", "id": 1}',
}


def save(folder, name, text):
    content = text if isinstance(text, bytes) else text.encode()
    (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return folder / name


@pytest.mark.parametrize("name", SAVED)
def test_files_as_users_save_them_give_the_same_facts(tmp_path, name):
    assert [record.fields for record in read_records(save(tmp_path, name, SAVED[name]), FACT_COLUMNS)] == FACTS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("latin.csv", CSV.encode("cp1252"), "not UTF-8"),
        ("wide.tsv", "a\tb\tc".encode("utf-16-le"), "not UTF-8"),
        ("open.csv", 'a,b,c\nd,e,"f\ng,h,i\n', "After line 1 .* quotes"),
        ("four.csv", "country,code,capital,size\n", "Name its columns"),
        ("typo.csv", "subject,relaton,value\n", "Name its columns"),
        ("title.csv", "My facts,,\nvalue,relation,subject\n", "Line 2 .* is a header"),
        ("array.json", '[{"subject": "a"}]', "Line 1 .* not one JSON object"),
        ("book.xlsx", "", "Save it as"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(tmp_path, name, text, message):
    with pytest.raises(DataError, match=message):
        list(read_records(save(tmp_path, name, text), FACT_COLUMNS))


def test_build_keeps_sources_and_lists_every_row_that_it_refuses(tmp_path, data):
    rows = ["subject,relation,value,source", "if,is a,word,the manual", "if,is a,test,", "if,is a,word,again", "if,,x,"]
    rows += ["if,two", "if,x,y,z,more", f"if,is,{'long ' * 20},"]
    rows += ["if\x1b,is,x,"]
    inputs = BankInputs([save(tmp_path, "facts.csv", "\n".join(rows))], tokenizer=data, length=16)
    report = build_bank(inputs, tmp_path / "bank")
    facts = FactSet.load(tmp_path / "bank")
    assert [entry.text(facts.tokenizer).value for entry in facts.entries] == ["word", "test"]
    assert (facts.sources, report.repeated) == (["the manual", "facts.csv:3"], 1)
    reasons = {5: "relation is empty", 6: "2 columns", 7: "5 columns", 8: "an entry holds 16"}
    reasons[9] = "control character U+001B"
    refused = {int(each["source"].split(":")[1]): each["reason"] for each in report.refused}
    assert refused.keys() == reasons.keys() and all(reasons[line] in refused[line] for line in reasons)

    manifest = tmp_path / "bank/bank.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"held_out": 0.5}))
    with pytest.raises(DataError, match="damaged"):
        FactSet.load(tmp_path / "bank")
