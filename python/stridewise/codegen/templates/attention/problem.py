"""An attention as its template sees it: the factors of its two products, and their operand type."""

import math
from dataclasses import replace
from typing import NamedTuple

from mlir import ir

from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import ZERO, Index, Indices, Mask, Variable, dot, unflatten
from stridewise.codegen.templates.gemm.problems import matrix_factor
from stridewise.codegen.templates.mainloop.tiles import K_TILE_BYTES, Factor
from stridewise.dialects import ops
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.passes.analysis.score_form import score_form
from stridewise.support import sizes

# Wider values are shared among workgroups, each of which computes the scores again.
FEWEST_COLUMNS, MOST_COLUMNS = 32, 256


class Place(NamedTuple):
    """Where a workgroup's share starts."""

    batch: Index
    piece: Index
    first_row: Index
    first_column: Index


class AttentionProblem:
    def __init__(self, fused: FusedFunction) -> None:
        self.fused = fused
        self.op: ops.Attention = fused.anchors[0]
        q, k, v = list(self.op.operands)[:3]
        *batch, self.queries, _ = self.op.scores_shape
        groups = [ops.group_size(shape_of(q), shape_of(x)) for x in (k, v)]
        rank = len(batch) + 2
        self.q = matrix_factor(q, [rank - 2], rank - 1, lambda *at: (self.index(q, *at), ()))
        # The heads that share keys and values take turns down the rows of one matrix, which they fill better.
        self.heads = sizes.gcd(*groups) if self.queries == 1 or self.q.contiguous_in_k else 1
        self.batch = math.prod(batch) // self.heads
        self.q = replace(self.q, rows=self.queries * self.heads)
        self.k, self.v = (
            self._shared(k, groups[0], transposed=False),
            self._shared(v, groups[1], transposed=True),
        )
        names = {self.op.operand_name(x) for x in (q, v)}
        self.operand = names.pop() if len(names) == 1 else "f32"
        self.instruction = fused.builder.target.instruction(self.operand)
        self.keys_in_a_k_tile = K_TILE_BYTES // self.instruction.operand.itemsize
        # How many K tiles a query or a key spans.
        self.k_tiles = -(-self.q.depth // self.keys_in_a_k_tile)
        # Whether values are staged as they lie, and waves transpose them as they read.
        self.transposes_values = bool(self.instruction.read_transposed) and not self.v.contiguous_in_k
        self.pieces = self.op.pieces or 1
        self.form = score_form(self.op.score_function)
        self.registers_for_a_bias = self._registers_for_a_bias()
        # The values with a row for each key.
        self.v_by_key = self.v.transposed()

    def index(self, value: ir.Value, batch: Index, row: Index, column: Index) -> Indices:
        """Into a value that has a matrix for each head."""
        query = self.query(row) if shape_of(value)[-2] != 1 else ZERO
        return (*unflatten(batch * self.heads + row % self.heads, shape_of(value)[:-2]), query, column)

    def query(self, row: Index) -> Index:
        return row // self.heads if self.queries != 1 else ZERO

    def key_tiles(self, keys: int) -> int:
        """How many tiles of so many keys a piece has. Where there is no key, a tile is all masked."""
        run = self.op.keys_in_a_run if self.pieces > 1 else keys
        return sizes.maximum(-(-self.k.rows // (run * self.pieces)), 1) * (run // keys)

    def widths(self) -> list[int]:
        """Of a workgroup's even share of the values' columns, widest first."""
        units = -(-self.v.rows // FEWEST_COLUMNS)
        shares = {-(-units // -(-units // most)) for most in range(1, MOST_COLUMNS // FEWEST_COLUMNS + 1)}
        return [share * FEWEST_COLUMNS for share in sorted(shares, reverse=True)]

    def multiplied_columns(self, staged: int) -> int:
        """A wave leaves out those of a tile that are padding, half a unit at a time."""
        return min(staged, -(-2 * self.v.rows // FEWEST_COLUMNS) * FEWEST_COLUMNS // 2)

    def varies_by_row(self, operand: ir.Value) -> bool:
        """Whether the rows of one matrix may find different elements in an operand's first column."""
        layout = layout_of(operand)
        batch, row = (
            Index({Variable(-100 - n, size): 1}) for n, size in enumerate((self.batch, self.q.rows))
        )
        offset = dot(self.index(operand, batch, row, ZERO), layout.strides)
        return offset != dot(self.index(operand, batch, ZERO, ZERO), layout.strides)

    def is_loaded_in_full(self, operand: ir.Value) -> bool:
        """Whether memory holds an element for each query and key."""
        layout = layout_of(operand)
        is_stored = self.fused.place_of(operand, (ZERO,) * layout.rank) is not None
        return is_stored and all(
            size != 1 and step != 0 for size, step in zip(layout.shape[-2:], layout.strides[-2:])
        )

    def _registers_for_a_bias(self) -> float:
        """What is loaded for each score. Where rows are not aligned, an element loads alone."""
        total = 0.0
        for operand in filter(self.is_loaded_in_full, self.op.score_operands):
            *_, down, across = layout_of(operand).strides
            run = math.gcd(sizes.divisor(down), 4) if across == 1 else 1
            total += max(dtype_of(operand).itemsize / 4, 1 / run)
        return total

    def _shared(self, value: ir.Value, group: int, *, transposed: bool) -> Factor:
        *batch, _, _ = shape_of(value)

        def locate(matrix: Index, row: Index, k: Index) -> tuple[Indices, Mask]:
            head = unflatten(matrix // (group // self.heads), batch)
            return (*head, k, row) if transposed else (*head, row, k), ()

        row_axis, k_axis = (len(batch) + 1, len(batch)) if transposed else (len(batch), len(batch) + 1)
        return matrix_factor(value, [row_axis], k_axis, locate)
