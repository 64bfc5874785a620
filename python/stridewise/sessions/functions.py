"""The programs that help the host to direct a node: they count, compact, slice and stack."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from stridewise.runtime.conversions import Converter
from stridewise.runtime.gpu_array import DeviceTensor, GpuArray, residence_of
from stridewise.runtime.plan import TensorSpec, span_bytes
from stridewise.sessions import values
from stridewise.sessions.engine import STREAM, Engine
from stridewise.sessions.stage import NeverCompiled, Source, Stage
from stridewise.sessions.values import Array
from stridewise.sessions.versions import Inputs
from stridewise.support.strided import dense_strides

# For some of the arrays, a name for each axis, or None for one that is fixed. Axes of one name are equal.
Axes = Mapping[str, Sequence[str | None]]
Option = int | str | None


class Functions:
    """Runs the functions of `compiling/helpers/`. Each is compiled once for arrays of all sizes.

    One takes the graph, and by keyword a tensor for each array, a dimension for each of `sizes`, and the
    options. It returns tensors by name. A saved session holds their programs, so a function's name, what it
    takes and what it gives are part of the file format.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.stages: dict[str, Stage] = {}
        # Takes a call's key, function, axes, names of sizes and options. A saved session has none.
        self.source_of: Callable[..., Source] | None = None

    def __call__(
        self,
        function: str,
        arrays: Mapping[str, Array],
        *,
        sizes: Mapping[str, int] | None = None,
        axes: Axes | None = None,
        **options: Option,
    ) -> dict[str, Array]:
        """`function` is such as "copies.dense". Any axis may be empty; without `axes`, each is a symbol."""
        key = " ".join([function, *(f"{name}={value}" for name, value in options.items())])
        if (stage := self.stages.get(key)) is None:
            source = self.source_of and self.source_of(key, function, axes or {}, list(sizes or ()), options)
            stage = self.stages.setdefault(key, Stage(self.engine, (), source))
        return cast(dict[str, Any], stage.apply(Inputs(arrays, sizes)))

    def dense(self, array: Array) -> Array:
        if isinstance(array, np.ndarray) or values.spec_of(array).is_dense:
            return array
        try:
            return self("copies.dense", {"x": array})["y"]
        except NeverCompiled:
            return _converted(array)


def _converted(array: GpuArray) -> GpuArray:
    """As the runtime does for a program's `out`."""
    at, spec = residence_of(array), TensorSpec(array.dtype, array.shape, dense_strides(array.shape))
    with at.device.current():
        memory = at.device.allocate(span_bytes(spec))
        memory.logs = at.tensor.memory.logs
        dense = DeviceTensor(memory, memory.address, spec)
        Converter(at.device, is_ranged=False).deliver(at.share(STREAM), dense, spec.shape, STREAM, "a result")
    return GpuArray(at.device, dense, STREAM)
