"""The commands and programs of the README, the tutorial and the page on extending, read from the pages themselves.

A fenced block's language says what is done with it. `bash` and `python` are run, and `toml` is saved under the name in
its first line. `text` is what the block before it prints, with `...` for lines that are left out. `text sample` is what
a model wrote. `console` has commands after `$ `, each with what it prints.
"""

import gzip
import json
import pydoc_data.topics
import re
import shlex
import shutil
import subprocess
import sys
from base64 import b64decode
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest
from typer.testing import CliRunner

import mome_launch
from mome_launch.cli import _app
from pages import ROOT, code_blocks
from runs import mome

pytestmark = pytest.mark.slow

TEXT = "\n\n".join(dict.fromkeys(pydoc_data.topics.topics.values()))[:80_000]
SMALL_RUN = {"train.steps": 2, "train.batch_rows": 2, "eval.tokens": 256, "run.device": "cpu"}
# A command with more processes than this is meant for GPUs, and is planned instead of run.
MOST_CPU_RANKS = 2


class Reader:
    """Follows a page in the current folder, as its reader would, but with runs of two steps."""

    def __init__(self, demo_data):
        self.demo_data = demo_data
        self.commands = []
        self.python_names = {"__name__": __name__}

    def follow(self, page, section=None):
        printed = ""
        for language, code in code_blocks(page, section):
            if language in ("bash", "sh"):
                printed = "".join(map(self.run_line, code.replace("\\\n", " ").splitlines()))
            elif language == "console":
                for line, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", code, re.MULTILINE):
                    assert_printed(shown, self.run_line(line))
            elif language == "python":
                printed = self.run_python(code)
            elif language == "toml":
                Path(code.splitlines()[0].removeprefix("# ")).write_text(code)
            elif language == "text sample":  # What a model writes depends on its training, but for the prompt.
                assert code.split()[0] in printed
            else:
                assert language == "text", f"This test cannot follow a block of {language!r}."
                assert_printed(code, printed)

    def run_line(self, line):
        """Run one line of shell, and return what it printed."""
        match shlex.split(line, comments=True):
            case ["mome", *words]:
                return self.run_mome(words)
            case ["make", *targets]:
                # Of what make would do, only training is done: the rest installs the package or runs these tests.
                planned = subprocess.check_output(["make", "--dry-run", *targets], cwd=ROOT, text=True)
                trainings = re.findall(r"-m mome_launch (train .*)", planned)
                return "".join(self.run_mome(shlex.split(command)) for command in trainings)
            case ["curl", "-o", file, _]:
                Path(file).write_text(TEXT, encoding="utf-8")
            case [] | ["source", ".venv/bin/activate"] | ["pip", "install", *_]:
                pass  # test_install.py installs the package.
            case _:
                pytest.fail(f"This test cannot run {line!r}.")
        return ""

    def run_mome(self, words):
        ranks = int(words[words.index("--nproc") + 1]) if "--nproc" in words else 1
        if "--slurm" in words:
            words = ["1" if word == "JOB" else word for word in words] + ["--dry-run"]
        elif words[0] == "launch" and ranks > MOST_CPU_RANKS:
            words = ["plan", *("--gpus" if word == "--nproc" else word for word in words[1:])]
        elif words[0] in ("train", "launch"):
            words = words + [f"--{key}={value}" for key, value in self.small_run(words[1]).items()]
        elif words[:2] == ["routes", "intervene"]:
            words = [*words, "--max-tokens=256"]
        self.commands.append(words[0])

        if words[0] == "launch" and "--dry-run" not in words:
            done = mome(*words)
            assert done.returncode == 0, done.stderr
            return done.stdout
        done = CliRunner().invoke(_app(), words, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.output

    def run_python(self, code):
        if code.startswith("# From "):  # It is an excerpt, which test_pages_hold.py compares with its file.
            return ""
        train = mome_launch.train

        def train_briefly(recipe, overrides, *more, **keywords):
            return train(recipe, overrides | self.small_run(recipe), *more, **keywords)

        with pytest.MonkeyPatch.context() as patch, redirect_stdout(StringIO()) as printed:
            patch.setattr(mome_launch, "train", train_briefly)
            exec(code, self.python_names)
        return printed.getvalue()

    def small_run(self, recipe):
        # The demo takes seconds to prepare its own text, which test_install.py lets it do.
        return SMALL_RUN | {"data.path": self.demo_data} if recipe == "demo" else SMALL_RUN


def assert_printed(shown, printed):
    """Check that each line that a page shows was printed, but for its numbers and the width of its columns."""

    def form(line):
        return re.sub(r"[-+]?\d[\d,.]*", "N", line).split()

    printed_forms = [form(line) for line in printed.splitlines()]
    missing = [line for line in shown.splitlines() if form(line) not in ([], ["..."], *printed_forms)]
    assert missing == [], printed


@pytest.fixture
def reader(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])  # transformers adds the folder of an export's code.
    shutil.copytree(ROOT / "examples", "examples")
    return Reader(data)


def test_the_readme(reader):
    documents = "\n".join(json.dumps({"text": TEXT[start : start + 2000]}) for start in range(0, len(TEXT), 2000))
    Path("corpus.jsonl.gz").write_bytes(gzip.compress(documents.encode()))
    Path("corpus").mkdir()
    Path("corpus/book.txt").write_text(TEXT, encoding="utf-8")
    reader.follow("README.md")
    assert {"prepare", "launch", "generate", "export", "plan"} <= set(reader.commands)


def test_the_tutorial(reader):
    reader.follow("docs/tutorial.md")
    assert {"prepare", "train", "compare", "routes", "generate", "export"} == set(reader.commands)
    assert "validation bpb" in "".join(pictures_in("compare.html"))


def pictures_in(page):
    return [b64decode(picture).decode() for picture in re.findall(r'base64,([^"]+)', Path(page).read_text("utf-8"))]


def test_the_plugins_of_the_page_on_extending_train(reader):
    reader.follow("docs/extending.md", "Plug-ins")
    assert reader.commands == ["train", "generate", "export"]
    # The page's own classes are now defined in this process.
    printed = reader.run_line("mome train demo --memory.kind gated --model.backbone norm_after")
    assert "norm_after layers" in printed and "Finished" in printed


def test_the_python_of_the_page_on_extending(reader):
    reader.follow("docs/extending.md", "Python")
    names = reader.python_names
    assert names["logits"].shape[:2] == names["tokens"].shape
