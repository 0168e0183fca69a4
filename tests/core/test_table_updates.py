"""Updates that touch only the rows read equal their dense definitions, and cost what they read."""

import shutil

import numpy as np
import pytest
import torch

from megatron_mome.optim import sparse
from megatron_mome.optim.rates import Rates
from megatron_mome.parallel.shard import Shard
from megatron_mome.settings.fields import SettingsError
from megatron_mome.tables.optimizer import TableAdamW
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.open_model import open_model
from mome_checkpoints.store import shards, tables
from mome_checkpoints.store.run_folder import RunFolder
from mome_launch.run.check import relative_error
from runs import CPU, LargestTensor, assert_same_bits, losses, open_session, stored_tensors, train
from table_rules import RARE_ROWS, RATES, DenseAdamW, worst_error

SHAPE = 300, 2, 3
FP32 = 3e-6  # Over these runs, dense AdamW in fp32 is this far from float64 too.


def zipf_reads(steps):
    """Some rows are read in every step, some after hundreds of steps, and some never."""
    random, chances = np.random.default_rng(0), np.arange(1, SHAPE[0] + 1) ** -1.5
    return [np.unique(random.choice(SHAPE[0], 12, p=chances / chances.sum())) for _ in range(steps)]


def warm_up_and_down(step):
    return RATES._replace(lr=0.2 * min(step / 20, 1, (300 - step) / 120))


def changed_midway(step):
    return RATES if step < 150 else Rates(0.05, (0.9, 0.999), 1e-9, 0.1)


@pytest.mark.parametrize("kind", ["adamw", "rowwise"])
@pytest.mark.parametrize("rates_at", [warm_up_and_down, changed_midway])
def test_an_optimizer_equals_its_dense_definition(monkeypatch, kind, rates_at):
    monkeypatch.setattr(sparse, "_BLOCK_ELEMENTS", 42)
    assert worst_error(kind, CPU, SHAPE, zipf_reads(300), rates_at, whole_at=(3, 4, 200)) < FP32


@pytest.mark.parametrize(
    ("changes", "limit"),
    [
        ({"betas": (0.9, 0.95)}, 1e-4),
        ({"betas": (0.0, 0.99)}, FP32),
        ({"betas": (0.8, 0.5)}, FP32),  # Idle steps would grow, so every row is updated in every step.
        ({"weight_decay": 5.0}, FP32),
        ({"lr": 0.0}, FP32),
    ],
    ids=str,
)
def test_adamw_is_kept_at_unusual_rates(changes, limit):
    assert worst_error("adamw", CPU, SHAPE, zipf_reads(100), lambda step: RATES._replace(**changes)) < limit


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"eps": 1e-8}, {"eps": 1e-15}),
        ({"eps": 1e-15}, {"eps": 1e-3}),
        ({"betas": (0.98, 0.999)}, {"betas": (0.5, 0.999)}),
        ({"betas": (0.8, 0.0)}, {}),
    ],
    ids=str,
)
def test_adamw_is_kept_across_a_drastic_change_of_rates(before, after):
    def rates_at(step):
        return RATES._replace(**(before if step < 40 else after))

    assert worst_error("adamw", CPU, SHAPE, zipf_reads(100), rates_at) < 1e-5


def test_an_error_of_one_percent_in_the_coasting_shows(monkeypatch):
    coast = sparse._coast
    monkeypatch.setattr(sparse, "_coast", lambda w, exp_avg, *rest, **more: coast(w, 1.01 * exp_avg, *rest, **more))
    assert worst_error("adamw", CPU, SHAPE, zipf_reads(30)) > 1000 * FP32


@pytest.mark.parametrize("whole", [False, True])
def test_moments_never_become_denormal(whole):
    """Row 0 is read with no gradient, as are the slots that no router picks. Row 1 is read again too late."""
    optimizer, rates = TableAdamW(CPU), RATES._replace(betas=(0.8, 0.9))
    state = optimizer.new_state((2, 4), CPU.device)
    state.weight.zero_()
    for step in range(400):
        rows = torch.tensor([0, 1] if step in (0, 340) else [0])
        optimizer.update(state, rows, torch.full((len(rows), 4), 1e-9 * (step == 0)), rates, 1.0, whole)
        optimizer.count_update(rates)
        moments = torch.stack(list(state.moments.values()))
        assert not ((moments != 0) & (moments.abs() < torch.finfo().tiny)).any()


@pytest.mark.parametrize("optimizer", ["adamw", "rowwise"])
def test_a_runs_bits_do_not_depend_on_when_it_evaluates_saves_or_resumes(data, tmp_path, optimizer):
    changes = RARE_ROWS | {"optim__table": optimizer, "train__steps": 9, "eval__tokens": 100}
    train(data, tmp_path / "quiet", checkpoint__every=0, **changes)
    for stop in (4, 9):
        train(data, tmp_path / "busy", checkpoint__every=3, eval__every=2, run__stop_after=stop, **changes)
    stored = stored_tensors(tmp_path / "quiet")
    assert stored["table:updated"].unique().tolist() == list(range(10))
    assert_same_bits(stored_tensors(tmp_path / "busy"), stored)
    assert losses(tmp_path / "busy") == losses(tmp_path / "quiet")


def test_readers_of_a_checkpoint_get_stock_adamws_weights(data, tmp_path, monkeypatch):
    """The run's rates change on resume, it skips a step, and its checkpoint is removed while it is being read."""
    monkeypatch.setattr(shards, "FILE_BYTES", 300_000)
    monkeypatch.setattr(tables, "_BLOCK_ELEMENTS", 20_000)
    stock = None
    for rate in (0.02, 0.1):
        session = open_session(data, tmp_path, optim__table_lr=rate, optim__table_decay=0.1, **RARE_ROWS)
        trainer = session.trainer
        stock = stock or DenseAdamW(trainer.weights()["table"].tensor)
        for is_skipped in (False, False, True, False):
            step = trainer.steps_done
            norm = float(trainer.compute_gradients(trainer.batcher.prepare(session.samples(range(step, step + 1))))[0])
            if not is_skipped:
                grad = trainer.gradients()["table:grad"].tensor.double()
                stock.step(grad, Rates(rate, (0.8, 0.995), 1e-10, 0.1))
            trainer.apply_gradients(np.inf if is_skipped else norm)
        session.save(RunFolder(tmp_path))
    assert relative_error(stored_tensors(tmp_path)["table"], stock.weight) > 0.01

    source, part = open_model(str(tmp_path)), torch.empty(stock.weight[100:-7].shape)
    shutil.rmtree(tmp_path / "checkpoints")
    source.fill({"table": Shard(part, 100, len(stock.weight), primary=True)})
    assert relative_error(part, stock.weight[100:-7]) < 1e-6


def test_a_lagging_table_is_never_read_without_its_moments(data, tmp_path):
    train(data, tmp_path, train__steps=2, **RARE_ROWS)
    (file,) = tmp_path.glob("checkpoints/step-2/optimizer-*")
    file.unlink()
    source = open_model(str(tmp_path))
    with pytest.raises(CheckpointError, match=f"{file.name} is missing"):
        source.fill({"table": Shard.whole(torch.empty(source.config.table_shape))})


def test_a_run_cannot_change_its_tables_optimizer(data, tmp_path):
    train(data, tmp_path, run__stop_after=1)
    with pytest.raises(SettingsError, match=r"optim\.table is 'rowwise' but was 'adamw'.*run\.init_from can start"):
        train(data, tmp_path, optim__table="rowwise")


@pytest.mark.parametrize("changes", [{}, {"optim__table": "rowwise"}, {"memory__fetch": "slots"}], ids=str)
def test_no_tensor_of_a_step_or_a_validation_grows_with_the_table(data, tmp_path, changes):
    def largest_tensor(factor):
        settings = RARE_ROWS | changes | {"memory__bigram_factor": factor, "model__width": 8, "model__head_dim": 2}
        session = open_session(data, tmp_path, train__dtype="bf16", eval__tokens=1, **settings)
        with LargestTensor(views=False) as largest:
            list(session.steps(2))
            session.validate()
        return largest.size

    assert largest_tensor(1000) == largest_tensor(50)
