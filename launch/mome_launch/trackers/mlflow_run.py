"""A run in MLflow. `MlflowClient` sends only what it is given, while `mlflow.start_run` adds the user and git."""

import os
import re
import time
from collections.abc import Sequence
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.utils.validation import MAX_ENTITY_KEY_LENGTH, MAX_PARAM_VAL_LENGTH

from mome_launch.trackers.tracked_run import DEFAULT_PROJECT, Identity, Step

# The server chooses a run's id, so ours is a tag. A job that is killed as it creates the run then leaves no twin.
_ID_TAG = "mome_id"
_STATUS = {"finished": "FINISHED", "stopped": "FINISHED", "preempted": "KILLED", "failed": "FAILED"}


class MlflowRun:
    def __init__(self, identity: Identity) -> None:
        # The client would repeat a request whose answer was lost, and so could log its steps twice.
        os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
        self._client = MlflowClient()
        run = self._find_or_create(identity)
        self._id = run.info.run_id
        # By metric, since a request may have been cut off in the middle of a step.
        self._last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        self._client.update_run(self._id, status="RUNNING")
        self._send_settings(identity.settings, run)
        self.place = f"experiment {run.info.experiment_id}, as {self._id}"

    def send(self, steps: Sequence[Step]) -> None:
        now = int(1000 * time.time())
        metrics = [
            Metric(_metric_name(key), value, timestamp=now, step=step.number)
            for step in steps
            for key, value in step.values.items()
        ]
        new = [metric for metric in metrics if metric.step > self._last_steps.get(metric.key, -1)]
        self._client.log_batch(self._id, metrics=new, synchronous=True)

    def end(self, ending: str) -> None:
        self._client.set_terminated(self._id, _STATUS[ending])

    def _find_or_create(self, identity: Identity) -> Run:
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if not experiment:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT
            known = self._client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else self._client.create_experiment(name)
        if found := self._client.search_runs([experiment], f"tags.{_ID_TAG} = '{identity.id}'"):
            return found[0]
        return self._client.create_run(experiment, tags={_ID_TAG: identity.id}, run_name=identity.name)

    def _send_settings(self, settings: dict[str, Any], run: Run) -> None:
        """Send the settings as parameters. MLflow lets none change, so a new value becomes the tag `now.KEY`."""
        params, tags = [], []
        for key, value in settings.items():
            text = str(value)[:MAX_PARAM_VAL_LENGTH]
            if key not in run.data.params:
                params.append(Param(key, text))
            elif text != run.data.tags.get(f"now.{key}", run.data.params[key]):
                tags.append(RunTag(f"now.{key}", text))
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)


def _metric_name(key: str) -> str:
    """Return a name that every store takes. One that keeps files cannot hold both `val_bpb` and `val_bpb/web`."""
    return re.sub(r"[^\w.-]", "_", key.replace("/", "."))[:MAX_ENTITY_KEY_LENGTH]
