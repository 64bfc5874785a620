"""Constants of under a byte, which lie several to a byte in device memory."""

from stridewise.codegen.emit.builder import element_number
from stridewise.codegen.emit.index import Index
from stridewise.codegen.emit.memory import Memory, aligned_runs
from stridewise.codegen.emit.registers import Vec
from stridewise.support import dtypes, packing


class PackedMemory(Memory):
    """Read-only. Offsets count elements."""

    @property
    def is_packed(self) -> bool:
        return True

    @property
    def _nbytes(self) -> int:
        return packing.nbytes(self._size, self.dtype)

    def load(self, offset: Index, width: int = 1) -> Vec:
        width = width if offset.varies else 1
        bits, per_byte = dtypes.bit_width(self.dtype), packing.per_byte(self.dtype)
        packed = self.viewed_as(dtypes.U8)
        codes = []
        for _, start, run in aligned_runs(offset, width, width):
            count = max(run // per_byte, 1)
            loaded = packed.load(start // per_byte + element_number(count), count)
            if run < per_byte:
                loaded = loaded >> self._builder.emit(start % per_byte * bits).to(dtypes.U8)
            codes += [loaded[n // per_byte] >> n % per_byte * bits for n in range(run)]
        return (Vec.join(codes) & (1 << bits) - 1).bits_as(self.dtype)
