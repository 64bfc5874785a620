"""What the compiler hands to the runtime: buffers, launches and code, as plain data.

A plan with `dims` is ranged: its numbers may be expressions, and `sizing` makes a fixed one for each run.
The rest of the runtime sees only fixed plans, so the fields are typed for those.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from stridewise.support import dtypes
from stridewise.support.cached import cached_property
from stridewise.support.lru import LruCache
from stridewise.support.sizes import Dim, Int, Point, Requirement, Truth, is_fixed
from stridewise.support.strided import Strided

# Offsets into the arena and the constants are multiples of this.
BUFFER_ALIGNMENT = 256
# Kernels assume this of every pointer that they are given.
POINTER_ALIGNMENT = 16
TILE_MAP_ITEMSIZE = 2
# Each check has this many i64 words of the status, for the value and the limit that its message shows.
CHECK_WORDS = 2
CHECK_BYTES = 8 * CHECK_WORDS
# What they hold until it fails. Zero would not do, since it is a likely value.
PASSED = 0x5717_D3A1_5E00_C1EA
_REMEMBERED_SIZES = 128


def aligned(nbytes: int) -> int:
    return -(-nbytes // BUFFER_ALIGNMENT) * BUFFER_ALIGNMENT


@dataclass(frozen=True)
class TensorSpec(Strided):
    """A tensor's element type, shape and strides. Strides count elements and may be zero or negative."""

    dtype: np.dtype
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]

    def __str__(self) -> str:
        return f"{dtypes.NAMES[self.dtype]}{list(self.shape)} strides {self.strides}"


def spec_at(spec: TensorSpec, point: Point) -> TensorSpec:
    return TensorSpec(spec.dtype, point(spec.shape), point(spec.strides))


def span_bytes(spec: TensorSpec) -> int:
    return spec.span * spec.dtype.itemsize


def origin_bytes(spec: TensorSpec) -> int:
    return spec.origin * spec.dtype.itemsize


def same_layout(a: TensorSpec, b: TensorSpec) -> bool:
    """Whether the same bytes mean the same tensor."""
    return a.dtype == b.dtype and a.matches(b)


class Space(enum.Enum):
    INPUT = "input"
    RESULT = "result"  # Handed to the caller, so it outlives the run.
    CONSTANT = "constant"
    ARENA = "arena"
    STATUS = "status"  # Where kernels say that a check failed.


@dataclass(frozen=True)
class Buffer:
    """The bytes from a tensor's lowest address to its highest."""

    space: Space
    # Which input or result this is, or the byte offset into the constants, the arena or the status.
    # In a ranged plan, it is an index into `Plan.arena` instead of an offset into the arena.
    position: int
    nbytes: int


@dataclass(frozen=True)
class Argument:
    """One kernel parameter: a pointer `offset` bytes into `buffer`."""

    buffer: Buffer
    spec: TensorSpec
    written: bool
    offset: int = 0


class Check(NamedTuple):
    """A condition that a kernel tests on each run."""

    message: str
    # How to read the word that holds its value.
    unsigned: bool = False


def status_argument(first: int, count: int) -> Argument:
    """The last pointer of a kernel that makes `count` of a plan's checks."""
    buffer = Buffer(Space.STATUS, first * CHECK_BYTES, count * CHECK_BYTES)
    return Argument(buffer, TensorSpec(dtypes.I64, (count, CHECK_WORDS), (CHECK_WORDS, 1)), written=True)


class TileMap(NamedTuple):
    """A kernel parameter that describes an argument to a copy engine, as 16-bit elements. Innermost first."""

    argument: int
    # These two count elements, and the offset is from the argument's pointer.
    offset: int
    strides: Sequence[int]
    shape: Sequence[int]
    # What one copy takes.
    tile: Sequence[int]


class SizeParameter(NamedTuple):
    """A 64-bit kernel parameter that the host works out from a size.

    A kernel divides an n under 2^(bits - 1) by the size as (n + (n * multiplier >> bits)) >> shift.
    """

    kind: Literal["size", "shift", "multiplier32", "multiplier64"]
    size: Int

    def value(self, size: int) -> int:
        if self.kind == "size":
            return size % (1 << 64)
        size = max(size, 1)
        shift, bits = (size - 1).bit_length(), 32 if self.kind == "multiplier32" else 64
        return shift if self.kind == "shift" else (((1 << shift) - size << bits) // size + 1) % (1 << 64)


class Variant(NamedTuple):
    """One of the kernels that can serve a ranged launch. They all take the same pointers."""

    kernel: str
    grid: tuple[Any, int, int]
    block: tuple[int, int, int]
    dynamic_shared_bytes: int = 0
    tile_maps: tuple[TileMap, ...] = ()
    parameters: tuple[SizeParameter, ...] = ()
    # It serves only the sizes for which all of these hold.
    conditions: tuple[Truth, ...] = ()


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    arguments: tuple[Argument, ...]
    dynamic_shared_bytes: int = 0
    # The names of the model's nodes that this launch computes.
    nodes: tuple[str, ...] = ()
    # The kernel itself waits for the launch before it, so it may start before that one has ended.
    starts_early: bool = False
    # They follow the pointers.
    tile_maps: tuple[TileMap, ...] = ()
    # The values of a variant's parameters, which come last.
    scalars: tuple[int, ...] = ()
    # In a ranged plan, the first that serves a run's sizes is launched. The fields above then only show one.
    variants: tuple[Variant, ...] = ()
    # What it reads and writes of its arguments, for `perf`. Zero if that is not known, as in a sized plan.
    touched_bytes: Int = field(default=0, compare=False)

    @property
    def every_variant(self) -> tuple[Variant, ...]:
        own = self.kernel, self.grid, self.block, self.dynamic_shared_bytes, self.tile_maps
        return self.variants or (Variant(*own),)


class Move(NamedTuple):
    """How an argument's offset changes from one step of a loop to the next."""

    argument: int
    nbytes: Int
    # Every other step goes back again.
    alternates: bool


class Loop(NamedTuple):
    """In a ranged plan: consecutive launches that are repeated. They are given as in the first step."""

    first: int
    steps: Int
    # For each of its launches.
    moves: tuple[tuple[Move, ...], ...]


class ArenaBuffer(NamedTuple):
    """In a ranged plan. It starts where the highest of some earlier ones ends."""

    nbytes: Int
    above: tuple[int, ...]


@dataclass(frozen=True)
class Output:
    """A view of an input or a result buffer. Several outputs may share one buffer."""

    spec: TensorSpec
    buffer: Buffer
    # Elements from the start of the buffer to the output's first element.
    offset: int


class ArgumentTable(NamedTuple):
    """A ranged plan's arguments, each once, so that a new size costs little to work out."""

    fixed: list[Argument]
    # Each with its place among `specs`.
    changing: list[tuple[Argument, int]]
    specs: list[TensorSpec]
    # For each launch, its arguments' places among the fixed ones and then the changing ones.
    places: list[list[int]]


@dataclass(frozen=True, eq=False)
class Plan:
    target: str
    # An HSACO for an AMD target, PTX for an NVIDIA one. It holds no kernel if there is no launch.
    code_object: bytes
    inputs: dict[str, TensorSpec]
    outputs: dict[str, Output]
    launches: tuple[Launch, ...]
    # Every weight, packed, as a flat array of bytes.
    constants: np.ndarray
    arena_bytes: int
    # The size of each result buffer, by position.
    result_bytes: tuple[int, ...]
    # The PTX, already assembled for the target. It is optional, and only makes loading faster.
    cubin: bytes = b""
    # In the order of their words in the status.
    checks: tuple[Check, ...] = ()
    dims: tuple[Dim, ...] = ()
    requirements: tuple[Requirement, ...] = ()
    # With these, `arena_bytes` is only what the usual sizes take.
    arena: tuple[ArenaBuffer, ...] = ()
    loops: tuple[Loop, ...] = ()

    @cached_property
    def updated_inputs(self) -> frozenset[int]:
        """The positions of those that kernels write."""
        written = (each.buffer for launch in self.launches for each in launch.arguments if each.written)
        return frozenset(buffer.position for buffer in written if buffer.space is Space.INPUT)

    @cached_property
    def argument_table(self) -> ArgumentTable:
        distinct = dict.fromkeys(argument for launch in self.launches for argument in launch.arguments)
        constants = (each for each in distinct if each.buffer.space is Space.CONSTANT)
        fixed = dict.fromkeys(each for each in constants if each.spec.is_fixed and is_fixed(each.offset))
        changing = [each for each in distinct if each not in fixed]
        specs = {spec: n for n, spec in enumerate(dict.fromkeys(each.spec for each in changing))}
        numbers = {each: n for n, each in enumerate([*fixed, *changing])}
        places = [[numbers[each] for each in launch.arguments] for launch in self.launches]
        return ArgumentTable(
            list(fixed), [(each, specs[each.spec]) for each in changing], list(specs), places
        )

    @cached_property
    def sized(self) -> "LruCache[Plan]":
        """The fixed plans that have been made of this one lately."""
        return LruCache(_REMEMBERED_SIZES)
