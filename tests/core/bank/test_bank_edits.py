"""Edits stay made, whatever is done with the model afterwards. The models are too small to answer anything."""

import random
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from megatron_mome.bank.editor import BankEditor
from megatron_mome.bank.entries import Entry, Fact
from megatron_mome.bank.marks import digest
from megatron_mome.settings.fields import SettingsError
from mome_checkpoints.errors import CheckpointError
from mome_data.errors import DataError
from mome_launch.inference import bank
from mome_launch.inference.convert import export_folder, import_run
from mome_launch.reports.bank import print_applied, print_diff
from runs import open_session, train

FACTS = {
    (subject, relation): {f"{number}{letter}"}
    for number, subject in enumerate(["Ann", "Bo", "Zoë", "Li Wei"])
    for letter, relation in zip("xy", ["desk", "phone"], strict=True)
} | {("Bo", "team"): {"red", "blue"}}
TINY = {
    "recipe": "explicitlm_demo",
    "model__layers": 1,
    "model__width": 16,
    "model__head_dim": 8,
    "bank__entries": 128,
    "bank__length": 24,
    "train__batch_rows": 1,
    "train__micro_rows": 1,
    "train__steps": 1000,
    "checkpoint__keep": 0,
}


def save(facts, name="staff.csv"):
    lines = [
        f"{subject},{relation},{value}" for (subject, relation), values in facts.items() for value in sorted(values)
    ]
    Path(name).write_text("\n".join(lines), encoding="utf-8")
    return name


def held(model):
    facts = {}
    for entry in bank.list_entries(model)["entries"]:
        facts.setdefault((entry["subject"], entry["relation"]), set()).add(entry["value"])
    return facts


def without(facts, *keys):
    return {key: values for key, values in facts.items() if key not in keys}


def steps_of(run):
    return sorted(int(path.name.removeprefix("step-")) for path in Path(run, "checkpoints").glob("step-*"))


def train_a_step(run, file="staff.csv", after=None, **changes):
    done = max([0, *steps_of(run)]) if after is None else after
    train("", run, bank__path=file, run__stop_after=done + 1, **TINY | changes)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edits")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        save(FACTS)
        train_a_step("run")
        train_a_step("run")
    return folder


@pytest.fixture(autouse=True)
def _in_a_copy(trained, tmp_path, monkeypatch):
    """Each test starts beside staff.csv and `run`, which has checkpoints at steps 1 and 2."""
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "copy"))


class Walk:
    """Does things to a model at random, and the same to a dictionary."""

    def __init__(self, seed):
        self.draw, self.count = random.Random(seed), 0
        self.model, self.is_run = "run", True
        self.expected, self.file = dict(FACTS), dict(FACTS)
        self.before_writes = []  # for undo

    def new_name(self):
        self.count += 1
        return f"n{self.count}"

    def any_key(self):
        return self.draw.choice(sorted(self.expected))

    def wrote(self, changed):
        self.before_writes.append({key: self.expected.get(key) for key in changed})
        self.put(changed)

    def put(self, changed):
        self.expected = {key: values for key, values in (self.expected | changed).items() if values}

    def go_on_in(self, model, is_run):
        self.model, self.is_run, self.before_writes = model, is_run, []

    def add(self):
        key, value = self.draw.choice([*FACTS, ("Cy", "desk")]), self.new_name()
        bank.add_fact(self.model, *key, value)
        self.wrote({key: self.expected.get(key, set()) | {value}})

    def edit(self):
        key, value = self.any_key(), self.new_name()
        old = self.draw.choice(sorted(self.expected[key]))
        bank.edit_fact(self.model, *key, value, old=old)
        self.wrote({key: self.expected[key] - {old} | {value}})

    def delete(self):
        key = self.any_key()
        if len(self.expected) > 5:
            bank.delete_entries(self.model, *key)
            self.wrote({key: None})

    def apply_corrections(self):
        corrections = {self.any_key(): {self.new_name()}, ("Di", self.new_name()): {"new"}}
        bank.apply_facts(self.model, [save(corrections, "corrections.csv")])
        self.wrote(corrections)

    def undo(self):
        if not self.before_writes:
            with pytest.raises(CheckpointError, match="left to undo"):
                bank.undo_write(self.model)
            return
        bank.undo_write(self.model)
        self.put(self.before_writes.pop())

    def resume(self):
        if self.is_run:
            train_a_step(self.model)
        else:
            self.start_anew()

    def fall_back(self):
        if self.is_run and len(steps := steps_of(self.model)) > 1:
            shutil.rmtree(f"{self.model}/checkpoints/step-{steps[-1]}")

    def any_checkpoint(self):
        step = self.draw.choice(steps_of(self.model))
        return f"{self.model}/checkpoints/step-{step}", step

    def branch(self):
        if self.is_run:
            (checkpoint, step), name = self.any_checkpoint(), self.new_name()
            train_a_step(name, after=step, run__branch_from=checkpoint)
            self.go_on_in(name, is_run=True)

    def export(self):
        name = self.new_name()
        export_folder(self.any_checkpoint()[0] if self.is_run else self.model, name)
        self.go_on_in(name, is_run=False)

    def start_anew(self):
        name = self.new_name()
        train_a_step(name, run__init_from=self.model)
        self.go_on_in(name, is_run=True)

    def change_the_file(self):
        """The file gets a value that nothing has had, so it conflicts with any edit of that fact."""
        if not self.is_run:
            self.start_anew()
        key = self.draw.choice(sorted(self.file))
        was_edited = self.expected.get(key) != self.file[key]
        self.file[key] = {self.new_name()}
        save(self.file)
        try:
            self.start_anew()
            assert not was_edited
        except SettingsError as refusal:
            assert " | ".join(key) in str(refusal) and "mome bank apply" in str(refusal)
            bank.apply_facts(self.model, ["staff.csv"])
            self.start_anew()
        self.put({key: self.file[key]})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_bank_follows_a_dictionary_through_anything(seed):
    walk = Walk(seed)
    writes = ["add", "edit", "delete", "undo"] * 3 + ["apply_corrections"]
    actions = [
        *writes,
        "resume",
        "resume",
        "fall_back",
        "fall_back",
        "branch",
        "export",
        "start_anew",
        "change_the_file",
    ]
    walk.draw.shuffle(actions)
    for done, action in enumerate(actions, 1):
        getattr(walk, action)()
        assert held(walk.model) == walk.expected, actions[:done]


def test_an_older_checkpoint_has_later_writes_and_trains_on_no_old_value():
    bank.delete_entries("run", "Ann", "phone")
    bank.edit_fact("run/checkpoints/step-1", "Bo", "desk", "9z", source="a letter")
    expected = without(FACTS, ("Ann", "phone")) | {("Bo", "desk"): {"9z"}}
    shutil.rmtree("run/checkpoints/step-2")
    export_folder("run", "export")
    assert held("run") == held("export") == expected
    assert bank.search_entries("run", ["9z"])["entries"][0]["source"] == "a letter"

    session = open_session("", "run", bank__path="staff.csv", **TINY | {"bank__swap": 0})
    rows = torch.from_numpy(session.samples(range(200)).annotations["entry"]).flatten(0, 1).unique(dim=0)
    taught = {Entry.of(row).text(session.facts.tokenizer) for row in rows.tolist()}
    assert Fact("Bo", "desk", "9z") in taught
    assert not taught & {Fact("Bo", "desk", "1x"), Fact("Ann", "phone", "0y")}


@pytest.mark.slow
def test_a_new_version_of_the_file_is_merged_with_the_edits():
    bank.delete_entries("run", "Ann", "phone")
    bank.add_fact("run", "Cy", "desk", "7")
    changed = without(FACTS, ("Bo", "phone")) | {("Zoë", "desk"): {"8"}, ("Di", "desk"): {"9"}}
    expected = without(changed, ("Ann", "phone")) | {("Cy", "desk"): {"7"}}
    train_a_step("next", save(changed, "renamed.csv"), run__init_from="run")
    assert held("next") == expected

    with pytest.raises(SettingsError, match=r"Zoë \| desk \(the bank has 2x, and the file 8\).*mome bank apply"):
        train_a_step("run", "renamed.csv")
    bank.apply_facts("run", ["renamed.csv"])
    train_a_step("from_the_original", run__init_from="run")
    train_a_step("run", "renamed.csv")
    assert held("run") == held("from_the_original") == expected


def test_a_new_value_that_is_too_long_does_not_pass_for_a_removal():
    save(FACTS | {("Ann", "desk"): {"long " * 30}})
    with pytest.raises(SettingsError, match=r"staff\.csv:1: Ann \| desk .* 24 tokens"):
        train_a_step("next", run__init_from="run")


def test_apply_leaves_edits_and_other_facts_unless_it_is_told(capsys):
    bank.delete_entries("run", "Ann", "phone")
    file = save({("Ann", "phone"): {"0y"}, ("Bo", "team"): {"red", "green"}}, "few.csv")
    print_diff(bank.diff_facts("run", [file]))
    assert capsys.readouterr().out.splitlines()[:6] == [
        "Changes that apply makes (1):",
        "- Bo | team | blue",
        "+ Bo | team | green",
        "Changes that would take back an edit, and need --revert-edits (1):",
        "+ Ann | phone | 0y",
        "Facts that the file lacks, which stay unless --delete-missing (7):",
    ]
    print_applied(bank.apply_facts("run", [file]))
    assert "Bo | team | blue  ->  Bo | team | green" in capsys.readouterr().out
    assert held("run") == without(FACTS, ("Ann", "phone")) | {("Bo", "team"): {"red", "green"}}
    bank.apply_facts("run", [file], revert_edits=True, delete_missing=True)
    assert held("run") == {("Ann", "phone"): {"0y"}, ("Bo", "team"): {"red", "green"}}
    assert not any(bank.diff_facts("run", [file]).values())


def test_versions_of_a_file_can_be_applied_in_turn_and_undone():
    before = bank.list_entries("run")
    second = without(FACTS, ("Bo", "desk")) | {("Cy", "desk"): {"7"}, ("Ann", "desk"): {"8"}}
    for version in (second, FACTS, second):
        bank.apply_facts("run", [save(version)])
        assert held("run") == version
    bank.delete_entries("run", "Cy", "desk")
    assert not bank.apply_facts("run", ["staff.csv"])["changes"]
    for _ in range(4):
        bank.undo_write("run")
    assert bank.list_entries("run") == before


@pytest.mark.parametrize(
    ("last_line", "message"),
    [
        ("Cy,desk", r"more\.csv:2: it has 2 columns"),
        ("Cy,,7", r"more\.csv:2: a field is empty"),
        ("Cy,desk," + "long " * 30, "an entry holds 24"),
        ("\n".join(f"Cy,desk,{number}" for number in range(128)), "all 128 entries"),
    ],
    ids=["columns", "empty", "long", "full"],
)
def test_apply_makes_all_changes_or_none(last_line, message):
    Path("more.csv").write_text(f"Ann,desk,5\n{last_line}")
    with pytest.raises(DataError, match=message):
        bank.apply_facts("run", ["more.csv"])
    assert held("run") == FACTS and not Path("run/bank-log.jsonl").exists()


@pytest.mark.slow
def test_an_export_remembers_that_a_fact_was_deleted_but_not_the_fact():
    bank.add_fact("run", "Quixby", "phone", "51937")
    bank.delete_entries("run", "Quixby", "phone")
    bank.delete_entries("run", "Ann", "phone")
    export_folder("run", "export")
    bank.delete_entries("export", "Bo", "phone")
    content = b"".join(file.read_bytes() for file in Path("export").iterdir())
    assert not [
        text for text in ("Quixby", "51937", "staff.csv", digest(["0y"]), digest(["1y"])) if text.encode() in content
    ]

    import_run("export", "imported")
    file = save(FACTS | {("Cy", "desk"): {"7"}})
    for model in ("export", "imported"):
        with pytest.raises(SettingsError, match=r"Ann \| phone"):
            train_a_step("next", file, run__init_from=model)
    assert len(bank.apply_facts("export", [file])["changes"]) == 1


def test_a_new_export_does_not_take_up_the_log_of_an_earlier_one_of_its_name():
    export_folder("run", "export")
    bank.delete_entries("export", "Bo", "phone")
    shutil.rmtree("export")
    export_folder("run", "export")
    with pytest.raises(CheckpointError, match="left to undo"):
        bank.undo_write("export")


@pytest.mark.slow
def test_the_editor_takes_a_model_and_a_tokenizer_from_transformers():
    export_folder("run", "export")
    model = transformers.AutoModelForCausalLM.from_pretrained("export", trust_remote_code=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained("export", trust_remote_code=True)
    editor = BankEditor(model, tokenizer)
    editor.edit(Fact("Zoë", "desk", "42"))
    editor.delete("Ann", "phone")
    model.save_pretrained("saved")
    tokenizer.save_pretrained("saved")
    expected = without(FACTS, ("Ann", "phone")) | {("Zoë", "desk"): {"42"}}
    with pytest.raises(SettingsError, match=r"may be edits.*Ann \| phone"):
        train_a_step("refused", save(FACTS | {("Cy", "desk"): {"7"}}, "longer.csv"), run__init_from="saved")
    train_a_step("next", run__init_from="saved")
    assert held("saved") == held("next") == expected


def test_another_spelling_is_shown_but_never_written_to():
    assert {entry["subject"] for entry in bank.list_entries("run", "ZOE")["entries"]} == {"Zoë"}
    assert {entry["subject"] for entry in bank.search_entries("run", ["ZOE"])["entries"]} == {"Zoë"}
    with pytest.raises(DataError, match=r"Did you mean Zoë \| desk\?"):
        bank.delete_entries("run", "zoe", "Desk")


def test_aliases_go_with_a_subjects_last_fact():
    bank.add_fact("run", "Ann", "alias", "Annie")
    bank.add_fact("run", "Ann", "Alias", "Nan")
    bank.delete_entries("run", "Ann", "desk")
    assert ("Ann", "alias") in held("run")
    bank.delete_entries("run", "Ann", "phone")
    assert held("run") == without(FACTS, ("Ann", "desk"), ("Ann", "phone"))
