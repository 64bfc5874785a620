"""Checks in a kernel. Each has two words of the status, which only an element that fails it writes."""

from mlir import ir
from mlir.dialects import llvm

from stridewise.codegen.emit.builder import KernelBuilder
from stridewise.codegen.emit.index import Mask, as_index
from stridewise.codegen.emit.memory import Memory
from stridewise.codegen.emit.registers import Vec, where
from stridewise.runtime.plan import CHECK_WORDS, PASSED
from stridewise.support import dtypes
from stridewise.targets.primitives import register_type


class StatusWords:
    """Those of one kernel's checks, in the order of its body."""

    def __init__(self, builder: KernelBuilder, pointer: ir.Value, checks: int) -> None:
        self._builder = builder
        self._memory = Memory(builder, pointer, dtypes.I64, checks * CHECK_WORDS)
        self._flags: dict[int, ir.Value] = {}

    def note(self, number: int, condition: Vec, width: int, mask: Mask) -> None:
        """For a check that shows no value. It takes no branch until `report_noted`."""
        if number not in self._flags:
            self._flags[number] = self._builder.mutable(False, dtypes.BOOL)
        fails = (~condition & self._builder.holds(mask, width)).fold(Vec.__or__)
        llvm.StoreOp((self._flag(number) | fails).value, self._flags[number])

    def report_noted(self) -> None:
        for number in self._flags:
            self.report(number, ~self._flag(number), [Vec.constant(0, dtypes.I64)] * CHECK_WORDS, 1, ())

    def _flag(self, number: int) -> Vec:
        return Vec(llvm.LoadOp(register_type(dtypes.BOOL), self._flags[number]).result, dtypes.BOOL)

    def report(self, number: int, condition: Vec, shown: list[Vec], width: int, mask: Mask) -> None:
        """Stores what the message shows, if an element inside the mask fails the check."""
        fails = ~condition & self._builder.holds(mask, width)
        with self._builder.only_if(fails.fold(Vec.__or__)):
            for position, numbers in enumerate(shown):
                word = numbers[0]
                for element in range(1, numbers.width):
                    word = where(fails[element], numbers[element], word)
                word = word.to(dtypes.I64)
                word = where(word.equals(PASSED), PASSED + 1, word)
                address = self._memory.address(as_index(number * CHECK_WORDS + position), 1)
                # Atomic, since many threads may fail and the host may be looking.
                llvm.StoreOp(word.value, address, alignment=8, ordering=llvm.AtomicOrdering.monotonic)
