"""The results of `mome profile` and `mome bench`, for people."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mome_launch.bench.kernel_cases import TRAINING_TOKENS
from mome_launch.reports.sheets import Sheet, print_sheets

Result = Mapping[str, Any]

# The title of the column that each figure gets, and how it is written.
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "recipe": ("recipe", str),
    "layout": ("layout", str),
    "sent_bytes": ("MB sent per rank and step", lambda size: f"{size / 1e6:,.2f}"),
    "saving": ("whole table / sent", "{:.2f}x".format),
    "peak_bytes": ("peak MB per rank", lambda size: f"{size / 1e6:,.0f}"),
    "place": ("tables on", str),
    "private_bytes": ("private MB", lambda size: f"{size / 1e6:,.0f}"),
    "step_ms": ("ms/step", "{:,.1f}".format),
    "link_share": ("link", lambda share: "no throttle" if share is None else f"1/{1 / share:.3g}"),
    "link_gbit": ("Gbit/s per rank", lambda rate: "" if rate is None else f"{rate:.3g}"),
    "slowdown": ("slowdown", "{:.2f}x".format),
    "bytes_per_parameter": ("bytes/dense parameter", "{:.2f}".format),
    "planned_ms": ("planned ms", lambda planned: "" if planned is None else f"{planned:,.1f}"),
    "plan_error": ("off by", lambda error: "" if error is None else f"{error:+.1%}"),
    "token_ms": ("ms/token", "{:.3f}".format),
    "tokens_per_s": ("tokens/s", "{:,.0f}".format),
    "mfu": ("MFU", "{:.1%}".format),
    "cost": ("time over the first", "{:+.1%}".format),
    "hidden_cost": ("into the hidden state", lambda cost: "" if cost is None else f"{cost:+.1%}"),
    "work": ("work", str),
    "ours_s": ("ours, s", "{:.3f}".format),
    "plain_s": ("baseline, s", "{:.3f}".format),
    "speedup": ("times as fast", "{:.2f}".format),
    "share": ("rows read", "{:.1%}".format),
    "adamw_ms": ("adamw, ms", "{:,.3f}".format),
    "rowwise_ms": ("rowwise", "{:,.3f}".format),
    "fused_adamw_ms": ("PyTorch's fused AdamW", "{:,.3f}".format),
    "sparse_adam_ms": ("SparseAdam", "{:,.3f}".format),
    "entries": ("entries", "{:,}".format),
    "text_us": ("µs per read of text", "{:,.0f}".format),
    "questions_us": ("of questions", "{:,.0f}".format),
    **{f"{write}_ms": (f"{write}, ms", "{:.2f}".format) for write in ("edit", "add", "delete")},
}
_DATA_RUNS = {"tiktoken": "tiktoken encode_ordinary_batch", "prepare": "prepare", "prepare_tenth": "prepare, a tenth"}
_READ_LEGEND = (
    "  whole: on the whole table, with a dense gradient and any sorting included, as the authors' columns are.",
    "  The others get only the rows that are read, and `fused` also their sorted order, as in training.",
)
_READ_SIZES = ("shape", "slots", "tokens")


def print_results(result: Result, notes: Sequence[str] = ()) -> None:
    """Print any benchmark whose `results` are rows of the same figures."""
    keys = list(result["results"][0])
    rows = [_cells(row, keys) for row in result["results"]]
    print_sheets([Sheet(_machine(result), _titles(keys), rows, notes)])


def print_links(result: Result) -> None:
    options = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in result["plan_options"].items())
    notes = [
        "To repeat a planned step, give `mome plan` the same settings and data, the link's Gbit/s as --network, and",
        f"  --run.device cpu {options}",
    ]
    print_results(result, notes)


def print_profile(result: Result) -> None:
    keys = ["step_ms", "tokens_per_s", "mfu", "peak_bytes"]
    speeds, notes = [["as given", *_cells(result, keys)]], []
    if result["without_memory"]:
        speeds.append(["without memory", *_cells(result["without_memory"], keys)])
        notes.append(f"The memory changes a step's time by {result['memory_cost']:+.1%}.")

    ranks, splits = result["ranks"], []
    for rank in ranks:
        parts = list(rank["parts_ms"].values())
        times = [f"{spent:,.1f}" for spent in (*parts, sum(parts), rank["step_ms"])]
        splits.append([str(rank["rank"]), str(rank["stage"]), *times, *_cells(rank, ["peak_bytes"])])

    heading = f"{len(ranks)} x {_machine(result)}; medians of {result['steps']} steps"
    split_title = "Mean ms of further steps, with the device waited for after each part:"
    split_columns = ["rank", "stage", *ranks[0]["parts_ms"], "sum", "step", "peak MB"]
    traces = Path(ranks[0]["trace"]).parent
    print_sheets(
        [
            Sheet(heading, ["", *_titles(keys)], speeds, notes),
            Sheet(split_title, split_columns, splits, text_columns=()),
            Sheet(f"Each rank's trace of one step is in {traces}. Open one at https://ui.perfetto.dev.", [], []),
        ]
    )


def print_data(result: Result) -> None:
    rows = []
    for name, label in _DATA_RUNS.items():
        run = result[name]
        figures = run["megabytes"], run["megabytes"] / run["seconds"], run["seconds"], run["cpu_seconds"]
        rows.append([label, *(f"{figure:.1f}" for figure in figures), f"{run['peak_megabytes']:.0f}"])
    ratio = (
        f"With {result['workers']} threads, prepare has {result['speed_ratio']:.0%} of tiktoken's speed, "
        f"and {result['cpu_ratio']:.0%} by CPU time."
    )

    columns = ["", "MB", "MB/s", "seconds", "CPU s", "peak MB"]
    loaders = [Sheet("", [], [], _loader_lines(result[name])) for name in ("loader", "mixture_loader")]
    print_sheets([Sheet("", columns, rows, [ratio]), *loaders])


def _loader_lines(loader: Result) -> list[str]:
    start = (
        f"Loader, {loader['index_tokens']:,} tokens in {loader['shards']:,} shards of {loader['sets']} set(s): "
        f"a resume takes {loader['start_seconds']:.2f} s ({loader['start_cpu_seconds']:.2f} of CPU) "
        f"and {loader['added_megabytes']:.0f} MB."
    )
    speed = (
        f"It then delivers {loader['tokens_per_s'] / 1e6:,.0f}M tokens/s "
        f"({loader['tokens_per_cpu_s'] / 1e6:,.0f}M by CPU time)."
    )
    return [start, speed]


def print_kernels(result: Result) -> None:
    heading = f"{_machine(result)}, {result['dtype']}; copies {result['copy_gb_per_s']:,.0f} GB/s"
    sheets = [Sheet(heading, [], []), _read_times(result["read"]), _read_speedups(result["read"])]
    sheets.append(_whole_row_times(result["whole_rows"]))

    decoding = [[name, f"{time['us']:,.1f}", f"{time['wall_us']:,.1f}"] for name, time in result["decode"].items()]
    title = f"One token, forward only, at {result['read'][0]['shape']}: microseconds"
    sheets.append(Sheet(title, ["", "on the device", "with the host"], decoding))
    if result["table"]:
        updates = [[name, _time_and_share(time)] for name, time in result["table"].items()]
        title = f"One fp32 table of d12, with the rows of {TRAINING_TOKENS:,} tokens"
        sheets.append(Sheet(title, ["", "microseconds"], updates))
    print_sheets(sheets)


def _read_times(reads: list[Result]) -> Sheet:
    title = "The read, forward plus backward: microseconds (share of copy bandwidth on the bytes that it must move)"
    rows = [[*_sizes(read), f"{read['rows']:,}", *map(_time_and_share, read["times"].values())] for read in reads]
    return Sheet(title, [*_READ_SIZES, "rows", *reads[0]["times"]], rows, _READ_LEGEND)


def _read_speedups(reads: list[Result]) -> Sheet:
    names = list(reads[0]["times"])
    # The first two are ours: on the rows that are read, and on the whole table.
    pairs = [(ours, theirs) for ours in names[:2] for theirs in names if theirs.startswith("authors")]
    rows = []
    for read in reads:
        times = read["times"]
        rows.append([*_sizes(read), *(f"{times[theirs]['us'] / times[ours]['us']:.1f}" for ours, theirs in pairs)])
    titles = [f"{ours} vs {theirs.removeprefix('authors_')}" for ours, theirs in pairs]
    return Sheet("Times as fast as the authors' formulation", [*_READ_SIZES, *titles], rows)


def _whole_row_times(reads: list[Result]) -> Sheet:
    title = "Engram's whole rows, forward plus backward: microseconds (share of copy bandwidth)"
    rows = []
    for read in reads:
        counts = [f"{read[key]:,}" for key in ("width", "reads", "rows", "most")]
        rows.append([read["text"], *counts, *map(_time_and_share, read["times"].values())])
    return Sheet(title, ["text", "width", "reads", "rows", "most of a row", *reads[0]["times"]], rows)


def _sizes(read: Result) -> list[str]:
    return [read["shape"], str(read["slots"]), f"{read['tokens']:,}"]


def _time_and_share(time: Result) -> str:
    share = f"({time['copy_share']:.0%})"
    return f"{time['us']:,.0f} {share:>5}"


def _machine(result: Result) -> str:
    return f"{result['device']}, torch {result['torch']}"


def _titles(keys: list[str]) -> list[str]:
    return [_COLUMNS[key][0] for key in keys]


def _cells(figures: Result, keys: list[str]) -> list[str]:
    return [_COLUMNS[key][1](figures[key]) for key in keys]
