"""A fused function as templates see it: the value of anything at an index, and storing the results.

Views and maps become index arithmetic here. An index may be out of range: the value is then arbitrary,
and the template masks it.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.codegen import schedules
from stridewise.codegen.emit import activations, mathlib, quantizing
from stridewise.codegen.emit.builder import KernelBuilder
from stridewise.codegen.emit.checks import StatusWords
from stridewise.codegen.emit.index import ZERO, Index, Indices, Mask, as_index, dot, unflatten, within
from stridewise.codegen.emit.memory import Memory
from stridewise.codegen.emit.overflows import Overflows
from stridewise.codegen.emit.packed_memory import PackedMemory
from stridewise.codegen.emit.registers import Vec, where
from stridewise.codegen.emit.view_indices import operand_index, placed_index
from stridewise.codegen.variants import Option
from stridewise.dialects import elementwise, narrowing, ops, views
from stridewise.dialects import module as modules
from stridewise.dialects.layout import Layout, Shape
from stridewise.dialects.locations import blame
from stridewise.dialects.op import Anchor, Op, View
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.passes.analysis.gates import gate_views
from stridewise.passes.analysis.placement import find_placements, leading_first
from stridewise.passes.analysis.rescaling import is_rescaling, multiplies_codes
from stridewise.passes.mark_rounding import rounded_values
from stridewise.support import dtypes, packing, sizes
from stridewise.support.sizes import Point, Truth, known, usual
from stridewise.support.strided import moves
from stridewise.targets.target import VECTOR_BYTES

T = TypeVar("T")


class FusedFunction:
    def __init__(self, function: func.FuncOp, builder: KernelBuilder, option: int = 0, rank: int = 0) -> None:
        """Which of the template's options to emit, counting from the last, and which of its schedules."""
        self.builder = builder
        self._option, self.option_count = option, 1
        self._rank, self.schedule_count = rank, 1
        self.can_be_lightened = False
        # For which sizes that option is meant.
        self.conditions: tuple[Truth, ...] = ()
        self._function = function
        # Those that the template may use at the usual sizes, once it has offered some. It uses the first.
        self.schedules: list[Any] = []
        self.body, marks = modules.body(function), function.attributes
        self.frequency = str(marks[modules.FREQUENCY]).strip('"') if modules.FREQUENCY in marks else ""
        self.anchors: list[Any] = leading_first(self.body)
        self.inputs: list[ir.Value] = list(function.arguments)
        stored = modules.returned(function)
        # The template says here what an anchor's result is, at the point that it is working on.
        self.anchor_values: dict[ir.Value, Callable[[Indices, int], Vec]] = {}
        self._gate_views = gate_views(function)
        self.placements = find_placements(function, self._gate_views)
        self._gate_values: dict[ir.Value, Vec] = {}
        self._early_loads: dict[tuple[ir.Value, Indices], Vec] = {}
        # Whose loads a rehearsal makes, while one is under way.
        self._rehearsed: Collection[ir.Value] | None = None
        self.gates = next((gates for gates, _ in self._gate_views.values()), None)
        self.rounded = rounded_values(function, modules.rounded_results(function))
        self._checks = [check.result for check in modules.checks(function)]
        # A check that lines up with the iteration space is one more output, and so is masked as they are.
        self.outputs = stored + [check for check in self._checks if check in self.placements]
        watched = narrowing.watched_values(function)
        self.overflows = Overflows(builder, watched, len(self._checks))
        self._status = StatusWords(builder, builder.pointers[-1], len(self._checks) + len(watched))
        if self._checks:
            builder.on_launch.append(self._sweep_other_checks)
        self.constants = [self.inputs[position] for position in modules.constant_arguments(function)]
        self._memory: dict[ir.Value, Memory] = {}
        for value, pointer in zip(self.inputs + stored, builder.pointers):
            dtype, span, is_constant = dtype_of(value), _extent(layout_of(value)), value in self.constants
            kind = PackedMemory if is_constant and packing.per_byte(dtype) > 1 else Memory
            self._memory[value] = kind(builder, pointer, dtype, span, written_by_kernels=not is_constant)

    def value_at(self, value: ir.Value, index: Indices, width: int = 1) -> Vec:
        """A 16-bit float may come back in f32, unrounded, and an f32 that was loaded narrow, still narrow."""
        while isinstance(view := value.owner, View):
            if value in self._gate_values:
                return self._gate_values[value]
            value, index = view.input, operand_index(view, index)
        return self.builder.once((value, index), lambda: self._compute(value, index, width))

    def index_in(self, value: ir.Value, point: Indices) -> Indices:
        """Which element of a value that lines up with the iteration space belongs to a point of it."""
        return placed_index(self.placements[value], point)

    def assume(self, value: ir.Value, index: Indices, known: Vec) -> None:
        """Gives `value_at` an answer that the template has come by in a cheaper way."""
        while isinstance(view := value.owner, View):
            value, index = view.input, operand_index(view, index)
        self.builder.once(
            (value, index), lambda: known.to(dtype_of(value)) if value in self.rounded else known
        )

    def plus(self, value: ir.Value, addend: Vec, width: int) -> Vec:
        """For a value of a score function: its scale and a mask then take one instruction."""
        op = value.owner
        is_product = isinstance(op, ops.Binary) and op.kind == "multiply" and value not in self.rounded
        if not is_product or not dtypes.is_float(dtype_of(value)):
            return self.value_at(value, (), width).widened() + addend.widened()
        left, right = (self.value_at(factor, (), width).widened() for factor in op.operands)
        return left.intrinsic("fma", right, addend.widened())

    def store(self, index: Indices, width: int = 1, mask: Mask = (), *, per_row: bool = False) -> None:
        """Stores the outputs' elements that belong to a point of the iteration space, or to a row."""
        self.prepare_store(index, width, mask, per_row=per_row)()

    def prepare_store(
        self, index: Indices, width: int, mask: Mask, *, per_row: bool = False
    ) -> Callable[[], None]:
        """Computes what `store` would store, and gives the function that writes it."""
        outputs = [output for output in self.outputs if self.placements[output].per_row == per_row]
        return in_turn(
            [self._prepare_write(each, self.index_in(each, index), width, mask) for each in outputs]
        )

    def finish(self) -> None:
        """Reports the failures that threads have kept to themselves."""
        self._status.report_noted()
        self.overflows.report(self._status)

    def compute_gate(self, number: int, point: Indices, width: int) -> None:
        """From now on, the views that take this gate have the values at this point."""
        for view in (view for view, (_, own) in self._gate_views.items() if own == number):
            self._gate_values[view.result] = self.value_at(
                view.input, self.index_in(view.input, point), width
            )

    def place_of(self, value: ir.Value, index: Indices) -> tuple[Memory, Index] | None:
        """Where an element lies, if it is an input's, apart from being moved about or widened."""
        found = self.padded_place_of(value, index)
        return None if found is None or found[2] else found[:2]

    def padded_place_of(self, value: ir.Value, index: Indices) -> tuple[Memory, Index, Mask] | None:
        """The input may also have been padded with zeros, which lie outside the mask."""
        inside: Mask = ()
        while isinstance(op := value.owner, Op):
            if isinstance(op, ops.Pad) and views.uniform_constant(op.operands[1]) == 0:
                index, mask = _unpadded(op, index)
                inside += mask
            elif isinstance(op, View):
                index = operand_index(op, index)
            elif not (isinstance(op, ops.Contiguous) or _only_widens(op)):
                return None
            value = op.input
        return self._memory[value], _offset(value, index), inside

    def memory_of(self, value: ir.Value) -> Memory | None:
        found = self.place_of(value, (ZERO,) * len(shape_of(value)))
        return found[0] if found else None

    def is_constant(self, value: ir.Value) -> bool:
        return (memory := self.memory_of(value)) is not None and not memory.written_by_kernels

    @contextlib.contextmanager
    def at_point(self, anchor: ir.Value, value: Vec) -> Iterator[None]:
        """Inside, an anchor's result is this value."""
        self.anchor_values[anchor] = lambda *_: value
        # Past a matrix's edge, a point can have the index of one inside it, and must not share its value.
        with self.builder.forgetting():
            yield

    @contextlib.contextmanager
    def rehearsing(self, inputs: Collection[ir.Value] | None = None) -> Iterator[None]:
        """The loads made inside, of these inputs or of all, serve the rest of the kernel.

        What else is computed there is left to die.
        """
        self._rehearsed = self.inputs if inputs is None else inputs
        with self.builder.forgetting():
            yield
        self._rehearsed = None

    def choose(self, *options: Option[T]) -> T:
        """The best schedule by the template's estimate, unless the anchor pins one for the usual sizes."""
        own = self.option(*options)
        for_usual = next(each for each in options if all(usual(each.conditions)))
        self.schedules = schedules.choose(self._function, for_usual.ranked, self.builder.target.name)
        ranked = self.schedules if own is for_usual else own.ranked
        self.schedule_count = len(ranked)
        return ranked[self._rank]

    def heaviest_that_fits(self, loads: Sequence[T]) -> T:
        """Each gives a thread fewer elements at a time than the last, and so fewer scalar masks."""
        self.schedule_count, self.can_be_lightened = len(loads), True
        return loads[self._rank]

    def option(self, *options: Option[T]) -> Option[T]:
        """The one that this variant of the kernel is for."""
        reached = [each for each in options if all(map(sizes.possible, each.conditions))]
        self.option_count = 1 + next(n for n, each in enumerate(reached) if all(map(known, each.conditions)))
        own = reached[self.option_count - 1 - self._option]
        self.conditions = own.conditions
        return own

    def storage_order(self, shape: Shape) -> Shape:
        """The iteration space's axes, outermost first, in the first output's memory."""
        steps = self.steps(shape, self.outputs[0])
        return tuple(sorted(range(len(shape)), key=lambda axis: -steps[axis]))

    def steps(self, shape: Shape, value: ir.Value, layout: Layout | None = None) -> list[float]:
        """How far each of the iteration space's axes moves in a value's layout. Infinite if it does not."""

        def offset(axis: int | None) -> int:
            index = tuple(as_index(int(a == axis and moves(size))) for a, size in enumerate(shape))
            found = _offset_in(layout or layout_of(value), self.index_in(value, index)).constant
            # At smaller sizes, some axes may have one element.
            return Point({dim.name: dim.greatest for dim in sizes.dims_of(found)})(found)

        return [abs(offset(axis) - offset(None)) or math.inf for axis in range(len(shape))]

    def vector_width(self, size: int) -> int:
        """The most elements, dividing `size`, that 16 bytes hold of the large results, or else operands."""
        tensors = list(self._memory) or self.outputs
        spans = {value: max(usual(layout_of(value).span), 0) for value in tensors}
        large = [value for value in tensors if 4 * spans[value] >= max(spans.values())]
        # The widest result decides: a vector in two stores would fill half of every sector with each.
        stored = [dtype_of(value).itemsize for value in large if value in self.outputs]
        itemsize = max(stored or [min(dtype_of(value).itemsize for value in large)])
        return sizes.gcd(size, min(VECTOR_BYTES // itemsize, 8))

    def select(self, mask: Mask, inside: Vec, outside: Vec | float, width: int) -> Vec:
        return where(self.builder.holds(mask, width), inside, outside) if mask else inside

    def _prepare_write(self, output: ir.Value, index: Indices, width: int, mask: Mask) -> Callable[[], None]:
        if output in self._checks:
            condition, *shown = (self.value_at(operand, index, width) for operand in output.owner.operands)
            number, fixed = self._checks.index(output), list(output.owner.operands)[1:]
            if all(views.uniform_constant(x) == 0 for x in fixed):
                return lambda: self._status.note(number, condition, width, mask)
            return lambda: self._status.report(number, condition, shown, width, mask)
        value = self.value_at(output, index, width).to(dtype_of(output))
        write = functools.partial(self._memory[output].store, _offset(output, index), value, width, mask)
        cast = output.owner.input.owner if isinstance(output.owner, ops.Contiguous) else output.owner
        if not (isinstance(cast, ops.Cast) and cast.checked):
            return write
        wide = self.value_at(cast.input, index, width)
        return in_turn([self.overflows.watch(cast.input, wide, width, mask), write])

    def _sweep_other_checks(self, thread: Index) -> None:
        """The launch's threads take the elements in turn."""
        threads = self.builder.blocks * self.builder.threads

        def step(check: ir.Value, number: Index) -> None:
            layout, flat = layout_of(check), number * threads + thread
            index = unflatten(flat, layout.shape, layout.order)
            self._prepare_write(check, index, 1, within(flat, layout.size))()

        for check in self._checks:
            if check not in self.placements:
                size = layout_of(check).size
                with self.builder.only_where(within(thread, size)):
                    self.builder.repeat(-(-size // threads), functools.partial(step, check))

    def _compute(self, value: ir.Value, index: Indices, width: int) -> Vec:
        if layout_of(value).is_empty:
            return Vec.constant(0, dtype_of(value))
        if not isinstance(op := value.owner, Op):
            if self._rehearsed is not None and value not in self._rehearsed:
                return Vec.constant(0, dtype_of(value))
            loaded = self._early_loads.get((value, index)) or self._memory[value].load(
                _offset(value, index), width
            )
            if self._rehearsed is not None:
                self._early_loads[value, index] = loaded
            return loaded
        if isinstance(op, Anchor):
            result = self.anchor_values[value](index, width)
        else:
            with blame(op.location):
                result = _emit(op, self, index, width)
        return result.to(dtype_of(value)) if value in self.rounded else result


def in_turn(writes: list[Callable[[], None]]) -> Callable[[], None]:
    def write() -> None:
        for each in writes:
            each()

    return write


def combiner(kind: str) -> Callable[[Vec, Vec], Vec]:
    return functools.partial(elementwise.KINDS[elementwise.COMBINERS[kind]].emit, mathlib)


def symmetric_combiner(kind: str, dtype: np.dtype) -> Callable[[Vec, Vec], Vec]:
    """An extreme of f32 is one instruction on most chips, and the same in either order, so threads agree."""
    if kind in ("max", "min") and dtype == dtypes.F32:
        return lambda a, b: a.intrinsic(elementwise.COMBINERS[kind], b)
    return combiner(kind)


def identity(kind: str, value: ir.Value) -> Vec:
    dtype = dtypes.computed_in(dtype_of(value))
    return Vec.constant(elementwise.identity(kind, dtype), dtype)


def _only_widens(op: Op) -> bool:
    return isinstance(op, ops.Cast) and op.dtype == dtypes.F32 == dtypes.computed_in(dtype_of(op.input))


def _unpadded(op: ops.Pad, index: Indices) -> tuple[Indices, Mask]:
    source = tuple(at - low for at, low in zip(index, op.low))
    padded = zip(source, shape_of(op.input), op.low, op.high)
    return source, tuple(
        bound for at, size, low, high in padded if low + high != 0 for bound in within(at, size)
    )


def _extent(layout: Layout) -> int:
    """The span, which is zero at the sizes that leave no element."""
    return layout.span if layout.span == layout.size else layout.span * sizes.minimum(layout.size, 1)


def _offset(value: ir.Value, index: Indices) -> Index:
    return _offset_in(layout_of(value), index)


def _offset_in(layout: Layout, index: Indices) -> Index:
    strides = [stride * moves(size) for size, stride in zip(layout.shape, layout.strides)]
    return dot(index, strides) + layout.origin


@functools.singledispatch
def _emit(op: Op, fused: FusedFunction, index: Indices, width: int) -> Vec:
    raise NotImplementedError(op.OPERATION_NAME)


@_emit.register
def _constant(op: ops.Constant, fused: FusedFunction, index: Indices, width: int) -> Vec:
    number = views.uniform_constant(op.result)
    assert number is not None, "only uniform constants are moved into kernels"
    return Vec.constant(number, op.dtype)


@_emit.register
def _elementwise(op: ops.Elementwise, fused: FusedFunction, index: Indices, width: int) -> Vec:
    kind = elementwise.KINDS[op.kind]
    if dtypes.computed_in(dtype_of(op.result)) == dtypes.F32 and (found := _as_activation(op, fused)):
        emit, argument = found
        return emit(fused.builder.target.backend, fused.value_at(argument, index, width).widened())
    operands = [fused.value_at(operand, index, width) for operand in op.operands]
    if kind.emit_with_constant and (number := views.uniform_constant(op.operands[1])) is not None:
        return kind.emit_with_constant(mathlib, operands[0].widened(), number)
    if op.kind == "add" and not index and any(isinstance(each, ops.Attention) for each in fused.anchors):
        return fused.plus(op.input, operands[1], width)
    if op.kind == "add" and dtype_of(op.result) == dtypes.F32 and is_rescaling(op.input.owner):
        total, scale = (fused.value_at(x, index, width).widened() for x in op.input.owner.operands)
        return total.intrinsic("fma", scale, operands[1].widened())
    return kind.emit(mathlib, *(operand.widened() for operand in operands))


def _as_activation(op: ops.Elementwise, fused: FusedFunction) -> tuple[Callable[..., Vec], ir.Value] | None:
    """The function that gives the op's result, and its argument."""
    if op.kind in activations.ALONE:
        return activations.ALONE[op.kind], op.input
    for term, one in itertools.permutations(op.operands) if op.kind == "add" else ():
        inner = term.owner
        is_known = isinstance(inner, ops.Elementwise) and inner.kind in activations.PLUS_ONE
        # Its last bits differ from 1 + erf's. Before a jump those matter, unless the jump only requantises.
        is_free = term not in fused.rounded or any(map(multiplies_codes, fused.anchors))
        if is_known and is_free and views.uniform_constant(one) == 1:
            return activations.PLUS_ONE[inner.kind], inner.input
    return None


@_emit.register
def _where(op: ops.Where, fused: FusedFunction, index: Indices, width: int) -> Vec:
    return where(*(fused.value_at(operand, index, width) for operand in op.operands))


@_emit.register
def _cast(op: ops.Cast, fused: FusedFunction, index: Indices, width: int) -> Vec:
    encoder = fused.builder.target.encoders.get(dtypes.NAMES[op.dtype])
    if encoder and (source := quantizing.source_of(op)):
        return quantizing.encode(fused.value_at(source, index, width).widened(), op.dtype, encoder)
    x = fused.value_at(op.input, index, width)
    if op.saturate:
        x, limit = x.widened(), dtypes.largest_finite(op.dtype)
        x = where((abs(x) > limit) & (abs(x) < float("inf")), mathlib.copysign(mathlib.like(x, limit), x), x)
    # Widening waits for the arithmetic that needs it: a matrix instruction may want the narrow value.
    return x if op.dtype == dtypes.F32 == dtypes.computed_in(x.dtype) else x.to(op.dtype)


@_emit.register
def _bitcast(op: ops.Bitcast, fused: FusedFunction, index: Indices, width: int) -> Vec:
    return fused.value_at(op.input, index, width).bits_as(op.dtype)


@_emit.register
def _contiguous(op: ops.Contiguous, fused: FusedFunction, index: Indices, width: int) -> Vec:
    return fused.value_at(op.input, index, width)


@_emit.register
def _iota(op: ops.Iota, fused: FusedFunction, index: Indices, width: int) -> Vec:
    return fused.builder.emit(index[op.axis], width).to(op.dtype)


@_emit.register
def _size(op: ops.Size, fused: FusedFunction, index: Indices, width: int) -> Vec:
    return fused.builder.size(op.value, dtypes.I64 if sizes.is_fixed(op.value) else op.dtype).to(op.dtype)


@_emit.register
def _pad(op: ops.Pad, fused: FusedFunction, index: Indices, width: int) -> Vec:
    source, mask = _unpadded(op, index)
    return fused.select(
        mask, fused.value_at(op.input, source, width), fused.value_at(op.operands[1], ()), width
    )


@_emit.register
def _concat(op: ops.Concat, fused: FusedFunction, index: Indices, width: int) -> Vec:
    first, second = op.operands
    at, split = index[op.axis], shape_of(first)[op.axis]
    if known(at.high < split):
        return fused.value_at(first, index, width)
    later = fused.value_at(second, (*index[: op.axis], at - split, *index[op.axis + 1 :]), width)
    if known(at.low >= split):
        return later
    return fused.select(within(at, split), fused.value_at(first, index, width), later, width)


@_emit.register
def _gather(op: ops.Gather, fused: FusedFunction, index: Indices, width: int) -> Vec:
    data, indices = op.operands
    size, end = shape_of(data)[op.axis], op.axis + len(shape_of(indices))
    loaded = fused.value_at(indices, index[op.axis : end], width)
    limit = fused.builder.emit(as_index(size))
    wanted = loaded.to(limit.dtype if loaded.dtype.itemsize <= 4 else dtypes.I64)
    limit = limit.to(wanted.dtype)
    if loaded.dtype.kind == "i":
        wanted = where(wanted < 0, wanted + limit, wanted)
    inside = (wanted >= 0) & (wanted < limit)
    position = fused.builder.variable(where(inside, wanted, 0), sizes.maximum(size, 1))
    return where(inside, fused.value_at(data, (*index[: op.axis], position, *index[end:]), width), 0)
