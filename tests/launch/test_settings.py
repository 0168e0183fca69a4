import importlib.util
import json
import subprocess
import sys

import pytest

from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.layout import check_layout
from mome_launch.recipes.files import built_in_recipes, settings_from
from runs import mome, slow_cases

RECIPE = 'extends = "tiny"\n\n[memory]\nslots = 7  # caf\u00e9\n\n[train]\nsteps = 2_000\n'


def load(tmp_path, content, *arguments):
    (tmp_path / "mine.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return settings_from([str(tmp_path / "mine.toml"), *arguments])


def test_the_command_line_beats_the_file_and_the_file_what_it_extends(tmp_path):
    settings = load(tmp_path, RECIPE, "--train.steps", "1e3", "--optim.scale=True", "--train.micro-rows", "3")
    assert (settings.train.steps, settings.parts["memory.slots"], settings.model.width) == (1000, 7, 64)
    assert (settings.optim.scale, settings.train.micro_rows, settings.run.dir) == (True, 3, "runs/mine")


@pytest.mark.parametrize(
    ("lines", "arguments", "budget"),
    [
        ("", "--train.steps 2 --train.tokens 1280", (0, 1280, 0)),
        ("", "--train.tokens 1280 --train.steps 2", (2, 0, 0)),
        ("", "--train.tokens 1280 --train.flops 1e9", (0, 0, 1e9)),
        ("", "--train.tokens 1 --train.steps 2 --train.tokens 3", (0, 3, 0)),
        ("", "--train.tokens 1280 --train.steps 0", (0, 1280, 0)),
        ("steps = 2\nflops = 1e9", "", (0, 0, 1e9)),
        ("flops = 1e9\ntokens = 7", "", (0, 7, 0)),
        ("steps = 2\ntokens = 7", "--train.steps 5", (5, 0, 0)),
    ],
)
def test_the_budget_that_is_stated_last_holds(tmp_path, lines, arguments, budget):
    train = load(tmp_path, f"[train]\nbatch_rows = 4\n{lines}", *arguments.split()).train
    assert (train.steps, train.tokens, train.flops) == budget


def test_a_file_extends_another_beside_it(tmp_path):
    (tmp_path / "base.toml").write_text("run.seed = 9007199254740993")
    assert load(tmp_path, 'extends = "base.toml"').run.seed == 9007199254740993


@pytest.mark.parametrize(
    "saved",
    [
        RECIPE.encode("utf-8-sig"),
        RECIPE.replace("\n", "\r\n").encode("utf-8-sig"),
        RECIPE.rstrip(),
        RECIPE.replace("7", '"7"').replace("2_000", "2e3"),
        RECIPE.replace("\n", " \t\n\n"),
    ],
)
def test_a_recipe_reads_the_same_however_it_was_saved(tmp_path, saved):
    assert load(tmp_path, saved) == load(tmp_path, RECIPE)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (RECIPE.encode("utf-16"), "not UTF-8"),
        (RECIPE.encode("cp1252"), "not UTF-8"),
        (RECIPE.replace('"tiny"', "\u201ctiny\u201d"), "line 1.*straight quotes"),
        ('data.path = "C:\\data"', "single quotes"),
        ('data.path = "text\\new"', "single quotes"),
        ("[memory]\nslot = 3", "mine.toml: memory.slot is not a setting. Did you mean memory.slots"),
        ("steps = 3", "Did you mean train.steps"),
        ('[train]\nextends = "tiny"', "first line"),
        ("train.steps = true", "whole number"),
        ('extends = "mine.toml"', "extends itself"),
        ('extends = "tinny"', "Did you mean tiny"),
        ("# nothing\n", "holds no settings"),
    ],
)
def test_a_bad_recipe_is_refused_with_its_cause(tmp_path, saved, message):
    with pytest.raises(SettingsError, match=message):
        load(tmp_path, saved)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--train.step 5", "Did you mean train.steps"),
        ("--train.steps", "has no value"),
        ("--model.copy_window 8 --bank.mode content", "model.copy_window=8 cannot go with bank.mode=content"),
        ("--train.steps 0", "train.steps=0 needs one budget"),
        ("--train.steps 1,000", "train.steps='1,000' must be a whole number"),
        ("--optim.clip nan", "optim.clip='nan'"),
        ("--train.dtype bfloat16", "not one of auto, bf16, fp32"),
        ("--memory.top_k 9", "memory.top_k=9 exceeds memory.slots=4"),
        ("--model.width 70", "try 96"),
        ("--model.kv_heads 3", r"try one of \[1, 2\]"),
        ("--optim.warmup 0.7", "more than 1"),
        ("demo", "one recipe"),
        ("--resume", "resume is not a setting"),
    ],
)
def test_a_bad_setting_is_refused_with_a_way_out(arguments, message):
    with pytest.raises(SettingsError, match=message):
        settings_from(["tiny", *arguments.split()])


@pytest.mark.parametrize(
    ("ranks", "arguments", "message"),
    [
        (2, "--parallel.engine single", "parallel.engine=single .* 2 ranks"),
        (13, "", "train.batch_rows=12 .* 13 ranks"),
        (4, "--parallel.pipeline 3", r"parallel.pipeline=3 .* try one of \[1, 2, 4\]"),
        (4, "--parallel.table 3", "parallel.table=3"),
        (2, "--parallel.expert 2", "set moe.experts"),
        (2, "--parallel.expert 2 --moe.experts 3", r"parallel.expert=2 .* 3 experts"),
        (2, "--parallel.expert 2 --moe.experts 4 --parallel.pipeline 2", "1 ranks of a stage"),
        (6, "--parallel.pipeline 6", "more chunks than model.layers=4"),
        (2, "--parallel.interleave 2", "needs parallel.pipeline"),
        (2, "--parallel.pipeline 2 --parallel.split 3,2", "add up to model.layers=4"),
        (2, "--parallel.pipeline 2 --parallel.split 0,4", "only the last may be 0"),
        (2, "--parallel.engine megatron --parallel.zero 2", "needs parallel.engine=deepspeed"),
        (2, "--parallel.zero 2 --parallel.pipeline 2", "needs parallel.engine=megatron"),
        (2, "--memory.fetch slots --parallel.pipeline 2", "parallel.pipeline=2 .* memory.fetch=rows"),
        (1, "--memory.fetch slots --train.recompute true", "train.recompute=true .* memory.fetch=rows"),
        (1, "--optim.adam apex --parallel.engine deepspeed", "optim.adam=torch|pip install"),
    ],
)
def test_impossible_layouts_are_refused(ranks, arguments, message):
    with pytest.raises(SettingsError, match=message):
        check_layout(settings_from(["tiny", *arguments.split()]), ranks)


@pytest.mark.skipif(importlib.util.find_spec("amp_C") is not None, reason="apex is installed")
def test_asking_for_apex_without_it_says_where_to_get_it():
    with pytest.raises(SettingsError, match=r"github.com/NVIDIA/apex"):
        check_layout(settings_from(["tiny", "--optim.adam", "apex"]), 1)


@pytest.mark.parametrize(
    "name", ["d24_moe_mome_100b", *slow_cases("demo", "add_memory", "350m_stem", "d12_mome_c2_m24")]
)
def test_a_printed_recipe_reads_back(tmp_path, name):
    assert name in json.loads(mome("recipes", "--json").stdout).keys() & built_in_recipes().keys()
    deeper = ["--model.layers", "16"]
    assert load(tmp_path, mome("recipes", name).stdout, *deeper) == settings_from(
        [name, *deeper, "--run.dir=runs/mine"]
    )


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("--help", 0),
        ("train tiny --train.step 1", 1),
        ("launch tiny --nproc 2 --data.path no", 1),
        ("plan tiny --gpu z9", 1),
        ("eval run --bpb text --device tpu", 1),
        ("routes show run word sentence --dtype fp8", 1),
        ("bench memory tiny --memory.kind none", 1),
    ],
)
def test_help_and_refusals_load_no_torch_and_write_nothing(tmp_path, arguments, status):
    command = [sys.executable, "-X", "importtime", "-m", "mome_launch", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == status
    assert " torch\n" not in done.stderr
    assert "Traceback" not in done.stderr
    assert list(tmp_path.iterdir()) == []
