"""examples/ray_batch.py, on a cluster that it starts on the loopback interface."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import stridewise as sw

pytestmark = pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="Ray is not installed")

EXAMPLE = Path(__file__).parents[1] / "examples" / "ray_batch.py"
# Runs in each of the cluster's Python processes. It stops and records any attempt to leave the machine.
GUARD = """
import pathlib, sys

def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo":
        host = arguments[0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        with pathlib.Path(__file__).with_name("outside.txt").open("a") as log:
            print(host, sys.argv, file=log)
        raise OSError(f"{host} is not this machine")

sys.addaudithook(guard)
"""


def test_actors_share_the_batches_and_results_keep_their_order(tmp_path):
    random = np.random.default_rng(0)
    weight, samples = (
        random.standard_normal((16, 8), np.float32),
        random.standard_normal((22, 16), np.float32),
    )
    g = sw.Graph()
    g.output("y", g.tanh(g.input("x", (4, 16)) @ weight))
    sw.compile(g, target="gfx942").save(tmp_path / "m.swx")
    np.savez(tmp_path / "samples.npz", x=samples)
    (tmp_path / "sitecustomize.py").write_text(GUARD)
    path = os.pathsep.join([str(tmp_path), *filter(None, sys.path)])

    finished = subprocess.run(
        [sys.executable, EXAMPLE, "m.swx", "samples.npz", "-o", "results.npz"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path, "STRIDEWISE_DEVICE": "sim"},
        capture_output=True,
        text=True,
        timeout=300,
    )

    assert finished.returncode == 0, finished.stderr
    assert "22 samples on" in finished.stdout
    np.testing.assert_allclose(np.load(tmp_path / "results.npz")["y"], np.tanh(samples @ weight), atol=1e-5)
    assert not (tmp_path / "outside.txt").exists(), (tmp_path / "outside.txt").read_text()
