"""`mome bench link`, which throttles CPU ranks in a network of their own."""

import json
import os

import pytest

from mome_launch.bench.namespace import Loopback, require_private_network
from runs import ENV, mome


@pytest.fixture
def private_network():
    try:
        require_private_network()
    except OSError as error:
        pytest.skip(str(error))


@pytest.mark.slow
def test_the_loopback_counts_each_dense_byte_and_the_throttle_holds_them_back(private_network, data):
    arguments = ["tiny", "--model.width", 128, "--parallel.zero", 0, "--train.batch_rows", 2]
    done = mome("bench", "link", *arguments, "--data", data, "--share", 2, "--rounds", 1, "--steps", 2, "--json")
    assert done.returncode == 0, done.stderr
    bare, throttled = json.loads(done.stdout)["results"]

    # Without ZeRO, a weight costs one all-reduce of its gradient: two passes of four bytes.
    assert (bare["bytes_per_parameter"], throttled["bytes_per_parameter"]) == pytest.approx((8, 8), rel=0.1)
    # No machine is so fast that it beats the link.
    least_ms = 1000 * 8 * throttled["sent_bytes"] / (1e9 * throttled["link_gbit"])
    assert throttled["step_ms"] > 0.9 * least_ms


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
