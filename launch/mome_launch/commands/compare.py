"""`mome compare`."""

from typing import Annotated

import typer

from mome_launch.analysis.compare import compare as compare_runs
from mome_launch.commands.options import Html, Overwrite, Plugins
from mome_launch.reports.comparison import print_comparison, write_comparison_page
from mome_launch.reports.output import JsonFlag, report
from mome_launch.reports.page import announce_page, check_free


def compare(
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN...", help="Runs, checkpoints or folders of runs. The first is the baseline."),
    ],
    html: Html = None,
    overwrite: Overwrite = False,
    plugins: Plugins = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare runs: scores over seeds, the paper's beside them, and curves against tokens, FLOPs and time."""
    check_free(html, overwrite)
    result = compare_runs(runs)
    if html:
        write_comparison_page(html, result)
    report(result, as_json, print_comparison)
    announce_page(html)
