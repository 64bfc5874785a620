"""Times a warm call from NumPy through ONNX Runtime and our provider, beside one through our own session.

The two take turns, so that a change of clocks or load falls on both.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import models
import onnxruntime

import stridewise as sw
import stridewise.ort
from stridewise.tools.verification import relative_error

PROVIDER = "StridewiseExecutionProvider"
_ROUNDS, _WARM_UP_ROUNDS = 20, 2


def microseconds(calls: Mapping[str, Callable[[], object]], count: int) -> dict[str, float]:
    """The median of `count` of each call."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(_WARM_UP_ROUNDS + _ROUNDS):
        for name, call in calls.items():
            for _ in range(max(count // _ROUNDS, 1)):
                started = time.perf_counter()
                call()
                samples[name] += [(time.perf_counter() - started) * 1e6] * (turn >= _WARM_UP_ROUNDS)
    return {name: statistics.median(times) for name, times in samples.items()}


def measure(path: Path, feeds: models.Feeds, options: Mapping[str, str], count: int) -> None:
    stridewise.ort.register()
    own = sw.InferenceSession(path, **options)
    theirs = onnxruntime.InferenceSession(path, providers=[(PROVIDER, dict(options))], enable_fallback=0)
    error = max(map(relative_error, theirs.run(None, feeds), own.run(None, feeds)))
    calls = {"session": lambda: own.run(None, feeds), "provider": lambda: theirs.run(None, feeds)}
    times = microseconds(calls, count)
    print(f"ONNX Runtime {onnxruntime.__version__}; the two results differ by {error:.1e}")
    for name, value in (*times.items(), ("difference", times["provider"] - times["session"])):
        print(f"{name:<10} {value:9.1f} µs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=models.MODELS, default="minilm")
    parser.add_argument(
        "--onnx", type=Path, help="the model's file (default: export it, with random weights)"
    )
    parser.add_argument("--exporter", choices=models.EXPORTERS, default=models.EXPORTERS[0])
    parser.add_argument("--precision", choices=["f32", "f16"], default="f16")
    parser.add_argument("--calls", type=int, default=2000, help="of each")
    arguments = parser.parse_args()
    path = arguments.onnx or models.onnx_file(
        arguments.model, exporter=arguments.exporter, random_weights=True
    )
    options = {} if arguments.precision == "f32" else {"precision": arguments.precision}
    measure(path, models.MODELS[arguments.model].inputs(), options, arguments.calls)


if __name__ == "__main__":
    main()
