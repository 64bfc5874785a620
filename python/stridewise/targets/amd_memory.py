"""AMD's buffer loads, into registers or straight into LDS, and the reads that transpose what lies there."""

import dataclasses
from collections.abc import Callable
from typing import Any

from mlir import ir
from mlir.dialects import amdgpu, arith, rocdl, vector

from stridewise.support import dtypes
from stridewise.targets.primitives import call_intrinsic, pointer_type, register_type
from stridewise.targets.target import VECTOR_BYTES, AsyncCopy, BufferLoads, MatrixInstruction

_DESCRIPTOR_SPACE = 8
# A descriptor's last word, as MLIR's `amdgpu` dialect sets it. The format is ignored, unless it is zero.
_FORMAT = 7 << 12 | 4 << 15
_RDNA_RAW_BOUNDS = 1 << 24 | 3 << 28
_SCOPE = '#llvm.alias_scope<id = "{}", domain = <id = "LDS">>'


def buffer_loads(*, is_rdna: bool) -> BufferLoads:
    def describe(pointer: ir.Value, nbytes: ir.Value) -> ir.Value:
        stride, flags = (
            arith.constant(ir.IntegerType.get_signless(16), 0),
            _word(_FORMAT | _RDNA_RAW_BOUNDS * is_rdna),
        )
        descriptor = pointer_type(_DESCRIPTOR_SPACE)
        return call_intrinsic("llvm.amdgcn.make.buffer.rsrc", descriptor, pointer, stride, nbytes, flags)

    def load(words: ir.Type, descriptor: ir.Value, offset: ir.Value) -> ir.Value:
        return call_intrinsic(
            "llvm.amdgcn.raw.ptr.buffer.load", words, descriptor, offset, _word(0), _word(0)
        )

    def opaque(offset: ir.Value) -> ir.Value:
        """Outside pixel shaders this is a copy. An arithmetic fence crashes LLVM on some uniform values."""
        return call_intrinsic("llvm.amdgcn.softwqm", offset.type, offset)

    return BufferLoads(describe, load, opaque)


def _load_to_lds(destination: ir.Value, descriptor: ir.Value, offset: ir.Value) -> None:
    zero = _word(0)
    copy = rocdl.RawPtrBufferLoadLdsOp(descriptor, destination, _word(VECTOR_BYTES), offset, zero, zero, zero)
    copy.attributes["alias_scopes"] = _scopes("copies")


def with_transposing_reads(mfma: MatrixInstruction) -> MatrixInstruction:
    """Each 16 lanes point to the runs of four rows in a block of 16 rows by four k, and each gets one row."""

    def read(pointer: Callable[[Any, Any], ir.Value], lane: Any, rows: int) -> list[ir.Value]:
        places = (pointer(lane % 4 * 4, lane // 16 * 8 + first + lane % 16 // 4) for first in (0, 4))
        halves = [rocdl.ds_read_tr16_b64(register_type(mfma.operand, 4), place) for place in places]
        for half in halves:
            _mark_read(half)
        return [vector.shuffle(*(half.result for half in halves), list(range(8)))]

    return dataclasses.replace(mfma, read_transposed=read)


def _mark_read(read: ir.OpView) -> None:
    """Otherwise LLVM waits for the next stage's copies before it reads this one."""
    read.attributes["alias_scopes"], read.attributes["noalias_scopes"] = _scopes("reads"), _scopes("copies")


def _scopes(name: str) -> ir.Attribute:
    return ir.ArrayAttr.get([ir.Attribute.parse(_SCOPE.format(name))])


def _word(number: int) -> ir.Value:
    return arith.constant(register_type(dtypes.I32), number)


# A barrier's fence makes LLVM wait for every copy, so a third stage would gain nothing.
LOADS_TO_LDS = AsyncCopy(
    start=_load_to_lds,
    commit_group=lambda: None,
    wait_group=lambda in_flight: amdgpu.MemoryCounterWaitOp(load=0),
    most_stages=2,
    from_buffers=True,
    mark_read=_mark_read,
)
