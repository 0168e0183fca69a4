import random

import pytest

from megatron_mome.bank.building import BankInputs
from mome_launch.run.bank_build import build_bank
from runs import train

SYLLABLES = ["ka", "lo", "mi", "ren", "su", "tor", "va", "zin", "bel", "dra", "fi", "gon"]
RELATIONS = ["river", "export", "twin town"]


@pytest.fixture(scope="session")
def towns(tmp_path_factory):
    """A bank of invented towns. `Kalo | export` has two values."""
    folder, draw = tmp_path_factory.mktemp("towns"), random.Random(0)

    def name():
        return "".join(draw.choices(SYLLABLES, k=draw.randint(2, 3))).title()

    names = dict.fromkeys(name() + draw.choice(["", " Bay", " Hill"]) for _ in range(400))
    rows = [f"{town},{relation},{name()}" for town in names for relation in RELATIONS if town != "Kalo"]
    (folder / "towns.csv").write_text("\n".join(["Kalo,export,Salt", "Kalo,export,Zinvalo", *rows]))
    patterns = [
        "The [R] of [X] is [Y].",
        "[X] has the [R] [Y].",
        "Its [R] is [Y] for [X]",
        "[X]: [R]",
        "[R] in [X]: [Y]",
    ]
    (folder / "wordings.tsv").write_text("\n".join(f"*\t{pattern}" for pattern in patterns))
    build_bank(BankInputs([folder / "towns.csv"], folder / "wordings.tsv", length=40, held_out=0.2), folder / "bank")
    return folder / "bank"


@pytest.fixture(scope="session")
def taught(towns, tmp_path_factory):
    folder = tmp_path_factory.mktemp("taught") / "run"
    changes = {"bank__path": str(towns), "bank__entries": 8192, "train__steps": 220, "train__batch_rows": 12}
    train("", folder, recipe="explicitlm_demo", **changes)
    return folder
