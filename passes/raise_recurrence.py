"""A small recurrent layer's step takes far less time than its launch, so one kernel takes all the steps."""

from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import element_functions, loops, ops, views
from stridewise.dialects import module as modules
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import Tensor, build, builder_of, building, value_of
from stridewise.dialects.op import SCHEDULE, SPARE_OPERANDS, Pointwise
from stridewise.dialects.ops.recurrence import has_gates, repays_one_kernel
from stridewise.dialects.tensor_type import dtype_of, shape_of
from stridewise.passes.cleanup import erase_dead_ops, sort_topologically
from stridewise.passes.relayout import conform
from stridewise.support import dtypes, sizes
from stridewise.support.graphs import postorder


class _Element(NamedTuple):
    """One unit's element of a value, which may have several gates."""

    value: ir.Value
    gate: int = 0


def raise_recurrence(graph: func.FuncOp) -> None:
    """Turns a loop of one small product and a pointwise cell into one op."""
    body = modules.body(graph)
    phases = loops.Phases(body)
    steps = (members for phase, members in phases.in_order(body) if loops.repeats(phase))
    if sum(map(_raise, steps)):
        sort_topologically(graph)
        erase_dead_ops(graph)


def _raise(members: Sequence[ir.OpView]) -> bool:
    products = [op for op in members if isinstance(op, ops.Matmul)]
    if len(products) != 1 or any(isinstance(op, ops.Check) or SCHEDULE in op.attributes for op in members):
        return False
    (product,), varying = products, {op.result for op in members}
    hidden, weight = _uncast(product.input).owner, product.operands[1]
    if not isinstance(hidden, ops.State) or weight in varying:
        return False
    shape, columns = shape_of(hidden.result), shape_of(weight)[-1]
    if dtypes.computed_in(dtype_of(weight)) != dtypes.F32 or not repays_one_kernel(
        hidden.steps, shape, columns
    ):
        return False
    states = [hidden, *(op for op in members if isinstance(op, ops.State) and op != hidden)]
    if columns % shape[-1] or any(
        (dtype_of(x.result), shape_of(x.result)) != (dtypes.F32, shape) for x in states
    ):
        return False
    carries = list(map(loops.carry_of, states))
    following = [_uncopied(carry.operands[1]) for carry in carries]
    stacks = [op for op in members if isinstance(op, ops.Stack)]
    cell = _Cell(product, [state.result for state in states], following, varying)
    if not cell.is_pointwise or any(_uncast(stack.input) not in following for stack in stacks):
        return False

    g = BuilderAt(product)
    initial = g.concat([Tensor(g, state.input)[None] for state in states], 0)
    others = [_for_each_step(Tensor(g, x), hidden.steps, varying) for x in cell.operands]
    with building(g):
        name = cell.define()
    options = {"cell": name, "steps": hidden.steps, "last_only": not stacks or None}
    history = build(g, ops.Recurrence, initial, Tensor(g, weight), *others, **options)
    found = {carry.result: history[-1, number] for number, carry in enumerate(carries)}
    found |= {op.result: history[1:, following.index(_uncast(op.input))] for op in stacks}
    for old, new in found.items():
        converted = value_of(g.cast(new, dtype_of(old)))
        with building(g):
            old.replace_all_uses_with(conform(converted, old.type))
    return True


class _Cell:
    """What leads from a step's product and states to the next states, for a single unit."""

    def __init__(
        self, product: ops.Matmul, states: list[ir.Value], following: list[ir.Value], varying: set[ir.Value]
    ) -> None:
        self._product, self._states, self._varying = product.result, states, varying
        *self._outer, self._units = shape_of(states[0])
        self._results = list(map(_Element, following))
        self._order = postorder(self._results, self._sources)
        leaves = (x.value for x in self._order if not self._sources(x))
        self.operands = [
            x
            for x in dict.fromkeys(leaves)
            if not (x in states or self._is_sum(x) or views.uniform_constant(x) is not None)
        ]

    @property
    def is_pointwise(self) -> bool:
        def is_given(x: ir.Value) -> bool:
            base, chain = views.trace(x)
            is_a_row = isinstance(base.owner, ops.Row) and all(
                isinstance(view, ops.Reshape | ops.Broadcast) for view in chain
            )
            return is_a_row or x not in self._varying

        return len(self.operands) <= SPARE_OPERANDS and all(map(is_given, self.operands))

    def define(self) -> str:
        def gates(x: ir.Value) -> list[_Element]:
            return [_Element(x, gate) for gate in range(shape_of(x)[-1] // self._units)]

        sums, others = gates(self._product), [each for x in self.operands for each in gates(x)]

        def compute(*arguments: ir.Value) -> list[ir.Value]:
            known = dict(zip([*sums, *map(_Element, self._states), *others], arguments, strict=True))
            for x in self._order:
                op, sources = x.value.owner, [known[each] for each in self._sources(x)]
                if self._is_sum(x.value):
                    known[x] = known[sums[x.gate]]
                elif isinstance(op, ops.Slice | ops.Contiguous) and sources:
                    known[x] = sources[0]
                elif sources:
                    known[x] = op.build(*sources, **op.parameters)
                elif x not in known:
                    known[x] = ops.Constant.of(views.uniform_constant(x.value), dtype_of(x.value))
            return [known[x] for x in self._results]

        types = [dtypes.F32] * (len(sums) + len(self._states)) + [dtype_of(x.value) for x in others]
        return element_functions.define("cell", types, compute)

    def _is_sum(self, x: ir.Value) -> bool:
        """The product is summed in f32, and need not be rounded on its way there."""
        return dtype_of(x) == dtypes.F32 and _uncast(x) == self._product

    def _sources(self, x: _Element) -> list[_Element]:
        """Nothing, for what the cell cannot compute."""
        op = x.value.owner
        if x.value not in self._varying or self._is_sum(x.value):
            return []
        if isinstance(op, ops.Slice) and has_gates(shape_of(op.input), self._outer, self._units):
            *before, first = op.starts
            is_whole = set(op.steps) == {1} and all(start == 0 for start in before)
            is_a_gate = is_whole and sizes.is_fixed(first) and first % self._units == 0
            return [_Element(op.input, x.gate + first // self._units)] if is_a_gate else []
        is_computed = isinstance(op, Pointwise) and not dtypes.is_half(dtype_of(x.value))
        return [_Element(each, x.gate) for each in op.operands] if is_computed else []


def _for_each_step(x: Tensor, steps: sizes.Int, varying: set[ir.Value]) -> Tensor:
    g, (base, chain) = builder_of(x), views.trace(value_of(x))
    if base not in varying:
        return g.broadcast(x, (steps, *x.shape))
    rows = Tensor(g, base.owner.input)
    for view in chain:
        shape = shape_of(view.result)
        added = [1] * (len(shape) + 1 - rows.ndim)
        lined_up = shape if isinstance(view, ops.Reshape) else (*added, *rows.shape[1:])
        rows = g.broadcast(g.reshape(rows, (steps, *lined_up)), (steps, *shape))
    return rows


def _uncopied(x: ir.Value) -> ir.Value:
    while isinstance(x.owner, ops.Contiguous):
        x = x.owner.input
    return x


def _uncast(x: ir.Value) -> ir.Value:
    """Through copies, and one cast between f32 and 16 bits."""
    cast = _uncopied(x).owner
    if isinstance(cast, ops.Cast) and not cast.saturate:
        types = sorted((cast.dtype, dtype_of(cast.input)), key=lambda dtype: dtype.itemsize)
        if dtypes.is_half(types[0]) and types[1] == dtypes.F32:
            return _uncopied(cast.input)
    return _uncopied(x)
