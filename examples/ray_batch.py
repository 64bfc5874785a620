"""Batch inference over Ray actors, one for each GPU. It needs `pip install ray`.

python examples/ray_batch.py                                        # a small DETR on random images
python examples/ray_batch.py model.swx samples.npz -o results.npz   # on this machine
python examples/ray_batch.py model.swx samples.npz --address auto   # on a running cluster
"""

import argparse
import os
import site
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import stridewise as sw

Arrays = dict[str, np.ndarray]
ACTORS_WITHOUT_A_GPU = 2


class Worker:
    """Ray shows each actor only its own GPU, so that one is GPU 0."""

    def __init__(self, program: sw.Program) -> None:
        self.program = program

    def run(self, batch: Arrays) -> tuple[int, Arrays]:
        return os.getpid(), self.program.run(batch)


def batches(samples: Arrays, count: int, size: int) -> Iterator[Arrays]:
    """The last sample is repeated to fill the last batch, since the program may take only one size."""
    for start in range(0, count, size):
        rows = np.minimum(np.arange(start, start + size), count - 1)
        yield {name: array[rows] for name, array in samples.items()}


def infer(ray: Any, program: sw.Program, samples: Arrays) -> Arrays:
    """The first axis of every input and output counts samples."""
    sizes = {spec.shape[:1] for spec in (*program.inputs.values(), *program.outputs.values())}
    counts = {array.shape[:1] for array in samples.values()}
    if len(sizes) != 1 or len(counts) != 1 or {(), (0,)} & (sizes | counts):
        raise sw.Error("inputs and outputs must share a first axis, and each input needs as many samples")
    (size,), (count,) = sizes.pop(), counts.pop()
    size = size.usual if isinstance(size, sw.Dim) else size

    gpus = int(ray.cluster_resources().get("GPU", 0))
    actor = ray.remote(num_gpus=min(gpus, 1))(Worker)
    # A program pickles, so the other machines need neither its file nor the compiler.
    shared = ray.put(program)
    workers = [actor.remote(shared) for _ in range(gpus or ACTORS_WITHOUT_A_GPU)]
    pool = ray.util.ActorPool(workers)
    answers = list(pool.map(lambda worker, batch: worker.run.remote(batch), batches(samples, count, size)))
    shares = sorted(Counter(process for process, _ in answers).values())
    print(f"{count} samples on {len(workers)} actors and {gpus} GPUs; batches for each actor: {shares}")
    return {name: np.concatenate([out[name] for _, out in answers])[:count] for name in program.outputs}


def keep_ray_local(home: Path) -> None:
    """Settings for a cluster that talks only to this machine. Ray reads them when it is imported."""
    # Without this it listens on every interface, and finds its own address by routing to a public one.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Even then it asks the clouds' metadata servers where it is, unless this file in its home says so.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ["HOME"] = str(home)


def small_example() -> tuple[sw.Program, Arrays]:
    import small_detr

    program = sw.compile(small_detr.build())
    images = np.random.default_rng(0).standard_normal((8, *small_detr.IMAGE_SHAPE[1:]), np.float32)
    return program, dict.fromkeys(program.inputs, images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("program", nargs="?", help="a .swx file")
    parser.add_argument("samples", nargs="?", help="an .npz file with an array of samples for each input")
    parser.add_argument("-o", "--output", help="an .npz file to save the results in")
    parser.add_argument("--address", help='a running cluster, or "auto" (default: start one here)')
    options = parser.parse_args()
    if options.program and not options.samples:
        parser.error("give the samples too")
    if options.program:
        program, samples = sw.load(options.program), dict(np.load(options.samples))
    else:
        program, samples = small_example()

    with tempfile.TemporaryDirectory() as home:
        if not options.address:
            keep_ray_local(Path(home))
        import ray

        if options.address:
            ray.init(options.address)
        else:
            ray.init("local", include_dashboard=False)
        try:
            results = infer(ray, program, samples)
        finally:
            ray.shutdown()
    for name, array in results.items():
        print(f"{name}: {array.dtype}{list(array.shape)}")
    if options.output:
        np.savez(options.output, **results)


if __name__ == "__main__":
    try:
        main()
    except (sw.Error, OSError, ModuleNotFoundError) as error:
        sys.exit(f"ray_batch.py: {error}")
