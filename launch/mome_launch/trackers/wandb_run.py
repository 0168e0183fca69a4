"""A run in Weights & Biases."""

import os
from collections.abc import Sequence
from typing import Any

import wandb

from mome_launch.trackers.tracked_run import DEFAULT_PROJECT, Identity, Step
from mome_launch.trackers.wandb_files import last_offline_step

# By default W&B also takes the command line, the host, SLURM's variables, git's remote, the packages and the console.
_NOTHING_ELSE: dict[str, Any] = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "host": "",
    "label_disable": True,
    "program": "mome",
    "sagemaker_disable": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class WandbRun:
    def __init__(self, identity: Identity) -> None:
        os.environ.pop("WANDB_SERVICE", None)  # a Python caller's own W&B process, which would outlive this one
        os.environ.setdefault("WANDB_DOCKER", "")  # or W&B would ask Kubernetes for the name of the image
        # The button that stops a run in W&B would only end this process, which would then be started again.
        settings = wandb.Settings(**_NOTHING_ELSE, stop_fn=lambda: None)
        self._run = wandb.init(
            id=identity.id,
            name=identity.name,
            project=wandb.setup(settings).settings.project or DEFAULT_PROJECT,
            dir=identity.folder,
            config=_by_section(identity.settings),
            resume="allow",
            allow_val_change=True,
            settings=settings,
        )
        if self._run.offline:
            self._last_step = last_offline_step(identity.folder, identity.id)
            self.place = f"{identity.folder / 'wandb'}, offline"
        else:
            # A resumed run has the server's summary. If that lags, W&B drops the steps that it already has.
            self._last_step = self._run.summary.get("_step", -1)
            self.place = self._run.url or identity.id

    def send(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if step.number > self._last_step:
                self._run.log(step.values, step=step.number, commit=True)

    def end(self, ending: str) -> None:
        if ending == "preempted":
            self._run.mark_preempting()
        self._run.finish(exit_code=0 if ending in ("finished", "stopped") else 1)


def _by_section(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Nest the settings, since W&B's filters read a dot as a level."""
    sections: dict[str, dict[str, Any]] = {}
    for key, value in settings.items():
        section, _, name = key.partition(".")
        sections.setdefault(section, {})[name] = value
    return sections
