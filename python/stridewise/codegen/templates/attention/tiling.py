"""The tilings that an attention can have on a chip. Rows are queries, and columns those of the values."""

from collections.abc import Iterator
from dataclasses import replace

from stridewise.codegen.templates.attention.problem import AttentionProblem
from stridewise.codegen.templates.mainloop.loop import Tiling
from stridewise.codegen.templates.mainloop.stagers import can_be_copied
from stridewise.codegen.templates.mainloop.tiles import K_TILE_BYTES, K_TILE_VECTORS
from stridewise.codegen.variants import Option
from stridewise.support.sizes import greatest, usual
from stridewise.targets.target import VECTOR_BYTES
from stridewise.targets.wgmma import Wgmma

_WAVES = 4
# Wider values are shared among workgroups, each of which computes the scores again.
_FEWEST_COLUMNS, _MOST_COLUMNS = 32, 256
# From here on, steps of twice the keys repay what they waste at the ends.
_MANY_KEYS = 1024
# Two warpgroups with so many stages take turns.
STAGES_FOR_TURNS = 3
_MOST_QUERY_VECTORS_KEPT = 8
# For addresses, operands and the softmax's state.
_OTHER_REGISTERS = 56


def tiling_options(problem: AttentionProblem) -> list[Option[Tiling]]:
    """Twice the rows share each tile of keys, once there are enough workgroups to fill the chip that way."""
    target, queries = problem.fused.builder.target, problem.q.rows
    small, large = (Option(_ranked_tilings(problem, fills)) for fills in (False, True))
    if small.ranked[0] == large.ranked[0]:
        return [small]
    rows, matrices = small.ranked[0].rows, problem.batch * problem.pieces
    fills = queries > rows, matrices * queries >= 3 * rows * target.compute_units // 2
    return [large._replace(conditions=fills), small]


def keeps_queries(problem: AttentionProblem, tiling: Tiling) -> bool:
    """Whether a wave's queries stay in its registers."""
    instruction = problem.instruction
    steps = -(-problem.q.depth * instruction.operand.itemsize // VECTOR_BYTES // instruction.vectors_deep)
    vectors = steps * len(instruction.vectors(0)) * len(instruction.left_rows(0))
    return vectors * tiling.rows // (tiling.waves * instruction.rows) <= _MOST_QUERY_VECTORS_KEPT


def stages_queries(problem: AttentionProblem, tiling: Tiling) -> bool:
    """Whether they lie in shared memory instead. Otherwise each step loads them again."""
    nbytes = _shared_bytes(problem, tiling) + tiling.rows * problem.k_tiles * K_TILE_BYTES
    return not keeps_queries(problem, tiling) and nbytes <= problem.fused.builder.target.tile_bytes


def _ranked_tilings(problem: AttentionProblem, fills: bool) -> list[Tiling]:
    fused, factors = problem.fused, (problem.q, problem.k, problem.v.transposed())
    wgmma = fused.builder.target.warpgroup_instructions.get(problem.operand)
    is_copied = wgmma and all(can_be_copied(fused, x, wgmma.operand) for x in factors)
    by_warpgroups = _warpgroup_tilings(problem, wgmma, fills) if wgmma and is_copied else ()
    return list(
        dict.fromkeys([*by_warpgroups, *_wave_tilings(problem, fills), *_wave_tilings(problem, not fills)])
    )


def _warpgroup_tilings(problem: AttentionProblem, wgmma: Wgmma, fills: bool) -> Iterator[Tiling]:
    """The softmax must overlap other products: of other workgroups, or of a warpgroup that takes turns."""
    target, side = problem.fused.builder.target, K_TILE_BYTES // wgmma.operand.itemsize
    columns = min(-(-problem.v.rows // wgmma.columns) * wgmma.columns, _MOST_COLUMNS)
    head = max(problem.q.depth, columns)
    has_many_keys = (greatest if fills or problem.pieces > 1 else usual)(problem.k.rows) >= _MANY_KEYS
    # (warpgroups, K tiles, stages)
    if head <= side:
        shapes = [(1, 1 + has_many_keys, 2 if fills or has_many_keys else 4), (1, 1, 2), (2, 1, 2)]
    elif not fills:
        # Nothing else keeps loads in flight.
        shapes = [(1, 1, 3), (1, 1, 2)]
    elif head <= 3 * side // 2 or head > 2 * side:
        shapes = [(2, 1, 2), (1, 1, 2)]
    else:
        shapes = [(1, 1, 2), (2, 2, 2)]
        shapes.insert(0 if _repays_turns(problem) else 1, (2, 2, STAGES_FOR_TURNS))
    for warpgroups, k_tiles, stages in shapes:
        rows, keys = warpgroups * wgmma.rows, k_tiles * side
        stages = min(stages, greatest(problem.key_tiles(keys)))
        k_tile_rows = stages * keys * (problem.k_tiles + -(-columns // side)) + rows * problem.k_tiles
        if k_tile_rows * K_TILE_BYTES <= target.tile_bytes:
            yield Tiling(rows, columns, warpgroups * _WAVES, 1, k_tiles, stages, "async", "warpgroup")


def _repays_turns(problem: AttentionProblem) -> bool:
    """Such a workgroup has its unit to itself, so nothing hides its start and its end."""
    op, keys = problem.op, greatest(problem.k.rows)
    # Beside a bias, reading each key half as often counts for more.
    has_a_bias = not op.key_ranges and any(map(problem.is_loaded_in_full, op.score_operands))
    return op.window_of_keys.before is None and keys > (1 if has_a_bias else 3) * _MANY_KEYS


def _wave_tilings(problem: AttentionProblem, fills: bool) -> Iterator[Tiling]:
    """More rows read each key less often: from memory, and from LDS too if one wave has them."""
    target, instruction = problem.fused.builder.target, problem.instruction
    # (waves, strips of queries for each)
    shapes = [(_WAVES, 2), (2 * _WAVES, 1)] * fills + [(_WAVES, 1)]
    fitting: list[Tiling] = []
    for columns in _widths(problem.v.rows):
        tilings = (Tiling(waves * strips * instruction.rows, columns, waves, 1) for waves, strips in shapes)
        if fitting := [x for x in tilings if _fits(problem, x)]:
            break
    # There is always one, even if it spills.
    fitting = fitting or [Tiling(_WAVES * instruction.rows, _FEWEST_COLUMNS, _WAVES, 1)]
    timed = (replace(x, loads_early=_spare_registers(problem, x, loads_early=True) >= 0) for x in fitting)
    for single in sorted(timed, key=lambda x: not x.loads_early):
        yield single
        if _shared_bytes(problem, double := replace(single, stages=2)) <= target.tile_bytes:
            yield double
            if target.async_copy:
                yield replace(double, stager="async")


def _widths(columns: int) -> list[int]:
    """Of a workgroup's even share of the values' columns, widest first."""
    units = -(-columns // _FEWEST_COLUMNS)
    shares = {-(-units // -(-units // most)) for most in range(1, _MOST_COLUMNS // _FEWEST_COLUMNS + 1)}
    return [share * _FEWEST_COLUMNS for share in sorted(shares, reverse=True)]


def _fits(problem: AttentionProblem, tiling: Tiling) -> bool:
    target = problem.fused.builder.target
    vectors = min(problem.keys_in_a_k_tile, tiling.columns) * K_TILE_VECTORS
    return (
        vectors >= tiling.waves * target.wave_size
        and _spare_registers(problem, tiling, loads_early=False) >= 0
        and _shared_bytes(problem, tiling) <= target.tile_bytes
    )


def _stage_bytes(problem: AttentionProblem, tiling: Tiling) -> int:
    return (problem.k_tiles * problem.keys_in_a_k_tile + tiling.columns) * K_TILE_BYTES


def _shared_bytes(problem: AttentionProblem, tiling: Tiling) -> int:
    exchanged = 0 if problem.instruction.on_matrix_cores else tiling.rows * K_TILE_BYTES
    return tiling.stages * _stage_bytes(problem, tiling) + exchanged


def _spare_registers(problem: AttentionProblem, tiling: Tiling, *, loads_early: bool) -> int:
    """A lane's, by estimate. With more than 256, a wave would have its SIMD to itself."""
    target, instruction = problem.fused.builder.target, problem.instruction
    threads = tiling.waves * target.wave_size
    scores, sums = (tiling.rows * n // threads for n in (problem.keys_in_a_k_tile, tiling.columns))
    queries = tiling.rows * problem.q.depth * instruction.operand.itemsize // 4 // threads
    # Where subnormals are flushed, a scaled copy is kept too.
    queries *= 2 if instruction.flushing else 1
    loads = _stage_bytes(problem, tiling) // 4 // threads
    # Loads that wait for the end of a step take the place of its scores.
    needed = (
        sums
        + queries * keeps_queries(problem, tiling)
        + (scores + loads if loads_early else max(scores, loads))
    )
    # ptxas makes do with less than LLVM, which reads operands far ahead.
    if target.capacity:
        hindrances = bool(instruction.flushing) + (not instruction.chains) + (not instruction.on_matrix_cores)
        needed += scores + _OTHER_REGISTERS // 4 + _OTHER_REGISTERS * hindrances
    return min(target.registers_for(instruction, tiling.waves), 256) - needed - _OTHER_REGISTERS
