"""A product whose epilogue reads several gates. The kernel's columns take turns among them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from stridewise.codegen.emit.builder import element_number
from stridewise.codegen.emit.fused import FusedFunction, in_turn
from stridewise.codegen.emit.index import ZERO, Index, Indices, Mask, unflatten, within
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.gemm.problems import Problem
from stridewise.passes.analysis.gates import Gates


@dataclass(frozen=True, kw_only=True)
class GatedProblem(Problem):
    gates: Gates

    @staticmethod
    def of(plain: Problem, gates: Gates) -> "GatedProblem":
        """Three gates leave every fourth column idle."""
        period, right = 1 << (gates.count - 1).bit_length(), plain.right
        places = right.rows // gates.count

        def locate(batch: Index, row: Index, k: Index) -> tuple[Indices, Mask]:
            index, inside = plain.right.locate(batch, _column(gates, places, row // period, row % period), k)
            return index, inside + within(row % period, gates.count)

        if not (gates.are_interleaved and period == gates.count):
            right = replace(right, rows=places * period, locate=locate, contiguous_rows=1)
        return GatedProblem(plain.batch, plain.left, right, plain.locate, period, gates=gates)

    def prepare_store(
        self, fused: FusedFunction, batch: Index, row: Index, column: Index, products: Vec
    ) -> Callable[[], None]:
        period, places = self.least_run, self.right.rows // self.least_run
        assert products.width % period == 0
        width, writes = products.width // period, []
        place = (column - element_number(products.width)) // period + element_number(width)
        mask = within(row, self.left.rows) + within(place, places)
        for number in range(self.gates.count):
            index = self.locate(batch, row, _column(self.gates, places, place, ZERO + number))
            own = Vec.join([products[n * period + number] for n in range(width)])
            with fused.at_point(fused.anchors[0].result, own):
                writes.append(fused.prepare_store(index, width, mask))
                fused.compute_gate(number, index, width)
        # An element of one gate has the index that it would have in the first, if they were not interleaved.
        first = _column(replace(self.gates, are_interleaved=False), places, place, ZERO)
        with fused.builder.forgetting():
            writes.append(fused.prepare_store(self.locate(batch, row, first), width, mask, per_row=True))
        return in_turn(writes)


def _column(gates: Gates, places: int, place: Index, number: Index) -> Index:
    """The product's own. Its columns may span a batch, in which each matrix has all the gates."""
    if gates.are_interleaved:
        return place * gates.count + number
    matrix, inside = unflatten(place, (places // gates.size, gates.size))
    return (matrix * gates.count + number) * gates.size + inside
