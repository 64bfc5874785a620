"""What the interpreter would spend on a constant. A few bytes of a model can describe a huge one."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from mlir import ir

from stridewise.dialects import interpreter, ops
from stridewise.dialects.op import Compute, Op
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.support import dtypes, limits
from stridewise.support.sizes import usual

# In the time that NumPy takes for one element of an elementwise op, BLAS does about this many products.
_PRODUCTS_FOR_AN_ELEMENT = 64
# And one turn of a Python loop takes as long as this many elements.
_ELEMENTS_FOR_A_TURN = 1024
# Beside the weights that it reads, a pass may spend this much on looking at a constant.
_CHEAP_ELEMENTS = 1 << 24
_CHEAP_WORK = 1 << 27


class Cost(NamedTuple):
    # Of the largest array on the way.
    elements: int
    # As a number of elementwise results.
    work: int


def cost(op: Op) -> Cost:
    # The interpreter's arrays do not keep their declared layouts, so a reshape may have to copy.
    if not isinstance(op, Compute):
        return Cost(usual(layout_of(op.result).size) if isinstance(op, ops.Reshape) else 0, 0)
    results = layout_of(op.result).size
    elements = max(results, *(layout_of(operand).size for operand in op.operands), 0)
    depth, turns = 0, 0
    if isinstance(op, ops.Conv | ops.Pool):
        window = op.window if isinstance(op, ops.Pool) else shape_of(op.operands[1])[2:]
        shape, kept = shape_of(op.input), len(shape_of(op.input)) - len(window)
        elements = max(elements, math.prod([*shape[:kept], *map(sum, zip(op.low, shape[kept:], op.high))]))
        turns = math.prod(window)
    elif isinstance(op, ops.SegmentReduce):
        turns = shape_of(op.input)[1]
    if isinstance(op, ops.Attention):
        results, depth = math.prod(op.scores_shape), shape_of(op.input)[-1] + shape_of(op.result)[-1]
        # Shared keys and values are repeated for each head.
        elements = max(elements, results, math.prod(op.scores_shape[:-2]) * op.scores_shape[-1] * depth)
        turns = len(op.score_function.entry_block.operations)
    elif isinstance(op, ops.Recurrence):
        depth, turns = shape_of(op.weight)[-1], op.steps * len(op.cell_function.entry_block.operations)
    elif isinstance(op, ops.Contraction):
        depth = shape_of(op.input)[-1] if isinstance(op, ops.Matmul) else shape_of(op.operands[1])[1] * turns
    products = results * depth // (_PRODUCTS_FOR_AN_ELEMENT if dtypes.is_float(dtype_of(op.result)) else 1)
    return Cost(elements, elements + products + turns * (results + _ELEMENTS_FOR_A_TURN))


def total_cost(needed: Iterable[Op]) -> Cost:
    costs = list(map(cost, needed))
    return Cost(max((each.elements for each in costs), default=0), sum(each.work for each in costs))


def literal_elements(among: Iterable[ir.OpView]) -> int:
    return sum(layout_of(op.result).size for op in among if isinstance(op, ops.Constant | ops.Weight))


def cheap_value(value: ir.Value, known: interpreter.Known | None = None) -> np.ndarray | None:
    """None for a value that depends on an input, or that would take much more than reading its weights."""
    needed = interpreter.ops_behind(value, known or {})
    if needed is None:
        return None
    elements, work = total_cost(needed)
    weights = literal_elements(needed)
    if max(elements, layout_of(value).span) > _CHEAP_ELEMENTS + weights or work > _CHEAP_WORK + 8 * weights:
        return None
    return interpreter.constant_value(value, known)


def work_budget() -> limits.Budget:
    return limits.Budget(limits.FOLDING_WORK, "folding the model's constants takes {} operations or more")


def required_value(
    value: ir.Value, name: str, work: limits.Budget, known: interpreter.Known | None = None
) -> np.ndarray | None:
    """None for a value that depends on an input. One that is past the limits is refused."""
    needed = interpreter.ops_behind(value, known or {})
    if needed is None:
        return None
    spent = total_cost(needed)
    limits.FOLDED_ELEMENTS.check(
        max(spent.elements, layout_of(value).size), f"{name} is computed from {{}} elements"
    )
    work.spend(spent.work)
    return np.asarray(interpreter.constant_value(value, known))
