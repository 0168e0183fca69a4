"""What users stored opens in every later release. Add a folder to stored/ for each new version; never change one."""

import json
import shutil
from pathlib import Path

import pytest

from runs import mome


def test_version_1_data_and_checkpoint_resume_to_the_same_end(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "stored/v1", tmp_path / "v1")
    done = mome("train", "recipe.toml", "--json", cwd=folder)
    assert "resuming run/checkpoints/step-4" in done.stderr
    summary = json.loads(done.stdout)
    assert (summary["loss"], summary["val_bpb"]) == pytest.approx((5.569111, 7.305306), rel=1e-5)
