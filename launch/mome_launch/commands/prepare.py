"""`mome prepare`: text to a data set."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mome_launch.output import JsonFlag, print_json

if TYPE_CHECKING:
    from mome_data.manifest import SplitCounts
    from mome_data.prepare import Report

_SECONDS_BETWEEN_LINES = 15


def prepare(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="SOURCE...", help="Files, folders or globs: .txt, .jsonl (also .gz, .zst), .parquet."),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for the data set.")],
    val: Annotated[
        list[str] | None,
        typer.Option(metavar="SOURCE", help="Validation text; may be repeated. By default a small share is held out."),
    ] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            metavar="NAME_OR_PATH",
            help="A tokenizer.json, a folder that holds one, or a Hugging Face name. By default one is trained.",
        ),
    ] = None,
    vocab_size: Annotated[
        int | None, typer.Option(help="Size of the tokenizer to train.", show_default="32768")
    ] = None,
    seq_len: Annotated[int, typer.Option(help="Tokens in a training row.")] = 2048,
    workers: Annotated[int | None, typer.Option(help="Threads that encode.", show_default="all cores")] = None,
    text_field: Annotated[str, typer.Option(help="The JSON field or Parquet column that holds the text.")] = "text",
    as_json: JsonFlag = False,
) -> None:
    """Tokenize text and pack it into shards for training. Run it again to go on after an interruption."""
    from mome_data.encoders import limit_threads
    from mome_data.prepare import prepare as prepare_dataset

    if workers is not None and workers > 0:
        limit_threads(workers)
    with _progress_bar() if sys.stderr.isatty() else _progress_lines() as progress:
        report = prepare_dataset(
            sources,
            out,
            val=val or (),
            tokenizer=tokenizer,
            vocab_size=vocab_size,
            seq_len=seq_len,
            text_field=text_field,
            workers=workers,
            progress=progress,
        )
    if as_json:
        print_json({"out": str(out), **asdict(report)})
    else:
        print("\n".join(_describe(report, out)))


@contextmanager
def _progress_bar() -> Iterator[Callable[[str, float], None]]:
    from rich.console import Console
    from rich.progress import Progress, TaskID

    tasks: dict[str, TaskID] = {}
    with Progress(console=Console(stderr=True), transient=True) as bars:

        def show(stage: str, share: float) -> None:
            if stage not in tasks:
                for finished in tasks.values():
                    bars.update(finished, completed=1)
                tasks[stage] = bars.add_task(stage, total=1)
            bars.update(tasks[stage], completed=share)

        yield show


@contextmanager
def _progress_lines() -> Iterator[Callable[[str, float], None]]:
    shown_at: dict[str, float] = {}

    def show(stage: str, share: float) -> None:
        now = time.monotonic()
        if stage not in shown_at or now - shown_at[stage] >= _SECONDS_BETWEEN_LINES:
            print(f"{stage}: {share:.0%}" if stage in shown_at else stage, file=sys.stderr, flush=True)
            shown_at[stage] = now

    yield show


def _describe(report: "Report", out: Path) -> Iterator[str]:
    headline = f"{out} is already prepared" if report.status == "unchanged" else f"Prepared {out}"
    yield f"{headline}: vocabulary {report.vocab_size:,}, sequence length {report.seq_len:,}"
    yield from _describe_split("train", report.train)
    if report.val:
        yield from _describe_split("val", report.val)
    else:
        yield "There is no validation split: no document could be spared. Give one with --val."
    if report.requested_vocab_size not in (None, report.vocab_size):
        yield f"The text is too small for {report.requested_vocab_size:,} tokens, so the vocabulary is smaller."
    if ignored := report.ignored_files:
        more = f" and {len(ignored) - 3:,} more" if len(ignored) > 3 else ""
        yield f"Not read, because of their suffix: {', '.join(ignored[:3])}{more}"


def _describe_split(name: str, counts: "SplitCounts") -> Iterator[str]:
    yield (
        f"  {name:<5}  {counts.documents:,} documents, {counts.text_bytes:,} bytes, "
        f"{counts.tokens:,} tokens in {counts.rows:,} rows"
    )
    reasons = {
        "empty": counts.empty_documents,
        "null": counts.null_documents,
        "also in validation": counts.validation_duplicates,
    }
    if left_out := [f"{count:,} {reason}" for reason, count in reasons.items() if count]:
        yield f"         documents left out: {', '.join(left_out)}"
