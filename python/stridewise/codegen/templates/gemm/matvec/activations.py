"""The thin factor, in the form that a multiplier wants. Lanes read it from LDS or from global memory."""

from collections.abc import Sequence
from typing import NamedTuple

from stridewise.codegen.emit.builder import element_number
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import Index, as_index, within
from stridewise.codegen.emit.memory import Memory
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.gemm.matvec.norm import Norm
from stridewise.codegen.templates.gemm.matvec.sweep import Sweep
from stridewise.codegen.templates.gemm.matvec.weights import UNIT, Pending, Weights
from stridewise.codegen.templates.mainloop.tiles import Factor, load_factor
from stridewise.support import dtypes
from stridewise.targets.target import VECTOR_BYTES

# A row of LDS's banks holds so many vectors.
_BANK_VECTORS = 8


class Form(NamedTuple):
    """What goes with one vector of weights."""

    weights: Weights
    # Whether elements are in the order of `Weights.pairs`.
    is_paired: bool
    # Whether each run comes with its sum, in the `UNIT` of the products.
    has_sums: bool
    # How many neighbouring lanes read the same row.
    neighbours: int

    @property
    def piece(self) -> int:
        """How many elements are read at once."""
        return min(VECTOR_BYTES // self.weights.operand.itemsize, self.weights.width)

    @property
    def chunk(self) -> int:
        """How many are prepared at once."""
        return max(self.piece, self.weights.codes.per_word if self.weights.codes else 1)

    @property
    def run(self) -> int:
        return self.weights.codes.run if self.weights.codes else self.weights.width

    @property
    def vector_pitch(self) -> int:
        """An odd number of pieces, so that neighbouring lanes read different banks."""
        return (self.weights.width // self.piece | 1) * self.piece

    def row_pitch(self, vectors: int) -> int:
        """The next row's lanes go on in the banks where this row's have stopped."""
        unpadded = vectors * self.vector_pitch
        return unpadded + (self.neighbours * self.vector_pitch - unpadded) % (_BANK_VECTORS * self.piece)

    def shared_bytes(self, rows: int, vectors: int) -> int:
        sums = self.has_sums * vectors * self.weights.width // self.run
        return rows * (self.row_pitch(vectors) * self.weights.operand.itemsize + 4 * sums)

    def pieces(self, chunk: Vec) -> list[Vec]:
        if self.is_paired:
            assert self.weights.codes
            half = self.weights.codes.per_word // 2
            firsts = (n for n in range(chunk.width) if n // half % 2 == 0)
            chunk = Vec.join([chunk[n + later] for n in firsts for later in (0, half)])
        return [chunk.part(start, self.piece) for start in range(0, chunk.width, self.piece)]


class Operand(NamedTuple):
    pieces: list[Vec]
    sums: list[Vec]


class Activations:
    """Each lane loads what it multiplies, as far ahead as the weights."""

    def __init__(
        self, fused: FusedFunction, factor: Factor, form: Form, batch: Index, top: Index, norm: Norm | None
    ) -> None:
        self._fused, self._factor, self._form = fused, factor, form
        self._batch, self._top, self._norm = batch, top, norm

    def issue(self, row: Index, vector: Index) -> Pending:
        form = self._form
        starts = range(0, form.weights.width, form.chunk)
        return self._load(row, [vector * form.weights.width + n + element_number(form.chunk) for n in starts])

    def operand(self, loaded: list[Vec], row: Index, vector: Index) -> Operand:
        form, sums = self._form, []
        if form.has_sums:
            count = form.run // form.chunk
            runs = (loaded[first : first + count] for first in range(0, len(loaded), count))
            sums = list(map(_sum, runs))
        return Operand([piece for chunk in loaded for piece in form.pieces(chunk)], sums)

    def _load(self, row: Index, ks: Sequence[Index]) -> Pending:
        fused, form = self._fused, self._form
        if self._norm:
            assert not row.terms, "a lane has the statistics of every row, and cannot choose among them"
            self._norm.select(row.constant)
        loads = [load_factor(fused, self._factor, self._batch, self._top + row, k, form.chunk) for k in ks]
        return lambda: [finish(form.weights.operand) for finish in loads]


class StagedActivations(Activations):
    """The workgroup prepares all of them once, in LDS."""

    def stage(self, rows: int, vectors: range, sweep: Sweep) -> None:
        builder, form, width = self._fused.builder, self._form, self._form.weights.width
        self._vectors = vectors
        self._memory = Memory.shared(builder, form.weights.operand, rows * form.row_pitch(len(vectors)))
        if form.has_sums:
            self._sums = Memory.shared(builder, dtypes.F32, rows * len(vectors) * width // form.run)

        def trip(number: Index) -> None:
            ks = sweep.chunks(number)
            for row, pending in enumerate([self._load(as_index(row), ks) for row in range(rows)]):
                for k, chunk in zip(ks, pending()):
                    self._write(as_index(row), k.element(0) - vectors.start * width, chunk)

        builder.repeat(sweep.trips, trip)
        builder.barrier()

    def issue(self, row: Index, vector: Index) -> Pending:
        return list

    def operand(self, loaded: list[Vec], row: Index, vector: Index) -> Operand:
        form, width = self._form, self._form.weights.width
        start = (vector - self._vectors.start) * width
        pieces = [
            self._memory.load(self._offset(row, start + n), form.piece) for n in range(0, width, form.piece)
        ]
        runs = range(0, width, form.run) if form.has_sums else ()
        return Operand(pieces, [self._sums.load(self._sum_offset(row, start + n)) for n in runs])

    def _write(self, row: Index, start: Index, chunk: Vec) -> None:
        builder, form = self._fused.builder, self._form
        exists = within(start, len(self._vectors) * form.weights.width)
        if form.has_sums:
            total, sharers = _sum([chunk]), form.run // form.chunk
            for bit in range(sharers.bit_length() - 1):
                total += builder.shuffle_xor(total, 1 << bit)
            is_first = within(builder.thread % sharers, 1)
            self._sums.store(self._sum_offset(row, start), total, 1, exists + is_first)
        with builder.only_where(exists):
            for n, piece in enumerate(form.pieces(chunk)):
                self._memory.store(self._offset(row, start + n * form.piece), piece, form.piece)

    def _offset(self, row: Index, start: Index) -> Index:
        form, width = self._form, self._form.weights.width
        first = row * form.row_pitch(len(self._vectors)) + start // width * form.vector_pitch + start % width
        return first + element_number(form.piece)

    def _sum_offset(self, row: Index, start: Index) -> Index:
        return (row * (len(self._vectors) * self._form.weights.width) + start) // self._form.run


def _sum(chunks: Sequence[Vec]) -> Vec:
    total = Vec.constant(0, dtypes.F32)
    for x in (chunk[n] for chunk in chunks for n in range(chunk.width)):
        total = x.widened().intrinsic("fma", UNIT, total)
    return total
