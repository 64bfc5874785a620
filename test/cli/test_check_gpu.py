"""The command for owners of an AMD GPU, against the HIP double."""

import os
import subprocess
import sys
from pathlib import Path

from hip_double.harness import needs_hip_python, rocm_path

ROOT = Path(__file__).parents[2]
# Each of the command's processes needs the double's Python half.
STARTUP = """
from hip_double.control import Double
double = Double({path!r})
double.pretend(chip="gfx1100", devices={devices}, compute_units=42)
"""


def check_gpu(folder, *words, devices=1):
    (folder / "sitecustomize.py").write_text(STARTUP.format(path=str(rocm_path()), devices=devices))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (folder, ROOT / "test", ROOT / "python")))
    }
    command = [sys.executable, ROOT / "benchmarks" / "check_gpu.py", *words]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@needs_hip_python
def test_one_file_holds_the_tests_and_the_timings(tmp_path):
    finished = check_gpu(
        tmp_path, "small-detr", "-k", "test_nan_and_infinity_stay_in_their_own_row", "--checks", "scan"
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    report = (tmp_path / "gpu-report.md").read_text()
    assert "hip:0, gfx1100, 42 compute units" in report
    assert "1 passed" in report
    rows = [row.split("|") for row in report.splitlines() if row.startswith(("| scan", "| small-detr"))]
    assert [row[-2] for row in rows] == [" ok "] * 2


@needs_hip_python
def test_without_a_gpu_there_is_no_report(tmp_path):
    finished = check_gpu(tmp_path, devices=0)
    assert finished.returncode == 1
    assert "finds no usable GPU" in finished.stderr
    assert not (tmp_path / "gpu-report.md").exists()
