"""`run.trackers`, with W&B offline and a real MLflow server on loopback."""

import importlib.util
import io
import json
import math
import os
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

import mome_launch
from megatron_mome.settings.fields import SettingsError
from mome_launch.trackers import supervisor
from mome_launch.trackers.sender import Records, without_secrets
from processes import steps_recorded, wait_until
from runs import ENV, arguments_for, metrics, mome, train, values_for
from servers import MlflowServer, WandbServer

needs_clients = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("wandb", "mlflow", "flask_cors"))) and not os.environ.get("CI"),
    reason="needs what .ci/trackers installs",
)
API_KEY = "0123456789abcdef" * 2 + "01234567"
# Only a tracker that hangs could use up this wait.
PATIENT = {"run__tracker_wait": 400}
# It trains up to step 10, and stays there to be killed.
STUCK_JOB = """
import json, sys, threading
import mome_launch

class Stay(mome_launch.Callback):
    def on_step(self, run, metrics):
        if metrics["step"] == 10:
            threading.Event().wait()

mome_launch.train("tiny", json.loads(sys.argv[1]), [Stay()])
"""


@pytest.fixture(autouse=True)
def private_clients(tmp_path, monkeypatch):
    """Keep the clients from the user's accounts and settings, and from every other machine."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    home = str(tmp_path / "home")
    os.environ.update(
        dict.fromkeys(("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), home),
        NETRC=f"{home}/netrc",
        WANDB_MODE="offline",
        WANDB_API_KEY=API_KEY,
        WANDB_ERROR_REPORTING="false",
        WANDB_X_TRANSACTION_LOG_FLUSH_INTERVAL="0.1",
        MLFLOW_DISABLE_TELEMETRY="true",
        no_proxy="127.0.0.1",
    )


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    server = MlflowServer(tmp_path_factory.mktemp("mlflow") / "store")
    server.start()
    yield server
    server.stop()


@pytest.fixture
def server(running_server, private_clients, request):
    """Return the server, at which MLflow's client is pointed, with a password and an experiment for this test."""
    os.environ["MLFLOW_TRACKING_URI"] = running_server.url.replace("://", "://tester:hunter2@")
    os.environ["MLFLOW_EXPERIMENT_NAME"] = request.node.name
    return running_server


def mlflow_runs(server):
    experiments = server.ask("experiments/search", {"max_results": 100})["experiments"]
    ids = [each["experiment_id"] for each in experiments if each["name"] == os.environ["MLFLOW_EXPERIMENT_NAME"]]
    return server.ask("runs/search", {"experiment_ids": ids}).get("runs", [])


def mlflow_history(server, key):
    """Return the (step, value) of every point that the experiment's runs have for a metric."""
    paths = [f"metrics/get-history?run_id={run['info']['run_id']}&metric_key={key}" for run in mlflow_runs(server)]
    points = [point for path in paths for point in server.ask(f"{path}&max_results=1000").get("metrics", [])]
    return sorted((int(point["step"]), point["value"]) for point in points)


def wandb_records(folder, kind):
    """Return the records of one kind from all of a run's offline jobs."""
    from mome_launch.trackers.wandb_files import read_records

    files = sorted(folder.glob("trackers/wandb/wandb/offline-run-*/*.wandb"))
    return [getattr(record, kind) for file in files for record in read_records(file) if record.HasField(kind)]


def wandb_history(folder, key):
    return [
        (row.step.num, json.loads(item.value_json))
        for row in wandb_records(folder, "history")
        for item in row.item
        if key in (item.key, *item.nested_key)
    ]


def recorded(folder, key):
    return [(record["step"], record[key]) for record in metrics(folder) if key in record]


def assert_no_secret(folder, printed):
    stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    for secret in ("hunter2", API_KEY):
        assert secret not in printed and secret.encode() not in stored


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@needs_clients
@pytest.mark.slow
def test_each_step_arrives_once_through_preemption_and_a_kill(data, tmp_path, server, monkeypatch):
    monkeypatch.setattr(supervisor, "_HURRIED_WAIT_SECONDS", 400)
    folder, printed = tmp_path / "run", io.StringIO()
    changes = {"run__trackers": "wandb,mlflow", "eval__every": 4, "checkpoint__every": 0, **PATIENT}
    changes["run__sample_prompt"] = "https://me:hunter2@example.com"

    # Step 4 is saved but not yet scored, so it is held back.
    train(data, folder, printed, wants_stop=lambda: steps_recorded(folder) >= 3, **changes)
    assert (steps_recorded(folder), recorded(folder, "val_bpb")) == (4, [])
    assert mlflow_history(server, "loss") == wandb_history(folder, "loss") == recorded(folder, "loss")[:3]
    assert mlflow_runs(server)[0]["info"]["status"] == "KILLED"

    # This job's steps arrive while it runs. It saves none, so the next one falls back to step 4.
    with subprocess.Popen([sys.executable, "-c", STUCK_JOB, json.dumps(values_for(data, folder, **changes))]) as job:
        try:
            wait_until(lambda: len(wandb_history(folder, "loss")) >= 10, job, pause=0.2)
            wait_until(lambda: len(mlflow_history(server, "loss")) >= 10, job, pause=0.2)
            helpers = psutil.Process(job.pid).children(recursive=True)
        finally:
            job.kill()
    wait_until(lambda: all(map(has_ended, helpers)), pause=0.05)

    train(data, folder, printed, optim__max_skips=7, **changes)
    assert [step for step, _ in recorded(folder, "val_bpb")] == [4, 8, 12, 16, 20]
    for key in ("loss", "grad_norm", "val_bpb"):
        assert wandb_history(folder, key) == recorded(folder, key)
        assert mlflow_history(server, key) == recorded(folder, key)

    (run,) = mlflow_runs(server)
    params, tags = ({each["key"]: each["value"] for each in run["data"][kind]} for kind in ("params", "tags"))
    assert (run["info"]["status"], params["optim.max_skips"]) == ("FINISHED", "10")
    assert tags.keys() == {"mome_id", "mlflow.runName", "now.optim.max_skips"} and "hunter2" not in str(run)

    starts = wandb_records(folder, "run")
    assert {start.run_id for start in starts} == {(folder / "trackers/wandb/id").read_text()}
    assert {(start.project, start.host, start.git.remote_url) for start in starts} == {("megatron-mome", "", "")}
    for kind in ("environment", "stats", "output", "output_raw", "files"):
        assert wandb_records(folder, kind) == []
    assert_no_secret(folder / "trackers", printed.getvalue())


@needs_clients
@pytest.mark.slow
def test_an_outage_costs_no_step(data, tmp_path, server, capsys):
    folder = tmp_path / "run"
    printed = []

    def has_said(words):
        printed.append(capsys.readouterr().out)
        return words in "".join(printed)

    class Outage(mome_launch.Callback):
        def on_step(self, run, metrics):
            if metrics["step"] == 3:
                wait_until(lambda: len(mlflow_history(server, "loss")) == 3, pause=0.2)
                server.stop()
            if metrics["step"] == 6:
                wait_until(lambda: has_said("mlflow failed"), pause=0.2)
                server.start()

    summary = mome_launch.train("tiny", values_for(data, folder, run__trackers="mlflow", **PATIENT), [Outage()])
    assert summary["state"] == "finished" and not has_said("may lack")
    assert mlflow_history(server, "loss") == recorded(folder, "loss")
    assert_no_secret(folder, "".join(printed))


@needs_clients
@pytest.mark.slow
def test_servers_that_never_answer_hold_nothing_up_and_a_later_job_catches_up(data, tmp_path, server, capsys):
    folder, answering = tmp_path / "run", os.environ["MLFLOW_TRACKING_URI"]
    calls, helpers = [], []

    class WaitForBothClients(mome_launch.Callback):
        def on_step(self, run, metrics):
            if metrics["step"] == 1:
                calls.extend(silent.accept()[0] for silent in (for_wandb, for_mlflow))
                helpers.extend(set(psutil.Process().children(recursive=True)) - others)

    others = set(psutil.Process().children(recursive=True))
    with socket.create_server(("127.0.0.1", 0)) as for_wandb, socket.create_server(("127.0.0.1", 0)) as for_mlflow:
        os.environ.update(
            WANDB_MODE="online",
            WANDB_BASE_URL=f"http://127.0.0.1:{for_wandb.getsockname()[1]}",
            MLFLOW_TRACKING_URI=f"http://127.0.0.1:{for_mlflow.getsockname()[1]}",
            MLFLOW_HTTP_REQUEST_TIMEOUT="10000",
        )
        values = values_for(data, folder, run__trackers="wandb,mlflow", run__tracker_wait=0.1)
        assert mome_launch.train("tiny", values, [WaitForBothClients()])["state"] == "finished"
        wait_until(lambda: all(map(has_ended, helpers)), pause=0.05)
        for call in calls:
            call.close()
    printed = capsys.readouterr().out
    assert printed.count("may lack the last steps") == 2
    assert_no_secret(folder, printed)

    # A source's name may hold anything, and a store of files must take it beside `val_bpb`.
    records = metrics(folder)
    records[-1] |= {"val_bpb/s3://web/a b": 1.5, "val_bpb/diverged": None}
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    os.environ["MLFLOW_TRACKING_URI"] = answering
    train(data, folder, run__trackers="mlflow", **PATIENT)
    for key in ("loss", "val_bpb"):
        assert mlflow_history(server, key) == recorded(folder, key)
    assert mlflow_history(server, "val_bpb.s3_..web.a_b") == [(20, 1.5)]
    assert math.isnan(float(mlflow_history(server, "val_bpb.diverged")[0][1]))


@needs_clients
@pytest.mark.slow
def test_online_wandb_gets_the_steps_beyond_the_servers_last(data, tmp_path):
    printed = io.StringIO()
    with WandbServer(last_step=12) as server:
        os.environ.update(WANDB_MODE="online", WANDB_BASE_URL=server.url, SLURM_JOB_NAME="hunter2")
        train(data, tmp_path, printed, run__trackers="wandb", **PATIENT)
    histories = [request.get("files", {}).get("wandb-history.jsonl") for request in server.requests]
    rows = [json.loads(line) for history in histories if history for line in history["content"]]
    assert [(row["_step"], row["loss"]) for row in rows] == recorded(tmp_path, "loss")[12:], printed.getvalue()
    assert "may lack" not in printed.getvalue()
    assert "ignoring" not in (tmp_path / "trackers/wandb/wandb/debug-internal.log").read_text()
    assert "trackers.sender" not in str(server.requests)
    assert_no_secret(tmp_path, printed.getvalue() + str(server.requests))


@needs_clients
@pytest.mark.slow
def test_a_sweep_on_two_ranks_tracks_each_run_once(data, tmp_path, server):
    arguments = arguments_for(data, tmp_path, run__trackers="mlflow", train__steps=3, **PATIENT)
    done = mome("launch", *arguments, "--nproc=2", "--sweep=run.seed=7", env=ENV | os.environ)
    assert done.returncode == 0, done.stderr
    assert "ranks  2 x" in done.stdout and done.stdout.count("mlflow tracks") == 1
    assert [run["info"]["run_name"] for run in mlflow_runs(server)] == ["run.seed=7"]
    assert mlflow_history(server, "loss") == recorded(tmp_path / "run.seed=7", "loss")


def test_a_missing_client_is_refused_before_any_work(data, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)  # Python then finds no such package.
    with pytest.raises(SettingsError, match=r"run.trackers=wandb needs its client.*\[wandb\]"):
        mome_launch.train("tiny", values_for(data, tmp_path / "run", run__trackers="wandb"))
    assert not (tmp_path / "run").exists()


@needs_clients
@pytest.mark.parametrize(
    ("tracker", "message"),
    [("mlflow", "MLFLOW_TRACKING_URI"), ("wandb", "WANDB_BASE_URL holds credentials"), ("wnb", "one of wandb, mlflow")],
)
def test_a_tracker_that_cannot_work_is_refused(data, tmp_path, tracker, message):
    os.environ["WANDB_BASE_URL"] = "http://me:hunter2@127.0.0.1"
    with pytest.raises(SettingsError, match=message) as refusal:
        mome_launch.launch("tiny", values_for(data, tmp_path / "run", run__trackers=tracker), nproc=2)
    assert "hunter2" not in str(refusal.value)


def test_records_are_read_once_and_only_when_final(tmp_path):
    path = tmp_path / "metrics.jsonl"
    first = '{"step": 8, "loss": 2, "skipped": false, "changed_from": {"a": 1}}  \n'
    path.write_text(first + '{"step": 9, "loss": 1, "val_b  \n')
    records = Records(path)
    assert list(records.up_to(6)) == []
    assert list(records.up_to(8)) == [(8, {"loss": 2.0, "skipped": 0.0})]
    path.write_text(first + '{"step": 9, "loss": 1, "val_bpb": 3}\n{"step": 10')
    assert list(records.up_to(9)) == [(9, {"loss": 1.0, "val_bpb": 3.0})]
    assert list(records.up_to(9)) == []


def test_a_clients_error_loses_its_secrets():
    os.environ.update(MLFLOW_TRACKING_URI="postgresql://me:pa%40ss@db/runs", MLFLOW_TRACKING_TOKEN="opensesame")
    text = f"postgresql://me:pa%40ss@db/runs refused pa@ss, opensesame and {API_KEY}"
    assert without_secrets(text) == "postgresql://db/runs refused ***, *** and ***"


@needs_clients
@pytest.mark.slow
def test_an_offline_file_is_read_across_blocks_and_up_to_a_cut(data, tmp_path):
    from mome_launch.trackers.wandb_files import last_offline_step

    train(data, tmp_path, run__trackers="wandb", train__steps=150, train__batch_rows=1, model__layers=1, **PATIENT)
    assert wandb_history(tmp_path, "loss") == recorded(tmp_path, "loss")
    folder = tmp_path / "trackers/wandb"
    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    assert file.stat().st_size > 33_000
    os.truncate(file, 33_000)
    assert 0 < last_offline_step(folder, (folder / "id").read_text()) < 150
