"""What rank 0 tells the user and writes down while a run trains."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TextIO

from megatron_mome.model.size import count_parameters, flops_per_token
from megatron_mome.settings.architecture import describe
from megatron_mome.settings.layout import engine_name
from megatron_mome.training.loop import StepResult
from mome_checkpoints.store.manifest import Checkpoint
from mome_checkpoints.store.run_folder import RunFolder
from mome_checkpoints.store.trunk import Trunk
from mome_data.files import write_json
from mome_data.mixture import heaviest_set, sources_of
from mome_launch.cluster.hardware import device_name, peak_flops
from mome_launch.reports.progress import TrainingProgress
from mome_launch.reports.sources import describe_source
from mome_launch.run.branch import Branch, start_of_fall, timeline_of, use_of_sources
from mome_launch.run.changes import Change, changes_since, learning_changes
from mome_launch.run.metrics import Metrics
from mome_launch.run.preflight import METRICS, SOURCE_BPB, STATUS, Start
from mome_launch.run.session import Scores, Session
from mome_launch.trackers.supervisor import Trackers


class RunReport(ExitStack):
    """Leaving it as a context closes the records and the live display."""

    def __init__(self, session: Session, run: RunFolder, start: Start, stream: TextIO) -> None:
        super().__init__()
        self._session, self._run = session, run
        trainer, train = session.trainer, session.settings.train
        self._step_tokens = train.batch_rows * trainer.config.context
        self._parameters = count_parameters(trainer.config)
        self._sources = use_of_sources(session.settings, train.steps, session.dataset, session.branch)
        self._epochs = max(source["epochs"] for source in self._sources)
        job_peak_flops = peak_flops(trainer.backend) * session.world.size
        self._mfu_per_token_rate = flops_per_token(trainer.config) / job_peak_flops
        self._changed_from: dict[str, Any] = {}  # for the record of the first step

        with ExitStack() as opened:  # if a later line fails, this closes what the earlier ones opened
            self._metrics = Metrics(run.path / METRICS, trainer.steps_done)
            opened.callback(self._metrics.close)
            progress = TrainingProgress(stream, trainer.steps_done, session.settings.last_step, self._step_tokens)
            self._progress = opened.enter_context(progress)
            self._set_status("running")
            self._introduce(start)
            trackers = Trackers(session.settings, run.path / METRICS, trainer.steps_done, self._progress.say)
            self._trackers = opened.enter_context(trackers)
            self.push(opened.pop_all())

    @property
    def newest_metrics(self) -> dict[str, Any]:
        """The newest line of metrics.jsonl, with NaN where that has null."""
        return {key: math.nan if value is None else value for key, value in self._metrics.last.items()}

    def waits_for_save(self) -> None:
        self._progress.say("Host memory has no room for a copy of the state, so training waits for this save.")

    def saved(self, step: int) -> None:
        self._progress.say(f"step {step}  saved {self._run.complete(step)}")

    def step(self, result: StepResult, awaits_scores: bool) -> None:
        mfu = result.tokens_per_s * self._mfu_per_token_rate
        self._metrics.record_step(result, mfu, self._changed_from, awaits_scores)
        self._trackers.step_recorded(result.step, awaits_scores)
        self._changed_from = {}
        self._progress.advance(result, self._mfu_per_token_rate)

    def scores(self, step: int, scores: Scores) -> None:
        self._metrics.record_scores(step, scores)
        validation, core, fact_accuracy = scores
        if validation:
            score = validation.score
            self._progress.say(f"step {step}  val bpb {score.bpb:.4f} on {score.tokens:,} tokens")
            for name, bpb in validation.by_source.items():
                self._progress.say(f"step {step}  val bpb {bpb:.4f} on {name}")
        if fact_accuracy is not None:
            self._progress.say(f"step {step}  answers {fact_accuracy:.1%} of the questions on held-out facts")
        if core:
            self._progress.say(f"step {step}  CORE {core.core:.4f} on {sum(core.items.values()):,} items")

    def recorded(self, step: int) -> set[str]:
        """Return the names of the metrics that are on record for `step`, the newest one."""
        last = self._metrics.last
        return set(last) if last.get("step") == step else set()

    def sync(self) -> None:
        """Put the records on disk, as they must be before a checkpoint."""
        self._metrics.sync()

    def finish(self, state: str) -> dict[str, Any]:
        """Write down how the run ended, and return its summary."""
        self._set_status(state)
        step, steps = self._session.trainer.steps_done, self._session.settings.train.steps
        self._trackers.job_ended(state, step)
        return {
            "run": str(self._run.path),
            "step": step,
            "steps": steps,
            "state": state,
            "parameters": self._parameters,
            "epochs": self._epochs,
            "sources": [
                each | {"val_bpb": self._metrics.last.get(SOURCE_BPB + each["name"])} for each in self._sources
            ],
            "tokens_per_s": self._progress.tokens_per_s,
            **{key: self._metrics.last.get(key) for key in ("loss", "val_bpb", "val_tokens", "core", "fact_accuracy")},
        }

    def _set_status(self, state: str) -> None:
        """Write status.json, for scripts around torchrun, which does not pass on its workers' exit status."""
        write_json(self._run.path / STATUS, {"state": state, "step": self._session.trainer.steps_done})

    def _introduce(self, start: Start) -> None:
        session, say = self._session, self._progress.say
        trainer, settings = session.trainer, session.settings
        config, backend, layout = trainer.config, trainer.backend, trainer.layout
        frozen = "; only the memory is trained" if settings.train.freeze == "backbone" else ""
        say(f"model  {self._parameters:,} parameters: {describe(config)}{frozen}")
        taught = []
        if session.has_text and settings.data.mix:
            taught.append(f"a mixture of {len(self._sources)} data sets")
        elif session.has_text:
            taught.append(f"{self._epochs:.3g} epochs of {heaviest_set(session.dataset).train.tokens:,} tokens")
        if session.facts:
            taught.append(f"questions on {len(session.facts.rows):,} facts")
        say(f"data   {settings.train.steps:,} steps of {self._step_tokens:,} tokens: {', and '.join(taught)}")
        for source in self._sources if settings.data.mix else ():
            say(f"       {describe_source(source)}")
        say(
            f"ranks  {session.world.size} x {device_name(backend.device)}; "
            f"{layout.micro_batches} x {layout.micro_rows} sequences each; "
            f"{str(backend.dtype).removeprefix('torch.')}, {backend.kernels.name} kernels"
            + (", compiled" if backend.compile else "")
        )
        if session.has_text and not session.validated_sources:
            say("       it has no validation split, so there will be no bpb")
        elif unscored := [
            each.name for each in sources_of(session.dataset) if session.has_text and not each.dataset.val
        ]:
            say(f"       the bpb leaves out {', '.join(unscored)}, for lack of a validation split")
        if session.world.distributed:
            say(
                f"layout {engine_name(settings, session.world.size)}, ZeRO {settings.parallel.zero}; "
                f"data {layout.data_size} x pipeline {layout.stages} "
                f"(layers {[len(chunk) for chunk in layout.chunks]}); "
                f"experts over {layout.expert_size}, tables over {layout.table_group.size}"
            )
        if start.source:
            say(f"starting from the weights of {start.source.name}")
        if start.trunk and start.branch:
            self._introduce_branch(start.trunk, start.branch)
        elif start.checkpoint:
            self._introduce_resume(start.checkpoint)

    def _introduce_branch(self, trunk: Trunk, branch: Branch) -> None:
        trainer, settings, say = self._session.trainer, self._session.settings, self._progress.say
        say(f"branching from {trunk.origin}")
        changes = changes_since(trunk.checkpoint, settings, trainer.config)
        self._say_changes({key: change for key, change in changes.items() if key not in ("run.dir", "run.branch_from")})
        for source in use_of_sources(settings, trainer.steps_done, self._session.dataset, branch):
            place = f"goes on after {source['tokens']:,} tokens" if source["tokens"] else "has not been read yet"
            say(f"{source['name']} {place}")
        before, now = branch.timeline, trainer.schedule.timeline.handed_on(trainer.steps_done)
        if settings.train.cooldown:
            say(f"cooling down from {now.rate:.0%} of the full rates to 0, by step {settings.train.steps:,}")
        elif (now.rate, now.decay) != (before.rate, before.decay):
            say(
                f"the new schedule moves the rates from {before.rate:.0%} to {now.rate:.0%} of the full ones, "
                f"and Muon's decay from {before.decay:.0%} to {now.decay:.0%}"
            )
        self._say_if_extended(trunk.checkpoint, Path(trunk.origin))

    def _introduce_resume(self, checkpoint: Checkpoint) -> None:
        trainer, settings, say = self._session.trainer, self._session.settings, self._progress.say
        say(f"resuming {checkpoint.folder}")
        changes = changes_since(checkpoint, settings, trainer.config)
        self._say_changes(changes)
        self._say_if_extended(checkpoint, checkpoint.folder)
        if trainer.steps_done > 0:
            learning = learning_changes(changes, settings, trainer.config)
            self._changed_from = {key: change.before for key, change in learning.items()}
        if trainer.steps_done >= settings.last_step:
            say(f"nothing to train: the run is at step {trainer.steps_done} and stops at {settings.last_step}")

    def _say_changes(self, changes: dict[str, Change]) -> None:
        for key, (before, now) in changes.items():
            self._progress.say(f"{key} changes from {before!r} to {now!r}")

    def _say_if_extended(self, checkpoint: Checkpoint, folder: Path) -> None:
        """Say so if a finished run is trained further. `folder` is where that run keeps the checkpoint."""
        before, now = timeline_of(checkpoint), self._session.trainer.schedule.timeline
        step = checkpoint.provenance.step
        if not before.steps == step < now.steps:
            return
        self._progress.say(
            f"extending a run that had finished at step {step:,}: "
            f"the rates go from {before.rate(step):.0%} to {now.rate(step):.0%} of the full ones"
        )
        if fall := start_of_fall(checkpoint, folder):
            self._progress.say(f"a new run with `--run.branch_from {fall}` would go on from before they fell")
