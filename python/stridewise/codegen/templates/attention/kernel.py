"""softmax(score(Q Kᵀ)) V on any chip, without the scores ever reaching memory.

Each wave owns a strip of queries. The main loop walks the tiles of keys that its workgroup's queries can see.
"""

from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.templates.attention.by_outer_products import attend_by_outer_products
from stridewise.codegen.templates.attention.by_warpgroups import attend_by_warpgroups
from stridewise.codegen.templates.attention.by_waves import attend_by_waves
from stridewise.codegen.templates.attention.problem import AttentionProblem
from stridewise.codegen.templates.attention.tiling import tiling_options

_LOOPS = {"wave": attend_by_waves, "outer": attend_by_outer_products, "warpgroup": attend_by_warpgroups}


def emit_attention(fused: FusedFunction) -> None:
    problem = AttentionProblem(fused)
    tiling = fused.choose(*tiling_options(problem))
    _LOOPS[tiling.multiplier](problem, tiling)
