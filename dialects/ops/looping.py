"""What joins the steps of a loop."""

from stridewise.dialects import elementwise, op
from stridewise.dialects.layout import Layout
from stridewise.dialects.op import require, require_at_each_size
from stridewise.dialects.ops.rules import require_dtype, require_same_shape
from stridewise.dialects.tensor_type import TensorType, shape_of
from stridewise.runtime.plan import POINTER_ALIGNMENT
from stridewise.support import dtypes, packing
from stridewise.support.sizes import Int


class Row(op.Looping, name="row"):
    """In step i of a loop, element i of the operand's first axis."""

    loop = op.integer()

    @property
    def steps(self) -> Int:
        return shape_of(self.input)[0]

    @staticmethod
    def infer(x: TensorType, *, loop: int) -> TensorType:
        require(x.shape, "a tensor of rank 0 has no rows")
        require(packing.per_byte(x.dtype) == 1, f"a loop cannot take rows of {dtypes.NAMES[x.dtype]}")
        _require_loop(loop, x.shape[0])
        return TensorType.dense(x.dtype, x.shape[1:])


class State(op.Looping, name="state"):
    """In a loop's first step, the operand. In any other, what its carry was given in the step before."""

    loop = op.integer()
    # Tells apart a loop's states that start alike.
    number = op.integer()
    steps = op.size()

    @staticmethod
    def infer(initial: TensorType, *, loop: int, number: int, steps: Int) -> TensorType:
        _require_loop(loop, steps)
        return TensorType.dense(initial.dtype, initial.shape)


class Carry(op.Looping, name="carry"):
    """Gives a state its value for the next step. The result is the state once the loop has ended."""

    @property
    def loop(self) -> int:
        return self.input.owner.loop

    @property
    def steps(self) -> Int:
        return self.input.owner.steps

    @staticmethod
    def infer(state: TensorType, value: TensorType) -> TensorType:
        require_same_shape(state, value)
        require_dtype("carry", elementwise.ANY, state, value)
        return TensorType.dense(state.dtype, state.shape)


class Stack(op.Looping, name="stack"):
    """The operand's value in each step of a loop, along a new first axis."""

    loop = op.integer()
    steps = op.size()

    @staticmethod
    def infer(x: TensorType, *, loop: int, steps: Int) -> TensorType:
        _require_loop(loop, steps)
        return stacked(x, steps)


def row_stride(row: TensorType) -> Int:
    """The least that leaves each of several dense rows aligned as a kernel's pointer must be."""
    multiple = POINTER_ALIGNMENT // row.dtype.itemsize
    return (row.layout.size + multiple - 1) // multiple * multiple


def stacked(row: TensorType, count: Int) -> TensorType:
    strides = row_stride(row), *Layout.dense(row.shape).strides
    return TensorType(row.dtype, Layout((count, *row.shape), strides))


def _require_loop(loop: int, steps: Int) -> None:
    require(loop >= 0, f"a loop's number cannot be {loop}")
    require_at_each_size(steps >= 0, f"a loop cannot have {steps} steps")
