"""Makes batches beside the training thread."""

import ctypes
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Self

import torch
from torch.profiler import record_function

from megatron_mome.training.batches import Batch

# How long a step that has failed waits for the batch under way, which holds process groups open.
_PATIENCE_SECONDS = 5.0


class BatchThread:
    """Makes the batches that it is asked for, in order. It runs inside a `with` block.

    Unlike an executor's thread, it does not hold up the exit of a job that has failed while a read hangs.
    """

    def __init__(self, make: Callable[[int], Batch], device: torch.device) -> None:
        self._make = make
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._numbers: SimpleQueue[int | None] = SimpleQueue()  # None ends the thread
        self._made: SimpleQueue[Batch | BaseException] = SimpleQueue()

    def __enter__(self) -> Self:
        thread = threading.Thread(target=self._serve, name="batches", daemon=True)
        thread.start()
        # For a loop that is still open when the program ends, this runs before the interpreter shuts down.
        self._end = weakref.finalize(self, _end, thread, self._numbers)
        return self

    def __exit__(self, *_: object) -> None:
        self._end()

    def begin(self, number: int) -> None:
        """Begin to make a batch. Every rank must call it."""
        self._numbers.put(number)

    @record_function("mome/data")
    def take(self) -> Batch:
        """Wait for the batch that was begun first and return it, or raise what making it has raised."""
        made = self._made.get()
        if isinstance(made, BaseException):
            raise made
        return made

    def _serve(self) -> None:
        try:
            if self._stream is None:
                _start_no_openmp_team()
            else:
                # A new thread starts on the machine's first GPU. On the steps' stream, uploads precede their readers.
                torch.cuda.set_device(self._stream.device)
                torch.cuda.set_stream(self._stream)
            for number in iter(self._numbers.get, None):
                self._made.put(self._make(number))
        except BaseException as error:
            self._made.put(error)


def _end(thread: threading.Thread, numbers: SimpleQueue[int | None]) -> None:
    numbers.put(None)
    thread.join(_PATIENCE_SECONDS)


def _start_no_openmp_team() -> None:
    """Keep this thread's operators on one core. With more threads than cores, every team sleeps between operators."""
    # The first call also sets this thread's count, which would otherwise happen later and undo the change.
    if torch.get_num_threads() > 1 and torch.backends.openmp.is_available():
        # torch.set_num_threads would also change the process's other threads, and MKL's choice of threads.
        ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)
