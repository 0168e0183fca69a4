"""What a bank answers. The model has had one step of training, so all of this holds by the exact match alone."""

import csv
import random
import shutil
from dataclasses import replace

import pytest
import torch
import transformers

from megatron_mome.bank.building import BankInputs
from megatron_mome.bank.editor import BankEditor
from megatron_mome.bank.entries import Fact, null_row
from megatron_mome.bank.fact_set import FactSet
from megatron_mome.model.transformer import Transformer
from megatron_mome.settings.fields import SettingsError
from mome_checkpoints.formats.export import export_model
from mome_checkpoints.open_model import open_model
from mome_launch.inference import bank as banks
from mome_launch.recipes.files import load_recipe
from mome_launch.run.bank_build import build_bank
from runs import train
from variants import random_model

pytestmark = pytest.mark.slow

TABLE = """\
Mira | price | $1,000,000
Mira Plus | price | 0.000001
Mira Plus | first_sold | 2022-02-22
Mira Plus | motto | Why not? a | b = c
Ida Holm | manager | Éva Núñez
Ida Holm | speaks | Danish
Ida Holm | speaks | Welsh
Ida Holm | office | Łódź
Ida Holm | alias | Ida H.
Éva Núñez | office | 東京
Łódź | opened | 1999
Mira | launch date | 2020-01-01
Bank of Oslo | head of sales | Ida Holm
Office | price | 12
The Office | size | 9 seasons
Mira | in stock? | no
Éva Núñez | works_for | Bank of Oslo
US | size | large
us | size | small
price | alias | cost
office | alias | desk
office | wording | Where does [X] work?
manager | wording | [X] reports to [Y]."""
FACTS = [Fact(*line.split(" | ", 2)) for line in TABLE.splitlines()]
ANSWERS = {
    "Mira | price =": "$1,000,000",
    " Mira Plus | price =": "0.000001",
    "mira plus|PRICE= ": "0.000001",
    "Mira Plus | motto =": "Why not? a | b = c",
    "Ida Holm | speaks =": "Danish",
    "eva nunez | office =": "東京",
    "E\u0301va Nu\u0301n\u0303ez | office =": "東京",
    "LODZ | opened =": "1999",
    "US | size =": "large",
    "us | size =": "small",
    "office | cost =": "12",
    "ida h. | desk =": "Łódź",
    "Mira | price = $1,000,000\nIda Holm | manager =": "Éva Núñez",
    "What is the price of Mira Plus?": "0.000001",
    "who\u2019s Ida Holm\u2019s manager?": "Éva Núñez",
    "Who is the head of sales of the Bank of Oslo?": "Ida Holm",
    "When was Mira Plus first sold?": "2022-02-22",
    "How much does Mira cost?": "$1,000,000",
    "What does Ida Holm speak?": "Danish",
    "When did Mira launch?": "2020-01-01",
    "When did Lodz open?": "1999",
    "Q: Which office is Ida Holm in?\nA:": "Łódź",
    "Where does Ida Holm work?": "Łódź",
    "Ida Holm reports to": "Éva Núñez",
    "Q: Ida Holm reports to": "Éva Núñez",
    "Mira | in stock? =": "no",
    "Who does Éva Núñez work for?": "Bank of Oslo",
    "What is the size of the Office?": "9 seasons",
}
NEAR_MISSES = [
    "Mira Plus Max | price =",
    "Old Mira | price =",
    "Ida | manager =",
    "Ida Holms | manager =",
    "Mira | first_sold =",
    "Ida Holm | former manager =",
    "Ida Holm | office phone =",
    "Ida Holm | manager of =",
    "Éva Núñez | manager =",
    "Us | size =",
    "Who is Ida Holm the manager of?",
    "Whose manager is Ida Holm?",
    "Who is the former manager of Ida Holm?",
    "What is the office of Ida Holm's manager?",
    "What is the price of Mira Mini?",
    "Where does the manager of Ida Holm work?",
    "Ida Holmes reports to",
    "What is the price of The Office?",
    "The Office's price is",
    "St. Mira's price is",
    "Tom and Ida Holm reports to",
]


def save(path, facts):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(facts)
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    changes = {"bank__path": str(save(folder / "facts.csv", FACTS)), "bank__entries": 512, "train__steps": 1}
    train("", folder / "run", recipe="explicitlm_demo", **changes)
    return folder / "run"


@pytest.fixture(scope="module")
def export(run):
    export_model(open_model(str(run)), run.parent / "hf", torch.float32, 10**9)
    return run.parent / "hf"


@pytest.fixture
def loaded(export):
    """Return the export's model and tokenizer, as transformers loads them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(export, trust_remote_code=True, padding_side="left")
    return transformers.AutoModelForCausalLM.from_pretrained(export, trust_remote_code=True), tokenizer


def generated(loaded, prompts, **options):
    model, tokenizer = loaded
    inputs = tokenizer(list(prompts), return_tensors="pt", padding=True)
    answers = model.generate(**inputs, max_new_tokens=30, **options)[:, inputs.input_ids.shape[1] :]
    return [text.strip() for text in tokenizer.batch_decode(answers, skip_special_tokens=True)]


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"do_sample": True}, {"num_beams": 2}], ids=str)
def test_an_export_generates_the_value_or_unknown(loaded, options):
    expected = ANSWERS | dict.fromkeys(NEAR_MISSES, "unknown")
    assert dict(zip(expected, generated(loaded, expected, **options), strict=True)) == expected


def test_random_tables_of_near_namesakes_are_answered_as_a_dictionary_does(loaded):
    draw, editor, values = random.Random(0), BankEditor(*loaded), {}
    words = ["Ana", "Anas", "Lee", "of", "2", "20", "Zoë"]
    subjects = [*words, *(f"{first} {second}" for first in words[:3] for second in words)]
    keys = [(subject, relation) for subject in subjects for relation in ("owner", "owner of", "last owner")]
    for _ in range(3):
        for key in draw.sample(keys, 30):
            if key in values:
                editor.delete(*key)
                del values[key]
            else:
                values[key] = "".join(draw.choices("001-$,é?=", k=draw.randint(1, 12)))
                editor.add(Fact(*key, values[key]))
        answers = generated(loaded, [f"{subject.upper()} | {relation} =" for subject, relation in keys])
        assert answers == [values.get(key, "unknown") for key in keys]


def test_a_deleted_alias_or_wording_is_forgotten(loaded):
    questions = ["Ida H. | office =", "Where does Ida Holm work?"]
    assert generated(loaded, questions) == ["Łódź"] * 2
    BankEditor(*loaded).delete("Ida Holm", "alias")
    BankEditor(*loaded).delete("office", "wording")
    assert generated(loaded, questions) == ["unknown"] * 2


def test_ask_and_trace_cite_the_entry_that_they_answer_from(run, tmp_path):
    asked = banks.ask(run, "what does ida holm speak")
    assert (asked["answers"], asked["reads"]["1"]["source"]) == (["Danish", "Welsh"], "facts.csv:6")
    assert banks.ask(run, "The price of Mira is")["answer"] == "$1,000,000"
    absent = banks.ask(run, "Ida", "speaks")
    assert (absent["answer"], absent["reads"]) == ("unknown", {"1": None})

    run = shutil.copytree(run, tmp_path / "run")
    fact = Fact("Bartholomew Featherstonehaugh", "address", "1111 Quixotic Boulevard, Wagga Wagga NSW 2650")
    (change,) = banks.add_fact(run, *fact)["changes"]
    traced = banks.trace(run, f"What is the address of {fact.subject}?", max_tokens=60)
    assert traced["text"] == f" {fact.value}"
    assert {step["reads"]["1"]["id"] for step in traced["tokens"]} == {change["id"]}


def test_the_entry_length_follows_from_the_file(tmp_path):
    file = save(tmp_path / "facts.csv", [*FACTS, ("Mira", "story", "very " * 30 + "long")])
    assert build_bank(BankInputs([file]), tmp_path / "built").refused == []
    settings = load_recipe("explicitlm_demo", {"bank.path": str(file), "run.dir": str(tmp_path / "run")})
    assert min(settings.bank.length, FactSet.load(tmp_path / "built").length) > 160


def test_aliases_and_wordings_are_not_scored_as_facts(tmp_path):
    ways_to_ask = [("price", "Wording", "What do I pay for [X]?"), ("price", "alias", "cost")]
    build_bank(BankInputs([save(tmp_path / "facts.csv", [FACTS[0], *ways_to_ask])], held_out=0), tmp_path / "built")
    built = FactSet.load(tmp_path / "built")
    assert [entry.text(built.tokenizer) for entry in built.test_items(held_out=False)] == FACTS[:1]


def test_the_tokenizer_does_not_depend_on_subjects_or_values(tmp_path):
    others = [Fact(f"Someone {index}", fact.relation, "Something") for index, fact in enumerate(FACTS)]
    for name, facts in (("ours", FACTS), ("others", others)):
        build_bank(BankInputs([save(tmp_path / f"{name}.csv", facts)]), tmp_path / name)
    assert (tmp_path / "ours/tokenizer.json").read_bytes() == (tmp_path / "others/tokenizer.json").read_bytes()


def test_a_model_stored_without_the_exact_match_asks_for_a_relation(request):
    with pytest.raises(SettingsError, match="takes no plain question"):
        banks.ask(request.path.parents[2] / "stored/v3/run", "What is it?")


def test_a_pretrained_model_follows_the_bank_in_running_text_and_is_otherwise_untouched(run):
    tokenizer = open_model(str(run)).tokenizer()
    bank = {"bank": "content", "bank_entries": 64, "bank_length": 48, "bank_exact_match": True, "bank_sentences": True}
    model = random_model(vocab_size=tokenizer.vocab_size, context=128)
    with_bank = Transformer(replace(model.config, **bank))
    with_bank.add_tables()
    for weight in with_bank.parameters():
        torch.nn.init.normal_(weight)
    with_bank.load_state_dict(model.state_dict(), strict=False)
    with_bank.bank.entries.zero_()[-1] = torch.tensor(null_row(tokenizer, 48))
    with_bank.bank.set_spellings([tokenizer.token_bytes(token) for token in range(tokenizer.vocab_size)])
    with_bank.reads()[-1].by_content.null_score.data.fill_(2)  # the learned reader finds nothing
    BankEditor(with_bank, tokenizer).replace([(None, fact) for fact in FACTS])

    @torch.no_grad()
    def changed_predictions(text):
        tokens = torch.tensor([[tokenizer.bos_id, *tokenizer.encode(text)]])
        before, after = model(tokens).logits[0].log_softmax(-1), with_bank(tokens).logits[0]
        return tokenizer.decode(after.argmax(1)[(after - before).abs().amax(1) > 1e-3].tolist())

    assert changed_predictions("It rained. We know that Ida Holm reports to Éva Núñez, and left.") == " Éva Núñez"
    assert changed_predictions("Then the rain stopped, and the price of Mira is $1,000,000 now.") == " $1,000,000"
    assert changed_predictions("What is the price of Vela? unknown") == " unknown"
    for text in ("The aunt of Ida Holm reports to me.", "Anna Ida Holm reports to me.", "How are you? Fine."):
        assert changed_predictions(text) == ""
