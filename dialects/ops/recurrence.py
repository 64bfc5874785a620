"""A recurrent layer that is small enough to take all its steps in one kernel."""

import math
from collections.abc import Sequence
from typing import Any

from mlir import ir

from stridewise.dialects import op
from stridewise.dialects.layout import Shape
from stridewise.dialects.op import Anchor, require, require_at_each_size
from stridewise.dialects.tensor_type import TensorType, shape_of
from stridewise.support import dtypes, sizes
from stridewise.support.sizes import Int

# A workgroup has a thread for each unit, and most of the weights in its registers.
_MOST_UNITS, _MOST_WEIGHTS = 256, 1 << 16
# With more rows, a product for each step shares the weights better. Fewer steps fuse with their neighbours.
_MOST_ROWS, _FEWEST_STEPS = 256, 4


class Recurrence(Anchor, name="recurrence"):
    """The states before each step and after the last, along a new first axis.

    `initial` stacks states of shape (..., rows, units). In each step, the first of them is multiplied by
    `weight`, whose columns are several *gates* of that many units. The cell gives each unit's next states.
    The other operands have a matrix for each step, again with any number of gates.
    """

    OPERAND_SLOTS = 2 + op.SPARE_OPERANDS

    # From a unit's sum in each gate, its states, and its element in each gate of the other operands.
    cell = op.symbol()
    steps = op.size()
    # The first axis has only the states after the last step.
    last_only = op.flag()

    @property
    def cell_function(self) -> Any:
        return self.functions["cell"]

    @property
    def units(self) -> int:
        return shape_of(self.input)[-1]

    @property
    def weight(self) -> ir.Value:
        return self.operands[1]

    @property
    def gates(self) -> int:
        return shape_of(self.weight)[-1] // self.units

    @property
    def cell_operands(self) -> list[tuple[ir.Value, int]]:
        """With the first column of each gate, in the order of the cell's arguments."""
        others = list(self.operands)[2:]
        return [(x, first) for x in others for first in range(0, shape_of(x)[-1], self.units)]

    @staticmethod
    def infer(
        initial: TensorType,
        weight: TensorType,
        *others: TensorType,
        cell: str,
        steps: Int,
        last_only: bool | None = None,
    ) -> TensorType:
        require(len(initial.shape) >= 3, f"shape {initial.shape} is not a stack of matrices")
        require(initial.dtype == dtypes.F32 == dtypes.computed_in(weight.dtype), "states and sums are in f32")
        count, *batch, rows, units = initial.shape
        is_fixed = sizes.is_fixed((count, units))
        require(is_fixed and count > 0 and 0 < units <= _MOST_UNITS, f"{count} states of {units} units")
        require(
            len(others) <= op.SPARE_OPERANDS, f"at most {op.SPARE_OPERANDS} operands can follow the weight"
        )
        require_at_each_size(steps >= 0, f"a recurrence cannot have {steps} steps")
        for x, outer in [(weight, (*batch, units)), *((x, (steps, *batch, rows)) for x in others)]:
            require(has_gates(x.shape, outer, units), f"shape {x.shape} is not {outer} by gates of {units}")
        return TensorType.dense(dtypes.F32, (1 if last_only else steps + 1, *initial.shape))


def has_gates(shape: Shape, outer: Sequence[Int], units: int) -> bool:
    return shape[:-1] == tuple(outer) and sizes.is_fixed(shape[-1]) and shape[-1] % units == 0 < shape[-1]


def repays_one_kernel(steps: Int, state: Shape, columns: Int) -> bool:
    """Whether a loop is faster as a recurrence, given its state's shape and its weight's columns."""
    rows, units = math.prod(state[:-1]), state[-1]
    if not sizes.is_fixed((units, columns)) or sizes.known(steps < _FEWEST_STEPS):
        return False
    most_rows = sizes.greatest(rows) if all(map(sizes.is_bounded, sizes.dims_of(rows))) else sizes.usual(rows)
    return 0 < units <= _MOST_UNITS and 0 < units * columns <= _MOST_WEIGHTS and most_rows <= _MOST_ROWS
