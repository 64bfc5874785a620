"""Times loading a saved model and getting its first result on a GPU, each time in a fresh process.

The weights are random and the file is in the page cache. The driver's start-up is shown, but not counted.
"""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import models
import numpy as np
from cases import CASES, ModelCase

import stridewise as sw
from stridewise.runtime import file_format
from stridewise.runtime.bundle import Bundle
from stridewise.runtime.program import plan_of

_PROBE = Path(__file__).with_name("load_probe.py")
_LOADS = ("first", "second", "third")


def probe(program: Path, inputs: Path, driver_cache: Path) -> dict[str, float]:
    environment = os.environ | {"CUDA_CACHE_PATH": str(driver_cache)}
    command = [sys.executable, _PROBE, program, inputs, program.with_suffix(".npz"), str(time.time())]
    finished = subprocess.run(list(map(str, command)), env=environment, check=True, stdout=subprocess.PIPE)
    return json.loads(finished.stdout)


def saved_forms(program: sw.Program, scratch: Path) -> dict[str, Path]:
    """The file as `save` writes it and, if that has a cubin, as it is written where there is no ptxas."""
    saved, bare = scratch / "saved.swx", scratch / "bare.swx"
    started = time.perf_counter()
    program.save(saved)
    plan = plan_of(sw.load(saved))
    print(
        f"{plan.target}: {saved.stat().st_size / 1e6:.0f} MB, with {len(plan.cubin):,} bytes of cubin, "
        f"saved in {time.perf_counter() - started:.1f} s"
    )
    if not plan.cubin:
        return {"saved": saved}
    file_format.write(Bundle.of(dataclasses.replace(plan, cubin=b"")), bare)
    return {"saved": saved, "PTX only": bare}


def measure(program: sw.Program, feeds: models.Feeds) -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        np.savez(scratch / "inputs.npz", **feeds)
        forms = saved_forms(program, scratch)
        columns = {
            f"{form}, {load}": probe(path, scratch / "inputs.npz", path.with_suffix(".cache"))
            for form, path in forms.items()
            for load in _LOADS
        }
        print(f"{'ms':<24}", *(f"{title:>17}" for title in columns))
        for step in columns["saved, first"]:
            print(f"{step:<24}", *(f"{1e3 * seconds[step]:>17.2f}" for seconds in columns.values()))
        expected = program.run(feeds)
        for form, path in forms.items():
            with np.load(path.with_suffix(".npz")) as results:
                worst = max(np.abs(results[name] - value).max() for name, value in expected.items())
            print(f"{form}: the largest difference from the program before saving is {worst:.1e}")


def main() -> None:
    names = [name for name, case in CASES.items() if isinstance(case, ModelCase)]
    parser = models.argument_parser(__doc__, names)
    parser.set_defaults(names=["bert"])
    parser.add_argument("--precision", choices=("f16", "bf16", "tf32"), help="default: f32")
    options = parser.parse_args()
    for name in options.names:
        case = CASES[name]
        assert isinstance(case, ModelCase)
        print(f"{case.title}, {options.precision or 'f32'}")
        path = case.onnx_file(options.folder, exporter=options.exporter)
        measure(sw.compile(path, precision=options.precision), case.inputs())


if __name__ == "__main__":
    main()
