"""The result of `mome eval`, for people."""

from collections.abc import Iterator, Mapping
from typing import Any

from mome_launch.reports.sheets import BLANK, Sheet, print_sheets


def print_scores(result: Mapping[str, Any]) -> None:
    sheets = []
    if result["tasks"]:
        sheets.append(_core(result))
    if len(result.get("sets", ())) > 1:
        rows = [[name, f"{each['bpb']:.4f}", f"{each['tokens']:,}"] for name, each in result["sets"].items()]
        sheets.append(Sheet("", ["", "bpb", "tokens"], rows))
    if result["bpb"] is not None:
        text = f"{result['tokens']:,} tokens, in sequences of {result['seq_len']:,}"
        sheets.append(Sheet(f"{result['bpb']:.4f} bits per byte on {text}", [], []))
    if "facts" in result:
        sheets.append(Sheet("", ["", ""], list(_fact_rows(result["facts"]))))
    print_sheets(sheets)


def _core(result: Mapping[str, Any]) -> Sheet:
    rows = [
        [task, f"{accuracy:.4f}", f"{result['correct'][task]:,} of {result['items'][task]:,}"]
        for task, accuracy in result["tasks"].items()
    ]
    rows.append(["CORE", f"{result['core']:.4f}", f"over {len(result['tasks'])} task(s)"])
    return Sheet("", ["", "", ""], rows, text_columns=(0, 2))


def _fact_rows(scores: Mapping[str, Any], prefix: str = "") -> Iterator[list[str]]:
    """Yield a row for each of the nested scores. A float is a share, and an integer a count."""
    for name, value in scores.items():
        if isinstance(value, dict):
            yield from _fact_rows(value, f"{prefix}{name} ")
        elif isinstance(value, float):
            yield [prefix + name, f"{value:.1%}"]
        else:
            yield [prefix + name, BLANK if value is None else str(value)]
