"""MLIR types and calls that every target shares."""

from collections.abc import Sequence

import numpy as np
from mlir import ir
from mlir.dialects import llvm, vector

from stridewise.support import dtypes

# AMDGPU and NVPTX number these address spaces alike.
GLOBAL_MEMORY = 1
SHARED_MEMORY = 3

_FLOAT_TYPES = {"f16": ir.F16Type, "bf16": ir.BF16Type, "f32": ir.F32Type, "f64": ir.F64Type}


def register_type(dtype: np.dtype, width: int = 1) -> ir.Type:
    if dtypes.is_float(dtype):
        scalar = _FLOAT_TYPES[dtypes.NAMES[dtype]].get()
    else:
        scalar = ir.IntegerType.get_signless(1 if dtype == dtypes.BOOL else 8 * dtype.itemsize)
    return scalar if width == 1 else ir.VectorType.get([width], scalar)


def pointer_type(address_space: int) -> ir.Type:
    return llvm.PointerType.get(address_space)


def call_intrinsic(name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    """The `math` dialect would lower to calls into a device library, which we do not link."""
    return llvm.CallIntrinsicOp(result, name, list(operands), [], []).result


def assembly(
    text: str, constraints: str = "", operands: Sequence[ir.Value] = (), result: ir.Type | None = None
) -> ir.OpView:
    """Inline assembly, across which no access to memory moves."""
    clobbers = ",".join(filter(None, [constraints, "~{memory}"]))
    return llvm.InlineAsmOp(result, list(operands), text, clobbers, has_side_effects=True)


def shared_address(shared: ir.Value) -> ir.Value:
    return llvm.ptrtoint(register_type(dtypes.I32), shared)


def compute_by_now(values: Sequence[ir.Value]) -> None:
    """Keeps LLVM from moving their arithmetic on to where they are used. It emits no instruction."""
    for value in values:
        llvm.CallIntrinsicOp(None, "llvm.fake.use", [value], [], [])


def pieces(whole: ir.Value, width: int) -> list[ir.Value]:
    """Cuts a vector into shorter ones, or into scalars."""
    starts = range(0, whole.type.shape[0], width)
    if width == 1:
        return [vector.extract(whole, [], [start]) for start in starts]
    return [vector.shuffle(whole, whole, list(range(start, start + width))) for start in starts]
