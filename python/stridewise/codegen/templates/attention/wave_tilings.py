"""The tilings in which each wave multiplies for itself, and what they take of a compute unit."""

import math
from dataclasses import replace

from stridewise.codegen.templates.attention.problem import FEWEST_COLUMNS, AttentionProblem
from stridewise.codegen.templates.mainloop.loop import Tiling
from stridewise.codegen.templates.mainloop.stagers import can_be_copied
from stridewise.codegen.templates.mainloop.tiles import K_TILE_BYTES, K_TILE_VECTORS
from stridewise.support.sizes import divisor, greatest
from stridewise.targets.target import SIMDS_PER_UNIT, VECTOR_BYTES

# (waves, strips of queries for each). More rows read each key less often: from memory, and from LDS too if
# one wave has them.
_SHAPES_THAT_FILL, _SMALL_SHAPE = [(4, 2), (8, 2), (8, 1)], (4, 1)
# With two waves on a SIMD, one's softmax overlaps the other's products.
_WAVES_ON_A_SIMD = 2
# Of the matrix cores' time. Beyond it, they start to wait for LDS.
_MOST_LDS_TIME = 0.8
_VECTOR_REGISTERS = VECTOR_BYTES // 4
# Where subnormals are flushed, each vector that is kept also takes scalar registers, to say if it is scaled.
_MOST_FLUSHED_QUERY_REGISTERS = 32
# For addresses, operands and the softmax's state. Without matrix cores, a lane reads at many more addresses.
_OTHER_REGISTERS, _MORE_WITHOUT_MATRIX_CORES = 56, 72


def wave_tilings(problem: AttentionProblem, fills: bool) -> list[Tiling]:
    """Each shape in its best staging, a few leaner ones in case those spill, and the rest."""

    def fitting(waves: int, strips: int, columns: int) -> list[Footprint]:
        stagings = _stagings(problem, Tiling(waves * strips * problem.instruction.rows, columns, waves, 1))
        return [x for x in stagings if x.fits]

    def drawbacks(x: Footprint) -> tuple[bool, ...]:
        return (
            x.waits_for_lds,
            x.reloads_queries,
            x.waves_on_a_simd < x.wanted_waves,
            not x.tiling.loads_early,
        )

    widths = problem.widths()
    for number, columns in enumerate(widths):
        shapes = (fitting(*shape, columns) for shape in _SHAPES_THAT_FILL * fills)
        large = sorted(filter(None, shapes), key=lambda stagings: drawbacks(stagings[0]))
        if found := list(filter(None, [*large, fitting(*_SMALL_SHAPE, columns)])):
            narrower = [x for less in widths[number + 1 :][:1] for x in fitting(*_SMALL_SHAPE, less)]
            firsts, others = [each[0] for each in found], [x for each in found for x in each[1:]]
            lean = [x for x in (*found[0], *found[-1], *narrower) if not x.tiling.loads_early]
            return [x.tiling for x in (*firsts, *lean, *others)]
    # There is always one, even if it spills.
    waves, strips = _SMALL_SHAPE
    return [Tiling(waves * strips * problem.instruction.rows, FEWEST_COLUMNS, waves, 1)]


def _stagings(problem: AttentionProblem, single: Tiling) -> list["Footprint"]:
    """Best first. Copies take no registers, but their second stage may crowd out another workgroup."""
    stages = min(greatest(problem.key_tiles(problem.keys_in_a_k_tile)), 2)
    tilings = single, replace(single, loads_early=False), replace(single, stages=stages)
    loaded = [Footprint(problem, x) for x in tilings]
    if not problem.fused.builder.target.async_copy:
        return loaded
    copied = Footprint(problem, replace(single, stages=stages, stager="async"))
    crowds_out = copied.waves_on_a_simd < loaded[0].waves_on_a_simd and not loaded[0].reloads_queries
    return [*loaded, copied] if crowds_out or copied.loaded_rows else [copied, *loaded]


class Footprint:
    """A tiling's shared memory, and by estimate its registers and its time in LDS."""

    def __init__(self, problem: AttentionProblem, tiling: Tiling) -> None:
        self._problem, self.tiling, self._target = problem, tiling, problem.fused.builder.target
        instruction, keys = problem.instruction, problem.keys_in_a_k_tile
        self._columns = problem.multiplied_columns(tiling.columns)
        self._threads = tiling.waves * self._target.wave_size
        # How many times the instruction goes into a head.
        self._steps = -(
            -problem.q.depth * instruction.operand.itemsize // VECTOR_BYTES // instruction.vectors_deep
        )

        # As (rows, K tiles).
        self.value_tile = (
            (keys, -(-tiling.columns // keys)) if problem.transposes_values else (tiling.columns, 1)
        )
        # The keys' and the values', in rows of K tiles.
        self._tile_rows = keys * problem.k_tiles, self.value_tile[0] * self.value_tile[1]
        exchanged = 0 if instruction.on_matrix_cores else tiling.rows
        self._shared_bytes = (tiling.stages * sum(self._tile_rows) + exchanged) * K_TILE_BYTES

        self.wanted_waves = _WAVES_ON_A_SIMD if instruction.on_matrix_cores else 1
        self.waves_on_a_simd = self._waves_beside(self._shared_bytes)
        # What a lane may then use.
        self.registers = self._target.registers_for(instruction, self.waves_on_a_simd * SIMDS_PER_UNIT)

        # A wave's queries stay in its registers, or lie in shared memory, or are loaded again in each step.
        strips = tiling.rows // (tiling.waves * instruction.rows)
        queries = strips * self._steps * instruction.left_vectors * _VECTOR_REGISTERS
        is_too_many = bool(instruction.flushing) and queries > _MOST_FLUSHED_QUERY_REGISTERS
        self.keeps_queries = self._has_the_registers(queries) and not is_too_many
        with_queries = self._shared_bytes + tiling.rows * problem.k_tiles * K_TILE_BYTES
        is_crowded = (
            with_queries > self._target.tile_bytes or self._waves_beside(with_queries) < self.waves_on_a_simd
        )
        self.reloads_queries = is_crowded and not self.keeps_queries

    @property
    def fits(self) -> bool:
        vectors = [rows * K_TILE_VECTORS for rows in self._tile_rows]
        # Each thread has a whole vector to load, and the same number to copy.
        is_even = self.tiling.stager != "async" or not any(n % self._threads for n in vectors)
        return (
            is_even
            and min(self._problem.keys_in_a_k_tile * K_TILE_VECTORS, *vectors) >= self._threads
            and self._shared_bytes <= self._target.tile_bytes
            and self._has_the_registers(0)
        )

    @property
    def loaded_rows(self) -> int:
        """How many rows of K tiles pass through registers in a step."""
        problem, copies = self._problem, self.tiling.stager == "async"
        factors = problem.k, problem.v_by_key if problem.transposes_values else problem.v
        are_copied = (
            copies and can_be_copied(problem.fused, x, problem.instruction.operand) for x in factors
        )
        return sum(rows for rows, is_copied in zip(self._tile_rows, are_copied) if not is_copied)

    @property
    def waits_for_lds(self) -> bool:
        """Only AMD's rates are weighed."""
        problem, instruction, rates = self._problem, self._problem.instruction, self._target.rates
        if not (self._target.capacity and rates and instruction.on_matrix_cores):
            return False
        depth = instruction.vectors_deep * VECTOR_BYTES // instruction.operand.itemsize
        elements = problem.keys_in_a_k_tile * (self._steps * depth + self._columns)
        reads = (
            self._threads
            * instruction.right_vectors
            * VECTOR_BYTES
            * elements
            // (instruction.columns * depth)
        )
        lds = reads / rates.shared_reads + sum(self._tile_rows) * K_TILE_BYTES / rates.shared_writes
        matrix = 2 * self.tiling.rows * elements / (rates.flops.get(problem.operand) or rates.flops["f32"])
        return lds > _MOST_LDS_TIME * matrix

    def _has_the_registers(self, queries: int) -> bool:
        """With so many of them holding queries."""
        problem, tiling, instruction = self._problem, self.tiling, self._problem.instruction
        scores, sums = (tiling.rows * n // self._threads for n in (problem.keys_in_a_k_tile, self._columns))
        loads = self.loaded_rows * K_TILE_VECTORS * _VECTOR_REGISTERS // self._threads
        # Loads that wait for the end of a step take the place of its scores.
        needed = queries + (scores + loads if tiling.loads_early else max(scores, loads)) + _OTHER_REGISTERS
        if (capacity := self._target.capacity) is None:
            return sums + needed <= self.registers
        # ptxas makes do with less than LLVM, which holds scores and weights side by side.
        needed += max(2 * scores - 56, 8) + _MORE_WITHOUT_MATRIX_CORES * (not instruction.on_matrix_cores)
        needed += math.ceil(scores * problem.registers_for_a_bias)
        # Many loads in flight have as many addresses.
        needed += max(loads - 32, 0) // 2 * tiling.loads_early
        if problem.op.score_operands and divisor(problem.k.rows) % 4:
            # A mask of the keys then loads element by element.
            needed += problem.keys_in_a_k_tile * instruction.rows // self._target.wave_size
        if instruction.swap_halves and queries:
            # Operands take eight registers in a row, which leaves gaps.
            needed += 24
        if instruction.flushing:
            # The queries and a step's operands have scaled copies.
            needed += queries + self._columns * 3 // 4
        if capacity.sum_registers:
            return needed <= capacity.vector_registers // self.waves_on_a_simd
        return sums + needed <= self.registers

    def _waves_beside(self, shared_bytes: int) -> int:
        """On one SIMD: as many as are wanted, if workgroups with so much shared memory leave the room."""
        capacity, own = self._target.capacity, self.tiling.waves // SIMDS_PER_UNIT
        workgroups = (capacity.shared_bytes if capacity else self._target.tile_bytes) // shared_bytes
        return max(min(workgroups * own, self.wanted_waves), own)
