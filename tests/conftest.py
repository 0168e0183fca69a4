import gc
import itertools
import json
import os
import pydoc_data.topics
import random
import signal
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch

from megatron_mome.bank.building import BankInputs
from megatron_mome.model import built_in, parts  # noqa: F401 (the built-in parts register as they are imported)
from megatron_mome.settings import plugins
from mome_data.prepare import prepare
from mome_launch.run.bank_build import build_bank
from private_caches import use_private_caches

# Not in a hook, since the other conftest files are imported before any hook runs.
use_private_caches()

# Triton has wheels only for Linux.
collect_ignore = [] if sys.platform == "linux" else ["kernels", "gpu"]
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGINT)
# Workers take these files first. A long one that came last would leave the other cores idle.
LONGEST_FIRST = ("test_layouts.py", "tests/system/", "test_export", "test_kernels_compile.py", "tests/manual/")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail instead of skipping when there is no GPU")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not torch.cuda.is_available():
        raise pytest.UsageError("PyTorch sees no GPU")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [name not in item.path.as_posix() for name in LONGEST_FIRST])
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    # Each full collection of garbage would otherwise visit every object of torch and transformers.
    gc.freeze()


def pytest_unconfigure():
    # Triton reports frozen objects as leaks at exit.
    gc.unfreeze()


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    """Sums depend on the thread count, and tests compare bits with other processes."""
    torch.set_num_threads(1)


def seed_everything():
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    """Give a shared fixture the same random numbers, whichever test is the first to ask for it."""
    if fixturedef.scope != "function":
        seed_everything()


@contextmanager
def forgetting_new_parts():
    """Unload the plug-ins that are loaded in the block, since their parts would stay for the whole process."""
    with mock.patch.dict(parts._REGISTRY), mock.patch.dict(plugins._LOADED):
        known_modules = {part.__module__ for part in parts.registered_parts()} | sys.modules.keys()
        yield
        for module in {part.__module__ for part in parts.registered_parts()} - known_modules:
            sys.modules.pop(module, None)


@pytest.fixture(autouse=True, scope="module")
def parts_of_this_file_only():
    with forgetting_new_parts():
        yield


@pytest.fixture(autouse=True)
def fresh_start():
    """Keep what a test changes in the whole process from the tests that follow it."""
    seed_everything()
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    with mock.patch.dict(os.environ), forgetting_new_parts():
        yield
    for number, handler in handlers.items():
        signal.signal(number, handler)
    torch.set_num_threads(1)
    if "torch._dynamo" in sys.modules:  # Past a few shapes of one function, it would stop compiling it.
        torch.compiler.reset()


@pytest.fixture(scope="session")
def make_data(tmp_path_factory):
    """Prepare the start of Python's reference manual. The sizes divide nothing evenly."""

    def make(characters, vocab_size=331, seq_len=23, tokenizer=None, validation=slice(-1500, None)):
        folder = tmp_path_factory.mktemp("data")
        text = "\n\n".join(dict.fromkeys(pydoc_data.topics.topics.values()))
        (folder / "train.txt").write_text(text[:characters], encoding="utf-8")
        (folder / "val.txt").write_text(text[validation], encoding="utf-8")
        tokens = {"tokenizer": tokenizer} if tokenizer else {"vocab_size": vocab_size}
        prepare([folder / "train.txt"], folder / "set", val=[folder / "val.txt"], seq_len=seq_len, **tokens)
        return folder / "set"

    return make


@pytest.fixture(scope="session")
def data(make_data):
    """Return a data set so short that a run crosses the end of an epoch every few steps. `few_facts` lie beside it."""
    folder = make_data(2000)
    facts = itertools.product(("if", "the", "a b"), ("is", "in"), ("x", "y"))
    (folder.parent / "facts.csv").write_text("\n".join(",".join(fact) for fact in facts))
    inputs = BankInputs([folder.parent / "facts.csv"], tokenizer=folder, length=16, held_out=0)
    build_bank(inputs, folder.parent / "bank")
    return folder


@pytest.fixture(scope="session")
def make_documents(data):
    """Prepare documents that are up to 1.5 sequences long. They lie beside `data`, and have its tokenizer."""

    def make(seq_len, characters=2000):
        folder = data.parent / f"documents{seq_len}"
        folder.mkdir()
        text, draw = "\n\n".join(dict.fromkeys(pydoc_data.topics.topics.values())), random.Random(0)
        for name, part in {"train": text[:characters], "val": text[-600:]}.items():
            lines = []
            while part:
                length = draw.randint(1, 3 * seq_len)
                lines.append(json.dumps({"text": part[:length]}))
                part = part[length:]
            (folder / f"{name}.jsonl").write_text("\n".join(lines))
        out = data.parent / f"packed{seq_len}"
        prepare([folder / "train.jsonl"], out, val=[folder / "val.jsonl"], tokenizer=data, seq_len=seq_len)
        return out

    return make


@pytest.fixture(scope="session")
def documents(make_documents):
    return make_documents(seq_len=23)


@pytest.fixture(scope="session")
def few_facts(data):
    """Return a bank with the tokenizer of `data`. Each subject has two relations, and each of those two values."""
    return data.parent / "bank"
