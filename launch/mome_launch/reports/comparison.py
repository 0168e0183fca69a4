"""A comparison of runs as tables and curves."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_mome.settings.values import as_text
from mome_launch.reports.page import Picture, write_page
from mome_launch.reports.sheets import BLANK, Sheet, print_sheets, visible

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Group = dict[str, Any]

_SCORES = {"bpb": "bpb", "core": "CORE"}
_AXES = {"tokens": "tokens", "flops": "FLOPs", "seconds": "seconds in training steps"}
# Once matplotlib's colours run out, lines take the next dashes.
_COLOURS = 10
_DASHES = ("-", "--", ":")
_MOST_SOURCES = 12  # that get a picture


def print_comparison(result: dict[str, Any]) -> None:
    print_sheets(_sheets(result))


def write_comparison_page(path: Path, result: dict[str, Any]) -> None:
    """Write the comparison as one HTML file, with each group's curves."""
    groups = result["groups"]
    members = [[group["label"], group["model"], ", ".join(group["runs"])] for group in groups]
    listing = Sheet("Groups", ["group", "model", "runs"], members, text_columns=range(3))
    write_page(path, "Runs compared", _sheets(result), _pictures(groups), [listing])


def _sheets(result: dict[str, Any]) -> list[Sheet]:
    groups = result["groups"]
    sheets = [_scores(groups)]
    if any(group["bpb_by_source"] for group in groups):
        sheets.append(_sources(groups))
    if len(groups) > 1:
        sheets.append(_differences(groups))
    if result.get("table_rates"):
        sheets.append(_table_rates(result["table_rates"]))
    return sheets


def _table_rates(searches: dict[str, Any]) -> Sheet:
    rows = []
    for name, search in searches.items():
        for trial in search["trials"]:
            bpb = BLANK if trial["bpb"] is None else f"{trial['bpb']:.4f}"
            rows.append([name, f"{trial['rate']:g}", bpb, "chosen" if trial["rate"] == search["rate"] else ""])
    title = "Table rates, from shorter runs with another seed"
    return Sheet(title, ["search", "optim.table_lr", "bpb", ""], rows, text_columns=(0, 3))


def _scores(groups: Sequence[Group]) -> Sheet:
    papers = [group["paper"] or {} for group in groups]
    columns = {
        "group": [group["label"] for group in groups],
        "seeds": [str(len(group["seeds"])) for group in groups],
        "parameters": [f"{group['parameters']:,}" for group in groups],
        "in tables": [f"{group['memory_parameters']:,}" for group in groups],
        "tokens": [f"{group['tokens']:,}" for group in groups],
    }
    for key, name in _SCORES.items():
        columns[name] = [_spread(group[key]) for group in groups]
        if any(papers):
            columns[f"paper's {name}"] = [_spread(paper.get(key)) for paper in papers]
    columns["tokens/s"] = [_spread(group["tokens_per_s"], ",.0f") for group in groups]
    notes = [f"{group['label']}: {note}." for group in groups for note in _caveats(group)]
    title = "Mean and standard deviation over seeds"
    return Sheet(title, list(columns), list(zip(*columns.values(), strict=True)), notes)


def _sources(groups: Sequence[Group]) -> Sheet:
    names = dict.fromkeys(name for group in groups for name in group["bpb_by_source"])
    rows = [[name, *(_spread(group["bpb_by_source"].get(name)) for group in groups)] for name in names]
    notes = [f"{group['label']}: data.mix={as_text(group['mix'])}" for group in groups if group["mix"]]
    return Sheet("bpb on each source", ["source", *(group["label"] for group in groups)], rows, notes)


def _caveats(group: Group) -> Iterator[str]:
    if branch := group["branch"]:
        yield f"a branch of {branch['origin']}; its curves begin after step {branch['step']:,}"
    unfinished = group["step"] < group["steps"]
    if unfinished:
        yield f"unfinished, at step {group['step']:,} of {group['steps']:,}"
    if group["history"]:
        yield f"its settings changed on a resume; it had {', '.join(group['history'])}"
    if not group["bpb"]:
        yield "no validation at its last step; `mome eval RUN --bpb TEXT` scores it"
    for key, name in _SCORES.items():
        if group[key] and (lacking := group[key]["values"].count(None)):
            yield f"{lacking} of its runs have no {name}"
    if paper := group["paper"]:
        if paper["departures"]:
            yield f"the paper's figures are for {paper['recipe']}, and do not compare: {'; '.join(paper['departures'])}"
        if paper["inferred"]:
            yield f"the authors released no configuration, so {paper['recipe']} is inferred"
        if group["core"] and group["core_items"]:
            yield f"CORE is on at most {group['core_items']:,} items of a task; `mome eval --core` takes them all"


def _differences(groups: Sequence[Group]) -> Sheet:
    baseline, *others = groups
    rows, notes = [], []
    for group in others:
        against = group["against_baseline"]
        rows += [[group["label"], name, *_verdict(against[key])] for key, name in _SCORES.items() if against[key]]
        if not against["same_validation"] and group["mix"]:
            notes.append(f"{group['label']}: its mixture differs, so only its bpb on each source compares.")
        elif not against["same_validation"]:
            notes.append(f"{group['label']}: validated on other text, so its bpb does not compare.")
    if rows:
        notes.insert(0, "An interval is Student's: over pairs if both groups have the same seeds, else Welch's.")
    columns = ["group", "score", "difference", "95% interval", ""]
    title = f"Difference from {baseline['label']}"
    return Sheet(title, columns, rows, notes or ["No score to compare."], text_columns=(0, 1, 4))


def _verdict(difference: dict[str, Any]) -> list[str]:
    value = f"{difference['value']:+.4f}"
    if difference["low"] is None:
        return [value, BLANK, "one seed: the noise is unknown"]
    side = "higher" if difference["value"] > 0 else "lower"
    interval = "{low:+.4f} to {high:+.4f}".format(**difference)
    return [value, interval, "within the noise" if difference["within_noise"] else side]


def _spread(spread: dict[str, Any] | None, form: str = ".4f") -> str:
    if not spread:
        return BLANK
    return " ± ".join(format(spread[key], form) for key in ("mean", "deviation") if spread[key] is not None)


def _pictures(groups: Sequence[Group]) -> Iterator[Picture]:
    for key, axis_name in _AXES.items():
        yield Picture(f"Against {axis_name}: the mean over seeds, and their range", _curves(groups, key))
    for source in list(dict.fromkeys(name for group in groups for name in group["curves_by_source"]))[:_MOST_SOURCES]:
        curves = [group["curves_by_source"].get(source) for group in groups]
        yield Picture(f"On {source}", _drawn(groups, curves, "tokens", "validation bpb", marker="."))
    if any(group["bpb"] for group in groups):
        yield Picture("At the last step: each seed, and the mean", _last_scores(groups))


def _curves(groups: Sequence[Group], axis_key: str) -> "Figure":
    """Draw validation scores or, if some group has too few of them for a line, training losses."""
    validated = all(len(group["curves"]["val_bpb"]["mean"]) > 1 for group in groups)
    metric, metric_name = ("val_bpb", "validation bpb") if validated else ("loss", "training loss")
    curves = [group["curves"][metric] for group in groups]
    return _drawn(groups, curves, axis_key, metric_name, marker="." if validated else "")


def _drawn(
    groups: Sequence[Group], curves: Sequence[dict[str, Any] | None], axis_key: str, metric_name: str, marker: str
) -> "Figure":
    """Draw each group's curve, if it has one. Against tokens, a dotted line shows where a branch left its trunk."""
    figure, axes = _new_plot()
    lines, labels = [], []
    for index, (group, curve) in enumerate(zip(groups, curves, strict=True)):
        if curve is None:
            continue
        colour, dashes = f"C{index}", _DASHES[index // _COLOURS % len(_DASHES)]
        lines += axes.plot(curve[axis_key], curve["mean"], dashes, marker=marker, color=colour, linewidth=1.3)
        labels.append(visible(group["label"]))
        axes.fill_between(curve[axis_key], curve["min"], curve["max"], color=colour, alpha=0.2, linewidth=0)
        if group["branch"] and axis_key == "tokens":
            left_at = group["branch"]["step"] * group["tokens"] / group["step"]
            axes.axvline(left_at, color=colour, linestyle=":", linewidth=0.8)
    axes.legend(lines, labels, frameon=False, fontsize=8)
    axes.set(xlabel=_AXES[axis_key], ylabel=metric_name)
    return figure


def _last_scores(groups: Sequence[Group]) -> "Figure":
    """Draw a line for each group that has a score, with a dot for each seed in the colour of the group's curve."""
    scored = {f"C{index}": group for index, group in enumerate(groups) if group["bpb"]}
    figure, axes = _new_plot()
    for line, (colour, group) in enumerate(scored.items()):
        values = [value for value in group["bpb"]["values"] if value is not None]
        axes.scatter(values, [line] * len(values), color=colour, alpha=0.8)
        axes.scatter(group["bpb"]["mean"], line, color="black", marker="|", s=200)
    axes.set_yticks(range(len(scored)), [visible(group["label"]).replace(" ", "\n") for group in scored.values()])
    axes.set(xlabel="validation bpb", ylim=(len(scored) - 0.5, -0.5))
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.locator_params(axis="x", nbins=5)
    return figure


def _new_plot() -> tuple["Figure", "Axes"]:
    from matplotlib.figure import Figure

    figure = Figure((5.7, 3.5))
    axes = figure.subplots()
    axes.grid(alpha=0.25)
    return figure, axes
