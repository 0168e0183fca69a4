"""The result of `mome plan`, for people."""

import shlex
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from megatron_mome.settings.values import as_text
from mome_launch.reports.sheets import Sheet, print_sheets, visible
from mome_launch.reports.sources import describe_source

Plan = Mapping[str, Any]

_LISTED_LAYOUTS = 8
_PROSE_WIDTH = 110


def print_plan(plan: Plan) -> None:
    layouts, fewest = _layouts(plan["layouts"]), _fewest(plan["fewest"], plan["gpu"])
    print_sheets([_counts(plan), _estimates(plan), layouts, fewest, _assumptions(plan["assumptions"])])


def show_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def _counts(plan: Plan) -> Sheet:
    epochs = "epochs unknown without data" if plan["epochs"] is None else f"{plan['epochs']:.3g} epochs"
    if is_mixed := len(plan["sources"]) > 1:
        epochs = f"of {len(plan['sources'])} data sets"
    rows = [
        ["model", f"{plan['parameters']:,} parameters, {plan['table_parameters']:,} in tables: {plan['model']}"],
        ["data", f"{plan['steps']:,} steps, {plan['tokens']:,} tokens, {epochs}"],
        *(["", describe_source(source)] for source in plan["sources"] if is_mixed),
        ["FLOPs", f"{plan['flops_per_token']:,} per token, {plan['flops']:.3g} in all"],
    ]
    return Sheet("", ["", ""], rows, text_columns=(0, 1))


def _estimates(plan: Plan) -> Sheet:
    figures = plan["estimates"]
    title = (
        f"Estimates, not measurements, for {plan['gpus']} x {plan['gpu']} "
        f"with {figures['micro_batches']} x {figures['micro_rows']} sequences each:"
    )
    rows = [
        *_total_and_kinds("memory of the fullest GPU", figures["memory_bytes"], show_bytes),
        *_total_and_kinds("host memory of the fullest node", figures["host_bytes"], show_bytes),
        *_total_and_kinds("sent per GPU and step", figures["sent_bytes"], show_bytes),
        *_total_and_kinds("time of a step", figures["step_seconds"], lambda seconds: f"{1000 * seconds:,.1f} ms"),
    ]
    if figures["host_link_bytes"]:
        rows.append(["  over the host link per GPU and step", show_bytes(figures["host_link_bytes"])])
    save = figures["save"]
    rows.append([f"  pause to {'write' if save['streams'] else 'copy'} a save", f"{save['pause_s']:,.1f} s"])
    room = f"{show_bytes(plan['usable_bytes'])} of a GPU and {show_bytes(plan['host_memory_bytes'])} of a node"
    verdict = "should fit" if figures["fits"] else "does NOT fit"
    note = (
        f"  At {figures['tokens_per_s']:,.0f} tokens/s it would take {_duration(figures['hours'])}, "
        f"or {plan['gpus'] * figures['hours']:,.1f} GPU-hours."
    )
    return Sheet(title, ["", ""], rows, [f"  It {verdict} in {room}.", note])


def _total_and_kinds(name: str, amounts: Mapping[str, float], show: Callable[[float], str]) -> Iterator[list[str]]:
    yield [f"  {name}", show(amounts["total"])]
    for kind, amount in amounts.items():
        if amount and kind != "total":
            yield [f"    {kind.replace('_', ' ')}", show(amount)]


def _layouts(layouts: list[dict[str, Any]]) -> Sheet:
    if not layouts:
        advice = "Use more or larger GPUs, a lower train.batch_rows or a smaller model."
        return Sheet(f"No layout that was tried fits. {advice}", [], [])
    listed = layouts[:_LISTED_LAYOUTS]
    return _layout_sheet(f"Layouts that should fit, the {len(listed)} fastest of {len(layouts)} (estimates):", listed)


def _fewest(layout: dict[str, Any] | None, gpu: str) -> Sheet:
    if layout is None:
        return Sheet(f"It should not fit any number of {gpu} that was tried.", [], [])
    return _layout_sheet(f"The fewest GPUs that it should fit are {layout['gpus']} x {gpu}:", [layout])


def _layout_sheet(title: str, layouts: list[dict[str, Any]]) -> Sheet:
    rows = []
    for layout in layouts:
        options = " ".join(f"--{key} {shlex.quote(as_text(value))}" for key, value in layout["options"].items())
        rows.append([show_bytes(layout["memory_bytes"]["total"]), _duration(layout["hours"]), options or "(as it is)"])
    return Sheet(title, ["memory", "time", "options"], rows, text_columns=(2,))


def _assumptions(assumptions: list[str]) -> Sheet:
    wrapper = textwrap.TextWrapper(
        _PROSE_WIDTH, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False, break_long_words=False
    )
    return Sheet("Assumptions:", [], [], [line for each in assumptions for line in wrapper.wrap(visible(each))])


def _duration(hours: float) -> str:
    return f"{hours:,.1f} h" if hours >= 1 else f"{60 * hours:.1f} min"
