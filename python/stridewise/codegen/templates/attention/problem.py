"""An attention as its template sees it: the factors of its two products, and their operand type."""

import math
from dataclasses import replace

from mlir import ir

from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import ZERO, Index, Indices, Mask, unflatten
from stridewise.codegen.templates.gemm.problems import matrix_factor
from stridewise.codegen.templates.mainloop.tiles import Factor
from stridewise.dialects import ops
from stridewise.dialects.tensor_type import shape_of


class AttentionProblem:
    def __init__(self, fused: FusedFunction) -> None:
        self.fused = fused
        self.op: ops.Attention = fused.anchors[0]
        q, k, v = list(self.op.operands)[:3]
        *batch, self.queries, _ = self.op.scores_shape
        groups = [ops.group_size(shape_of(q), shape_of(x)) for x in (k, v)]
        # With one query each, the heads that share keys and values are the rows of one matrix.
        self._heads = math.gcd(*groups) if self.queries == 1 else 1
        self.batch = math.prod(batch) // self._heads
        rank = len(batch) + 2
        self.q = matrix_factor(q, [rank - 2], rank - 1, lambda *at: (self.index(q, *at), ()))
        self.q = replace(self.q, rows=self.queries * self._heads)
        self.k, self.v = (
            self._shared(k, groups[0], transposed=False),
            self._shared(v, groups[1], transposed=True),
        )
        names = {self.op.operand_name(x) for x in (q, v)}
        self.operand = names.pop() if len(names) == 1 else "f32"

    def index(self, value: ir.Value, batch: Index, row: Index, column: Index) -> Indices:
        """Into a value that has a matrix for each head."""
        head = batch * self._heads + row if self._heads > 1 else batch
        return (*unflatten(head, shape_of(value)[:-2]), row if shape_of(value)[-2] != 1 else ZERO, column)

    def _shared(self, value: ir.Value, group: int, *, transposed: bool) -> Factor:
        *batch, _, _ = shape_of(value)

        def locate(matrix: Index, row: Index, k: Index) -> tuple[Indices, Mask]:
            head = unflatten(matrix // (group // self._heads), batch)
            return (*head, k, row) if transposed else (*head, row, k), ()

        row_axis, k_axis = (len(batch) + 1, len(batch)) if transposed else (len(batch), len(batch) + 1)
        return matrix_factor(value, [row_axis], k_axis, locate)
