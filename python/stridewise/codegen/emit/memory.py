"""Loads and stores at index expressions, each as wide as its offsets prove legal."""

from collections.abc import Callable, Iterator

import numpy as np
from mlir import ir
from mlir.dialects import arith, llvm

from stridewise.codegen.emit.builder import RUN_TIME_INDEX, KernelBuilder, element_number
from stridewise.codegen.emit.index import Index, Mask, as_index
from stridewise.codegen.emit.registers import Vec, where
from stridewise.runtime.plan import POINTER_ALIGNMENT
from stridewise.support import dtypes, sizes
from stridewise.support.sizes import known
from stridewise.targets.primitives import register_type

_BYTE = np.dtype(np.uint8)
# As an unsigned offset.
_PAST_ANY_BUFFER = -(1 << 31)


class Memory:
    """`size` elements behind an aligned pointer, in global or shared memory."""

    def __init__(
        self,
        builder: KernelBuilder,
        pointer: ir.Value,
        dtype: np.dtype,
        size: int,
        *,
        written_by_kernels: bool = False,
        mark_load: Callable[[llvm.LoadOp], object] | None = None,
    ) -> None:
        self._mark_load = mark_load
        self._builder, self.pointer, self._size = builder, pointer, size
        self.dtype, self.written_by_kernels = dtype, written_by_kernels
        self._stored = _BYTE if dtype == dtypes.BOOL else dtype

    @staticmethod
    def shared(builder: KernelBuilder, dtype: np.dtype, size: int) -> "Memory":
        return Memory(builder, builder.shared_memory(size * dtype.itemsize), dtype, size)

    @property
    def is_packed(self) -> bool:
        """Whether no bits lie unused between its elements."""
        return dtypes.bit_width(self.dtype) == 8 * self.dtype.itemsize

    def viewed_as(self, dtype: np.dtype) -> "Memory":
        """The same bytes, as far as they are whole elements of this type."""
        size, is_written = self._nbytes // dtype.itemsize, self.written_by_kernels
        return Memory(self._builder, self.pointer, dtype, size, written_by_kernels=is_written)

    def load(self, offset: Index, width: int = 1) -> Vec:
        """An offset outside the buffer reads some element inside it, so a load needs no branch."""
        width = width if offset.varies else 1
        inside = known(offset.low >= 0) and known(offset.high < self._size)
        # Moving a vector back inside would also move those of its elements that were there already.
        widest = width if inside else min(width, (whole := sizes.divisor(self._size)) & -whole)
        parts = []
        for _, start, run in aligned_runs(offset, width, widest):
            loaded = llvm.LoadOp(
                register_type(self._stored, run), self.address(start, run), alignment=self._alignment(run)
            )
            if self._mark_load:
                self._mark_load(loaded)
            parts.append(Vec(loaded.result, self._stored, run))
        return Vec.join(parts).to(self.dtype)

    def is_buffer(self) -> bool:
        """Whether the hardware can check the bounds of loads from here."""
        if not self._builder.target.buffer_loads or self.dtype == dtypes.BOOL or not self.is_packed:
            return False
        return self._builder.fits_32_bits(self._nbytes)

    def load_or_zero(self, offset: Index, width: int, mask: Mask) -> Vec:
        """One aligned vector of whole words from a buffer, which is zero outside the buffer or the mask."""
        ((_, start, run),) = aligned_runs(offset, width, width)
        loads, words = self._builder.target.buffer_loads, run * self.dtype.itemsize // 4
        assert loads
        loaded = loads.load(register_type(dtypes.I32, words), *self.in_buffer(start, mask))
        return Vec(llvm.bitcast(register_type(self.dtype, run), loaded), self.dtype, run)

    def in_buffer(self, start: Index, mask: Mask) -> tuple[ir.Value, ir.Value]:
        """The buffer's descriptor, and an offset in bytes that is past its end outside the mask."""
        builder, loads = self._builder, self._builder.target.buffer_loads
        assert loads
        self._await_writers()
        descriptor = builder.once(
            self, lambda: loads.describe(self.pointer, builder.size(self._nbytes, dtypes.I64).value)
        )
        # A negative register may count as out of bounds, whatever the instruction's immediate adds to it.
        # So LLVM sees only a constant without which the rest cannot be negative.
        constant = sizes.constant_of(start.constant)
        immediate = constant if constant > 0 and known(start.low >= constant) else 0
        rest, added = (builder.emit(as_index(x)).to(dtypes.I32) for x in (start - immediate, immediate))
        register = Vec(loads.opaque((rest * self.dtype.itemsize).value), dtypes.I32, 1)
        offset = register + added * self.dtype.itemsize
        if mask:
            offset = where(builder.holds_by_ranges(mask), offset, _PAST_ANY_BUFFER)
        return descriptor, offset.value

    def store(self, offset: Index, value: Vec, width: int = 1, mask: Mask = ()) -> None:
        value = value.to(self.dtype).to(self._stored).spread(width)
        self._await_writers()
        ragged = tuple(bound for bound in mask if bound.varies)
        with self._builder.only_where(tuple(bound for bound in mask if not bound.varies)):
            for position, start, run in aligned_runs(offset, width, 1 if ragged else width):
                with self._builder.only_where(tuple(bound.element(position) for bound in ragged)):
                    address = self._element(self.pointer, start)
                    llvm.StoreOp(value.part(position, run).value, address, alignment=self._alignment(run))

    def registers(self, offset: Index, width: int) -> int:
        """How many a load takes."""
        runs = aligned_runs(offset, width, width) if offset.varies else [(0, offset, 1)]
        return sum(-(-run * self._stored.itemsize // 4) for _, _, run in runs)

    def is_one_vector(self, offset: Index, width: int) -> bool:
        return sizes.divisor(self._size) % width == 0 and next(aligned_runs(offset, width, width))[2] == width

    def address(self, start: Index, run: int) -> ir.Value:
        """Of `run` elements, moved inside the buffer if need be."""
        self._await_writers()
        if known(start.low >= 0) and known(start.high <= self._size - run):
            return self._element(self.pointer, start)
        # The runtime gives an empty tensor a vector's worth of memory.
        offset, last = map(self._builder.emit, (start, as_index(sizes.maximum(self._size - run, 0))))
        dtype = np.result_type(offset.dtype, last.dtype)
        # Unsigned, so one comparison also catches negative offsets.
        return self._advance(self.pointer, offset.to(dtype).combine(arith.MinUIOp, last.to(dtype)))

    @property
    def _nbytes(self) -> int:
        return self._size * self.dtype.itemsize

    def _await_writers(self) -> None:
        if self.written_by_kernels:
            self._builder.await_earlier_kernels()

    def _element(self, pointer: ir.Value, offset: Index) -> ir.Value:
        """The constant part is added last, where the back end can make it an immediate."""
        immediate = sizes.constant_of(offset.constant)
        for part in (offset - immediate, as_index(immediate)):
            if part.terms or part.constant != 0:
                pointer = self._advance(pointer, self._builder.emit(part))
        return pointer

    def _advance(self, pointer: ir.Value, offset: Vec) -> ir.Value:
        element = register_type(self._stored)
        return llvm.GEPOp(pointer.type, pointer, [offset.value], [RUN_TIME_INDEX], element, None).result

    def _alignment(self, run: int) -> int:
        return min(run * self._stored.itemsize, POINTER_ALIGNMENT)


def aligned_runs(offset: Index, width: int, widest: int) -> Iterator[tuple[int, Index, int]]:
    """Cuts a vector into aligned runs of consecutive elements: (position, first offset, length)."""
    start = offset - element_number(width)
    if widest == width and not start.varies and start.is_multiple_of(width):
        yield 0, start, width
        return
    offsets = [offset.element(position) for position in range(width)]
    position = 0
    while position < width:
        first, run = offsets[position], widest
        while not (
            first.is_multiple_of(run)
            and offsets[position : position + run] == [first + n for n in range(run)]
        ):
            run //= 2
        yield position, first, run
        position += run
