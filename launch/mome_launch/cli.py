"""The `mome` command."""

import gc
import signal
import sys
import threading
from typing import Any

import typer

from megatron_mome.compilers import keep_caches_on_this_machine
from mome_launch.cluster.credentials import guard_credentials
from mome_launch.cluster.failure import exit_with, report_thread_error, under_torchrun
from mome_launch.cluster.memory_limits import explaining_out_of_memory
from mome_launch.cluster.streams import guard_streams
from mome_launch.commands.bank import bank
from mome_launch.commands.bench_data import bench_data
from mome_launch.commands.bench_kernel import bench_kernel
from mome_launch.commands.bench_link import bench_link
from mome_launch.commands.bench_model import (
    bench_bank,
    bench_decode,
    bench_exchange,
    bench_inference,
    bench_memory,
    bench_score,
    bench_tables,
    bench_train,
    bench_update,
)
from mome_launch.commands.check import check
from mome_launch.commands.compare import compare
from mome_launch.commands.convert import export, import_
from mome_launch.commands.evaluate import evaluate
from mome_launch.commands.generate import generate
from mome_launch.commands.groups import groups
from mome_launch.commands.launch import launch
from mome_launch.commands.options import PLUGIN_HELP
from mome_launch.commands.plan import plan
from mome_launch.commands.prepare import prepare
from mome_launch.commands.profile import profile
from mome_launch.commands.recipes import recipes
from mome_launch.commands.routes import routes
from mome_launch.commands.study import study
from mome_launch.commands.train import train

# `--section.key VALUE` pairs pass through to the command. So does `--plugin`, which adds to the setting run.plugins.
_WITH_SETTINGS: dict[str, Any] = {
    "context_settings": {"ignore_unknown_options": True},
    "epilog": f"--plugin FILE_OR_MODULE: {PLUGIN_HELP}",
}
# These leave their work on disk, so their status does not depend on their text. For any other command the text is
# the result, and a file that cannot take it is an error.
_TRAINING = ("train", "launch", "study")
_STORING = ("prepare", "export", "import", "groups", "bank build", "bank add", "bank edit", "bank delete")
# How long a frozen terminal or a full pipe may hold up training, before lines are dropped.
_TRAINING_PATIENCE_SECONDS = 1.0
# A full collection of garbage visits every object of torch. At Python's 10, many run while it is imported.
_COLLECTIONS_BEFORE_A_FULL_ONE = 1000


def main() -> None:
    gc.set_threshold(*gc.get_threshold()[:2], _COLLECTIONS_BEFORE_A_FULL_ONE)
    words = sys.argv[1:]
    output = guard_streams(_TRAINING_PATIENCE_SECONDS if _begins_with(words, _TRAINING) else None)
    threading.excepthook = report_thread_error
    try:
        app = _app()
        guard_credentials(app, words)
        if under_torchrun():
            keep_caches_on_this_machine()
        with explaining_out_of_memory():
            app(prog_name="mome")
    except SystemExit as leaving:
        if leaving.code == 128 + signal.SIGINT and not under_torchrun():
            print("Interrupted. The same command goes on from what was last saved.", file=sys.stderr)
        sys.stdout.flush()
        if output.failure and not leaving.code and not _begins_with(words, _TRAINING + _STORING):
            exit_with(OSError(output.failure.errno, output.failure.strerror, "standard output"))
        raise
    except Exception as error:
        exit_with(error)


def _begins_with(words: list[str], commands: tuple[str, ...]) -> bool:
    """Tell whether a command line runs one of `commands`, and does not merely print its help or its script."""
    if {"--dry-run", "--help", "-h"}.intersection(words):
        return False
    return any(words[: len(command.split())] == command.split() for command in commands)


def _app() -> typer.Typer:
    app = typer.Typer(
        name="mome",
        help="Pretrain language models with large lookup memories. Start with `mome train demo`.",
        no_args_is_help=True,
        context_settings={"help_option_names": ["-h", "--help"]},
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.command(**_WITH_SETTINGS)(prepare)
    app.command(**_WITH_SETTINGS)(plan)
    app.command(**_WITH_SETTINGS)(train)
    app.command(**_WITH_SETTINGS)(launch)
    app.command(**_WITH_SETTINGS)(check)
    app.command(**_WITH_SETTINGS)(profile)
    app.command("eval")(evaluate)
    app.command()(generate)
    app.command()(export)
    app.command("import")(import_)
    app.command()(groups)
    app.add_typer(bank, name="bank")
    app.add_typer(routes, name="routes")
    app.command()(compare)
    app.command(**_WITH_SETTINGS)(study)
    app.command(**_WITH_SETTINGS)(recipes)
    bench = typer.Typer(help="Time this project beside its baselines.", no_args_is_help=True, rich_markup_mode=None)
    bench.command("kernel")(bench_kernel)
    bench.command("train", **_WITH_SETTINGS)(bench_train)
    bench.command("decode", **_WITH_SETTINGS)(bench_decode)
    bench.command("exchange", **_WITH_SETTINGS)(bench_exchange)
    bench.command("link", **_WITH_SETTINGS)(bench_link)
    bench.command("score", **_WITH_SETTINGS)(bench_score)
    bench.command("memory", **_WITH_SETTINGS)(bench_memory)
    bench.command("update")(bench_update)
    bench.command("inference")(bench_inference)
    bench.command("tables")(bench_tables)
    bench.command("bank")(bench_bank)
    bench.command("data")(bench_data)
    app.add_typer(bench, name="bench")
    return app
