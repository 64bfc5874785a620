"""Where a value's elements lie in a kernel's iteration space.

Values with equal placements line up, element for element. Fusion uses that to decide what can share a
kernel, and code generation to find the element of each output that belongs to a point of the space.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops, views
from stridewise.dialects.layout import Layout, Shape, inverse
from stridewise.dialects.op import Anchor, Pointwise, View
from stridewise.dialects.tensor_type import shape_of
from stridewise.passes.analysis.gates import Gates, GateViews
from stridewise.support.sizes import usual
from stridewise.support.strided import moves


@dataclass(frozen=True)
class Placement:
    """Strides give each point of the space a number, and each element of the value the number of its point.

    A reshape that strides cannot express starts a further numbering: of the one before, in row-major order.
    """

    points: Layout
    numberings: tuple[Layout, ...]
    # Whether the space has one point for each row of a reduction, or for each column of a product's gates.
    per_row: bool = field(default=False, compare=False)
    # Which space, in a kernel that bundles several maps that have nothing to do with each other.
    part: int = 0

    @staticmethod
    def of(points: Layout, *, per_row: bool = False, part: int = 0) -> "Placement":
        """For a value that has the space's own shape."""
        return Placement(_canonical(points), (_canonical(points),), per_row, part)

    @staticmethod
    def of_gate(product: ir.OpView, gates: Gates, view: View) -> "Placement":
        points = Layout.dense(gates.shape_of_one(shape_of(product.result)))
        return Placement.of(points, per_row=True).reshape(shape_of(view.result))

    @property
    def shape(self) -> Shape:
        return self.numberings[-1].shape

    def transpose(self, permutation: Sequence[int]) -> "Placement":
        return replace(self, numberings=(*self.numberings[:-1], self.numberings[-1].transpose(permutation)))

    def reshape(self, shape: Shape) -> "Placement":
        viewed = self.numberings[-1].reshape(shape)
        earlier = self.numberings if viewed is None else self.numberings[:-1]
        return replace(self, numberings=(*earlier, _canonical(viewed or Layout.dense(shape))))

    def step(self, axis: int) -> int:
        """How far the points' number moves from the value's first element to its neighbour along an axis."""
        number = usual(self.numberings[-1].strides[axis])
        for earlier in self.numberings[-2::-1]:
            number = int(np.dot(np.unravel_index(number, usual(earlier.shape)), usual(earlier.strides)))
        return number

    def step_in_memory(self, layout: Layout) -> int:
        """The same, to its neighbour in memory, for a value of several elements that is laid out so."""
        return self.step(next(axis for axis in layout.order[::-1] if usual(layout.shape[axis]) > 1))

    def after(self, view: View) -> "Placement | None":
        """The placement of a view's result, given its operand's. None unless the view is one-to-one."""
        if isinstance(view, ops.Transpose):
            return self.transpose(view.permutation)
        return self.reshape(shape_of(view.result)) if views.only_reshapes(view) else None

    def before(self, view: View) -> "Placement | None":
        if isinstance(view, ops.Transpose):
            return self.transpose(inverse(view.permutation))
        return self.reshape(shape_of(view.input)) if views.only_reshapes(view) else None


def leading_first(members: Sequence[ir.OpView]) -> list[Anchor]:
    """A kernel's anchors. The first decides its template: a product, if a norm is only its prologue."""
    anchors = (op for op in members if isinstance(op, Anchor))
    return sorted(anchors, key=lambda op: not isinstance(op, ops.Contraction))


def find_placements(kernel: func.FuncOp, gates: GateViews) -> dict[ir.Value, Placement]:
    """Of a fused kernel's outputs and all that lines up with them. With no anchor, the first output leads."""
    outputs = modules.returned(kernel) or [check.result for check in modules.checks(kernel)]
    body = modules.body(kernel)
    placed: dict[ir.Value, Placement] = {}
    # A value that depends on an anchor exists at one point only, which following the anchor finds.
    anchors = leading_first(body)
    anchors = [op for op in anchors if op == anchors[0] or not isinstance(anchors[0], ops.Contraction)]
    for op in body:
        known = next((placed[operand] for operand in op.operands if operand in placed), None)
        if op in anchors:
            placed[op.result] = _own_space(op.result, per_row=isinstance(op, ops.Reduce))
        elif op in gates:
            placed[op.result] = Placement.of_gate(anchors[0], gates[op][0], op)
        elif known:
            # Fusion lets a view spread such a value only over its own row.
            placed[op.result] = (known.after(op) or _own_space(op.result)) if isinstance(op, View) else known
    for op in anchors:
        if isinstance(op, ops.RowOp):
            placed.setdefault(op.input, _own_space(op.input))
    _spread(placed, list(placed))
    # A value for each row that no anchor gave may also have been spread over its row.
    for op in body if anchors and not placed.keys() >= set(modules.returned(kernel)) else ():
        is_spread = isinstance(op, ops.Broadcast) and op.input in placed and placed[op.input].per_row
        if is_spread and op.result not in placed and op.shape == shape_of(anchors[0].input):
            placed[op.result] = _own_space(op.result)
            _spread(placed, [op.result])
    for part, output in enumerate(() if anchors else outputs):
        if output not in placed:
            placed[output] = _own_space(output, part=part)
            _spread(placed, [output])
    return placed


def _own_space(value: ir.Value, *, per_row: bool = False, part: int = 0) -> Placement:
    return Placement.of(Layout.dense(shape_of(value)), per_row=per_row, part=part)


def _spread(placed: dict[ir.Value, Placement], pending: list[ir.Value]) -> None:
    """Any other value can be computed anywhere, and its nearest neighbour's placement reuses the most."""
    for value in pending:
        for neighbour, placement in _neighbours(value, placed[value]):
            if placement and neighbour not in placed:
                placed[neighbour] = placement
                pending.append(neighbour)


def _neighbours(value: ir.Value, here: Placement) -> Iterator[tuple[ir.Value, Placement | None]]:
    if isinstance(op := value.owner, Pointwise | View):
        yield from ((x, here.before(op) if isinstance(op, View) else here) for x in op.operands)
    for use in value.uses:
        if isinstance(op := use.owner, Pointwise | View):
            yield op.result, here.after(op) if isinstance(op, View) else here


def _canonical(layout: Layout) -> Layout:
    """The stride of an axis of size 1 means nothing, and must not tell placements apart."""
    return Layout(layout.shape, tuple(step * moves(size) for size, step in zip(layout.shape, layout.strides)))
