"""The runs of a sweep: every combination of some settings' values, each in a folder of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from megatron_mome.settings.build import parse_values
from megatron_mome.settings.data import MIX
from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.schema import Settings
from mome_launch.recipes.files import load_recipe, one_recipe, settings_from

if TYPE_CHECKING:
    from mome_checkpoints.store.run_folder import RunFolder
    from mome_data.mixture import Corpus
    from mome_launch.run.preflight import Start


@dataclass(frozen=True)
class Run:
    settings: Settings
    changes: list[str]  # the arguments that set it apart from the others, and name its folder

    @property
    def folder(self) -> Path:
        return Path(self.settings.run.dir)


def runs_of(arguments: Sequence[str], sweeps: Sequence[str]) -> list[Run]:
    """Return a run for each combination of `sweeps`, which are like KEY=A,B. Without any there is one run."""
    recipe, overrides = one_recipe(arguments)
    axes: dict[str, list[str]] = {}
    for sweep in sweeps:
        key, values = _parse(sweep)
        if key in axes or key in overrides or key == "run.dir":
            raise SettingsError(f"--sweep {sweep}: {key} is already set; give it once. Each run gets its own run.dir.")
        axes[key] = values
    runs = []
    for combination in product(*axes.values()):
        chosen = dict(zip(axes, combination, strict=True))
        parent = Path(load_recipe(recipe, overrides | chosen).run.dir).expanduser().absolute()
        folder = parent / ",".join(f"{key}={quote(value, safe='')}" for key, value in chosen.items())
        changes = [f"--{key}={value}" for key, value in (chosen | {"run.dir": folder}).items()]
        runs.append(Run(settings_from([*arguments, *changes]), changes))
    return runs


def check_start(run: Run, ranks: int) -> tuple["RunFolder", "Corpus", "Start"]:
    """Refuse a run that could not start on this many ranks, and return its folder, its data and its start.

    A branch links its checkpoint now, since the trunk may prune it while the run waits for its turn.
    """
    from mome_launch.run.preflight import find_start, preflight, refuse_stale_results

    folder, dataset = preflight(run.settings, ranks)
    start = find_start(run.settings, folder, dataset)
    refuse_stale_results(run.settings, start, dataset)
    return folder, dataset, start.linked(folder)


def _parse(sweep: str) -> tuple[str, list[str]]:
    key, _, listed = sweep.partition("=")
    key, values = key.replace("-", "_"), listed.split(",")
    if key == MIX:
        raise SettingsError(f"--sweep cannot tell one {MIX} from the next; give each mixture a command of its own.")
    if not all(values):
        raise SettingsError(f"--sweep {sweep} lacks a value; write it like run.seed=42,43,44.")
    if len({parse_values({key: value})[key] for value in values}) < len(values):
        raise SettingsError(f"--sweep {sweep} repeats a value; give each once.")
    return key, values
