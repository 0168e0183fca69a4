import runpy
import sys

import torch

from megatron_mome.engines.lean_imports import lean_imports

LIBRARY = """
import torch

try:
    import wandb
except ImportError:
    wandb = None

graphs = []


@torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
def doubled(x):
    return 2 * x
"""


def test_a_library_finds_no_tracker_and_still_compiles_and_nothing_stays_changed(tmp_path, monkeypatch):
    (tmp_path / "library.py").write_text(LIBRARY)
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    real_compile, compiled = torch.compile, []

    def noting_compile(function, **options):
        compiled.append(function.__name__)
        return real_compile(function, **options)

    monkeypatch.setattr(torch, "compile", noting_compile)
    with lean_imports():
        library = runpy.run_path(tmp_path / "library.py")
    assert (library["wandb"], compiled) == (None, [])
    assert "wandb" not in sys.modules and torch.compile is noting_compile

    assert [library["doubled"](torch.tensor(3)).item() for _ in range(2)] == [6, 6]
    assert (compiled, len(library["graphs"])) == (["doubled"], 1)
