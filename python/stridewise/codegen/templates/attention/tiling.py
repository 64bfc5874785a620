"""The tilings that an attention can have on a chip. Rows are queries, and columns those of the values."""

from collections.abc import Iterator

from stridewise.codegen.templates.attention.by_outer_products import outer_tilings
from stridewise.codegen.templates.attention.problem import MOST_COLUMNS, AttentionProblem
from stridewise.codegen.templates.attention.wave_tilings import wave_tilings
from stridewise.codegen.templates.mainloop.loop import Tiling
from stridewise.codegen.templates.mainloop.stagers import can_be_copied
from stridewise.codegen.templates.mainloop.tiles import K_TILE_BYTES
from stridewise.codegen.variants import Option
from stridewise.support.sizes import greatest, usual
from stridewise.targets.wgmma import Wgmma

_WAVES = 4
# From here on, steps of twice the keys repay what they waste at the ends.
_MANY_KEYS = 1024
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
    has_many_keys = (greatest if fills or problem.pieces > 1 else usual)(problem.k.rows) >= _MANY_KEYS
    # (warpgroups, K tiles, stages)
    if head <= side:
        shapes = [(1, 1 + has_many_keys, 2 if fills or has_many_keys else 4), (1, 1, 2), (2, 1, 2)]
    elif not fills:
        # Nothing else keeps loads in flight.
        shapes = [(1, 1, 3), (1, 1, 2)]
    elif head <= 3 * side // 2:
        shapes = [(2, 1, 2), (1, 1, 2)]
    else:
        is_wide = head > 2 * side
        shapes = [(2, 1, 2), (1, 1, 2)] if is_wide else [(1, 1, 2), (2, 2, 2)]
        shapes.insert(0 if _repays_turns(problem) else 1, (2, 1 if is_wide else 2, STAGES_FOR_TURNS))
    for warpgroups, k_tiles, stages in shapes:
        rows, keys = warpgroups * wgmma.rows, k_tiles * side
        stages = min(stages, greatest(problem.key_tiles(keys)))
        k_tile_rows = stages * keys * (problem.k_tiles + -(-columns // side)) + rows * problem.k_tiles
        if k_tile_rows * K_TILE_BYTES <= target.tile_bytes:
            yield Tiling(rows, columns, warpgroups * _WAVES, 1, k_tiles, stages, "async", "warpgroup")


def _repays_turns(problem: AttentionProblem) -> bool:
    """Such a workgroup has its unit to itself, so nothing hides its start and its end."""
    (before, after, _), keys = problem.op.window_of_keys, greatest(problem.k.rows)
    sees_half = after is not None or problem.op.key_ranges
    return before is None and keys >= _MANY_KEYS // (1 if sees_half else 2)
