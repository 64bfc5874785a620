"""Writing into a buffer that outlives a run."""

from stridewise.dialects import elementwise, op
from stridewise.dialects.op import require, require_at_each_size
from stridewise.dialects.ops.rules import require_axes, require_dtype
from stridewise.dialects.tensor_type import TensorType
from stridewise.runtime.plan import POINTER_ALIGNMENT
from stridewise.support.sizes import Int, divisor


class Update(op.Op, name="update"):
    """The buffer, with `rows` in its place from `position` on. The result is tied to the buffer's memory."""

    axis = op.integer()
    position = op.size()

    @staticmethod
    def infer(buffer: TensorType, rows: TensorType, *, axis: int, position: Int) -> TensorType:
        require_axes((axis,), len(buffer.shape))
        others = [(*x.shape[:axis], *x.shape[axis + 1 :]) for x in (buffer, rows)]
        misfit = f"rows of shape {rows.shape} do not fit a buffer of shape {buffer.shape} at {position}"
        require(len(rows.shape) == len(buffer.shape) and others[0] == others[1], misfit)
        require_dtype("update", elementwise.ANY, buffer, rows)
        for condition in (position >= 0, position + rows.shape[axis] <= buffer.shape[axis]):
            require_at_each_size(condition, misfit)
        layout = buffer.layout
        require(
            not (layout.may_overlap or layout.has_negative_stride),
            f"a buffer with strides {layout.strides} cannot be updated",
        )
        start = divisor(position * layout.strides[axis]) * buffer.dtype.itemsize
        require(
            start % POINTER_ALIGNMENT == 0, f"the rows must start at a multiple of {POINTER_ALIGNMENT} bytes"
        )
        return buffer
