"""Matmul and implicit-GEMM convolution: chooses a schedule, and emits its kernel."""

import functools

from mlir import ir

from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.prefetching import prefetch_constants
from stridewise.codegen.templates.gemm.block_scaled import ScaledProduct, emit_block_scaled
from stridewise.codegen.templates.gemm.cost import Schedule, schedule_options
from stridewise.codegen.templates.gemm.gated import GatedProblem
from stridewise.codegen.templates.gemm.halo import Halo, Sliding, emit_halo
from stridewise.codegen.templates.gemm.halo_tiling import halos
from stridewise.codegen.templates.gemm.matvec.cost import with_matvec
from stridewise.codegen.templates.gemm.matvec.kernel import emit_matvec
from stridewise.codegen.templates.gemm.matvec.schedule import Matvec, VectorProduct
from stridewise.codegen.templates.gemm.outer import emit_outer
from stridewise.codegen.templates.gemm.persistent import emit_persistent
from stridewise.codegen.templates.gemm.problems import Problem, conv_order, conv_problem, matmul_problem
from stridewise.codegen.templates.gemm.split import Split, emit_split
from stridewise.codegen.templates.gemm.thin import Thin, emit_thin
from stridewise.codegen.templates.gemm.tiled import emit_tiled
from stridewise.codegen.templates.mainloop.loop import Tiling
from stridewise.dialects import ops
from stridewise.dialects.tensor_type import shape_of
from stridewise.support.sizes import known


def has_a_halo(fused: FusedFunction) -> bool:
    """Whether a convolution can load each pixel once, on this chip."""
    op = fused.anchors[0]
    operand = fused.builder.target.multiplied_as(op.operand_name(op.input))
    sliding = Sliding.of(fused, conv_problem(op, conv_order(fused)), operand)
    return sliding is not None and any(halos(sliding, operand, fused.builder.target))


def emit_gemm(fused: FusedFunction) -> None:
    op = fused.anchors[0]
    describe, shape = conv_problem if isinstance(op, ops.Conv) else matmul_problem, shape_of(op.result)
    if gates := fused.gates:
        # A thread's runs must follow the gates' axis, however the results are stored.
        order = sorted(range(len(shape)), key=lambda axis: axis == len(shape) + gates.axis)
        problem: Problem = GatedProblem.of(describe(op, tuple(order)), gates)
    else:
        problem = describe(op, conv_order(fused) if isinstance(op, ops.Conv) else fused.storage_order(shape))
    if scaled := ScaledProduct.of(fused, problem):
        emit_block_scaled(fused, scaled, fused.choose(*scaled.options(fused)))
        return
    operand = fused.builder.target.multiplied_as(op.operand_name(op.input))
    vector = VectorProduct.of(fused, problem, operand)
    others = functools.partial(schedule_options, fused, problem, operand)
    schedule = fused.choose(*(with_matvec(vector, others) if vector else others()))
    if isinstance(schedule, Matvec):
        assert vector
        emit_matvec(fused, vector, schedule)
        return
    prefetch_constants(fused, _staged_at_once(fused, problem, operand, schedule))
    if isinstance(schedule, Split):
        emit_split(fused, problem, operand, schedule)
    elif isinstance(schedule, Halo):
        sliding = Sliding.of(fused, problem, operand)
        assert sliding
        emit_halo(fused, problem, operand, sliding, schedule)
    elif isinstance(schedule, Thin):
        emit_thin(fused, problem, operand, schedule)
    elif schedule.multiplier == "outer":
        emit_outer(fused, problem, operand, schedule)
    elif schedule.stager == "tma":
        emit_persistent(fused, problem, operand, schedule)
    else:
        emit_tiled(fused, problem, operand, schedule)


def _staged_at_once(
    fused: FusedFunction, problem: Problem, operand: str, schedule: Schedule
) -> list[ir.Value]:
    """The factors, if the stages have room for all of a workgroup's share."""
    if not isinstance(schedule, Tiling) or schedule.stager != "async":
        return []
    fits = known(problem.k_tiles(fused.builder.target.instruction(operand)) <= schedule.stages)
    return [problem.left.value, problem.right.value] if fits else []
