"""What rank 0 tells the user and writes down while a run trains."""

from contextlib import ExitStack
from typing import Any, TextIO

from megatron_mome.evaluation.usage import MemoryUsage
from megatron_mome.model.transformer import count_parameters, flops_per_token
from megatron_mome.settings.schema import Settings
from megatron_mome.training.loop import StepResult
from mome_checkpoints.run_folder import RunFolder
from mome_launch.hardware import device_name, peak_flops
from mome_launch.metrics import Metrics
from mome_launch.preflight import METRICS, Start
from mome_launch.progress import TrainingProgress
from mome_launch.session import Session


class RunReport(ExitStack):
    def __init__(self, session: Session, run: RunFolder, start: Start, last_step: int, stream: TextIO) -> None:
        super().__init__()
        self._session, self._run = session, run
        trainer, train = session.trainer, session.settings.train
        self._step_tokens = train.batch_rows * trainer.config.context
        self._parameters = count_parameters(trainer.config)
        self._epochs = train.steps * train.batch_rows / len(session.dataset.train)
        self._mfu_per_token_rate = flops_per_token(trainer.config) / (peak_flops(trainer.backend) * session.world.size)
        self._metrics = Metrics(run.path / METRICS, trainer.steps_done)
        self.callback(self._metrics.close)
        self._progress = self.enter_context(TrainingProgress(stream, trainer.steps_done, last_step, self._step_tokens))
        self._introduce(start, last_step)

    def step(self, result: StepResult, values: dict[str, Any], usage: dict[int, MemoryUsage], durable: bool) -> None:
        self._metrics.record(values | {"mfu": result.tokens_per_s * self._mfu_per_token_rate}, usage)
        if durable:
            self._metrics.sync()
        self._progress.advance(result, self._mfu_per_token_rate)
        if "val_bpb" in values:
            self._progress.say(
                f"step {result.step}  val bpb {values['val_bpb']:.4f} on {values['val_tokens']:,} tokens"
            )

    def saved(self, step: int) -> None:
        self._progress.say(f"step {step}  saved {self._run.complete(step)}")

    def summary(self) -> dict[str, Any]:
        step, steps = self._session.trainer.steps_done, self._session.settings.train.steps
        return {
            "run": str(self._run.path),
            "step": step,
            "steps": steps,
            "finished": step >= steps,
            "parameters": self._parameters,
            "epochs": self._epochs,
            "tokens_per_s": self._progress.tokens_per_s,
            **{key: self._metrics.last.get(key) for key in ("loss", "val_bpb", "val_tokens")},
        }

    def _introduce(self, start: Start, last_step: int) -> None:
        session, say = self._session, self._progress.say
        trainer, settings = session.trainer, session.settings
        config, backend, batcher = trainer.config, trainer.backend, trainer.batcher
        memory = f"MoME, {config.top_k} of {config.slots} slots" if config.slots else "no memory"
        say(f"model  {self._parameters:,} parameters: {config.layers} layers of width {config.width}, {memory}")
        say(
            f"data   {settings.train.steps:,} steps of {self._step_tokens:,} tokens: "
            f"{self._epochs:.3g} epochs of {session.dataset.train.tokens:,} tokens"
        )
        say(
            f"ranks  {session.world.size} x {device_name(backend.device)}; "
            f"{batcher.micro_batches} x {batcher.micro_rows} rows each; "
            f"{str(backend.dtype).removeprefix('torch.')}, {backend.kernels.name} kernels"
            + (", compiled" if backend.compile else "")
        )
        if start.checkpoint is None:
            return
        say(f"{'resuming' if start.resumes else 'starting from the weights of'} {start.checkpoint.folder}")
        if start.resumes:
            before = Settings().flat() | start.checkpoint.settings()
            for key, value in settings.flat().items():
                if key.startswith(("train.", "optim.")) and value != before[key]:
                    say(f"{key} changes from {before[key]} to {value}")
            if trainer.steps_done >= last_step:
                say(f"nothing to train: the run is at step {trainer.steps_done} and stops at {last_step}")
