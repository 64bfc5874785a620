"""Published packages, unchanged, give the CPU provider's results under `stridewise exec`.

scripts/test installs Silero, and scripts/check-clients all of them.
"""

import importlib.util
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from helpers import checks
from helpers.providers import CPU, OURS
from stridewise.tools.verification import relative_error

APPLICATIONS = Path(__file__).with_name("clients")
# For each: the package that it needs, and the flags for one that has no way to ask for MIGraphX.
CLIENTS = {
    "detect_speech": ("silero_vad", ["--replace", "CPU"]),
    "embed_sentences": ("optimum", []),
    "continue_text": ("optimum", []),
    "read_text": ("rapidocr", ["--replace", "CPU"]),
    "speak": ("piper", ["--replace", "CPU"]),
}
HEAVY = re.compile("Conv|MatMul|Gemm|Einsum|LSTM|GRU|Attention")


def run(launcher, client, folder):
    folder.mkdir()
    output = folder / "result.pickle"
    command = [sys.executable, *launcher, APPLICATIONS / "watched.py", APPLICATIONS / f"{client}.py", output]
    # The checking simulator would take many times as long.
    environment = os.environ | {"STRIDEWISE_DEVICE": checks.DEVICE.removesuffix(":check")}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return pickle.loads(output.read_bytes())


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_gets_the_results_of_the_cpu_provider(client, tmp_path):
    package, flags = CLIENTS[client]
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed; scripts/check-clients runs this")
    want, on_cpu = run([], client, tmp_path / "cpu")
    got, operators = run(["-m", "stridewise", "exec", *flags], client, tmp_path / "ours")
    assert list(on_cpu) == [CPU] and any(map(HEAVY.search, on_cpu[CPU]))
    assert operators[OURS] and not any(map(HEAVY.search, operators.get(CPU, ())))
    assert list(got) == list(want)
    errors = [0.0]
    for name, expected in want.items():
        if expected.dtype.kind == "f":
            errors.append(relative_error(got[name], expected))
        else:
            np.testing.assert_array_equal(got[name], expected)
    left = ", ".join(sorted(operators.get(CPU, ()))) or "nothing"
    print(f"{client}: error {max(errors):.1e}, pieces that ran: {len(operators[OURS])}, on the CPU: {left}")
    assert max(errors) <= 1e-4
