"""Splits a step's time among the trainer's `mome/` profiler ranges."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from megatron_mome.training.trainer import Trainer

PARTS = ("data", "fetch", "forward", "backward", "bubble", "reduce", "return", "norm", "optimizer")
_PREFIX = "mome/"


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an attribute another value inside the block."""
    own = vars(owner).get(name)  # None if `owner` has the attribute from its class
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


class Stopwatch:
    """Time belongs to the innermost open range. Each change of range waits for the GPU, so a part has its own work."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._seconds: dict[str, float] = defaultdict(float)
        self._open = ["nothing"]
        self._since = time.perf_counter()

    def seconds(self) -> dict[str, float]:
        """Return the time of each part. What the engine spends outside passes and bubbles counts as `reduce`."""
        return {part: self._seconds["compute" if part == "reduce" else part] for part in PARTS}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Time the steps that are taken inside the block."""

        # A profiler would record these ranges too, but it slows every operator and sees only when GPU work is queued.
        def enter(scope: record_function) -> None:
            if scope.name.startswith(_PREFIX):
                self._enter(scope.name.removeprefix(_PREFIX))

        def leave(scope: record_function, *_: object) -> None:
            if scope.name.startswith(_PREFIX):
                self._leave()

        with ExitStack() as stack:
            stack.enter_context(_replaced(record_function, "__enter__", enter))
            stack.enter_context(_replaced(record_function, "__exit__", leave))
            for stage in self._trainer.engine.stages:
                stack.enter_context(stage.register_forward_hook(self._watch_backward))
            for each in self._trainer.working_sets:
                stack.enter_context(_replaced(each, "lookups", record_function("mome/fetch")(each.lookups)))
            yield

    def _watch_backward(self, stage: object, inputs: object, output: Tensor) -> None:
        def begin(_: Any) -> None:
            self._enter("backward")
            torch.autograd.Variable._execution_engine.queue_callback(self._leave)

        if output.requires_grad:
            output.register_hook(begin)

    def _enter(self, part: str) -> None:
        self._charge()
        self._open.append(part)

    def _leave(self) -> None:
        self._charge()
        part = self._open.pop()
        if self._trainer.layout.stages == 1:
            return
        if part == "backward":  # between its passes, a stage waits for its neighbours
            self._seconds["bubble"] += self._seconds.pop("compute", 0)
        elif part == "compute":  # later stages finish first, and would do their waiting in the next collective
            self._enter("bubble")
            self._trainer.world.gather(None)
            self._leave()

    def _charge(self) -> None:
        """Add the time since the last change of range to the innermost open one."""
        device = self._trainer.backend.device
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # not NCCL's streams, whose work may still overlap
        now = time.perf_counter()
        self._seconds[self._open[-1]] += now - self._since
        self._since = now
