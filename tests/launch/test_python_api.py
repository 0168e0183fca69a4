"""Training and loading from Python, in one process. tests/system/test_python_ranks.py has several."""

import io
import os
import runpy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import mome_launch
from megatron_mome.settings.fields import SettingsError
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.store.run_folder import RunFolder
from mome_launch.analysis.records import read_runs
from mome_launch.analysis.study import plan_study
from mome_launch.analysis.study_arms import DEFAULT_ARMS
from mome_launch.recipes.files import as_arguments, load_recipe, settings_from
from runs import assert_same_bits, losses, metrics, stored_tensors, values_for

EXAMPLES = Path(__file__).parents[2] / "examples"
PLUGIN = EXAMPLES / "softmax_trigram.py"
SHORT = {"train.steps": 7, "checkpoint.every": 2, "checkpoint.keep": 1, "eval.every": 3, "model.layers": 2}
SHORT["optim.warmdown"] = 0  # or the checkpoint where the rates start to fall would stay too
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


def train(data, folder, *callbacks, **changes):
    return mome_launch.train("tiny", SHORT | values_for(data, folder, **changes), callbacks=callbacks)


class At(mome_launch.Callback):
    """Calls `action(run)` from one hook, at one step."""

    def __init__(self, hook, step, action):
        self.when, self.action = (hook, step), action

    def act(self, run, hook, step):
        if (hook, step) == self.when:
            self.action(run)

    def on_step(self, run, metrics):
        self.act(run, "step", metrics["step"])

    def on_validation(self, run, metrics):
        self.act(run, "validation", metrics["step"])

    def on_save(self, run, checkpoint):
        self.act(run, "save", int(checkpoint.name.removeprefix("step-")))


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(data, folder)
    return folder


def assert_resumes_to_the_same_bits(data, folder, unbroken):
    assert train(data, folder)["state"] == "finished"
    assert_same_bits(stored_tensors(folder), stored_tensors(unbroken))
    assert losses(folder) == losses(unbroken)
    assert [line.get("val_bpb") for line in metrics(folder)] == [line.get("val_bpb") for line in metrics(unbroken)]


def test_callbacks_see_each_step_validation_and_save(data, tmp_path):
    steps, validations, saves = [], [], []

    class Recorder(mome_launch.Callback):
        def on_step(self, run, metrics):
            steps.append(metrics)

        def on_validation(self, run, metrics):
            validations.append(metrics)

        def on_save(self, run, checkpoint):
            saves.append((checkpoint.name, (checkpoint / "manifest.json").is_file()))

    summary = train(data, tmp_path, Recorder())
    lines = metrics(tmp_path)
    assert steps == [{key: value for key, value in line.items() if not key.startswith("val_")} for line in lines]
    assert validations == [lines[2], lines[5], lines[6]]
    assert saves == [(f"step-{step}", True) for step in (2, 4, 6, 7)]
    assert (summary["state"], summary["val_bpb"]) == ("finished", lines[-1]["val_bpb"])


@pytest.mark.parametrize(("hook", "step"), [("step", 3), ("validation", 3), ("validation", 6), ("save", 2)])
def test_a_callback_stops_a_run_that_then_resumes(data, tmp_path, unbroken, hook, step):
    summary = train(data, tmp_path, At(hook, step, lambda run: run.stop()), checkpoint__background=hook != "save")
    assert (summary["state"], summary["step"], RunFolder(tmp_path).steps()) == ("stopped", step, [step])
    assert_resumes_to_the_same_bits(data, tmp_path, unbroken)


@pytest.mark.parametrize(
    ("action", "error"), [(lambda run: 1 / 0, ZeroDivisionError), (lambda run: sys.exit(), SystemExit)]
)
def test_a_callbacks_error_is_raised_after_a_save(data, tmp_path, unbroken, action, error):
    with pytest.raises(error):
        train(data, tmp_path, At("step", 5, action))
    assert RunFolder(tmp_path).steps() == [5]
    assert_resumes_to_the_same_bits(data, tmp_path, unbroken)


def test_a_callback_that_could_never_be_called_is_refused(data, tmp_path):
    with pytest.raises(TypeError, match="Did you mean on_step"):
        type("Misspelt", (mome_launch.Callback,), {"on_step_end": print})
    with pytest.raises(TypeError, match="not an instance"):
        train(data, tmp_path / "run", print)
    assert not (tmp_path / "run").exists()


def test_ctrl_c_saves_and_leaves_the_process_as_it_was(data, tmp_path, unbroken):
    def process_state():
        return [signal.getsignal(number) for number in STOP_SIGNALS], dict(os.environ), sys.stdout, sys.stderr

    signal.signal(signal.SIGINT, signal.default_int_handler)
    before = process_state()
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path, At("step", 4, lambda run: signal.raise_signal(signal.SIGINT)))
    assert process_state() == before
    assert RunFolder(tmp_path).steps() == [5]
    assert_resumes_to_the_same_bits(data, tmp_path, unbroken)


def test_sigterm_saves_and_then_reaches_the_callers_handler(data, tmp_path):
    saved_by_then = []
    signal.signal(signal.SIGTERM, lambda *_: saved_by_then.extend(RunFolder(tmp_path).steps()))
    summary = train(data, tmp_path, At("step", 4, lambda run: signal.raise_signal(signal.SIGTERM)))
    assert (summary["state"], saved_by_then) == ("preempted", [5])


def test_it_trains_from_a_thread_without_gradients_or_a_usable_stdout(data, tmp_path, unbroken, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    sys.stdout.close()
    with ThreadPoolExecutor() as pool:
        pool.submit(torch.no_grad()(train), data, tmp_path).result()
    assert_same_bits(stored_tensors(tmp_path), stored_tensors(unbroken))


def test_a_refusal_is_an_exception_that_leaves_the_folder_free(data, tmp_path):
    train(data, tmp_path, run__stop_after=1)
    with pytest.raises(SettingsError, match=r"run\.seed is 1 but was 42"):
        train(data, tmp_path, run__seed=1)
    assert train(data, tmp_path, run__stop_after=2)["step"] == 2


def test_overrides_take_python_values_also_on_their_way_to_a_command(tmp_path):
    plugin = tmp_path / "a, b.py"
    plugin.write_text(PLUGIN.read_text())
    (tmp_path / "mine.toml").write_text('extends = "tiny"\nmemory.router = "softmax"')  # a part that it does not load
    overrides = {
        "run.dir": tmp_path,
        "run.plugins": plugin,
        "train.recompute": True,
        "train.compile": False,
        "memory": {"layers": range(1, 4, 2), "balance": 0.5},
    }
    settings = load_recipe(tmp_path / "mine.toml", overrides)
    values = settings.flat()
    assert (values["run.dir"], values["run.plugins"]) == (str(tmp_path), [str(plugin)])
    assert (values["train.recompute"], values["memory.layers"], values["memory.balance"]) == (True, [1, 3], 0.5)
    assert settings_from(as_arguments(tmp_path / "mine.toml", overrides)) == settings


def test_a_loaded_model_has_logits_a_tokenizer_and_the_type_asked_for(unbroken):
    model = mome_launch.load_model(unbroken)
    tokens = torch.tensor([model.tokenizer.encode("if the text")])
    assert model.tokenizer.decode(tokens[0].tolist()) == "if the text"
    assert isinstance(model, torch.nn.Module) and model(tokens).logits.shape == (*tokens.shape, 331)
    halved = mome_launch.load_model(str(unbroken), device=torch.device("cpu"), dtype=torch.bfloat16)
    assert halved.output_matrix.dtype == torch.bfloat16
    torch.testing.assert_close(halved(tokens).logits, model(tokens).logits, atol=0.05, rtol=0.05)
    with pytest.raises(CheckpointError, match="does not exist"):
        mome_launch.load_model(Path("no-such-run"))


def test_a_plugins_path_is_no_part_of_an_experiment(data, tmp_path, monkeypatch):
    parts = {"memory__router": "softmax", "memory__rows": "trigram", "train__steps": 2}
    train(data, tmp_path / "a", run__plugins=[PLUGIN], run__stop_after=1, **parts)
    monkeypatch.chdir(EXAMPLES)
    train(data, tmp_path / "a", run__plugins=[PLUGIN.name], **parts)
    train(data, tmp_path / "b", run__plugins=[PLUGIN], run__seed=1, **parts)
    first, second = read_runs([tmp_path])
    assert (first.experiment, first.history) == (second.experiment, ())
    assert mome_launch.load_model(tmp_path / "a", plugins=PLUGIN).config.router.name == "softmax"


def test_a_plugin_reaches_the_runs_of_a_sweep_and_of_a_study(data, tmp_path):
    overrides = {"data.path": data, "run.plugins": [PLUGIN], "memory.router": "softmax"}
    job = mome_launch.submit("tiny", overrides, sweep={"memory.balance": [0.1, 0.2]}, partition="big", dry_run=True)
    assert [Path(run).name for run in job["runs"]] == ["memory.balance=0.1", "memory.balance=0.2"]
    assert f"--plugin={PLUGIN}" in job["scripts"][0] and "#SBATCH --partition=big" in job["scripts"][0]
    for run in plan_study("tiny", overrides, tmp_path, 1, list(DEFAULT_ARMS), 331, 23):
        assert settings_from(as_arguments(run.recipe, run.changes)) == run.settings


def test_the_interface_and_the_help_load_no_torch():
    program = "import sys, mome_launch.cli; mome_launch.train; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_example_stops_early_and_predicts(data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["early_stopping.py", str(data)])
    summary = runpy.run_path(str(EXAMPLES / "early_stopping.py"))["summary"]
    assert summary["state"] == "stopped"
    assert f"After {summary['step']} steps, 'Return the' goes on with" in capsys.readouterr().out
