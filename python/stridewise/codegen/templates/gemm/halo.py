"""A convolution that loads each pixel once for all of its taps, where an implicit GEMM loads it for each.

A workgroup's results are a block of an image. A step brings some channels of the pixels under that block and
of their *halo*, which its windows also reach. Each tap then multiplies a shifted view of those.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import ZERO, Index, Indices, Mask, unflatten, within
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.gemm.problems import Problem
from stridewise.codegen.templates.gemm.tiled import TileProduct
from stridewise.codegen.templates.mainloop.loop import Stager, Step, Tiling
from stridewise.codegen.templates.mainloop.stagers import ThreadStager, can_be_copied
from stridewise.codegen.templates.mainloop.tiles import Block, Factor, SharedTile, Transfer
from stridewise.dialects import ops
from stridewise.dialects.tensor_type import shape_of
from stridewise.support import sizes
from stridewise.support.sizes import Int, Point
from stridewise.targets.target import VECTOR_BYTES, MatrixInstruction

# A swizzle repeats after so many rows, and each stage must start it anew.
_ROWS_IN_A_PATTERN = 8


@dataclass(frozen=True)
class Halo:
    """The fields that a `Tiling` has too mean the same."""

    rows: int
    columns: int
    row_waves: int
    column_waves: int
    # How many pixels wide the block is, and how many vectors of channels a step takes.
    line: int
    vectors: int
    stages: int
    stager: Literal["registers", "async"]
    multiplier: Literal["wave", "warpgroup"]

    @property
    def waves(self) -> int:
        return self.row_waves * self.column_waves

    @property
    def padding(self) -> int:
        """After each row, in vectors. With a swizzle instead, a lane would need an address for every tap."""
        return int(self.multiplier == "wave")

    @property
    def tiling(self) -> Tiling:
        shape = self.rows, self.columns, self.row_waves, self.column_waves
        return Tiling(*shape, stages=self.stages, stager=self.stager, multiplier=self.multiplier)


class Sliding(NamedTuple):
    """A convolution as blocks see it. Each pair is (down, across), and a sequence is one pixel wide.

    The images are stacked, each with its own padding, so that a block can span several small ones. Pixels a
    stride apart form a *plane*, within which every tap finds its pixels side by side.
    """

    images: Int
    results: tuple[Int, Int]
    window: tuple[int, int]
    dilations: tuple[int, int]
    strides: tuple[int, int]
    channels: int
    filters: int
    # Whether the results are stored with their pixels innermost.
    is_turned: bool

    @staticmethod
    def of(fused: FusedFunction, problem: Problem, operand: str) -> "Sliding | None":
        return fused.builder.once(Sliding, lambda: Sliding._find(fused, problem, operand))

    @staticmethod
    def _find(fused: FusedFunction, problem: Problem, operand: str) -> "Sliding | None":
        op, instruction = fused.anchors[0], fused.builder.target.instruction(operand)
        if not isinstance(op, ops.Conv) or fused.gates or len(op.strides) > 2:
            return None
        (images, _, *results), (filters, channels, *window) = shape_of(op.result), shape_of(op.operands[1])
        if not all(map(sizes.is_fixed, (filters, channels, *window))):
            return None
        # An instruction that flushes is branched around, which each tap would repeat.
        if not instruction.on_matrix_cores or instruction.flushing:
            return None
        if not all(can_be_copied(fused, x, instruction.operand) for x in (problem.left, problem.right)):
            return None
        pairs = _pair(results), _pair(window), _pair(op.dilations), _pair(op.strides)
        sliding = Sliding(images, *pairs, channels, filters // op.groups, problem.is_turned)
        # Otherwise no two taps need the same pixel.
        return sliding if sliding.taps > math.prod(sliding.planes) else None

    def at(self, point: Point) -> "Sliding":
        images, *results = (max(point(size), 1) for size in (self.images, *self.results))
        return self._replace(images=images, results=_pair(results))

    @property
    def taps(self) -> int:
        return self.window[0] * self.window[1]

    @property
    def planes(self) -> tuple[int, int]:
        return _pair([min(last + 1, stride) for last, stride in zip(self._last_tap, self.strides)])

    @property
    def reach(self) -> tuple[int, int]:
        """Of a window, in a plane."""
        return _pair([last // stride for last, stride in zip(self._last_tap, self.strides)])

    @property
    def is_a_sequence(self) -> bool:
        return sizes.known(self.results[1] <= 1) and self.reach[1] == 0

    @property
    def _last_tap(self) -> tuple[int, int]:
        return _pair([(taps - 1) * dilation for taps, dilation in zip(self.window, self.dilations)])

    def blocks(self, halo: Halo) -> tuple[Int, Int]:
        lines = sizes.maximum(self.images * (self.results[0] + self.reach[0]) - self.reach[0], 0)
        return -(-lines // (halo.rows // halo.line)), -(-self.results[1] // halo.line)

    def patch(self, halo: Halo) -> tuple[int, ...]:
        """The shape of a stage's pixels: for each plane, a block with its halo."""
        return *self.planes, halo.rows // halo.line + self.reach[0], halo.line + self.reach[1]

    def views(self, halo: Halo) -> Iterator[Block]:
        """The pixels that each tap multiplies."""
        _, planes, lines, pitch = self.patch(halo)
        for tap in itertools.product(*map(range, self.window)):
            (down, upper), (across, left) = map(divmod, map(operator.mul, tap, self.dilations), self.strides)
            yield Block(((upper * planes + left) * lines + down) * pitch + across, halo.line, pitch)

    def tile_rows(self, halo: Halo) -> tuple[int, int]:
        """Of a stage's pixels, and of its weights."""
        pixels = math.prod(self.patch(halo))
        return pixels + -pixels % _ROWS_IN_A_PATTERN, self.taps * halo.columns

    def rows_for_a_tap(self, halo: Halo) -> float:
        return sum(self.tile_rows(halo)) / self.taps

    def stage_bytes(self, halo: Halo) -> int:
        return sum(self.tile_rows(halo)) * (halo.vectors + halo.padding) * VECTOR_BYTES

    def steps(self, vectors: int, itemsize: int) -> int:
        return -(-self.channels * itemsize // (vectors * VECTOR_BYTES))

    def place(self, halo: Halo, block: Index, down: Index, across: Index) -> Indices:
        """The image, line and position in it that lie so far from a block's first result."""
        top, left = unflatten(block, self.blocks(halo))
        line, position = top * (halo.rows // halo.line) + down, left * halo.line + across
        if sizes.known(self.images <= 1):
            return ZERO, line, position
        pitch = self.results[0] + self.reach[0]
        return line // pitch, line % pitch, position


def emit_halo(fused: FusedFunction, problem: Problem, operand: str, sliding: Sliding, halo: Halo) -> None:
    builder, rank = fused.builder, len(shape_of(fused.anchors[0].result))
    blocks, filters = math.prod(sliding.blocks(halo)), sliding.filters
    (group, block, across), thread = builder.launch_tiles(
        (problem.batch, blocks, -(-filters // halo.columns)), halo.waves * builder.target.wave_size
    )

    def place(row: Index) -> Indices:
        return sliding.place(halo, block, row // halo.line, row % halo.line)

    def result(group: Index, row: Index, column: Index) -> Indices:
        image, *position = place(row)
        return (image, group * filters + column, *position)[:rank]

    def has_row(row: Index) -> Mask:
        return _inside(place(row), (sliding.images, *sliding.results))

    # Its rows are those of this block alone.
    own = replace(problem.transposed() if sliding.is_turned else problem, locate=result, has_row=has_row)
    product = _HaloProduct(fused, own, operand, sliding, halo, thread, block)
    corner = group, ZERO, across * halo.columns
    stager = ThreadStager(product.loop, functools.partial(product.transfers, corner))
    product.preload_if_short(corner)
    sums = product.accumulate(stager)
    product.store(corner, product.multiplier.finish(sums))


class _HaloProduct(TileProduct):
    def __init__(
        self,
        fused: FusedFunction,
        problem: Problem,
        operand: str,
        sliding: Sliding,
        halo: Halo,
        thread: Index,
        block: Index,
    ) -> None:
        self._sliding, self._halo, self._block = sliding, halo, block
        super().__init__(fused, problem, operand, halo.tiling, thread)

    def transfers(self, corner: Indices, step: Index) -> list[Transfer]:
        (group, _, leftmost), sliding, halo = corner, self._sliding, self._halo
        op, weights = self.loop.fused.anchors[0], self.problem.right

        def pixel(group: Index, row: Index, k: Index) -> tuple[Indices, Mask]:
            (images, _, *space), (*plane, down, across) = (
                shape_of(op.input),
                unflatten(row, sliding.patch(halo)),
            )
            image, *place = sliding.place(halo, self._block, down, across)
            seen = [at * stride + own - low for at, stride, own, low in zip(place, op.strides, plane, op.low)]
            return (image, group * sliding.channels + k, *seen), _inside((image, *seen), (images, *space))

        def coefficient(group: Index, row: Index, k: Index) -> tuple[Indices, Mask]:
            tap, column = row // halo.columns, leftmost + row % halo.columns
            inside = within(column, weights.rows)
            return (group * weights.rows + column, k, *unflatten(tap, shape_of(weights.value)[2:])), inside

        def staged(tile: SharedTile, factor: Factor) -> Factor:
            return replace(factor, rows=tile.rows, depth=sliding.channels)

        k = step * halo.vectors * self.left.width
        left, right = replace(self.problem.left, locate=pixel), replace(weights, locate=coefficient)
        return [
            Transfer(self.left, staged(self.left, left), group, ZERO, k),
            Transfer(self.right, staged(self.right, right), group, ZERO, k, self._order),
        ]

    def accumulate(self, stager: Stager) -> list[Vec]:
        def add(step: Step, sums: list[Vec]) -> list[Vec]:
            left, right = self.left.stage(step.stage), self.right.stage(step.stage)
            pairs = [
                (replace(left, block=view), replace(right, block=Block(tap * self._halo.columns)))
                for tap, view in enumerate(self._sliding.views(self._halo))
            ]
            return self.multiplier.multiply_all(pairs, sums, step.prefetch)

        return self.loop.run(stager, self.multiplier.zeros(), add, peel=False)

    def _steps(self, problem: Problem, tiling: Tiling, instruction: MatrixInstruction) -> tuple[int, int]:
        # A step is so long that its products need not run on into the next.
        return self._sliding.steps(self._halo.vectors, instruction.operand.itemsize), 0

    def _stores(self) -> tuple[int, int]:
        # Neighbouring lanes then have neighbouring pixels, and must not swap them.
        return (1, VECTOR_BYTES) if self._sliding.is_turned else super()._stores()

    def _tiles(self) -> Iterator[SharedTile]:
        halo = self._halo
        return (self.loop.short_tile(n, halo.vectors, halo.padding) for n in self._sliding.tile_rows(halo))


def _pair(values: Sequence[Int]) -> tuple[Int, Int]:
    return values[0], values[1] if len(values) > 1 else 1


def _inside(index: Indices, shape: tuple[Int, ...]) -> Mask:
    return tuple(bound for at, size in zip(index, shape) for bound in within(at, size))
