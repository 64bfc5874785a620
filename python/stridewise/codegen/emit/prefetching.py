"""Has a kernel's weights leave memory while the kernel ahead of it is still running."""

import functools
from collections.abc import Sequence

from mlir import ir

from stridewise.codegen.emit.builder import KernelBuilder
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import Index, within
from stridewise.codegen.emit.memory import Memory
from stridewise.dialects import ops, views
from stridewise.dialects.tensor_type import layout_of
from stridewise.support import sizes
from stridewise.targets.target import LINE_BYTES

# More would push the running kernel's data out of the cache.
_MOST_BYTES = 8 << 20


def prefetch_constants(fused: FusedFunction, loaded_early: Sequence[ir.Value] = ()) -> None:
    """Comes before the launch. Each workgroup loads its share of `loaded_early` before it waits."""
    if fused.builder.target.prefetch:
        fused.builder.on_launch.append(functools.partial(_prefetch_all, fused, loaded_early))


def _prefetch_all(fused: FusedFunction, loaded_early: Sequence[ir.Value], thread: Index) -> None:
    room = _MOST_BYTES
    # Asking for a line twice is slower than asking once.
    covered = list(map(fused.memory_of, loaded_early)) if fused.builder.is_one_round else []
    for value in fused.constants:
        memory, span = fused.memory_of(value), layout_of(value).span
        is_table = any(isinstance(op, ops.Gather) for op, _ in views.readers(value))
        is_wanted = memory not in covered and not is_table and sizes.is_fixed(span)
        if is_wanted and memory and memory.is_packed and 0 < span * memory.dtype.itemsize <= room:
            room -= span * memory.dtype.itemsize
            _prefetch(fused.builder, memory, span, thread)


def _prefetch(builder: KernelBuilder, memory: Memory, span: int, thread: Index) -> None:
    """Only the first workgroups start early, so those share the lines."""
    threads = max(min(sizes.usual(builder.blocks), builder.target.compute_units), 1) * builder.threads
    step = LINE_BYTES // memory.dtype.itemsize
    lines = -(-span // step)

    def trip(number: Index) -> None:
        assert builder.target.prefetch
        line = number * threads + thread
        with builder.only_where(within(line, lines)):
            builder.target.prefetch(memory.address(line * step, 1))

    with builder.only_where(within(thread, min(threads, lines))):
        builder.repeat(-(-lines // threads), trip)
