"""What a kernel template may know about a chip."""

import abc
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import llvmlite.binding as llvm
import numpy as np
from mlir import ir
from mlir.dialects import arith, vector

from stridewise.support import dtypes, llvm_modules
from stridewise.targets.primitives import call_intrinsic, compute_by_now, pieces, register_type
from stridewise.targets.tma import Tma
from stridewise.targets.wgmma import Wgmma

# The widest load or store.
VECTOR_BYTES = 16
# The least that memory moves, and a cache line.
SECTOR_BYTES, LINE_BYTES = 32, 128
SIMDS_PER_UNIT = 4
# For each lane.
NVIDIA_SIMD_REGISTERS = 512

# A function of the lane's number, which may be an integer or an index expression.
ByLane = Callable[[Any], list[Any]]
# Reads a lane's vectors of one operand, given the pointer to a (row, k), the lane, and the operand's rows.
SharedRead = Callable[[Callable[[Any, Any], ir.Value], Any, int], list[ir.Value]]
# Packs the nearest codes of four f32 into a word. It saturates, and a NaN stays one or becomes the integer 0.
Encoder = Callable[[Sequence[ir.Value]], ir.Value]


@dataclass(frozen=True)
class Flushing:
    """What it takes to get exact products from an f16 instruction that takes subnormal factors for zero."""

    # The same product and lane layout, for one f32 element of each factor.
    multiply_in_f32: Callable[[ir.Value, ir.Value, ir.Value], ir.Value]
    # Adds the products of two pairs of f16 to an f32.
    add_dot: Callable[[ir.Value, ir.Value, ir.Value], ir.Value]


@dataclass(frozen=True)
class MatrixInstruction:
    """How a wave adds left × rightᵀ to a tile of `rows` × `columns`, from 16-byte vectors along K.

    A sum has no order, so a lane may feed the hardware any k, as long as both factors agree. That lets one
    wide read serve several hardware instructions.
    """

    # For people to read.
    name: str
    # By name, so that a chip's record needs no `ml_dtypes`.
    operand_name: str
    accumulator: np.dtype
    rows: int
    columns: int
    # How many vectors along K one `multiply` consumes, and which of them a lane reads.
    vectors_deep: int
    vectors: ByLane
    left_rows: ByLane
    right_rows: ByLane
    # Where each of a lane's runs of consecutive columns starts, as (row, column).
    results: ByLane
    results_per_lane: int
    multiply: Callable[[Sequence[ir.Value], Sequence[ir.Value], ir.Value], ir.Value]
    on_matrix_cores: bool = True
    flushing: Flushing | None = None
    # Where each half of a wave holds half of a row's results, but needs all of a left operand's row, this
    # gives a lane the other half's register.
    swap_halves: Callable[[ir.Value], ir.Value] | None = None
    # A better way than vector by vector, which may have an order of k of its own.
    read_shared: SharedRead | None = None
    # From a tile with K down its rows, in the same order of k.
    read_transposed: SharedRead | None = None
    # What its sums must be multiplied by, where factors are scaled on their way to it.
    scale: float = 1

    @property
    def operand(self) -> np.dtype:
        return dtypes.BY_NAME[self.operand_name]

    @property
    def left_vectors(self) -> int:
        """How many a lane holds of one operand."""
        return len(self.left_rows(0)) * len(self.vectors(0))

    @property
    def right_vectors(self) -> int:
        return len(self.right_rows(0)) * len(self.vectors(0))

    @property
    def run(self) -> int:
        """How many consecutive columns a lane's results come in."""
        return self.results_per_lane // len(self.results(0))

    @property
    def chains(self) -> bool:
        """Whether a lane's results lie where its part of a left operand does, and so can stay in place."""
        if self.vectors_deep == 1 or len(self.vectors(0)) > 1:
            return False
        return all(
            self.results(lane) == [(row, self.vectors(lane)[0] * self.run) for row in self.left_rows(lane)]
            for lane in range(self.rows * self.columns // self.results_per_lane)
        )


class ScaledOperand(NamedTuple):
    """A lane's part of a block-scaled factor."""

    type_name: str
    words: ir.Value
    # An i32 that holds an E8M0.
    scale: ir.Value


@dataclass(frozen=True)
class BufferLoads:
    """Loads at 32-bit offsets into a buffer, which give zeros past its end."""

    # From a pointer and an i64 count of bytes to a descriptor.
    describe: Callable[[ir.Value, ir.Value], ir.Value]
    # Given (a type of whole words, descriptor, offset in bytes).
    load: Callable[[ir.Type, ir.Value, ir.Value], ir.Value]
    # The same offset, from which the compiler can take no constant for the instruction's immediate.
    opaque: Callable[[ir.Value], ir.Value]


@dataclass(frozen=True)
class AsyncCopy:
    """Instructions that copy from global to shared memory in the background, through no register."""

    # Starts to copy a vector, given (destination, source, bytes to read). Reading none writes zeros.
    start: Callable[[ir.Value, ir.Value, ir.Value], object]
    # Closes a group of this thread's copies.
    commit_group: Callable[[], object]
    # Waits until no more than so many of its groups are in flight.
    wait_group: Callable[[int], object]
    most_stages: int = 4
    # `start` then takes (the wave's destination, descriptor, offset), and the lanes write side by side.
    from_buffers: bool = False
    # Tells the compiler that a load from a tile touches no copy in flight.
    mark_read: Callable[[Any], object] | None = None


class Backend(abc.ABC):
    """A family of chips: how its kernels are lowered, compiled and linked."""

    triple: ClassVar[str]
    features: ClassVar[str] = ""
    # The address space of a thread's stack.
    private_memory: ClassVar[int] = 0
    # The MLIR passes that take a `gpu.module` to the LLVM dialect. CHIP stands for the chip's name.
    lowering: ClassVar[str]
    # The intrinsics for 2^x and 1/x as single instructions, which flush subnormal results to zero.
    flushing_exp2: ClassVar[str]
    flushing_reciprocal: ClassVar[str]

    @abc.abstractmethod
    def barrier(self) -> None:
        """Waits for the workgroup, and makes its writes to shared memory visible."""

    @abc.abstractmethod
    def scheduling_barrier(self) -> None:
        """Keeps the scheduler from sinking the loads just issued down to their uses."""

    @abc.abstractmethod
    def in_any_lane(self, flag: ir.Value, wave_size: int) -> ir.Value:
        """Whether it holds in some lane of the wave, all of which must ask."""

    def keep_order(self) -> None:  # noqa: B027
        """Moves no instruction across this point, where the scheduler can be told so for nothing."""

    def uniform(self, word: ir.Value) -> ir.Value:
        """Tells the compiler that all lanes hold this i32, where branches on it are then cheaper."""
        return word

    def and_or(self, word: ir.Value, mask: ir.Value, bits: ir.Value) -> ir.Value:
        """word & mask | bits, in one instruction."""
        return arith.ori(arith.andi(word, mask), bits)

    @abc.abstractmethod
    def most_blocks(self, threads: int) -> int: ...

    @abc.abstractmethod
    def object_code(self, module: llvm.ModuleRef, chip: str) -> bytes: ...

    def spills(self, code: bytes | str) -> tuple[int, int]:
        """The vector registers that one kernel spills, and the scalar ones plus its words of scratch."""
        return 0, 0

    def occupancy_attributes(self, waves: int) -> dict[str, ir.Attribute]:
        """They keep a kernel to the registers with which so many waves fit on a SIMD."""
        return {}

    @abc.abstractmethod
    def link(self, objects: Sequence[bytes], bitcode: dict[str, bytes], chip: str) -> bytes:
        """The one code object that holds all the kernels."""

    def optimize(self, llvm_ir: str, chip: str) -> llvm.ModuleRef:
        machine = self.machine(chip)
        module = llvm_modules.parse(llvm_ir)
        module.triple, module.data_layout = self.triple, str(machine.target_data)
        options = llvm.create_pipeline_tuning_options(speed_level=3)
        # The templates unroll and vectorise what should be.
        options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
        passes = llvm.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
        return module

    def assembly(self, module: llvm.ModuleRef, chip: str) -> str:
        return self.machine(chip).emit_assembly(module)

    def machine(self, chip: str) -> llvm.TargetMachine:
        return _machine(self.triple, chip, self.features)


@functools.cache
def _machine(triple: str, chip: str, features: str) -> llvm.TargetMachine:
    """A new one would take a tenth of the time that LLVM spends on a small kernel."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    family = llvm.Target.from_triple(triple)
    return family.create_target_machine(chip, features, opt=3, reloc="pic", codemodel="small")


@dataclass(frozen=True)
class Capacity:
    """What limits occupancy: one SIMD's waves and registers, and its compute unit's shared memory."""

    waves: int
    # For each lane, handed out `granule` at a time.
    vector_registers: int
    granule: int
    scalar_registers: int
    shared_bytes: int
    # Where the matrix cores keep their sums in a file of their own.
    sum_registers: int = 0


@dataclass(frozen=True)
class Rates:
    """The most that a compute unit does in one clock."""

    gigahertz: float
    # Bytes from L2, when every unit asks.
    cache_reads: int
    # On its matrix cores, by operand type.
    flops: Mapping[str, int]
    # Lanes of vector instructions.
    lanes: int
    # Bytes of shared memory.
    shared_reads: int
    shared_writes: int


@dataclass(frozen=True)
class Target:
    name: str
    backend: Backend
    wave_size: int
    # The most that one workgroup can declare.
    shared_bytes: int
    # What workgroups are dealt to, counted as the driver counts them.
    compute_units: int
    # By operand type: "f16", "bf16", "f32", "tf32" or "i8".
    matrix_instructions: Mapping[str, MatrixInstruction]
    # The 32-bit registers that one lane may use before it spills.
    registers: int
    # Absent where the driver allocates the registers, so that we cannot know the occupancy.
    capacity: Capacity | None = None
    # Absent on the chip whose timings the cost model was fitted to.
    rates: Rates | None = None
    # Of the memory, in GB/s.
    bandwidth: int = 0
    # Whether one instruction rounds f32 to bf16.
    rounds_to_bf16: bool = False
    # Whether a multiply-add in f32 takes f16 factors as they are.
    widens_in_fma: bool = False
    # Adds left × rightᵀ to 16 × 16 sums, from 128 codes of each row in blocks of 32.
    scaled_multiply: Callable[[ScaledOperand, ScaledOperand, ir.Value], ir.Value] | None = None
    # By the type of the codes.
    encoders: Mapping[str, Encoder] = field(default_factory=dict)
    # How many dies, each with an L2 cache of its own, take workgroups in turn.
    chiplets: int = 1
    # Where a launch can ask for more shared memory than a kernel can declare, how much.
    dynamic_shared_bytes: int = 0
    buffer_loads: BufferLoads | None = None
    async_copy: AsyncCopy | None = None
    tma: Tma | None = None
    # By operand type.
    warpgroup_instructions: Mapping[str, Wgmma] = field(default_factory=dict)
    # Where a kernel can start before the one ahead of it has ended, this emits its wait for that end.
    dependent_launch: Callable[[], object] | None = None
    # There, this has the line at a pointer brought into the cache that all compute units share.
    prefetch: Callable[[ir.Value], object] | None = None

    @property
    def tile_bytes(self) -> int:
        """The shared memory that one workgroup's tiles can take."""
        return self.dynamic_shared_bytes or self.shared_bytes

    @property
    def band(self) -> int:
        """How many rows of tiles are taken together, so that those in flight form a patch near a square."""
        return min(1 << (math.isqrt(3 * self.compute_units).bit_length() - 1), 8)

    def registers_for(self, instruction: MatrixInstruction, waves: int) -> int:
        """What a lane may use in a workgroup of so many waves, some of which share a SIMD."""
        total = NVIDIA_SIMD_REGISTERS
        if self.capacity:
            total = self.capacity.vector_registers + self.capacity.sum_registers * instruction.on_matrix_cores
        return min(self.registers, total // -(-waves // SIMDS_PER_UNIT))

    def multiplied_as(self, operand: str) -> str:
        """Every fp8 is an f16 too."""
        return "f16" if operand.startswith("f8") and operand not in self.matrix_instructions else operand

    def instruction(self, operand: str) -> MatrixInstruction:
        if operand == "tf32" and operand not in self.matrix_instructions:
            operand = "f32"
        return self.matrix_instructions.get(operand) or _multiply_add(dtypes.BY_NAME[operand], self.wave_size)


def _multiply_add(operand: np.dtype, wave_size: int) -> MatrixInstruction:
    """Ordinary arithmetic as an instruction, for the types that a chip's matrix cores lack."""
    is_float = dtypes.is_float(operand)
    # Narrower operands are widened first, so that a step unrolls to at most four products an element.
    accumulator = operand if operand.itemsize >= 4 else dtypes.F32 if is_float else dtypes.I32

    def add_product(a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        if is_float:
            return call_intrinsic("llvm.fma", a.type, a, b, total)
        return arith.addi(arith.muli(a, b), total)

    return lane_by_lane("multiply-add", accumulator, accumulator, wave_size, 1, add_product)


def lane_by_lane(
    name: str,
    operand: np.dtype,
    accumulator: np.dtype,
    wave_size: int,
    depth: int,
    add_product: Callable[[ir.Value, ir.Value, ir.Value], ir.Value],
) -> MatrixInstruction:
    """Each lane computes four results of its own, with an operation that takes `depth` elements along K."""

    def multiply(left: Sequence[ir.Value], right: Sequence[ir.Value], total: ir.Value) -> ir.Value:
        totals = pieces(total, 1)
        for a, *columns in zip(*(pieces(row, depth) for row in (*left, *right))):
            totals = [add_product(a, b, c) for b, c in zip(columns, totals)]
        # Sunk into the branches of masked stores, the sums would keep all of their operands in registers.
        compute_by_now(totals)
        return vector.from_elements(register_type(accumulator, 4), totals)

    return MatrixInstruction(
        name=name,
        operand_name=dtypes.NAMES[operand],
        accumulator=accumulator,
        rows=wave_size // 4,
        columns=16,
        vectors_deep=1,
        vectors=lambda lane: [0],
        left_rows=lambda lane: [lane // 4],
        right_rows=lambda lane: [lane % 4 * 4 + n for n in range(4)],
        results=lambda lane: [(lane // 4, lane % 4 * 4)],
        results_per_lane=4,
        multiply=multiply,
        on_matrix_cores=False,
    )
