"""The manual agrees with the code: its reference is current, and its excerpts are in their files."""

import runpy
import subprocess
import sys

import typer

from mome_launch.cli import _app
from pages import ROOT, python_blocks

WRITER = ROOT / "docs/write_reference.py"


def test_the_reference_is_current(tmp_path):
    # In a new process, since other tests register parts of their own.
    subprocess.run([sys.executable, WRITER, tmp_path / "reference.md"], check=True)
    written, committed = ((folder / "reference.md").read_text("utf-8") for folder in (tmp_path, ROOT / "docs"))
    assert committed.splitlines() == written.splitlines(), "Run `python docs/write_reference.py`."


def test_every_argument_and_option_says_what_it_means():
    commands = runpy.run_path(str(WRITER))["commands_under"](typer.main.get_command(_app()), "mome")
    assert [(name, each.name) for name, command in commands for each in command.params if not each.help] == []


def test_each_excerpt_is_in_its_example():
    excerpts = [code.splitlines() for code in python_blocks("docs/extending.md") if code.startswith("# From ")]
    assert excerpts
    for heading, *lines in excerpts:
        example = (ROOT / heading.removeprefix("# From ")).read_text("utf-8")
        assert [line for line in lines if line != "..." and line.strip() not in example] == []
