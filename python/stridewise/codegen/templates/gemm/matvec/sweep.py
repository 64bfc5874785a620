"""How a whole workgroup goes once along K, with neighbouring threads on neighbouring memory."""

from typing import NamedTuple

from stridewise.codegen.emit.builder import KernelBuilder, element_number
from stridewise.codegen.emit.index import Index

# For a thread, over all rows.
_MOST_CHUNKS_IN_FLIGHT = 8


def division(length: int, width: int, threads: int, rows: int) -> tuple[int, int]:
    """How many trips a thread makes, and how many chunks of each row it takes in one."""
    steps = -(-length // (width * threads))
    trips = -(-steps // max(_MOST_CHUNKS_IN_FLIGHT // rows, 1))
    return trips, -(-steps // trips)


class Sweep(NamedTuple):
    builder: KernelBuilder
    first: int
    width: int
    trips: int
    unrolled: int

    @staticmethod
    def of(builder: KernelBuilder, ks: range, width: int, rows: int) -> "Sweep":
        return Sweep(builder, ks.start, width, *division(len(ks), width, builder.threads, rows))

    def chunks(self, trip: Index) -> list[Index]:
        """Each element's k, in the chunks that this thread takes. The last ones may lie past the end."""
        numbers = (trip * self.unrolled + n for n in range(self.unrolled))
        starts = ((number * self.builder.threads + self.builder.thread) * self.width for number in numbers)
        return [start + self.first + element_number(self.width) for start in starts]
