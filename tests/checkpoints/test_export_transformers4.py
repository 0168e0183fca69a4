"""The tests of an export's methods and tuning also pass in the oldest transformers that exports support."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from folders import old_release
from runs import ENV


@pytest.mark.slow
def test_the_uses_of_an_export_hold_in_transformers_4(tmp_path):
    files = [Path(__file__).with_name(f"test_export_{name}.py") for name in ("methods", "tuning")]
    path = os.pathsep.join([old_release(), *filter(None, [ENV.get("PYTHONPATH")])])
    check = "import sys, pytest, transformers; assert transformers.__version__[:4] == '4.57'; sys.exit(pytest.main())"
    command = [sys.executable, "-c", check, *files, "-q", "--basetemp", tmp_path]
    # The installed huggingface_hub declares a pytest plug-in, which the old one lacks.
    env = ENV | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
