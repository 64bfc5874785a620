"""The ways to divide a matrix-vector product, and which products the template takes."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.templates.gemm.matvec.codes import find_codes
from stridewise.codegen.templates.gemm.matvec.multipliers import MatrixCores, Multiplier, MultiplyAdds
from stridewise.codegen.templates.gemm.matvec.weights import Weights
from stridewise.codegen.templates.gemm.partials import Partials
from stridewise.codegen.templates.gemm.problems import Problem
from stridewise.dialects import ops
from stridewise.support import dtypes
from stridewise.support.sizes import greatest, is_fixed, possible
from stridewise.targets.target import VECTOR_BYTES, MatrixInstruction

MOST_ROWS = 16
_ROWS_OF_MULTIPLY_ADDS = 1, 2, 4
_MOST_THREADS = 512
_MOST_SHARED_BYTES = 44 << 10
# For what a thread has in flight, and for the code of a trip.
_MOST_VECTORS, _MOST_LOADING_REGISTERS, _MOST_MULTIPLY_ADDS = 8, 128, 512


@dataclass(frozen=True)
class Matvec:
    # A workgroup's tile.
    rows: int
    columns: int
    # Its waves divide the columns and K.
    column_waves: int
    slices: int
    # With multiply-adds, how many neighbouring lanes lie along K. With matrix cores, 0.
    lanes: int
    # How many steps along K a wave has in flight.
    unrolled: int
    # Whether the activations go through LDS.
    staged: bool

    @property
    def waves(self) -> int:
        return self.column_waves * self.slices

    @property
    def partials(self) -> Partials:
        return Partials(self.slices, self.rows, self.columns)


@dataclass(frozen=True)
class VectorProduct:
    """A problem with its few rows on the left."""

    problem: Problem
    weights: Weights
    # If matrix cores can take the weights' vectors.
    instruction: MatrixInstruction | None
    has_norm: bool

    @staticmethod
    def of(fused: FusedFunction, problem: Problem, operand: str) -> "VectorProduct | None":
        op, dtype = fused.anchors[0], dtypes.F32 if operand == "tf32" else dtypes.BY_NAME[operand]
        if not isinstance(op, ops.Matmul) or not dtypes.is_float(dtype) or dtype == dtypes.F64:
            return None
        has_norm = len(fused.anchors) > 1
        if has_norm:
            is_turned = problem.left.value != op.input
        else:
            is_turned = is_fixed(problem.left.rows) and possible(problem.right.rows < problem.left.rows)
        # Gates lie along the right factor's rows.
        if is_turned and problem.least_run > 1:
            return None
        problem = problem.transposed() if is_turned else problem
        wide = problem.right
        if not (possible(problem.left.rows <= MOST_ROWS) and is_fixed((wide.rows, wide.depth))):
            return None
        weights = Weights(fused, wide, dtype, find_codes(fused, wide, problem.batch, dtype))
        if not (has_norm or weights.codes or wide.contiguous_depth % weights.width == 0):
            return None
        instruction = fused.builder.target.instruction(operand)
        fits = instruction.on_matrix_cores and weights.width * dtype.itemsize >= VECTOR_BYTES
        return VectorProduct(
            problem, weights, instruction if fits and not instruction.flushing else None, has_norm
        )

    def multiplier(self, schedule: Matvec) -> Multiplier:
        return self._multiplier(schedule.rows, schedule.columns // schedule.column_waves, schedule.lanes)

    def trips(self, schedule: Matvec) -> int:
        return -(-self.weights.vectors // self._vectors_in_a_trip(schedule))

    def vectors(self, schedule: Matvec) -> range:
        """Those that all trips take. The padding comes first, so that no load in the loop needs a mask."""
        end = self.weights.vectors
        return range(end - self.trips(schedule) * self._vectors_in_a_trip(schedule), end)

    def shared_bytes(self, schedule: Matvec) -> int:
        staged = self.multiplier(schedule).form.shared_bytes(schedule.rows, len(self.vectors(schedule)))
        return schedule.staged * staged + 4 * schedule.partials.size

    def loading_registers(self, multiplier: Multiplier, staged: bool) -> int:
        """For one step."""
        rows, columns, vectors = multiplier.share
        activations = 0 if staged else rows * self.weights.width * self.weights.operand.itemsize // 4
        return vectors * (
            columns * (self.weights.vector_bytes // 4 + self.weights.narrow_loads) + activations
        )

    def schedules(self) -> Iterator[Matvec]:
        wave_size = self.weights.fused.builder.target.wave_size
        for (rows, columns, lanes), staged in itertools.product(self._wave_tiles(wave_size), (True, False)):
            multiplier = self._multiplier(rows, columns, lanes)
            if not (staged or self._does_without_staging(multiplier)):
                continue
            most = self._most_unrolled(multiplier, staged)
            for column_waves, slices in itertools.product((1, 2, 4), (1, 2, 4, 8, 16)):
                steps = -(-self.weights.vectors // (slices * multiplier.vectors_deep))
                fits = column_waves * slices * wave_size <= _MOST_THREADS
                is_idle = slices > 1 and slices * multiplier.vectors_deep >= 2 * self.weights.vectors
                if is_idle or not fits or columns * column_waves % self.problem.least_run:
                    continue
                for trips in sorted({-(-steps // n) for n in (most, most - 1, most // 2) if n > 0}):
                    unrolled = -(-steps // trips)
                    found = Matvec(
                        rows, columns * column_waves, column_waves, slices, lanes, unrolled, staged
                    )
                    if self.shared_bytes(found) <= _MOST_SHARED_BYTES:
                        yield found

    def _wave_tiles(self, wave_size: int) -> Iterator[tuple[int, int, int]]:
        """Rows, columns, and lanes along K."""
        rows = min(greatest(self.problem.left.rows), MOST_ROWS)
        heights = {-(-rows // -(-rows // most)) for most in _ROWS_OF_MULTIPLY_ADDS}
        for height, lanes, own in itertools.product(sorted(heights), (8, 16, 32), (1, 2, 4, 8)):
            yield height, wave_size // lanes * own, lanes
        if self.instruction:
            yield from ((rows, self.instruction.rows * own, 0) for own in (1, 2, 4))

    def _does_without_staging(self, multiplier: Multiplier) -> bool:
        if isinstance(multiplier, MatrixCores):
            # A lane would have to choose among the rows' statistics.
            return not self.has_norm
        # A lane takes the sums of its own activations, which only many columns repay.
        return not multiplier.form.has_sums or multiplier.share[1] == _MOST_VECTORS

    def _most_unrolled(self, multiplier: Multiplier, staged: bool) -> int:
        rows, columns, vectors = multiplier.share
        limits = [
            _MOST_VECTORS // (columns * vectors),
            _MOST_LOADING_REGISTERS // self.loading_registers(multiplier, staged),
        ]
        if isinstance(multiplier, MultiplyAdds):
            limits.append(_MOST_MULTIPLY_ADDS // (rows * columns * self.weights.width))
        # With one row there must be a schedule, however many registers it takes.
        return max(min(limits), multiplier.rows == 1)

    def _multiplier(self, rows: int, columns: int, lanes: int) -> Multiplier:
        if lanes:
            return MultiplyAdds(
                self.weights, rows, columns, self.weights.fused.builder.target.wave_size, lanes
            )
        assert self.instruction
        return MatrixCores(self.weights, rows, columns, self.instruction)

    def _vectors_in_a_trip(self, schedule: Matvec) -> int:
        return schedule.slices * schedule.unrolled * self.multiplier(schedule).vectors_deep
