"""Matmul and implicit-GEMM convolution: chooses a schedule, and emits its kernel."""

from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.templates.gemm.cost import schedule_options
from stridewise.codegen.templates.gemm.persistent import emit_persistent
from stridewise.codegen.templates.gemm.problems import conv_problem, matmul_problem
from stridewise.codegen.templates.gemm.split import Split, emit_split
from stridewise.codegen.templates.gemm.tiled import emit_tiled
from stridewise.dialects import ops
from stridewise.dialects.tensor_type import shape_of


def emit_gemm(fused: FusedFunction) -> None:
    (op,) = fused.anchors
    describe = conv_problem if isinstance(op, ops.Conv) else matmul_problem
    problem, operand = describe(op, fused.storage_order(shape_of(op.result))), op.operand_name(op.input)
    schedule = fused.choose(*schedule_options(fused, problem, operand))
    if isinstance(schedule, Split):
        emit_split(fused, problem, operand, schedule)
    elif schedule.stager == "tma":
        emit_persistent(fused, problem, operand, schedule)
    else:
        emit_tiled(fused, problem, operand, schedule)
