"""Without a GPU, the kernels run under Triton's interpreter; the environment stays as it was for other tests."""

import importlib
import pkgutil

import pytest
import torch
import triton
from triton.runtime.interpreter import InterpretedFunction

if not torch.cuda.is_available():
    # Triton's own functions, such as tl.sum, were defined for compiling when it was first imported.
    triton.JITFunction.__call__ = lambda self, *args, **kwargs: InterpretedFunction(self.fn)(*args, **kwargs)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        package = importlib.import_module("mome_kernels")
        for module in pkgutil.iter_modules(package.__path__, "mome_kernels."):
            importlib.import_module(module.name)


@pytest.fixture(autouse=True)
def release_gpu_memory():
    """Some tests take gigabytes, and parallel workers share the card."""
    yield
    torch.cuda.empty_cache()
