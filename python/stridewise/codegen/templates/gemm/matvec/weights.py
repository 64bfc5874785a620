"""The wide factor: what a thread loads for one vector of a column, and the numbers that it makes of that.

Codes become floats two at a time, with no conversion. Masked out of a word where they lie, two of them are a
pair of subnormal f16: each is its code times 2⁻²⁴, and times its place in the byte.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from mlir.dialects import llvm

from stridewise.codegen.emit.builder import element_number
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import Index, Indices, within
from stridewise.codegen.emit.memory import Memory
from stridewise.codegen.emit.registers import U32, Vec
from stridewise.codegen.templates.gemm.matvec.codes import Codes, Part
from stridewise.codegen.templates.mainloop.tiles import Factor, load_factor
from stridewise.dialects.tensor_type import dtype_of
from stridewise.support import dtypes, packing
from stridewise.support.cached import cached_property
from stridewise.targets.primitives import register_type
from stridewise.targets.target import VECTOR_BYTES

# What a subnormal f16's last bit stands for.
UNIT = 2.0**-24
# In this f16 the last bit stands for 1.
_WHOLE, _WHOLE_BITS = 1024, 0x6400
_BOTH_HALVES = 0x10001

# Waits for a load, and gives its registers, which a loop can carry.
Pending = Callable[[], list[Vec]]


class Run(NamedTuple):
    """Codes that share a zero and a scale. Signed ones have been made unsigned."""

    words: list[Vec]
    zero: Vec | float
    scale: Vec | None


class Pair(NamedTuple):
    """Two codes of a word, half of it apart."""

    word: Vec
    mask: int
    # What they are multiplied by, for lying higher in their bytes.
    place: int
    positions: tuple[int, int]

    def subnormals(self) -> Vec:
        return _as_halves(self.word & self.mask)


@dataclass(frozen=True)
class Weights:
    fused: FusedFunction
    factor: Factor
    # The type that the product multiplies in.
    operand: np.dtype
    codes: Codes | None

    @property
    def width(self) -> int:
        """How many elements a vector has."""
        return self.codes.width if self.codes else VECTOR_BYTES // self.operand.itemsize

    @property
    def vector_bytes(self) -> int:
        return self.width * self.codes.bits // 8 if self.codes else VECTOR_BYTES

    @property
    def vectors(self) -> int:
        """In a column."""
        return -(-self.factor.depth // self.width)

    @cached_property
    def narrow_loads(self) -> int:
        """How many scales and zeros come with a vector."""
        codes = self.codes
        return (bool(codes.scale) + (codes.uniform_zero is None)) * codes.width // codes.run if codes else 0

    @cached_property
    def decodes_in_pairs(self) -> bool:
        """Whether arithmetic in f16 gives exactly the weights that the graph describes."""
        if not (codes := self.codes) or self.operand != dtypes.F16:
            return False
        zero = codes.uniform_zero
        is_whole = self._zero_codes is not None if zero is None else zero in range(-_WHOLE // 2, _WHOLE // 2)
        return is_whole and (codes.scale is None or dtype_of(codes.scale.value) == dtypes.F16)

    def issue(self, batch: Index, column: Index, vector: Index) -> Pending:
        """Starts the loads. Nothing is computed from them yet, since that would wait for them."""
        fused, codes, k = self.fused, self.codes, vector * self.width
        if not codes:
            finish = load_factor(
                fused, self.factor, batch, column, k + element_number(self.width), self.width
            )
            return lambda: [finish(self.operand)]
        memory, offset = self._place(codes.codes, self._index(batch, column, k))
        count = self.width // codes.per_word
        words = memory.viewed_as(U32).load(offset // self.width * count + element_number(count), count)
        indices = [self._index(batch, column, k + first) for first in range(0, self.width, codes.run)]
        scales = [self._number(codes.scale, index) for index in indices] if codes.scale else []
        zeros = [self._load_zero(index) for index in indices] if codes.uniform_zero is None else []

        def finish_codes() -> list[Vec]:
            # Outside the column the activations are zero, and another column's infinity must not meet them.
            masks = [within(k + first, self.factor.depth) for first in range(0, self.width, codes.run)]
            return [
                words,
                *(fused.select(m, x, 0, 1) for each in (scales, zeros) for m, x in zip(masks, each)),
            ]

        return finish_codes

    def runs(self, loaded: list[Vec], batch: Index, column: Index, vector: Index) -> Iterator[Run]:
        codes, (words, *numbers) = self.codes, loaded
        assert codes
        count, length = self.width // codes.run, codes.run // codes.per_word
        top_bits = sum(codes.offset << shift for shift in range(0, 32, codes.bits))
        for n in range(count):
            zero: Vec | float | None = codes.uniform_zero
            if zero is None:
                index = self._index(batch, column, vector * self.width + n * codes.run)
                zero = self._zero(numbers[n - count], index)
            own = [words[n * length + at] for at in range(length)]
            unsigned = [word ^ top_bits for word in own] if top_bits else own
            yield Run(
                unsigned, zero + codes.offset if top_bits else zero, numbers[n] if codes.scale else None
            )

    def pairs(self, run: Run) -> Iterator[Pair]:
        assert self.codes
        bits, per_word = self.codes.bits, self.codes.per_word
        for n, word in enumerate(run.words):
            for byte, shifted in enumerate((word, word >> 8)):
                for shift in range(0, 8, bits):
                    first = n * per_word + (8 * byte + shift) // bits
                    mask = ((1 << bits) - 1 << shift) * _BOTH_HALVES
                    yield Pair(shifted, mask, 1 << shift, (first, first + per_word // 2))

    def centred(self, run: Run) -> list[Vec]:
        """Each code less the zero, in f32."""
        found, less = {}, -run.zero
        for pair in self.pairs(run):
            halves = pair.subnormals()
            for half, position in enumerate(pair.positions):
                found[position] = halves[half].widened().intrinsic("fma", 1 / UNIT / pair.place, less)
        return [found[position] for position in sorted(found)]

    def decoded(self, run: Run) -> Vec:
        """The weights, as operands. With `decodes_in_pairs` they come pair by pair, and not in order."""
        if not self.decodes_in_pairs:
            scaled = [x if run.scale is None else x * run.scale for x in self.centred(run)]
            return Vec.join(scaled).to(self.operand)
        zero = run.zero.to(dtypes.F16) if isinstance(run.zero, Vec) else run.zero
        backend, whole = self.fused.builder.target.backend, Vec.constant(_WHOLE_BITS * _BOTH_HALVES, U32)
        less, found = functools.cache(lambda place: -_WHOLE / place - zero), []
        for pair in self.pairs(run):
            bits = backend.and_or(pair.word.value, Vec.constant(pair.mask, U32).value, whole.value)
            centred = _as_halves(Vec(bits, U32)).intrinsic("fma", 1 / pair.place, less(pair.place))
            found.append(centred if run.scale is None else centred * run.scale)
        return Vec.join(found)

    @cached_property
    def _zero_codes(self) -> Part | None:
        return self.codes.zero.integers(self.fused) if self.codes and self.codes.zero else None

    def _load_zero(self, index: Indices) -> Vec:
        """If it is a code, the byte that holds it."""
        if not (codes := self._zero_codes):
            assert self.codes and self.codes.zero
            return self._number(self.codes.zero, index)
        memory, offset = self._place(codes, index)
        return memory.viewed_as(dtypes.U8).load(offset // packing.per_byte(memory.dtype)).to(U32)

    def _zero(self, loaded: Vec, index: Indices) -> Vec:
        if not (codes := self._zero_codes):
            return loaded.widened()
        memory, offset = self._place(codes, index)
        bits, offset = dtypes.bit_width(memory.dtype), offset % packing.per_byte(memory.dtype)
        code = loaded >> self.fused.builder.emit(offset * bits).to(U32)
        if dtypes.integer_range(memory.dtype)[0]:
            return (code.to(dtypes.I32) << 32 - bits >> 32 - bits).to(dtypes.F32)
        return (code & (1 << bits) - 1).to(dtypes.F32)

    def _index(self, batch: Index, column: Index, k: Index) -> Indices:
        return self.factor.locate(batch, column, k)[0]

    def _number(self, part: Part, index: Indices) -> Vec:
        return self.fused.value_at(part.value, part.at(index))

    def _place(self, part: Part, index: Indices) -> tuple[Memory, Index]:
        place = self.fused.place_of(part.value, part.at(index))
        assert place
        return place


def _as_halves(word: Vec) -> Vec:
    return Vec(llvm.bitcast(register_type(dtypes.F16, 2), word.value), dtypes.F16, 2)
