"""The tilings that an attention can have on a chip. Rows are queries, and columns those of the values."""

from collections.abc import Iterator

from stridewise.codegen.templates.attention.by_outer_products import outer_tilings
from stridewise.codegen.templates.attention.problem import MOST_COLUMNS, AttentionProblem
from stridewise.codegen.templates.attention.wave_tilings import wave_tilings
from stridewise.codegen.templates.mainloop.loop import Tiling
from stridewise.codegen.templates.mainloop.stagers import can_be_copied
from stridewise.codegen.templates.mainloop.tiles import K_TILE_BYTES
from stridewise.codegen.variants import Option
from stridewise.support.sizes import divisor, greatest, known, usual
from stridewise.targets.target import SECTOR_BYTES
from stridewise.targets.wgmma import Wgmma

_WAVES = 4
# From here on, steps of twice the keys repay what they waste at the ends.
_MANY_KEYS, _MANY_KEYS_IF_IDLE = 1024, 384
# Two warpgroups with so many stages take turns.
STAGES_FOR_TURNS = 3


def tiling_options(problem: AttentionProblem) -> list[Option[Tiling]]:
    """Twice the rows share each tile of keys, once there are enough workgroups to fill the chip that way."""
    target, queries = problem.fused.builder.target, problem.q.rows
    for_few, for_many = (_ranked_tilings(problem, fills) for fills in (False, True))
    small, large = (Option(list(dict.fromkeys(x))) for x in (for_few + for_many, for_many + for_few))
    if small.ranked[0] == large.ranked[0]:
        return [small]
    rows, matrices = max(small.ranked[0].rows, large.ranked[0].rows // 2), problem.batch * problem.pieces
    fills = queries > rows, matrices * queries >= 3 * rows * target.compute_units // 2
    return [large._replace(conditions=fills), small]


def _ranked_tilings(problem: AttentionProblem, fills: bool) -> list[Tiling]:
    if problem.op.weigh:
        return list(wave_tilings(problem, fills))
    fused, factors = problem.fused, (problem.q, problem.k, problem.v_by_key)
    wgmma = fused.builder.target.warpgroup_instructions.get(problem.operand)
    is_copied = wgmma and all(can_be_copied(fused, x, wgmma.operand) for x in factors)
    by_warpgroups = _warpgroup_tilings(problem, wgmma, fills) if wgmma and is_copied else ()
    return [*by_warpgroups, *(outer_tilings(problem) if fills else ()), *wave_tilings(problem, fills)]


def _warpgroup_tilings(problem: AttentionProblem, wgmma: Wgmma, fills: bool) -> Iterator[Tiling]:
    """The softmax must overlap other products: of other workgroups, or of a warpgroup that takes turns."""
    target, side = problem.fused.builder.target, K_TILE_BYTES // wgmma.operand.itemsize
    columns = min(-(-problem.v.rows // wgmma.columns) * wgmma.columns, MOST_COLUMNS)
    head = max(problem.q.depth, columns)
    for warpgroups, k_tiles, stages in _warpgroup_shapes(problem, wgmma, head, fills):
        rows, keys = warpgroups * wgmma.rows, k_tiles * side
        stages = min(stages, greatest(problem.key_tiles(keys)))
        k_tile_rows = stages * keys * (problem.k_tiles + -(-columns // side)) + rows * problem.k_tiles
        if k_tile_rows * K_TILE_BYTES <= target.tile_bytes:
            yield Tiling(rows, columns, warpgroups * _WAVES, 1, k_tiles, stages, "async", "warpgroup")


def _warpgroup_shapes(
    problem: AttentionProblem, wgmma: Wgmma, head: int, fills: bool
) -> list[tuple[int, int, int]]:
    """As (warpgroups, K tiles, stages), best first."""
    side, units = K_TILE_BYTES // wgmma.operand.itemsize, problem.fused.builder.target.compute_units
    keys = (greatest if fills or problem.pieces > 1 else usual)(problem.k.rows)
    has_many_keys = keys >= (_MANY_KEYS if fills or problem.pieces > 1 else _MANY_KEYS_IF_IDLE)
    tiles = -(-problem.q.rows // (wgmma.rows << fills))
    is_one_round = known(problem.batch * problem.pieces * tiles <= units)
    if head <= side:
        wastes_none = not fills and problem.pieces == 1 and known(problem.key_tiles(side) % 2 == 0)
        k_tiles = 1 + (has_many_keys or wastes_none)
        shapes = [(1, k_tiles, 2 if fills or keys >= _MANY_KEYS else 5 - k_tiles), (1, 1, 2), (2, 1, 2)]
        if fills and problem.q.depth * wgmma.operand.itemsize % SECTOR_BYTES:
            # Such rows load slowly, so more queries share them. Masks on 128 keys take too many registers.
            is_plain = not problem.op.score_operands and divisor(problem.k.rows) % (2 * side) == 0
            shapes.insert(0, (2, 1 + is_plain, 2))
        return shapes
    is_wide = head > 2 * side
    if not fills:
        # Nothing else keeps loads in flight.
        return [(1, 2, 3)] * (has_many_keys and is_one_round and not is_wide) + [(1, 1, 3), (1, 1, 2)]
    is_narrow = head <= 3 * side // 2
    shapes = [(2, 1, 2), (1, 1, 2)] if is_wide or is_narrow else [(1, 1, 2), (2, 2, 2)]
    if is_one_round or not is_narrow:
        shapes.insert(0 if _repays_turns(problem) else 1, (2, 1 if is_wide else 2, STAGES_FOR_TURNS))
    return shapes


def _repays_turns(problem: AttentionProblem) -> bool:
    """Such a workgroup has its unit to itself, so nothing hides its start and its end."""
    (before, after, _), keys = problem.op.window_of_keys, greatest(problem.k.rows)
    sees_half = after is not None or problem.op.key_ranges
    return before is None and keys >= _MANY_KEYS // (1 if sees_half else 2)
