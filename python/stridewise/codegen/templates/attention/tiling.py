"""The tilings that an attention can have on a chip. Rows are queries, and columns those of the values."""

from collections.abc import Iterator
from dataclasses import replace

from stridewise.codegen.templates.attention.problem import AttentionProblem
from stridewise.codegen.templates.mainloop.loop import Tiling
from stridewise.codegen.templates.mainloop.stagers import can_be_copied
from stridewise.codegen.templates.mainloop.tiles import K_TILE_BYTES
from stridewise.codegen.variants import Option
from stridewise.support.sizes import greatest, usual

_WAVES = 4
# Wider values are shared among workgroups, each of which computes the scores again.
_MOST_COLUMNS = 128


def tiling_options(problem: AttentionProblem) -> list[Option[Tiling]]:
    """Two warpgroups share each tile of keys, once there are enough workgroups to fill the chip that way."""
    target, queries = problem.fused.builder.target, problem.q.rows
    alone, sharing = (Option(list(_ranked_tilings(problem, warpgroups))) for warpgroups in (1, 2))
    if alone == sharing:
        return [alone]
    rows = alone.ranked[0].rows
    fills = queries > rows, problem.batch * queries >= 4 * rows * target.compute_units
    return [sharing._replace(conditions=fills), alone]


def _ranked_tilings(problem: AttentionProblem, warpgroups: int) -> Iterator[Tiling]:
    q, k, v, target = problem.q, problem.k, problem.v.transposed(), problem.fused.builder.target
    instruction, wgmma = (
        target.instruction(problem.operand),
        target.warpgroup_instructions.get(problem.operand),
    )
    keys = K_TILE_BYTES // instruction.operand.itemsize
    head = max(q.depth, v.depth)
    if wgmma and all(can_be_copied(problem.fused, x, wgmma.operand) for x in (q, k, v)):
        columns = min(-(-v.depth // wgmma.columns) * wgmma.columns, 2 * _MOST_COLUMNS)
        k_tiles = 2 if warpgroups == 2 and keys < head <= 2 * keys and usual(k.rows) >= 1024 else 1
        stages = min(-(-greatest(k.rows) // (keys * k_tiles)), 4 if head <= keys else 2)
        shape = warpgroups * wgmma.rows, columns, warpgroups * _WAVES, 1
        yield Tiling(*shape, k_tiles, stages, stager="async", multiplier="warpgroup")

    # Lanes that each hold whole rows of an instruction's operands have fewer registers for the rest.
    spare, rows = target.registers // (1 if instruction.chains else 2), _WAVES * instruction.rows
    most_columns = _MOST_COLUMNS // (1 if instruction.chains and q.depth <= _MOST_COLUMNS else 2)
    columns = min(-(-v.depth // 32) * 32, most_columns)
    stage_bytes = (-(-q.depth // keys) * keys + columns) * K_TILE_BYTES
    loads_early = stage_bytes // 4 // (_WAVES * target.wave_size) < spare // 4
    yield (single := Tiling(rows, columns, _WAVES, 1, loads_early=loads_early))
    if 2 * stage_bytes + (0 if instruction.chains else rows * K_TILE_BYTES) <= target.tile_bytes:
        yield replace(single, stages=2)
        if target.async_copy:
            yield replace(single, stages=2, stager="async")
