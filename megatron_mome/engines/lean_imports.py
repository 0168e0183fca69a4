"""Keeps megatron-core and DeepSpeed from loading what a rank never uses, which takes half of their time to import."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from typing import Any

import torch

# They import these trackers wherever they are installed, and do without them elsewhere.
_TRACKERS = ("mlflow", "wandb", "torch.utils.tensorboard")


@contextmanager
def lean_imports() -> Iterator[None]:
    """A module that is imported within it finds no tracker, and its `@torch.compile` waits for the first call."""
    with ExitStack() as restore:
        for name in _TRACKERS:
            if name not in sys.modules:
                sys.modules[name] = None  # type: ignore[assignment]  # Importing it now raises ImportError.
                restore.callback(sys.modules.pop, name)
        restore.callback(setattr, torch, "compile", torch.compile)
        torch.compile = partial(_compile_at_first_call, torch.compile)
        yield


def _compile_at_first_call(compile_now: Callable, function: Callable | None = None, **options: Any) -> Callable:
    """Stand in for `torch.compile`, which imports the whole compiler as soon as it decorates a function."""
    if function is None:
        return partial(_compile_at_first_call, compile_now, **options)
    if not inspect.isfunction(function):
        return compile_now(function, **options)
    compiled = cache(partial(compile_now, function, **options))

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return compiled()(*arguments, **keywords)

    return call
