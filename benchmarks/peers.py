"""Times one of check_gpu.py's layers in ROCm's PyTorch or in MIGraphX.

It may run in another Python than Stridewise's, so it needs only NumPy and the peer. Its folder holds the
layer's inputs, and gets the result and a record, unless the peer is not installed.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

INPUTS, RESULT, RECORD = "inputs.npz", "result.npy", "record.json"
BATCHES, BATCH_SECONDS = 5, 0.1
_CHANNELS_FIRST, _CHANNELS_LAST = [0, 3, 1, 2], [0, 2, 3, 1]


class Prepared(NamedTuple):
    """A layer whose inputs are on the GPU."""

    enqueue: Callable[[], Any]
    wait: Callable[[], object]
    # Brings what `enqueue` gave to the host.
    download: Callable[[Any], Any]


def in_pytorch(torch: Any, layer: str, arrays: Sequence[Any], device: str = "cuda") -> Prepared:
    functional = torch.nn.functional

    def conv(*factors: Any) -> Any:
        x, weight = (each.permute(_CHANNELS_FIRST) for each in factors)
        return functional.conv2d(x, weight, padding=1).permute(_CHANNELS_LAST).contiguous()

    def attention(*factors: Any) -> Any:
        # The fused kernels want an axis for the batch and one for the heads.
        return functional.scaled_dot_product_attention(*(each[None] for each in factors))[0]

    # MIOpen then tries its kernels, and keeps the fastest.
    torch.backends.cudnn.benchmark = True
    function = {"matmul": torch.matmul, "conv": conv, "attention": attention}[layer]
    inputs = [torch.from_numpy(array).to(device) for array in arrays]
    return Prepared(lambda: function(*inputs), getattr(torch, device).synchronize, lambda y: y.cpu().numpy())


def in_migraphx(migraphx: Any, layer: str, arrays: Sequence[Any]) -> Prepared:
    import numpy as np

    program = migraphx.program()
    module = program.get_main_module()

    def add(name: str, *operands: Any, **attributes: Any) -> Any:
        return module.add_instruction(migraphx.op(name, **attributes), list(operands))

    def conv(*factors: Any) -> Any:
        y = add(
            "convolution",
            *(add("transpose", x, permutation=_CHANNELS_FIRST) for x in factors),
            padding=[1, 1],
        )
        return add("contiguous", add("transpose", y, permutation=_CHANNELS_LAST))

    def attention(q: Any, k: Any, v: Any) -> Any:
        (heads, queries, depth), keys = arrays[0].shape, arrays[1].shape[1]
        scale = module.add_literal(np.array([depth**-0.5], arrays[0].dtype))
        products = add("dot", q, add("transpose", k, permutation=[0, 2, 1]))
        scores = add("mul", products, add("multibroadcast", scale, out_lens=[heads, queries, keys]))
        return add("dot", add("softmax", scores, axis=2), v)

    feeds = {f"x{n}": migraphx.argument(array) for n, array in enumerate(arrays)}
    function = {"matmul": lambda a, b: add("dot", a, b), "conv": conv, "attention": attention}[layer]
    module.add_return([function(*(module.add_parameter(name, x.get_shape()) for name, x in feeds.items()))])
    program.compile(migraphx.get_target("gpu"), offload_copy=False)
    # The result's memory is a parameter too.
    parameters = {
        name: migraphx.to_gpu(feeds[name]) if name in feeds else migraphx.allocate_gpu(shape)
        for name, shape in program.get_parameter_shapes().items()
    }
    return Prepared(
        lambda: program.run(parameters)[0], migraphx.gpu_sync, lambda y: np.array(migraphx.from_gpu(y))
    )


def seconds_per_run(prepared: Prepared) -> float:
    """As Stridewise's stopwatch does it."""

    def batch(runs: int) -> float:
        started = time.perf_counter()
        for _ in range(runs):
            prepared.enqueue()
        prepared.wait()
        return time.perf_counter() - started

    batch(1)
    runs = 1
    while batch(runs) < BATCH_SECONDS:
        runs *= 2
    return statistics.median(batch(runs) for _ in range(BATCHES)) / runs


def _import_pytorch() -> Any:
    # Without these, MIOpen gets channels-first copies, and some chips get no fused attention.
    os.environ.setdefault("PYTORCH_MIOPEN_SUGGEST_NHWC", "1")
    os.environ.setdefault("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "1")
    import torch

    return torch if torch.version.hip else None


def _import_migraphx() -> Any:
    # ROCm's packages put the module beside their libraries.
    sys.path.append(str(Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")))
    import migraphx

    # ROCm also has a folder of this name there, which imports as an empty package.
    return migraphx if hasattr(migraphx, "program") else None


PEERS = {"PyTorch": (_import_pytorch, in_pytorch), "MIGraphX": (_import_migraphx, in_migraphx)}


def main(peer: str, layer: str, folder: Path) -> None:
    load, prepare = PEERS[peer]
    try:
        import numpy as np

        library = load()
    except ModuleNotFoundError as error:
        if error.name not in ("numpy", "torch", "migraphx"):
            raise
        return
    if library is None:
        return
    arrays = list(np.load(folder / INPUTS).values())
    prepared = prepare(library, layer, arrays)
    result = prepared.enqueue()
    prepared.wait()
    np.save(folder / RESULT, prepared.download(result))
    record = {"seconds": seconds_per_run(prepared), "version": getattr(library, "__version__", "")}
    (folder / RECORD).write_text(json.dumps(record))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
