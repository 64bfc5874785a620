"""Makes a fixed plan of a ranged one, for the sizes of one run. Nothing is compiled."""

import dataclasses
from collections.abc import Mapping, Sequence

from stridewise.runtime import bounds, loops
from stridewise.runtime.plan import (
    BUFFER_ALIGNMENT,
    Argument,
    Buffer,
    Launch,
    Output,
    Plan,
    Space,
    TensorSpec,
    TileMap,
    Variant,
    aligned,
    span_bytes,
    spec_at,
)
from stridewise.support import sizes
from stridewise.support.binding import bind
from stridewise.support.sizes import Point

# Loads have no branches, so a kernel reads something even of an empty tensor, and then discards it.
_STAND_IN = Buffer(Space.ARENA, 0, BUFFER_ALIGNMENT)


def for_shapes(plan: Plan, shapes: Sequence[Sequence[int]], given: Mapping[str, int] | None = None) -> Plan:
    """For inputs of these shapes, in order. `given` has the dimensions that no input's axis shows.

    Raises `sizes.Refused` if the plan does not take them. A fixed plan is its own answer.
    """
    if not plan.dims:
        return plan
    key = *map(tuple, shapes), *(given or {}).items()
    if (known := plan.sized.get(key)) is None:
        inputs = zip(plan.inputs.items(), shapes, strict=True)
        point = bind(plan.dims, [(f'input "{n}"', spec.shape, shape) for (n, spec), shape in inputs], given)
        known = plan.sized.put(key, at(plan, point))
    return known


def at(plan: Plan, point: Point) -> Plan:
    """The point must lie in the dimensions' ranges."""
    sizes.check(plan.requirements, point)
    sizer = _Sizer(plan, point)
    launches = loops.unrolled(sizer.launches(), plan.loops, point)
    fixed = dataclasses.replace(
        plan,
        inputs={name: sizer.spec(spec) for name, spec in plan.inputs.items()},
        outputs={name: sizer.output(output) for name, output in plan.outputs.items()},
        launches=tuple(launches),
        arena_bytes=max(_STAND_IN.nbytes, *sizer.ends, 0),
        result_bytes=tuple(max(nbytes, 0) for nbytes in point(plan.result_bytes)),
        dims=(),
        requirements=(),
        arena=(),
        loops=(),
    )
    try:
        bounds.check_sized(fixed)
    except ValueError as error:
        raise sizes.Refused(f"the program cannot run where {_spell(point)}: {error}") from None
    return fixed


def at_usual_sizes(plan: Plan) -> Plan:
    return at(plan, Point({dim.name: dim.usual for dim in plan.dims})) if plan.dims else plan


def _spell(point: Point) -> str:
    return " and ".join(f"{name} is {size}" for name, size in point.values.items())


class _Sizer:
    """A model's layers repeat their tensors and kernels, so each distinct one is evaluated once."""

    def __init__(self, plan: Plan, point: Point) -> None:
        self._plan, self._point = plan, point
        self._input_bytes = [span_bytes(self.spec(spec)) for spec in plan.inputs.values()]
        self._starts: list[int] = []
        self.ends: list[int] = []
        for buffer in plan.arena:
            self._starts.append(max([0, *(self.ends[n] for n in buffer.above)]))
            self.ends.append(self._starts[-1] + aligned(max(point(buffer.nbytes), 0)))

    def spec(self, spec: TensorSpec) -> TensorSpec:
        return spec_at(spec, self._point)

    def output(self, output: Output) -> Output:
        spec = self.spec(output.spec)
        return Output(spec, self._buffer(output.buffer), 0 if spec.is_empty else self._point(output.offset))

    def launches(self) -> list[Launch]:
        table = self._plan.argument_table
        specs = list(map(self.spec, table.specs))
        arguments = table.fixed + [self._argument(each, specs[n]) for each, n in table.changing]
        distinct = {launch.kernel: launch for launch in self._plan.launches}
        variants = {kernel: self._variant(launch) for kernel, launch in distinct.items()}
        launches = []
        for launch, places in zip(self._plan.launches, table.places):
            (kernel, grid, block, shared_bytes, maps, *_), scalars = variants[launch.kernel]
            given = tuple(map(arguments.__getitem__, places))
            launches.append(
                Launch(
                    kernel, grid, block, given, shared_bytes, launch.nodes, launch.starts_early, maps, scalars
                )
            )
        return launches

    def _variant(self, launch: Launch) -> tuple[Variant, tuple[int, ...]]:
        point = self._point
        for variant in launch.every_variant:
            if all(map(point, variant.conditions)):
                maps = tuple(TileMap(*point(each)) for each in variant.tile_maps)
                scalars = tuple(each.value(point(each.size)) for each in variant.parameters)
                return variant._replace(grid=point(variant.grid), tile_maps=maps), scalars
        raise sizes.Refused(
            f'the tensors of kernel "{launch.kernel}" are too large where {_spell(point)}; use smaller shapes'
        )

    def _argument(self, argument: Argument, spec: TensorSpec) -> Argument:
        if spec.is_empty:
            return Argument(_STAND_IN, spec, argument.written)
        return Argument(self._buffer(argument.buffer), spec, argument.written, self._point(argument.offset))

    def _buffer(self, buffer: Buffer) -> Buffer:
        if buffer.space is Space.INPUT:
            return Buffer(Space.INPUT, buffer.position, self._input_bytes[buffer.position])
        position = self._starts[buffer.position] if buffer.space is Space.ARENA else buffer.position
        return Buffer(buffer.space, position, max(self._point(buffer.nbytes), 0))
