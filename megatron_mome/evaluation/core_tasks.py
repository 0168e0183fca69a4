"""CORE's tasks and prompts, as nanochat defines them from DCLM's bundle. It needs no torch."""

import csv
import json
import random
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from megatron_mome.settings.build import suggestion
from mome_data.errors import DataError

_FIELDS = {
    "multiple_choice": {"query", "choices", "gold"},
    "schema": {"context_options", "continuation", "gold"},
    "language_modeling": {"context", "continuation"},
}


@dataclass(frozen=True)
class Task:
    label: str
    kind: str
    shots: int
    delimiter: str
    chance: float
    items: list[dict[str, Any]]

    def prompts(self, index: int) -> list[str]:
        """One for each candidate. For language modelling, the text without its answer and then with it."""
        others = len(self.items) - 1
        drawn = random.Random(1234 + index).sample(range(others), min(self.shots, others))
        examples = [self.items[place + (place >= index)] for place in drawn]
        shots = "".join(self._candidates(example)[example.get("gold", 0)] + "\n\n" for example in examples)
        prompts = [shots + candidate for candidate in self._candidates(self.items[index])]
        if self.kind != "language_modeling":
            return prompts
        return [(shots + self.items[index]["context"].strip() + self.delimiter).strip(), *prompts]

    def _candidates(self, item: dict[str, Any]) -> list[str]:
        if self.kind == "multiple_choice":
            return [item["query"] + self.delimiter + choice for choice in item["choices"]]
        contexts = item["context_options"] if self.kind == "schema" else [item["context"].strip()]
        return [context + self.delimiter + item["continuation"] for context in contexts]


def read_tasks(bundle: Path, labels: Sequence[str] = (), most_items: int = 0) -> list[Task]:
    """From eval_bundle.zip, or the folder that it unpacks to. No labels is all tasks."""
    try:
        top = bundle if bundle.is_dir() else zipfile.Path(bundle)
        folders: list[Any] = [top, *top.iterdir()]
        root = next(folder for folder in folders if folder.is_dir() and (folder / "core.yaml").exists())
        listed = {task["label"]: task for task in yaml.safe_load(_text(root / "core.yaml"))["icl_tasks"]}
        if unknown := [label for label in labels if label not in listed]:
            raise DataError(
                f"{bundle} has no task {unknown[0]}.{suggestion(unknown[0], listed)} It has {', '.join(listed)}."
            )
        rows = csv.DictReader(_text(root / "eval_meta_data.csv").splitlines(keepends=True))
        chances = {row["Eval Task"]: row["Random baseline"] for row in rows}
        return [
            _task(root, listed[label], float(chances[label]) / 100, most_items)
            for label in dict.fromkeys(labels or listed)
        ]
    except (OSError, StopIteration, KeyError, TypeError, ValueError, zipfile.BadZipFile, yaml.YAMLError) as error:
        raise DataError(
            f"{bundle} is not a whole CORE bundle with core.yaml, eval_meta_data.csv and eval_data/ ({error!r}). "
            "docs/evaluation.md says where to get it."
        ) from error


def _task(root: Any, stated: dict[str, Any], chance: float, most_items: int) -> Task:
    path, kind = root / "eval_data" / stated["dataset_uri"], stated["icl_task_type"]
    items = []
    for number, line in enumerate(_text(path).split("\n"), 1):
        try:
            items += [json.loads(line)] if line.strip() else []
        except ValueError as error:
            raise DataError(f"Line {number} of {path} is not JSON: {error}.") from error
        if items and (missing := _FIELDS[kind] - items[-1].keys()):
            raise DataError(f"Line {number} of {path} lacks {', '.join(sorted(missing))}.")
    if not items:
        raise DataError(f"{path} holds no items.")
    random.Random(1337).shuffle(items)
    delimiter = stated.get("continuation_delimiter", " ")
    return Task(stated["label"], kind, stated["num_fewshot"][0], delimiter, chance, items[: most_items or None])


def _text(path: Any) -> str:
    return path.read_text(encoding="utf-8-sig")
