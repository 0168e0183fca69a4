"""What one rank does between steps: record, save and score, in that order."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from megatron_mome.errors import DivergedError
from megatron_mome.parallel.world import World
from megatron_mome.training.loop import StepResult
from mome_checkpoints.store.lock import RunLock
from mome_checkpoints.store.run_folder import RunFolder
from mome_launch.cluster.preemption import StopRequested
from mome_launch.cluster.watchdog import Watchdog
from mome_launch.reports.run import RunReport
from mome_launch.run.callbacks import Callbacks
from mome_launch.run.session import Scores, Session


@dataclass
class Course:
    """Takes a session to its last step. Every rank makes the same calls, and only rank 0 has a lock and a report."""

    session: Session
    run: RunFolder
    lock: RunLock | None
    report: RunReport | None
    callbacks: Callbacks
    wants_stop: Callable[[], bool]
    watchdog: Watchdog
    _saved_step: int = field(init=False)  # the newest step that has a checkpoint, or is getting one

    def __post_init__(self) -> None:
        self._saved_step = self.session.trainer.steps_done
        self.session.on_saved = self._on_saved

    def follow(self) -> str:
        """Train until the last step or a request to stop, save, and return the state for status.json."""
        session = self.session
        try:
            self._take_steps()
        except StopRequested:
            self._finish_saving()
            return "preempted"
        except DivergedError:
            self.watchdog.expect_long_work()
            session.wait_for_save()  # every rank is here, and that checkpoint may be the one to go back to
            raise
        except BaseException:
            # A save must not outlast the folder's lock. Among several ranks, it may be waiting for one that is gone.
            if not session.world.distributed:
                self.watchdog.expect_long_work()
                with suppress(Exception):
                    session.wait_for_save()
            raise
        self._finish_saving()
        return "finished" if session.trainer.steps_done >= session.settings.train.steps else "stopped"

    def _take_steps(self) -> None:
        self._score(self._scores_owed())
        if self.callbacks.stopping:
            return
        self.watchdog.expect_long_work()  # the first step compiles
        for result in self.session.steps(self.session.settings.last_step, self.wants_stop):
            self.watchdog.beat()
            self._after_step(result)
            if self.callbacks.stopping:
                return

    def _after_step(self, result: StepResult) -> None:
        session, settings = self.session, self.session.settings
        scores_due = list(self._scores_due(result.step))
        if self.lock and self.report:
            self.lock.check()
            self.report.step(result, awaits_scores=bool(scores_due))
            self.callbacks.post_step(self.report.newest_metrics)
        self.callbacks.deliver()

        if result.preempted or result.step == settings.last_step or self.callbacks.stopping:
            self._save(in_background=False)
        elif self._is_save_due(result.step) and not result.skipped:
            self._save(in_background=settings.checkpoint.background)
        else:
            session.wait_for_save(only_if_done=True)
        if result.preempted:
            raise StopRequested
        self._score(scores_due)

    def _is_save_due(self, step: int) -> bool:
        every = self.session.settings.checkpoint.every
        rates_start_to_fall = step == self.session.trainer.schedule.timeline.start_of_fall
        return _is_due(step, every) or (every > 0 and rates_start_to_fall)

    def _save(self, in_background: bool) -> None:
        self._wait_for_save()  # so that callbacks see the checkpoint before this one while it is still there
        if self.lock and self.report:
            self.lock.check()
            self.report.sync()
        self._saved_step = self.session.trainer.steps_done
        if in_background:
            self.session.save_in_background(self.run, on_no_room=self._on_no_room)
        else:
            self.session.save(self.run)
            self.callbacks.deliver()
        self.watchdog.beat()

    def _wait_for_save(self) -> None:
        self.watchdog.expect_long_work()
        self.session.wait_for_save()
        self.callbacks.deliver()

    def _finish_saving(self) -> None:
        """Return once the newest step has a complete checkpoint."""
        if self._saved_step == self.session.trainer.steps_done:
            self._wait_for_save()
        else:
            self._save(in_background=False)

    def _on_no_room(self) -> None:
        if self.report:
            self.report.waits_for_save()

    def _on_saved(self, step: int) -> None:
        """Announce a complete checkpoint. Rank 0 calls it, from the thread that wrote it."""
        assert self.report is not None
        self.report.saved(step)
        self.callbacks.post_save(self.run.complete(step))

    def _scores_due(self, step: int) -> dict[str, Callable[[], Scores]]:
        """Return a function for each score that this step is to get, under its name in metrics.jsonl."""
        session, settings, pause = self.session, self.session.settings, self._between_batches
        is_final = step == settings.train.steps
        validates = is_final or _is_due(step, settings.eval.every)
        due = {}
        if validates and session.validated_sources:
            due["val_bpb"] = lambda: Scores(validation=session.validate(pause))
        if validates and session.facts:
            due["fact_accuracy"] = lambda: Scores(fact_accuracy=session.score_facts(pause))
        if settings.eval.core and (is_final or _is_due(step, settings.eval.core_every)):
            due["core"] = lambda: Scores(core=session.score_core(pause))
        return due

    def _scores_owed(self) -> list[str]:
        """Return the scores of the resumed step that the job before this one did not get to."""
        step = self.session.trainer.steps_done
        recorded = self.session.world.gather(self.report.recorded(step) if self.report else set[str]())[0]
        is_its_own = step > self.session.first_step
        return [metric for metric in self._scores_due(step) if is_its_own and metric not in recorded]

    def _score(self, names: list[str]) -> None:
        """Take and record the newest step's scores of these names."""
        if not names:
            return
        step = self.session.trainer.steps_done
        for name in names:
            self._between_batches()
            self.watchdog.expect_long_work()  # the first batch may compile
            scores = self._scores_due(step)[name]()
            self.watchdog.beat()
            if self.lock and self.report:
                self.lock.check()
                self.report.scores(step, scores)
        if self.report:
            self.callbacks.post_validation(self.report.newest_metrics)
        self.callbacks.deliver()

    def _between_batches(self) -> None:
        self.watchdog.beat()
        stop_if_asked(self.session.world, self.wants_stop)


def stop_if_asked(world: World, wants_stop: Callable[[], bool]) -> None:
    """Raise `StopRequested` on all ranks if any wants to stop. Every rank must call it, so it is a barrier too."""
    if world.sum_on_host(int(wants_stop())):
        raise StopRequested


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
