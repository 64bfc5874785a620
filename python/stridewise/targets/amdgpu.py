"""AMD's back end: lowering through ROCDL, and linking into an HSACO."""

import re
from collections.abc import Sequence

import llvmlite.binding as llvm
from mlir import ir
from mlir.dialects import amdgpu, arith, rocdl
from mlir.dialects import llvm as llvm_dialect

from stridewise.support import linker
from stridewise.support.code_object import embed_bitcode, read_metadata
from stridewise.targets.primitives import call_intrinsic
from stridewise.targets.target import Backend

# Version 6, the default, would need ROCm 6.3.
_CODE_OBJECT_VERSION_5 = """
!llvm.module.flags = !{!900000}
!900000 = !{i32 1, !"amdhsa_code_object_version", i32 500}
"""


class AmdGpu(Backend):
    triple = "amdgcn-amd-amdhsa"
    # With the 16-bit halves of registers that it uses on RDNA3, LLVM 22 crashes on some bf16 selects.
    features = "-real-true16"
    private_memory = 5
    flushing_exp2 = "amdgcn.exp2"
    flushing_reciprocal = "amdgcn.rcp"
    lowering = "convert-scf-to-cf,convert-gpu-to-rocdl{chipset=CHIP},convert-vector-to-llvm"

    def barrier(self) -> None:
        # As `amdgpu.lds_barrier`, except that on gfx908 that one becomes inline assembly.
        _fence_lds(llvm_dialect.AtomicOrdering.release)
        # LLVM 22 drops the fence's own wait at the top of a loop, if nothing is pending on the way in.
        amdgpu.MemoryCounterWaitOp(ds=0)
        rocdl.SBarrierOp()
        _fence_lds(llvm_dialect.AtomicOrdering.acquire)

    def scheduling_barrier(self) -> None:
        rocdl.SchedBarrier(0)

    def in_any_lane(self, flag: ir.Value, wave_size: int) -> ir.Value:
        lanes = call_intrinsic("llvm.amdgcn.ballot", ir.IntegerType.get_signless(wave_size), flag)
        return arith.cmpi(arith.CmpIPredicate.ne, lanes, arith.constant(lanes.type, 0))

    def keep_order(self) -> None:
        self.scheduling_barrier()

    def uniform(self, word: ir.Value) -> ir.Value:
        return call_intrinsic("llvm.amdgcn.readfirstlane", word.type, word)

    def and_or(self, word: ir.Value, mask: ir.Value, bits: ir.Value) -> ir.Value:
        """Before RDNA it takes only one constant. Adding a count of no lanes puts one in a register."""
        in_register = call_intrinsic("llvm.amdgcn.mbcnt.lo", bits.type, arith.constant(bits.type, 0), bits)
        return super().and_or(word, mask, in_register)

    def most_blocks(self, threads: int) -> int:
        # The dispatch packet counts threads, in 32 bits.
        return ((1 << 32) - 1) // threads

    def optimize(self, llvm_ir: str, chip: str) -> llvm.ModuleRef:
        return super().optimize(llvm_ir + _CODE_OBJECT_VERSION_5, chip)

    def object_code(self, module: llvm.ModuleRef, chip: str) -> bytes:
        return self.machine(chip).emit_object(module)

    def spills(self, code: bytes | str) -> tuple[int, int]:
        if isinstance(code, str):
            fields = "vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size"
            vector, scalar, scratch = (sum(map(int, re.findall(rf"\.{x}: +(\d+)", code))) for x in fields)
        else:
            (kernel,) = read_metadata(code).kernels.values()
            vector, scalar, scratch = kernel.vgpr_spills, kernel.sgpr_spills, kernel.scratch_bytes
        # LLVM may set scratch memory aside for scalar registers, and then report no spill.
        return vector, scalar + scratch // 4

    def occupancy_attributes(self, waves: int) -> dict[str, ir.Attribute]:
        return {"rocdl.waves_per_eu": ir.IntegerAttr.get(ir.IntegerType.get_signless(32), waves)}

    def link(self, objects: Sequence[bytes], bitcode: dict[str, bytes], chip: str) -> bytes:
        objects = objects or [self.object_code(self.optimize("", chip), chip)]
        return embed_bitcode(linker.link(objects), bitcode)


def _fence_lds(ordering: llvm_dialect.AtomicOrdering) -> None:
    """Leaves global loads in flight."""
    fence = llvm_dialect.FenceOp(ordering, syncscope="workgroup")
    fence.attributes["llvm.mmra"] = ir.Attribute.parse('#llvm.mmra_tag<"amdgpu-synchronize-as":"local">')
