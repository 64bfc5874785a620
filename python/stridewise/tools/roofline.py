"""The work in a roofline, which needs the compiler."""

import math

from mlir import ir
from mlir.dialects import func

from stridewise import api
from stridewise.dialects import module as modules
from stridewise.dialects import ops, traffic
from stridewise.dialects.op import Anchor
from stridewise.dialects.tensor_type import shape_of
from stridewise.frontends.graph import Graph
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.plan import Plan
from stridewise.runtime.program import plan_of
from stridewise.runtime.stopwatch import Operands
from stridewise.support import dtypes
from stridewise.support.sizes import usual

GEMM_SIZE = 4096


def flops_of(op: ir.OpView) -> int:
    """Two for each product in a contraction. Other arithmetic counts one for each element that it covers."""
    if isinstance(op, ops.Matmul):
        return 2 * math.prod(shape_of(op.result)) * shape_of(op.operands[0])[-1]
    if isinstance(op, ops.Attention):
        return 2 * math.prod(op.scores_shape) * (shape_of(op.input)[-1] + shape_of(op.result)[-1])
    if isinstance(op, ops.Conv):
        return 2 * math.prod(shape_of(op.result)) * math.prod(shape_of(op.operands[1])[1:])
    if isinstance(op, ops.Recurrence):
        return 2 * op.steps * math.prod(shape_of(op.input)[1:]) * shape_of(op.weight)[-1]
    if isinstance(op, ops.Sort):
        return math.prod(shape_of(op.operands[1]))
    return math.prod(shape_of(op.operands[0])) if isinstance(op, ops.Elementwise | Anchor) else 0


def usual_bytes(kernel: func.FuncOp) -> tuple[list[int], int]:
    """What it reads of each argument, and what it writes, at the usual sizes."""
    reads = [max(usual(count), 0) for count in traffic.bytes_read(kernel)]
    return reads, max(usual(traffic.bytes_written(kernel)), 0)


def products(graph: func.FuncOp, plan: Plan) -> dict[str, tuple[str, int]]:
    """For each of the plan's kernels with matmuls or convolutions, their operand type and their FLOPs."""
    found: dict[str, tuple[str, int]] = {}
    callees = modules.kernels(graph)
    for call, launch in zip(modules.calls(graph), plan.launches, strict=True):
        body = modules.body(callees[call.callee.value])
        if contractions := [op for op in body if isinstance(op, ops.Contraction)]:
            work = contractions[0].operand_name(contractions[0].input), sum(map(flops_of, contractions))
            found |= {variant.kernel: work for variant in launch.every_variant}
    return found


def gemm_flops_per_second(gpu: GpuDevice, operand: str) -> float:
    """What our own kernel reaches on a large square product."""
    precision, dtype = (operand, dtypes.NAMES[dtypes.F32]) if operand == "tf32" else (None, operand)
    g = Graph()
    left, right = (g.input(name, (GEMM_SIZE, GEMM_SIZE), dtype) for name in ("left", "right"))
    g.output("product", left @ g.transpose(right))
    plan = plan_of(api.compile(g, target=gpu.chip, precision=precision))
    module = gpu.load(plan)
    return 2 * GEMM_SIZE**3 / sum(Operands(gpu, each).seconds(module, each) for each in plan.launches)
