"""Runs side by side: those that differ only in their seed are one group."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats  # type: ignore[import-untyped]

from megatron_mome.model.size import count_parameters, flops_per_token
from megatron_mome.planning.shape import table_parameters
from megatron_mome.settings.architecture import describe
from megatron_mome.settings.schema import Settings
from megatron_mome.settings.values import as_text
from mome_launch.analysis.paper import paper_match
from mome_launch.analysis.records import RunRecord
from mome_launch.run.preflight import SOURCE_BPB

_CURVE_POINTS = 100
_MOST_KEYS_IN_A_LABEL = 3


def compare_runs(runs: Sequence[RunRecord]) -> dict[str, Any]:
    """Return each group's scores and curves, and its difference from the first run's group."""
    groups = _grouped(runs)
    papers = [_paper(group[0]) for group in groups]
    described = []
    for label, group, paper in zip(_labels(groups, papers), groups, papers, strict=True):
        against_baseline = None if group is groups[0] else _against(group, groups[0])
        described.append({"label": label, **_described(group), "paper": paper, "against_baseline": against_baseline})
    return {"baseline": described[0]["label"], "groups": described}


def difference(ours: Mapping[int, float], theirs: Mapping[int, float]) -> dict[str, Any]:
    """Return the difference of two means over seeds, with a 95% interval.

    A seed fixes the sample order and the initial weights, so groups with the same seeds are compared in pairs.
    """
    paired = ours.keys() == theirs.keys()
    first, second = (np.array([values[seed] for seed in sorted(values)]) for values in (ours, theirs))
    value = float(first.mean() - second.mean())
    if min(len(first), len(second)) < 2:
        return {"value": value, "low": None, "high": None, "paired": paired, "within_noise": None}
    samples = [first - second] if paired else [first, second]
    variances = np.array([sample.var(ddof=1) / len(sample) for sample in samples])
    margin = 0.0
    if variances.any():
        # Welch and Satterthwaite's degrees of freedom, which for pairs are one fewer than their number.
        freedom = variances.sum() ** 2 / (variances**2 / [len(sample) - 1 for sample in samples]).sum()
        margin = float(stats.t.ppf(0.975, freedom) * np.sqrt(variances.sum()))
    interval = {"value": value, "low": value - margin, "high": value + margin}
    return interval | {"paired": paired, "within_noise": abs(value) <= margin}


def _paper(run: RunRecord) -> dict[str, Any] | None:
    """Return the paper's recipe for this run's model. Settings that it had earlier depart from that too."""
    paper = paper_match(run.experiment, run.config)
    if paper is None:
        return None
    return paper | {"departures": [*paper["departures"], *(f"it had {each}" for each in run.history)]}


def _identity(run: RunRecord) -> dict[str, Any]:
    """Return what runs must share to count as seeds of one experiment."""
    others = {key: run.settings[key] for key in ("train.dtype", "memory.groups", "eval.tokens", "eval.core_items")}
    data = run.checkpoint.provenance.data_fingerprint[:8]
    origin = {"trunk": run.branch.lineage[:8]} if run.branch else {}
    return _as_texts(run.experiment | others) | origin | {"data": data, "earlier": ", ".join(run.history)}


def _as_texts(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with each list as text, which can be hashed."""
    return {key: as_text(value) if isinstance(value, list) else value for key, value in settings.items()}


def _grouped(runs: Sequence[RunRecord]) -> list[list[RunRecord]]:
    """Group runs by identity. A seed that comes again, as in another layout, is no new sample and opens another."""
    groups: dict[tuple[Any, ...], list[RunRecord]] = defaultdict(list)
    repeats: Counter[tuple[Any, ...]] = Counter()
    for run in runs:
        key = *_identity(run).items(), run.step
        groups[*key, repeats[*key, run.seed]].append(run)
        repeats[*key, run.seed] += 1
    return list(groups.values())


def _labels(groups: Sequence[Sequence[RunRecord]], papers: Sequence[dict[str, Any] | None]) -> list[str]:
    """Name each group after the paper's recipe, else the few settings that tell it apart, else its first folder."""
    identities = [_identity(group[0]) for group in groups]
    values = defaultdict(set)
    for key, value in (item for identity in identities for item in identity.items()):
        values[key].add(value)
    # A default goes without saying, if only some of the models have that setting.
    defaults = _as_texts(Settings().flat())
    unsaid = {key: value for key, value in defaults.items() if not all(key in each for each in identities)}
    unsaid["earlier"] = ""
    labels = []
    for group, identity, paper in zip(groups, identities, papers, strict=True):
        telling = [
            f"(earlier {value})" if key == "earlier" else f"{key}={value}"
            for key, value in sorted(identity.items())
            if len(values[key]) > 1 and value != unsaid.get(key)
        ]
        if paper and not paper["departures"]:
            labels.append(paper["recipe"])
        elif 0 < len(telling) <= _MOST_KEYS_IN_A_LABEL and not (group[0].branch or group[0].settings["data.mix"]):
            labels.append(" ".join(telling))
        else:
            labels.append(group[0].name)
    counts = Counter(labels)
    return [label if counts[label] == 1 else group[0].name for label, group in zip(labels, groups, strict=True)]


def _described(group: Sequence[RunRecord]) -> dict[str, Any]:
    first = group[0]
    config, tokens = first.config, first.step * first.step_tokens
    sources = [name for name in first.sources if all(name in run.sources for run in group)]
    return {
        "model": describe(config),
        "runs": [run.name for run in group],
        "seeds": [run.seed for run in group],
        "step": first.step,
        "steps": first.settings["train.steps"],
        "history": list(first.history),
        "branch": {"origin": first.branch.origin, "step": first.branch.step} if first.branch else None,
        "parameters": count_parameters(config),
        "memory_parameters": table_parameters(config),
        "tokens": tokens,
        "flops": tokens * flops_per_token(config),
        "bpb": _spread([run.last("val_bpb") for run in group]),
        "mix": first.settings["data.mix"],
        "bpb_by_source": {name: _spread([run.last(SOURCE_BPB + name) for run in group]) for name in sources},
        "core": _spread([run.last("core") for run in group]),
        "core_items": first.settings["eval.core_items"],
        # The median leaves out compilation.
        "tokens_per_s": _spread([float(np.nanmedian(run.metrics["tokens_per_s"])) for run in group]),
        "curves": {metric: _curve(group, metric) for metric in ("val_bpb", "loss")},
        "curves_by_source": {name: _curve(group, SOURCE_BPB + name) for name in sources},
    }


def _spread(values: Sequence[float | None]) -> dict[str, Any] | None:
    """Return the mean and the standard deviation over the runs that have a value."""
    known = [value for value in values if value is not None]
    if not known:
        return None
    deviation = statistics.stdev(known) if len(known) > 1 else None
    return {"mean": statistics.fmean(known), "deviation": deviation, "values": list(values)}


def _against(group: Sequence[RunRecord], baseline: Sequence[RunRecord]) -> dict[str, Any]:
    ours, theirs = _identity(group[0]), _identity(baseline[0])
    same_text = ours["data"] == theirs["data"] and ours["eval.tokens"] == theirs["eval.tokens"]
    same_items = ours["eval.core_items"] == theirs["eval.core_items"]
    result: dict[str, Any] = {"same_validation": same_text}
    for name, metric, comparable in ("bpb", "val_bpb", same_text), ("core", "core", same_items):
        sides = [
            {run.seed: value for run in side if (value := run.last(metric)) is not None} for side in (group, baseline)
        ]
        result[name] = difference(*sides) if comparable and all(sides) else None
    return result


def _curve(group: Sequence[RunRecord], metric: str) -> dict[str, list[float]]:
    """Return a metric at the steps that all seeds have. In a long run, a point is the mean of several steps."""
    values = np.array([run.metrics[metric] for run in group])  # [seeds, steps]
    known = (~np.isnan(values)).all(0).nonzero()[0]
    span_length = max(1, math.ceil(len(known) / _CURVE_POINTS))
    spans = [known[start : start + span_length] for start in range(0, len(known), span_length)]
    by_seed = [values[:, span].mean(1) for span in spans]

    step_tokens = group[0].step_tokens
    step_flops = step_tokens * flops_per_token(group[0].config)
    seconds = np.mean([_seconds(run) for run in group], axis=0)
    steps = [float(span.mean()) + 1 for span in spans]
    return {
        "tokens": [step * step_tokens for step in steps],
        "flops": [step * step_flops for step in steps],
        "seconds": [float(seconds[span].mean()) for span in spans],
        **{name: [float(getattr(seeds, name)()) for seeds in by_seed] for name in ("mean", "min", "max")},
    }


def _seconds(run: RunRecord) -> np.ndarray:
    """Return the time spent by the end of each step. A branch counts its trunk's steps at its own median speed."""
    speeds = run.metrics["tokens_per_s"]
    seconds = run.step_tokens / np.where(speeds > 0, speeds, np.nan)
    if run.branch:
        seconds[: run.branch.step] = np.nanmedian(seconds)
    return np.nancumsum(seconds)
