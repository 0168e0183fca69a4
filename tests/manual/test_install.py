"""The package works when it is installed outside the checkout, from a wheel or from a git URL."""

import json
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from pages import ROOT
from runs import ENV

pytestmark = pytest.mark.slow

PACKAGES = (
    "megatron_mome",
    "kernels/mome_kernels",
    "data_pipeline/mome_data",
    "checkpoints/mome_checkpoints",
    "launch/mome_launch",
)
# The dependencies and the build backend are those of this environment, so nothing is downloaded.
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--disable-pip-version-check")
WITHOUT_THE_CHECKOUT = {name: value for name, value in ENV.items() if not name.startswith(("PYTHONPATH", "GIT_"))}


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=WITHOUT_THE_CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Return a new git repository whose one commit is the checkout as it stands, without what git ignores."""
    folder = tmp_path_factory.mktemp("repository")
    run("git", "init", "--bare", cwd=folder)
    git = ["git", f"--git-dir={folder}", f"--work-tree={ROOT}", "-c", "user.name=Test", "-c", "user.email=test@invalid"]
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=The checkout", cwd=ROOT)
    return folder


def new_environment(folder):
    """Make an environment that sees this one's libraries, and return the folder that it installs packages into."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": folder}))
    # Python reads no .pth files in the folders that one names, so our own editable install stays out of sight.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return packages


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_is_whole_and_trains_the_demo(repository, tmp_path, source):
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *OFFLINE, ROOT, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        requirement = f"git+{repository.as_uri()}"
    installed = new_environment(tmp_path / "env")
    python, mome = tmp_path / "env/bin/python", tmp_path / "env/bin/mome"
    run(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", "--no-compile", requirement, cwd=tmp_path)

    for package in PACKAGES:
        files = run("git", "ls-tree", "-r", "--name-only", f"HEAD:{package}", cwd=repository).splitlines()
        assert [file for file in files if not (installed / Path(package).name / file).is_file()] == []
    imported_from = run(python, "-c", "import mome_launch; print(mome_launch.__file__)", cwd=tmp_path)
    assert Path(imported_from.strip()).is_relative_to(installed)

    briefly = ["--train.steps=3", "--train.batch_rows=2", "--eval.tokens=256"]
    summary = json.loads(run(mome, "train", "demo", *briefly, "--json", cwd=tmp_path))
    assert (summary["state"], summary["step"]) == ("finished", 3)
    assert summary["val_bpb"] > 0 and summary["sample"].startswith("Return the")
