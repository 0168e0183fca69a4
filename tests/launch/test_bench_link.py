"""`mome bench link`, which throttles CPU ranks in a network of their own."""

import json
import os

import pytest

from mome_launch.bench.namespace import Loopback, require_private_network
from mome_launch.run.plan import plan_run
from runs import ENV, mome


@pytest.fixture
def private_network():
    try:
        require_private_network()
    except OSError as error:
        pytest.skip(str(error))


@pytest.mark.slow
def test_the_loopback_counts_each_dense_byte_and_the_throttle_holds_them_back(private_network, data):
    changes = {"model.width": 128, "train.batch_rows": 2, "train.dtype": "bf16", "run.device": "cpu"}
    options = [f"--{key}={value}" for key, value in changes.items()]
    done = mome("bench", "link", "tiny", *options, "--data", data, "--share", 0.3, "--rounds", 1, "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    bare, throttled = result["results"]

    # A gradient in fp32 one way, and a weight in bf16 the other.
    assert (bare["bytes_per_parameter"], throttled["bytes_per_parameter"]) == pytest.approx((6, 6), rel=0.15)
    # No machine is so fast that it beats the link.
    least_ms = 1000 * 8 * throttled["sent_bytes"] / (1e9 * throttled["link_gbit"])
    assert throttled["step_ms"] > 0.8 * least_ms

    plan = plan_run(
        "tiny", changes | {"data.path": str(data)}, network=throttled["link_gbit"], **result["plan_options"]
    )
    assert 1000 * plan["estimates"]["step_seconds"]["total"] == pytest.approx(throttled["planned_ms"])


@pytest.mark.parametrize("variable", [None, "net:[1]"])
def test_only_a_network_that_was_made_for_it_is_throttled(monkeypatch, variable):
    if variable:
        monkeypatch.setenv("MOME_PRIVATE_NETWORK", variable)
    with pytest.raises(OSError, match="has made for itself"):
        Loopback()


def test_a_machine_without_user_namespaces_is_told_what_it_lacks(tmp_path):
    refusing = tmp_path / "unshare"
    refusing.write_text("#!/bin/sh\necho 'unshare failed: Operation not permitted' >&2\nexit 1\n")
    refusing.chmod(0o755)
    done = mome("bench", "link", env=ENV | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"})
    assert done.returncode == 1
    assert "Operation not permitted" in done.stderr and "user namespaces" in done.stderr


def test_a_share_that_is_no_fraction_is_refused():
    done = mome("bench", "link", "--share", "1/0")
    assert done.returncode == 1 and "write it as 1/12" in done.stderr
