"""Loads through buffer descriptors, into registers or straight into LDS, and the wait for the latter.

docs/simulator.md gives the source of each rule.
"""

from stridewise.errors import Error
from stridewise.simulator import memory
from stridewise.simulator.host_module import LANE, LANE_IN_WAVE, HostModule
from stridewise.simulator.ir_text import Call, Value, stored_bytes

# What stands for LLVM's type on the host: the base pointer, and above it the number of bytes.
DESCRIPTOR = "i128"
# Of a descriptor's last word. With no format, it is unbound.
_FORMAT, _ADDS_LANE, _TYPE = 0x3F << 12, 1 << 23, 3 << 30
_RDNA_BOUNDS_MODE, _RDNA_RAW = 3 << 28, 3 << 28


def describe(module: HostModule, call: Call) -> Value:
    base, stride, nbytes, flags = call.arguments
    word = int(flags.name) if flags.name.lstrip("-").isdigit() else 0
    is_raw = stride.name == "0" and word & _FORMAT and not word & (_ADDS_LANE | _TYPE)
    if not is_raw or word & _RDNA_BOUNDS_MODE != _RDNA_RAW * _is_rdna(module):
        raise Error("only descriptors of raw buffers, with a format and a bounds check, can be simulated")
    count = module.cast("zext", module.cast("trunc", nbytes, "i32"), DESCRIPTOR)
    upper = module.compute(DESCRIPTOR, f"shl {count}, 64")
    return module.compute(DESCRIPTOR, f"or {upper}, {module.cast('ptrtoint', base, DESCRIPTOR).name}")


def load(module: HostModule, call: Call) -> Value:
    descriptor, offset, scalar_offset, _ = call.arguments
    loaded = _fetch(module, descriptor, offset, scalar_offset, stored_bytes(call.type))
    return module.compute(call.type, f"load {call.type}, {loaded}, align 1")


def load_to_lds(module: HostModule, call: Call) -> None:
    descriptor, base, nbytes, offset, scalar_offset, immediate, _ = call.arguments
    size = int(nbytes.name)
    if size not in (4, 16):
        raise Error(f"{call.callee} can be simulated only for 4 or 16 bytes a lane")
    # The base goes into a scalar register, and each lane writes after the one before it.
    module.meet(call.callee, "sw_readfirstlane", module.cast("ptrtoint", base, "i64"))
    first = module.cast("inttoptr", module.result_of_meeting("i64"), "ptr")
    own = module.compute("ptr", f"getelementptr [{size} x i8], {first}, {LANE_IN_WAVE}")
    destination = module.compute("ptr", f"getelementptr i8, {own}, {immediate}")
    offset = module.compute("i32", f"add {offset}, {immediate.name}")
    loaded = _fetch(module, descriptor, offset, scalar_offset, size)
    module.note_access(destination, size, writes=True)
    module.call("void", "sw_start_copy", LANE, destination, size, loaded)


def wait(module: HostModule, call: Call) -> None:
    """Only gfx9 has loads to LDS that we simulate, and its vmcnt is in bits 0 to 3, 14 and 15."""
    counts = int(call.arguments[0].name)
    module.call("void", "sw_await_copies", LANE, counts & 15 | counts >> 10 & 48)


def read_transposed(module: HostModule, call: Call) -> Value:
    """Four 16-bit elements for each lane."""
    own = module.compute("i64", memory.load(module, "i64", call.arguments[0], 8))
    module.meet(call.callee, "sw_transpose_16_bits", own)
    return module.result_of_meeting(call.type)


def _fetch(module: HostModule, descriptor: Value, offset: Value, scalar_offset: Value, size: int) -> Value:
    """A pointer to what the lane gets."""
    base = module.cast("inttoptr", module.cast("trunc", descriptor, "i64"), "ptr")
    nbytes = module.cast("trunc", module.compute(DESCRIPTOR, f"lshr {descriptor}, 64"), "i64")
    offset, scalar_offset = (module.cast("zext", x, "i64") for x in (offset, scalar_offset))
    if _is_rdna(module):
        offset = module.compute("i64", f"add {offset}, {scalar_offset.name}")
    else:
        # Here the check leaves the scalar offset out.
        base = module.compute("ptr", f"getelementptr i8, {base}, {scalar_offset}")
    loaded = module.temporary(f"<{size} x i8>")
    module.note_access(
        module.call("ptr", "sw_load_from_buffer", LANE, base, nbytes, offset, size, loaded),
        size,
        writes=False,
    )
    return loaded


def _is_rdna(module: HostModule) -> bool:
    return module.chip.startswith("gfx1")
