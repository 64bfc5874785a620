"""Turns a fused and planned graph into the plan that the runtime executes."""

import dataclasses

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.codegen.compilation.library import KernelSource, compile_variants, link, variants_of
from stridewise.codegen.kernel import CompiledKernel
from stridewise.dialects import (
    interpreter,
    loop_memory,
    loops,
    memory_plan,
    narrowing,
    ranges,
    traffic,
    views,
)
from stridewise.dialects import module as modules
from stridewise.dialects.layout import Layout
from stridewise.dialects.locations import blame, nodes_of
from stridewise.dialects.tensor_type import dtype_of, layout_of, type_of
from stridewise.runtime import host_arrays
from stridewise.runtime.loops import unrolled
from stridewise.runtime.plan import (
    ArenaBuffer,
    Argument,
    Buffer,
    Check,
    Launch,
    Loop,
    Move,
    Output,
    Plan,
    Space,
    TensorSpec,
    Variant,
    aligned,
    status_argument,
)
from stridewise.support import packing, sizes
from stridewise.targets.target import Target

_LARGEST_COPIED_WHOLE = 1 << 16
_BLOCK = 32


def assemble(graph: func.FuncOp, target: Target) -> Plan:
    plan, constants = assemble_without_constants(graph, target)
    ends = (position + aligned(constant_bytes(value)) for position, value in constants.items())
    packed, packer = np.zeros(max(ends, default=0), np.uint8), ConstantPacker()
    for position, value in constants.items():
        packer.pack(value, packed[position:])
    return dataclasses.replace(plan, constants=packed)


def assemble_without_constants(graph: func.FuncOp, target: Target) -> tuple[Plan, dict[int, ir.Value]]:
    """With the constants that have any bytes, still as ops, by the position that their buffers name."""
    sources, kernels = compile_calls(graph, target)
    callees = modules.kernels(graph)
    used = (graph, *(callees[call.callee.value] for call in sources))
    dims = {dim.name: dim for function in used for dim in ranges.dims_in(function)}
    buffers = _Buffers(graph, is_ranged=bool(dims))
    variants = {source: variants_of(source, kernels, dims) for source in set(sources.values())}
    distinct = {source: callees[call.callee.value] for call, source in sources.items()}
    touched = {source: traffic.bytes_touched(kernel) for source, kernel in distinct.items()}
    launches = []
    checks: list[Check] = []
    for call, source in sources.items():
        arguments = [buffers.argument(value, written=False) for value in call.operands]
        arguments += [buffers.argument(value, written=True) for value in call.results]
        if own := _checks(callees[call.callee.value]):
            arguments.append(status_argument(len(checks), len(own)))
            checks += own
        nodes = tuple(dict.fromkeys(node.name for node in nodes_of(call.location)))
        launch = Launch(
            "", (0, 0, 0), (0, 0, 0), tuple(arguments), 0, nodes, target.dependent_launch is not None
        )
        launch = dataclasses.replace(launch, touched_bytes=touched[source])
        launches.append(with_variants(launch, variants[source]))
    repeated = _loops(graph, buffers)
    outputs = dict(zip(modules.output_names(graph), map(buffers.output, modules.returned(graph))))
    plan = Plan(
        target=target.name,
        code_object=link(kernels, target),
        inputs=dict(zip(modules.input_names(graph), map(_spec, graph.arguments))),
        outputs=outputs,
        launches=tuple(launches if dims else unrolled(launches, repeated, sizes.Point({}))),
        constants=np.zeros(0, np.uint8),
        arena_bytes=graph.attributes[memory_plan.ARENA_BYTES].value,
        result_bytes=tuple(buffers.result_bytes),
        checks=tuple(checks),
        dims=tuple(dims.values()),
        requirements=tuple(ranges.requirements(graph)),
        arena=tuple(buffers.arena),
        loops=repeated if dims else (),
    )
    stored = (pair for pair in buffers.of.items() if pair[1].space is Space.CONSTANT and pair[1].nbytes)
    return plan, {buffer.position: value for value, buffer in stored}


def with_variants(launch: Launch, variants: tuple[Variant, ...]) -> Launch:
    """Its own fields show the one for the usual sizes."""
    shown = next((each for each in variants if all(sizes.usual(each.conditions))), variants[-1])
    is_fixed = len(variants) == 1 and not (shown.parameters or shown.conditions)
    return dataclasses.replace(
        launch,
        kernel=shown.kernel,
        grid=shown.grid,
        block=shown.block,
        dynamic_shared_bytes=shown.dynamic_shared_bytes,
        tile_maps=shown.tile_maps,
        variants=() if is_fixed else variants,
    )


def compile_calls(
    graph: func.FuncOp, target: Target, stage: str | None = None
) -> tuple[dict[func.CallOp, KernelSource], dict[str, CompiledKernel]]:
    callees = modules.kernels(graph)
    sources = {call: KernelSource.of(callees[call.callee.value]) for call in modules.calls(graph)}
    return sources, compile_variants(
        {source: call.location for call, source in sources.items()}, target, stage
    )


def pointer_offsets(graph: func.FuncOp) -> dict[func.CallOp, list[sizes.Int]]:
    """How many bytes into its buffer each operand and result of a call starts."""
    buffers = _Buffers(graph, is_ranged=False)
    return {
        call: [buffers.argument(value, written=False).offset for value in (*call.operands, *call.results)]
        for call in modules.calls(graph)
    }


def _checks(kernel: func.FuncOp) -> list[Check]:
    own = [Check(op.message, dtype_of(op.operands[1]).kind == "u") for op in modules.checks(kernel)]
    return own + list(map(Check, narrowing.watched_values(kernel).values()))


def _loops(graph: func.FuncOp, buffers: "_Buffers") -> tuple[Loop, ...]:
    body, calls = modules.body(graph), modules.calls(graph)
    phases = loops.Phases(body)
    return tuple(
        Loop(within.start, phases.steps[phase], tuple(buffers.moves(calls[n]) for n in within))
        for phase, within in loop_memory.launches_of_loops(body, phases).items()
    )


class _Buffers:
    """Where each value that owns storage lives."""

    def __init__(self, graph: func.FuncOp, *, is_ranged: bool) -> None:
        self.of = {
            value: Buffer(Space.INPUT, n, type_of(value).nbytes) for n, value in enumerate(graph.arguments)
        }
        self.result_bytes: list[int] = []
        self._constant_bytes = 0
        self._enclosures = loop_memory.places(modules.body(graph))
        self.arena: list[ArenaBuffer] = []
        numbers = self._stack_arena(graph) if is_ranged else {}
        for call in modules.calls(graph):
            for value in map(self._owner, call.operands):
                if value not in self.of:
                    self.of[value] = Buffer(Space.CONSTANT, self._constant_bytes, constant_bytes(value))
                    self._constant_bytes += aligned(constant_bytes(value))
            for result in call.results:
                value, offset = self._owner(result), memory_plan.offset_of(result)
                nbytes = loop_memory.buffer_bytes(value)
                if offset is not None:
                    self.of[value] = Buffer(Space.ARENA, numbers.get(result, offset), nbytes)
                elif value not in self.of:
                    self.of[value] = self._result(nbytes)

    def argument(self, value: ir.Value, *, written: bool) -> Argument:
        owner, offset, *_ = self._enclosure(value)
        offset += views.first_element(value) - layout_of(value).origin
        buffer, dtype = self.of[owner], dtype_of(value)
        per_byte = packing.per_byte(dtype) if buffer.space is Space.CONSTANT else 1
        return Argument(buffer, _spec(value), written, offset * dtype.itemsize // per_byte)

    def moves(self, call: func.CallOp) -> tuple[Move, ...]:
        found = enumerate((self._enclosure(x), dtype_of(x).itemsize) for x in (*call.operands, *call.results))
        return tuple(Move(n, at.stride * size, at.alternates) for n, (at, size) in found if at.stride != 0)

    def output(self, value: ir.Value) -> Output:
        if layout_of(value).is_empty:
            return Output(_spec(value), self._result(0), 0)
        return Output(_spec(value), self.of[self._owner(value)], views.first_element(value))

    def _stack_arena(self, graph: func.FuncOp) -> dict[ir.Value, int]:
        """Each buffer goes above those that are live with it, and lower in the plan for the usual sizes."""
        allocations = sorted(memory_plan.read(graph), key=lambda each: (each.offset, each.end))
        # For each buffer, a bit for every one that is under it, directly or not.
        under: list[int] = []
        # Layers repeat their places, and a run at a new size then works out each only once.
        distinct: dict[ArenaBuffer, int] = {}
        numbers: list[int] = []
        for new in allocations:
            above, covered = [], 0
            for n in reversed(range(len(under))):
                if (
                    not covered >> n & 1
                    and allocations[n].first <= new.last
                    and new.first <= allocations[n].last
                ):
                    above.append(n)
                    covered |= under[n] | 1 << n
            under.append(covered)
            nbytes = loop_memory.buffer_bytes(self._owner(new.results[0]))
            place = ArenaBuffer(nbytes, tuple(sorted({numbers[n] for n in above})))
            numbers.append(distinct.setdefault(place, len(distinct)))
        self.arena += distinct
        return {result: n for n, allocation in zip(numbers, allocations) for result in allocation.results}

    def _enclosure(self, value: ir.Value) -> loop_memory.Place:
        storage = views.storage(value)
        return self._enclosures.get(storage, loop_memory.Place(storage, 0))

    def _owner(self, value: ir.Value) -> ir.Value:
        return self._enclosure(value)[0]

    def _result(self, nbytes: int) -> Buffer:
        self.result_bytes.append(nbytes)
        return Buffer(Space.RESULT, len(self.result_bytes) - 1, nbytes)


def constant_bytes(value: ir.Value) -> int:
    return -(-type_of(value).nbytes // packing.per_byte(dtype_of(value)))


class ConstantPacker:
    """Evaluates constants one at a time, each straight into its place."""

    def __init__(self) -> None:
        # Small results are kept, since many constants may share the ops behind them.
        self._known: dict[ir.Value, np.ndarray] = {}

    def pack(self, value: ir.Value, image: np.ndarray) -> None:
        """`image` starts as zeros."""
        dtype, layout = dtype_of(value), layout_of(value)
        elements = np.zeros(layout.span, np.uint8) if packing.per_byte(dtype) > 1 else image
        place = host_arrays.view(elements, _spec(value), layout.origin * dtype.itemsize)
        with blame(value.owner.location):
            _copy_in_blocks(place, interpreter.constant_value(value, self._known))
        if elements is not image:
            packing.pack(elements, dtype, image)


def _copy_in_blocks(destination: np.ndarray, source: np.ndarray | None) -> None:
    """NumPy transposes a matrix one long column at a time, which misses the cache on every element."""
    assert source is not None
    if destination.size <= _LARGEST_COPIED_WHOLE:
        destination[...] = source
        return
    axis = Layout(destination.shape, destination.strides).order[-1]
    step = destination.shape[axis] if source.strides[axis] == source.itemsize else _BLOCK
    for start in range(0, destination.shape[axis], step):
        block = (slice(None),) * axis + (slice(start, start + step),)
        destination[block] = source[block]


def _spec(value: ir.Value) -> TensorSpec:
    tensor = type_of(value)
    return TensorSpec(tensor.dtype, tensor.shape, tensor.layout.strides)
