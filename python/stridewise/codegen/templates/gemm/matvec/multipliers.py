"""How a wave multiplies: which columns, rows and vectors each lane takes, and where its sums end up."""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from stridewise.codegen.emit.builder import KernelBuilder
from stridewise.codegen.emit.index import Index, Mask, as_index, within
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.gemm.matvec.activations import Form, Operand
from stridewise.codegen.templates.gemm.matvec.weights import UNIT, Run, Weights
from stridewise.support import dtypes
from stridewise.targets.primitives import compute_by_now
from stridewise.targets.target import MatrixInstruction

# What was loaded for one vector: its floats, or its runs of codes.
Loaded = Vec | list[Run]
# Its row, its column, its value, and which lanes have it.
Result = tuple[int | Index, Index, Vec, Mask]


@dataclass(frozen=True)
class Multiplier(abc.ABC):
    weights: Weights
    # A wave's tile.
    rows: int
    columns: int

    @property
    @abc.abstractmethod
    def form(self) -> Form: ...

    @property
    @abc.abstractmethod
    def vectors_deep(self) -> int:
        """How many vectors along K a wave takes in a step."""

    @property
    @abc.abstractmethod
    def instructions(self) -> float:
        """About how many a lane takes for each weight that it loads."""

    @property
    @abc.abstractmethod
    def share(self) -> tuple[int, int, int]:
        """How many `places` of each kind a lane has."""

    @property
    @abc.abstractmethod
    def sum_registers(self) -> int: ...

    @abc.abstractmethod
    def places(self, lane: Index) -> tuple[list[Index], list[Index], list[Index]]:
        """A lane's rows, columns and vectors. Its rows may lie past the tile's."""

    @abc.abstractmethod
    def start(self) -> list[Vec]: ...

    @abc.abstractmethod
    def multiply(self, columns: list[list[Loaded]], rows: list[list[Operand]], sums: list[Vec]) -> list[Vec]:
        """Each column and each row has something for each of the lane's vectors."""

    @abc.abstractmethod
    def results(self, builder: KernelBuilder, lane: Index, sums: list[Vec]) -> Iterator[Result]: ...


@dataclass(frozen=True)
class MultiplyAdds(Multiplier):
    """In f32. AMD's v_fma_mix_f32 takes either half of a pair of f16 as it is."""

    wave_size: int
    lanes: int

    @property
    def form(self) -> Form:
        codes = self.weights.codes
        # Bytes have time to spare for subtracting first, and may lie so near their zero that sums cancel.
        return Form(self.weights, False, codes is not None and codes.bits < 8, self.lanes)

    @property
    def vectors_deep(self) -> int:
        return self.lanes

    @property
    def instructions(self) -> float:
        codes, target = self.weights.codes, self.weights.fused.builder.target
        widening = not target.widens_in_fma and (codes is not None or self.weights.operand != dtypes.F32)
        unpacking = 0 if codes is None else 0.7 if self.form.has_sums else 1.8
        return (
            self.rows * (1 + (widening and self.weights.operand != dtypes.F32) / self._own)
            + widening
            + unpacking
        )

    @property
    def share(self) -> tuple[int, int, int]:
        return self.rows, self._own, 1

    @property
    def sum_registers(self) -> int:
        return self.rows * self._own

    def places(self, lane: Index) -> tuple[list[Index], list[Index], list[Index]]:
        columns = [lane // self.lanes * self._own + n for n in range(self._own)]
        return list(map(as_index, range(self.rows))), columns, [lane % self.lanes]

    def start(self) -> list[Vec]:
        return [Vec.constant(0, dtypes.F32)] * self.sum_registers

    def multiply(self, columns: list[list[Loaded]], rows: list[list[Operand]], sums: list[Vec]) -> list[Vec]:
        elements = [[x[n].widened() for x in row.pieces for n in range(x.width)] for (row,) in rows]
        sums, length = list(sums), self.form.run
        for number, (loaded,) in enumerate(columns):
            runs: Sequence[Vec | Run] = [loaded] if isinstance(loaded, Vec) else loaded
            for n, run in enumerate(runs):
                add = self._adding(run)
                for at, (xs, (row,)) in enumerate(zip(elements, rows), number * self.rows):
                    sums[at] = add(xs[n * length : (n + 1) * length], row.sums[n : n + 1], sums[at])
            # Or LLVM unpacks many columns ahead, into twice the registers.
            compute_by_now([total.value for total in sums[number * self.rows : (number + 1) * self.rows]])
            self.weights.fused.builder.target.backend.keep_order()
        return sums

    def results(self, builder: KernelBuilder, lane: Index, sums: list[Vec]) -> Iterator[Result]:
        for bit in range(self.lanes.bit_length() - 1):
            sums = [x + builder.shuffle_xor(x, 1 << bit) for x in sums]
        for (column, row), total in zip(itertools.product(self.places(lane)[1], range(self.rows)), sums):
            yield (
                row,
                column,
                total * (1 / UNIT) if self.form.has_sums else total,
                within(lane % self.lanes, 1),
            )

    @property
    def _own(self) -> int:
        return self.columns * self.lanes // self.wave_size

    def _adding(self, run: Vec | Run) -> Callable[[list[Vec], list[Vec], Vec], Vec]:
        """Unpacks a run once for all rows. The function takes a row's elements, their sum, and a total."""
        if isinstance(run, Vec):
            floats = [run[n].widened() for n in range(run.width)]
            return lambda xs, _, total: _dot(floats, xs, total)
        scale = 1 if run.scale is None else run.scale.widened()
        if not self.form.has_sums:
            centred = self.weights.centred(run)
            return lambda xs, _, total: _dot(centred, xs, None).intrinsic("fma", scale, total)
        by_place: dict[int, dict[int, Vec]] = {}
        for pair in self.weights.pairs(run):
            halves = pair.subnormals()
            by_place.setdefault(pair.place, {}).update(
                zip(pair.positions, (halves[n].widened() for n in (0, 1)))
            )

        def add(xs: list[Vec], sums: list[Vec], total: Vec) -> Vec:
            """Σ(code - zero) x = Σ code x - zero Σx."""
            parts = {
                p: _dot(list(codes.values()), [xs[n] for n in codes], None) for p, codes in by_place.items()
            }
            whole = sums[0].intrinsic("fma", -run.zero, parts.pop(1))
            whole = functools.reduce(lambda x, p: parts[p].intrinsic("fma", 1 / p, x), parts, whole)
            return whole.intrinsic("fma", scale, total)

        return add


@dataclass(frozen=True)
class MatrixCores(Multiplier):
    """The weights are the instruction's left factor, which is its larger one on NVIDIA."""

    instruction: MatrixInstruction

    @property
    def form(self) -> Form:
        share_a_row = self.instruction.right_rows(1) == self.instruction.right_rows(0)
        return Form(
            self.weights, self.weights.decodes_in_pairs, False, self.vectors_deep if share_a_row else 1
        )

    @property
    def vectors_deep(self) -> int:
        return self.instruction.vectors_deep

    @property
    def instructions(self) -> float:
        weights = self.weights
        decoding = 0 if weights.codes is None else 1.7 if weights.decodes_in_pairs else 3.7
        for_runs = 3 * weights.narrow_loads / weights.width
        return decoding + for_runs + self._fragments[1] * weights.operand.itemsize**2 / 16

    @property
    def share(self) -> tuple[int, int, int]:
        instruction, (across, down) = self.instruction, self._fragments
        return down, across * len(instruction.left_rows(0)), len(instruction.vectors(0))

    @property
    def sum_registers(self) -> int:
        return math.prod(self._fragments) * self.instruction.results_per_lane

    def places(self, lane: Index) -> tuple[list[Index], list[Index], list[Index]]:
        instruction = self.instruction
        rows = [
            x + top for top in range(0, self.rows, instruction.columns) for x in instruction.right_rows(lane)
        ]
        lefts = range(0, self.columns, instruction.rows)
        columns = [x + left for left in lefts for x in instruction.left_rows(lane)]
        return rows, columns, list(map(as_index, instruction.vectors(lane)))

    def start(self) -> list[Vec]:
        zero = Vec.constant(0, dtypes.F32).spread(self.instruction.results_per_lane)
        return [zero] * math.prod(self._fragments)

    def multiply(self, columns: list[list[Loaded]], rows: list[list[Operand]], sums: list[Vec]) -> list[Vec]:
        lefts = _grouped([self._pieces(x) for column in columns for x in column], self._fragments[0])
        rights = _grouped([x.pieces for row in rows for x in row], self._fragments[1])
        sums = list(sums)
        for piece in range(self.weights.width // self.form.piece):
            for n, factors in enumerate(itertools.product(lefts, rights)):
                left, right = ([pieces[piece].value for pieces in each] for each in factors)
                sums[n] = Vec(
                    self.instruction.multiply(left, right, sums[n].value), dtypes.F32, sums[n].width
                )
        return sums

    def results(self, builder: KernelBuilder, lane: Index, sums: list[Vec]) -> Iterator[Result]:
        instruction = self.instruction
        corners = itertools.product(
            range(0, self.columns, instruction.rows), range(0, self.rows, instruction.columns)
        )
        for (left, top), total in zip(corners, sums):
            for number, (column, first) in enumerate(instruction.results(lane)):
                for n in range(min(instruction.run, self.rows - top)):
                    row = first + top + n
                    yield row, column + left, total[number * instruction.run + n], within(row, self.rows)

    @property
    def _fragments(self) -> tuple[int, int]:
        """Of columns, and of rows."""
        return self.columns // self.instruction.rows, -(-self.rows // self.instruction.columns)

    def _pieces(self, loaded: Loaded) -> list[Vec]:
        floats = loaded if isinstance(loaded, Vec) else Vec.join(list(map(self.weights.decoded, loaded)))
        return [floats.part(start, self.form.piece) for start in range(0, floats.width, self.form.piece)]


def _dot(a: Sequence[Vec], b: Sequence[Vec], total: Vec | None) -> Vec:
    found = Vec.constant(0, dtypes.F32) if total is None else total
    for x, y in zip(a, b, strict=True):
        found = x.intrinsic("fma", y, found)
    return found


def _grouped(items: list[list[Vec]], groups: int) -> list[list[list[Vec]]]:
    size = len(items) // groups
    return [items[first : first + size] for first in range(0, len(items), size)]
