"""The `gpu.func` being built: thread coordinates, control flow, and indices as SSA values."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from mlir import ir
from mlir.dialects import arith, gpu, llvm, scf

from stridewise.codegen.emit.index import (
    Derived,
    Index,
    Indices,
    Mask,
    Term,
    Variable,
    as_index,
    forget_results,
    unflatten,
)
from stridewise.codegen.emit.registers import U32, Vec
from stridewise.codegen.emit.size_parameters import SizeParameters
from stridewise.codegen.emit.stored_size import LoadedSizes, StoredSize
from stridewise.errors import Error
from stridewise.runtime.plan import SizeParameter, TileMap
from stridewise.support import dtypes, limits, sizes
from stridewise.support.sizes import Int, Truth
from stridewise.targets.primitives import GLOBAL_MEMORY, SHARED_MEMORY, pointer_type
from stridewise.targets.target import Target

T = TypeVar("T")
_INT32 = range(-(1 << 31), 1 << 31)
# Stands among a `getelementptr`'s constant indices for one that is a value.
RUN_TIME_INDEX = -(1 << 31)
_THREADS_OF_A_ROUND = 512
_UNSIGNED_OPS = {"//": arith.DivUIOp, "%": arith.RemUIOp, "^": arith.XOrIOp}


class KernelBuilder:
    """Create it with the insertion point in a `gpu.module`, then build inside `body()`."""

    def __init__(
        self,
        name: str,
        target: Target,
        inputs: int,
        outputs: int,
        constants: Collection[int] = (),
        overwritten: Collection[int] = (),
        wide_indices: bool = False,
        stored_size: StoredSize | None = None,
    ) -> None:
        """Without `wide_indices`, an index whose range changes has 32 bits, on `conditions`."""
        self.has_wide_indices = wide_indices
        self._narrowed: set[Int] = set()
        self._most_blocks: Truth = True
        self.parameters: tuple[SizeParameter, ...] = ()
        self.target, self.name = target, name
        self.blocks = self.threads = self.dynamic_shared_bytes = 0
        self.tile_maps: list[TileMap] = []
        # What every thread does first, given its number in the whole launch.
        self.on_launch: list[Callable[[Index], None]] = []
        self._serials = itertools.count(1)
        self._scopes: collections.ChainMap[Hashable, Any] = collections.ChainMap()
        pointers = [pointer_type(GLOBAL_MEMORY)] * (inputs + outputs)
        self._function = gpu.GPUFuncOp(ir.FunctionType.get(pointers, []), sym_name=name, kernel=True)
        unit = ir.UnitAttr.get()
        reads, writes = {"llvm.noalias": unit, "llvm.readonly": unit}, {"llvm.noalias": unit}
        promises = [{} if position in overwritten else reads for position in range(inputs)]
        promises += [{} if overwritten else writes] * outputs
        if target.dependent_launch:
            # An earlier kernel may still be writing, and these promises would let a load pass the wait.
            promises = [reads if position in constants else {} for position in range(inputs + outputs)]
        self._function.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, promises)))
        self._block = self._function.add_entry_block()
        self.pointers = list(self._block.arguments)
        self._sizes, self._stored_size = SizeParameters(self._block), stored_size
        # Whether this workgroup has work, if the grid is for a greater size than the one that is stored.
        self._is_needed: Vec | None = None

    @contextlib.contextmanager
    def body(self) -> Iterator[None]:
        with ir.InsertionPoint(self._block), contextlib.ExitStack() as stack:
            stack.callback(forget_results)
            if self._stored_size:
                self._load_size(self._stored_size)
            yield
            if self._is_needed:
                self._skip_unless(self._is_needed)
            gpu.ReturnOp([])
        self.parameters = self._sizes.declare()
        self._declare_arguments([ir.DictAttr.get({})] * len(self.parameters))

    @property
    def greatest_narrowed(self) -> Int:
        """No index that was taken to fit in 32 bits without proof is further from zero."""
        return sizes.envelope(self._narrowed)

    @property
    def is_one_round(self) -> bool:
        """Whether the launch is so small that its time is one workgroup's, most of it spent waiting."""
        return sizes.usual(self.blocks) * self.threads <= self.target.compute_units * _THREADS_OF_A_ROUND

    @property
    def conditions(self) -> tuple[Truth, ...]:
        """On the sizes that the kernel can be launched for."""
        return self.greatest_narrowed < _INT32.stop, self._most_blocks

    def launch(self, blocks: int, threads: int) -> tuple[Index, Index]:
        """Fixes the launch size, and gives this workgroup's number and this thread's within it."""
        limit = dataclasses.replace(limits.WORKGROUPS, most=self.target.backend.most_blocks(threads))
        least, most = sizes.bounds(blocks)
        limit.check(least, f"one launch would have {{}} workgroups of {threads} threads")
        self.blocks, self.threads, self._most_blocks = blocks, threads, blocks <= limit.most
        self._function.attributes["known_block_size"] = ir.DenseI32ArrayAttr.get([threads, 1, 1])
        if least == most:
            self._function.attributes["known_grid_size"] = ir.DenseI32ArrayAttr.get([most, 1, 1])
        i32 = ir.IntegerType.get_signless(32)
        block, thread = (
            Vec(arith.index_cast(i32, read("x")), dtypes.I32) for read in (gpu.block_id, gpu.thread_id)
        )
        if self._stored_size and least < most:
            self._is_needed = block < self.size(blocks, dtypes.I32)
        self.thread = self.variable(thread, threads)
        workgroup = self.variable(block, blocks)
        for work in self.on_launch:
            work(workgroup * threads + self.thread)
        return workgroup, self.thread

    def launch_tiles(self, counts: tuple[int, int, int], threads: int) -> tuple[Indices, Index]:
        """A workgroup for each (batch, row, column) tile, ordered to keep shared operands in one cache."""
        block, thread = self.launch(math.prod(counts), threads)
        # Chiplets take workgroups in turn and each has its own L2, so each gets a run of tiles.
        chiplets = self.target.chiplets
        if 1 < chiplets < sizes.greatest(self.blocks):
            share, extra = divmod(self.blocks, chiplets)
            longer_runs = self.emit(block % chiplets).combine(arith.MinUIOp, self.size(extra, dtypes.I32))
            block = self.variable(
                self.emit(block % chiplets * share + block // chiplets).to(dtypes.I32) + longer_runs,
                self.blocks,
            )
        return banded(block, counts, self.target.band), thread

    def variable(self, value: Vec, size: int) -> Index:
        """An index for a value that is known to lie in [0, size)."""
        if value.width == 1:
            return Index({Variable(next(self._serials), size, value): 1})
        elements = [self.variable(value[position], size) for position in range(value.width)]
        return Index({Variable(next(self._serials), size, elements=elements): 1})

    def size(self, size: Int, dtype: np.dtype) -> Vec:
        """A size, which may change, as a number."""
        if sizes.is_fixed(size):
            return Vec.constant(size, dtype)
        exact = dtypes.I32 if dtype == dtypes.I32 else dtypes.I64
        return self.once((size, dtype), lambda: self._sizes.value(size, exact).to(dtype))

    def mutable(self, start: float, dtype: np.dtype) -> ir.Value:
        """A pointer to a scalar of the thread's own, in reach of every region. LLVM makes it a register."""
        with ir.InsertionPoint.at_block_begin(self._block):
            first, one = Vec.constant(start, dtype).value, Vec.constant(1, dtypes.I32).value
            pointer = llvm.alloca(pointer_type(self.target.backend.private_memory), one, first.type)
            llvm.StoreOp(first, pointer)
        return pointer

    def shared_memory(self, nbytes: int) -> ir.Value:
        return self._shared_variable(nbytes, "internal", alignment=16)

    def tile_memory(self, nbytes: int) -> ir.Value:
        """Shared memory, which is the next part of one dynamic block on a chip that allows more that way."""
        if not self.target.dynamic_shared_bytes:
            return self.shared_memory(nbytes)
        block = self.once("dynamic", lambda: self._shared_variable(0, "external", alignment=1024))
        start, self.dynamic_shared_bytes = self.dynamic_shared_bytes, self.dynamic_shared_bytes + nbytes
        return llvm.GEPOp(block.type, block, [], [start], ir.IntegerType.get_signless(8), None).result

    def tile_map(self, tiles: TileMap) -> ir.Value:
        """Adds a parameter, which the runtime fills in from this description."""
        assert self.target.tma
        self.tile_maps.append(tiles)
        parameter = self._block.add_argument(pointer_type(0), ir.Location.current)
        self._declare_arguments([self.target.tma.map_attributes()])
        return parameter

    def annotate(self, attributes: dict[str, ir.Attribute]) -> None:
        for name, attribute in attributes.items():
            self._function.attributes[name] = attribute

    def await_earlier_kernels(self) -> None:
        """Comes before any access to memory that kernels write."""
        if self.target.dependent_launch:
            self.once("awaited", self.target.dependent_launch)

    def barrier(self) -> None:
        self.target.backend.barrier()

    def in_any_lane(self, flag: Vec) -> Vec:
        return Vec(self.target.backend.in_any_lane(flag.value, self.target.wave_size), dtypes.BOOL)

    def shuffle_xor(self, x: Vec, distance: Vec | int) -> Vec:
        """The scalar of the lane whose number differs from this one's by these bits."""
        if x.dtype.itemsize == 8:
            unsigned = np.dtype(np.uint64)
            bits = x.bits_as(unsigned)
            low, high = (self.shuffle_xor(half.to(U32), distance).to(unsigned) for half in (bits, bits >> 32))
            return (low | (high << 32)).bits_as(x.dtype)
        word = x if x.dtype.itemsize == 4 else x.to(dtypes.I32)
        offset = (distance if isinstance(distance, Vec) else Vec.constant(distance, dtypes.I32)).value
        width = Vec.constant(self.target.wave_size, dtypes.I32).value
        return Vec(
            gpu.ShuffleOp(word.value, offset, width, gpu.ShuffleMode.XOR).shuffleResult, word.dtype
        ).to(x.dtype)

    def once(self, key: Hashable, build: Callable[[], T]) -> T:
        """Reuses what was built for this key, if it was built in this region or one around it."""
        if key not in self._scopes:
            self._scopes[key] = build()
        return self._scopes[key]

    @contextlib.contextmanager
    def forgetting(self) -> Iterator[None]:
        """What `once` builds inside is not reused outside."""
        self._scopes = self._scopes.new_child()
        yield
        self._scopes = self._scopes.parents

    def loop(
        self, times: Index | int, start: Sequence[Vec], step: Callable[[Index, list[Vec]], Sequence[Vec]]
    ) -> list[Vec]:
        """Runs `step` on each iteration's number and the values that the one before gave."""
        times = as_index(times)
        count = times.high
        if not times.terms and sizes.is_fixed(count) and count <= 1:
            return list(step(as_index(0), list(start)) if count else start)
        dtype = self._index_type(0, count)
        first, stop, stride = (self.size(n, dtype).value for n in (0, count, 1))
        stop = self.emit(times).to(dtype).value if times.terms else stop
        loop = scf.ForOp(first, stop, stride, [x.value for x in start])

        def as_started(values: Sequence[ir.Value]) -> list[Vec]:
            return [Vec(value, x.dtype, x.width) for value, x in zip(values, start)]

        with self._region(loop.body):
            iteration = self.variable(Vec(loop.induction_variable, dtype), count)
            carried = step(iteration, as_started(loop.inner_iter_args))
            scf.YieldOp([new.spread(old.width).value for new, old in zip(carried, start, strict=True)])
        return as_started(loop.results)

    def repeat(self, count: Index | int, work: Callable[[Index], None]) -> None:
        def step(number: Index, nothing: list[Vec]) -> list[Vec]:
            work(number)
            return nothing

        self.loop(count, [], step)

    def only_where(self, mask: Mask) -> contextlib.AbstractContextManager[None]:
        return self.only_if(self.holds(mask)) if mask else contextlib.nullcontext()

    @contextlib.contextmanager
    def only_if(self, condition: Vec) -> Iterator[None]:
        with self._region(scf.IfOp(condition.value).then_block):
            yield
            scf.YieldOp([])

    def either(self, mask: Mask, inside: Callable[[], None], outside: Callable[[], None]) -> None:
        branch = scf.IfOp(self.holds(mask).value, has_else=True)
        for block, build in ((branch.then_block, inside), (branch.else_block, outside)):
            with self._region(block):
                build()
                scf.YieldOp([])

    def rarely(self, condition: Vec, usual: Sequence[Vec], instead: Callable[[], Sequence[Vec]]) -> list[Vec]:
        """The usual values, or others where a condition holds. Their code is kept off the usual path."""
        unlikely = llvm.intr_expect(condition.value, Vec.constant(False, dtypes.BOOL).value)
        return self.branch(Vec(unlikely, dtypes.BOOL), usual, instead, lambda: usual)

    def rarely_by_element(
        self, condition: Vec, usual: Sequence[Vec], instead: Callable[[], Sequence[Vec]]
    ) -> list[Vec]:
        """As `rarely`. LLVM would take long vectors apart itself, and then copy them on the usual path."""

        def elements(values: Sequence[Vec]) -> list[Vec]:
            return [x[n] for x in values for n in range(x.width)]

        found = iter(self.rarely(condition, elements(usual), lambda: elements(instead())))
        return [Vec.join([next(found) for _ in range(x.width)]) for x in usual]

    def branch(self, condition: Vec, like: Sequence[Vec], *sides: Callable[[], Sequence[Vec]]) -> list[Vec]:
        """What the first side builds where a condition holds, and else the second, typed `like` these."""
        branch = scf.IfOp(condition.value, [x.value.type for x in like], has_else=True)
        for block, build in zip((branch.then_block, branch.else_block), sides, strict=True):
            with self._region(block):
                scf.YieldOp([x.value for x in build()])
        return [Vec(value, x.dtype, x.width) for value, x in zip(branch.results, like)]

    def holds(self, mask: Mask, width: int = 1) -> Vec:
        tests = (self.emit(bound, width) < 0 for bound in mask)
        return functools.reduce(operator.and_, tests) if mask else Vec.constant(True, dtypes.BOOL)

    def holds_by_ranges(self, mask: Mask) -> Vec:
        """The same for a scalar, with one unsigned comparison for both bounds of a `within`."""
        tests, bounds = [], list(mask)
        while bounds:
            lower = bounds.pop(0)
            size = -1 - (lower + bounds[0]) if bounds else None
            if size is None or size.terms or not sizes.known(size.constant >= 0):
                tests.append(self.holds((lower,)))
            else:
                at, end = (self.emit(x) for x in (-1 - lower, size))
                unsigned = np.dtype(f"u{max(at.dtype.itemsize, end.dtype.itemsize)}")
                tests.append(at.to(unsigned) < end.to(unsigned))
                bounds.pop(0)
        return functools.reduce(operator.and_, tests) if tests else self.holds(())

    def emit(self, index: Index, width: int = 1) -> Vec:
        """An index as i32, or as i64 where its range needs that."""
        dtype = self._index_type(index.low, index.high)
        if index.varies:
            return Vec.join([self.emit(index.element(position)).to(dtype) for position in range(width)])
        return self.once(index, lambda: self._sum(index, dtype))

    def fits_32_bits(self, size: Int) -> bool:
        """A size that changes may be taken to, on `conditions`."""
        return self._index_type(size) == dtypes.I32

    def _load_size(self, stored: StoredSize) -> None:
        source = self._block.add_argument(pointer_type(GLOBAL_MEMORY), ir.Location.current)
        self._declare_arguments([ir.DictAttr.get({})])
        self._sizes, byte = LoadedSizes(self._block, source, stored.dim), ir.IntegerType.get_signless(8)
        for n, (pointer, shift) in enumerate(zip(self.pointers, stored.shifts)):
            if shift != 0:
                offset = self.size(shift, dtypes.I64).value
                self.pointers[n] = llvm.GEPOp(
                    pointer.type, pointer, [offset], [RUN_TIME_INDEX], byte, None
                ).result

    def _skip_unless(self, condition: Vec) -> None:
        """Puts all that has been built since a condition under it."""
        built = list(self._block.operations)
        branch = scf.IfOp(condition.value, has_else=True)
        for op in built[built.index(condition.value.owner) + 1 :]:
            branch.then_block.append(op)
        scf.YieldOp([], ip=ir.InsertionPoint(branch.then_block))
        with ir.InsertionPoint(branch.else_block):
            # The next kernel waits only for this one, so this one must not end before the last.
            if self.target.dependent_launch:
                self.target.dependent_launch()
            scf.YieldOp([])

    def _index_type(self, *ends: Int) -> np.dtype:
        if max(map(abs, sizes.usual(ends))) >> 63:
            raise Error("an index needs more than 64 bits")
        changing = [] if self.has_wide_indices else [end for end in ends if not sizes.is_fixed(end)]
        # What fits at every size needs no condition.
        self._narrowed.update(end for end in changing if any(x not in _INT32 for x in sizes.bounds(end)))
        fits = all(bound in _INT32 for end in ends if end not in changing for bound in sizes.bounds(end))
        return dtypes.I32 if fits else dtypes.I64

    def _declare_arguments(self, added: list[ir.Attribute]) -> None:
        types, attributes = [argument.type for argument in self._block.arguments], self._function.attributes
        attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, []))
        attributes["arg_attrs"] += added

    def _shared_variable(self, nbytes: int, linkage: str, *, alignment: int) -> ir.Value:
        name = f"{self.name}_shared_{next(self._serials)}"
        with ir.InsertionPoint(self._function):
            storage = ir.Type.parse(f"!llvm.array<{nbytes} x i8>")
            visibility = ir.Attribute.parse(f"#llvm.linkage<{linkage}>")
            llvm.GlobalOp(storage, name, visibility, alignment=alignment, addr_space=SHARED_MEMORY)
        return llvm.AddressOfOp(pointer_type(SHARED_MEMORY), name).result

    def _sum(self, index: Index, dtype: np.dtype) -> Vec:
        def wrapped(number: Int) -> Vec:
            # A part may overflow where the whole does not, and wrapping arithmetic still gets it right.
            return self._sizes.value(number, dtype)

        if index.constant != 0 and index.terms:
            return self.emit(index - index.constant).to(dtype) + wrapped(index.constant)
        parts = [(self._term(term).to(dtype), factor) for term, factor in index.terms.items()]
        scaled = [part if factor == 1 else part * wrapped(factor) for part, factor in parts]
        return functools.reduce(operator.add, scaled) if scaled else wrapped(index.constant)

    def _term(self, term: Term) -> Vec:
        if isinstance(term, Variable):
            return term.value
        assert isinstance(term, Derived)

        def build() -> Vec:
            left, right = self.emit(term.left), self.emit(term.right)
            dtype = np.result_type(left.dtype, right.dtype)
            if term.operator == "^" or sizes.is_fixed(divisor := term.right.constant):
                return left.to(dtype).combine(_UNSIGNED_OPS[term.operator], right.to(dtype))
            quotient = self.once((term.left, divisor), lambda: self._sizes.divide(left.to(dtype), divisor))
            if term.operator == "//":
                return quotient
            return left.to(dtype) - quotient * self.size(sizes.maximum(divisor, 1), dtype)

        return self.once(term, build)

    @contextlib.contextmanager
    def _region(self, block: ir.Block) -> Iterator[None]:
        with self.forgetting(), ir.InsertionPoint(block):
            yield


def banded(number: Index, counts: tuple[int, int, int], most_rows: int) -> Indices:
    """The (batch, row, column) of a tile. Going down a band of rows first forms a patch, not a line."""
    batches, down, across = counts
    band = sizes.gcd(down, most_rows)
    batch, upper, column, lower = unflatten(number, (batches, down // band, across, band))
    return batch, upper * band + lower, column


@functools.cache
def element_number(width: int) -> Index:
    """The position of an element within a vector of this width."""
    return Index({Variable(-width - 1, width, elements=[as_index(n) for n in range(width)]): 1})
