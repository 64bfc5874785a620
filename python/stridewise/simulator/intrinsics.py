"""What each intrinsic that the host lacks becomes."""

import dataclasses
import re
from collections.abc import Callable

from stridewise.errors import Error
from stridewise.simulator import buffers, memory, subnormals
from stridewise.simulator.host_module import LANE, LANE_IN_WAVE, WORKGROUP_ID, WORKITEM_ID, HostModule
from stridewise.simulator.ir_text import Call, Value, bit_width, splat, vector_shape, with_element

Handler = Callable[[HostModule, Call], Value | None]

# Hints, by prefix. A split barrier takes effect at its wait.
IGNORED = (
    "llvm.assume",
    "llvm.fake.use",
    "llvm.lifetime.",
    "llvm.prefetch",
    "llvm.experimental.noalias.scope.decl",
    "llvm.amdgcn.sched.",
    "llvm.amdgcn.iglp.opt",
    "llvm.amdgcn.s.setprio",
    "llvm.amdgcn.s.nop",
    "llvm.amdgcn.s.sleep",
    "llvm.amdgcn.s.wait.",
    "llvm.amdgcn.s.barrier.signal(",
)

# The rotate and FFT modes of ds.swizzle start here.
_FIRST_UNSUPPORTED_SWIZZLE = 0xC000
# xf32 keeps 10 of f32's 23 mantissa bits.
_XF32_MASK = -1 << 13


def find_handler(call: Call) -> Handler | None:
    """None means that the host's back end can compile the call as it is."""
    for pattern, handler in _HANDLERS.items():
        if re.fullmatch(pattern, call.callee.removeprefix("llvm.")):
            return handler
    is_generic = call.callee.startswith("llvm.") and not call.callee.startswith("llvm.amdgcn.")
    if not is_generic or any("ptr" in argument.type for argument in call.arguments):
        raise Error(f"it calls {call.callee}, which the simulator does not implement")
    return None


def _coordinate(module: HostModule, call: Call) -> Value:
    coordinates = WORKITEM_ID if "workitem" in call.callee else WORKGROUP_ID
    address = module.compute("ptr", f"getelementptr i32, {coordinates}, i64 {'xyz'.index(call.callee[-1])}")
    return module.compute("i32", f"load i32, {address}")


def _count_lower_lanes(module: HostModule, call: Call) -> Value:
    return module.call("i32", f"sw_mbcnt_{call.callee[-2:]}", LANE_IN_WAVE, *call.arguments)


def _trap(module: HostModule, _: Call) -> None:
    module.call("void", "sw_trap", LANE)


def _float_instruction(module: HostModule, call: Call) -> Value:
    operands = [module.cast("fpext", argument, "float") for argument in call.arguments]
    return module.cast(
        "fptrunc", module.call("float", f"sw_{call.callee.split('.')[2]}", *operands), call.type
    )


def _scale_in_f32(module: HostModule, call: Call) -> Value:
    value, exponent = call.arguments
    wide = module.cast("fpext", value, with_element(call.type, "float"))
    scaled = module.compute(wide.type, f"call {wide.type} @llvm.ldexp({wide}, {exponent})")
    return module.cast("fptrunc", scaled, call.type)


def _shuffle(module: HostModule, call: Call, resolver: str, value: Value, *selectors: Value) -> Value:
    if "ptr" in value.type or bit_width(value.type) > 64:
        raise Error(f"{call.callee} can be simulated only on numbers of up to 64 bits")
    integer = f"i{bit_width(value.type)}"
    operands = (module.cast("bitcast", value, integer), *selectors)
    module.meet(call.callee, resolver, *(module.cast("zext", operand, "i64") for operand in operands))
    return module.cast("bitcast", module.cast("trunc", module.result_of_meeting("i64"), integer), call.type)


def _bpermute(module: HostModule, call: Call) -> Value:
    byte_address, value = call.arguments
    return _shuffle(module, call, "sw_bpermute", value, byte_address)


def _swap_rows(module: HostModule, call: Call) -> Value:
    """The first operand's odd rows of 16 or 32 lanes change places with the second's even rows."""
    row = 16 if "permlane16" in call.callee else 32
    first, second = call.arguments[:2]
    partner = module.compute("i32", f"shl {module.compute('i32', f'xor {LANE_IN_WAVE}, {row}')}, 2")
    is_odd = module.compute("i1", f"icmp ne {module.compute('i32', f'and {LANE_IN_WAVE}, {row}')}, 0")
    given = module.compute("i32", f"select {is_odd}, {first}, {second}")
    taken = _shuffle(module, dataclasses.replace(call, type="i32"), "sw_bpermute", given, partner)
    pair = Value("{ i32, i32 }", "poison")
    for position, (if_odd, if_even) in enumerate([(taken, first), (second, taken)]):
        chosen = module.compute("i32", f"select {is_odd}, {if_odd}, {if_even}")
        pair = module.compute(pair.type, f"insertvalue {pair}, {chosen}, {position}")
    return pair


def _permute_across_rows(module: HostModule, call: Call) -> Value:
    """Each lane reads the lane of the other row of 16 that its four bits of the selectors name."""
    _, value, low, high = call.arguments[:4]
    is_late = module.compute("i1", f"icmp ne {module.compute('i32', f'and {LANE_IN_WAVE}, 8')}, 0")
    selectors = module.compute("i32", f"select {is_late}, {high}, {low}")
    shift = module.compute("i32", f"shl {module.compute('i32', f'and {LANE_IN_WAVE}, 7')}, 2")
    chosen = module.compute("i32", f"and {module.compute('i32', f'lshr {selectors}, {shift.name}')}, 15")
    other_row = module.compute("i32", f"xor {module.compute('i32', f'and {LANE_IN_WAVE}, 48')}, 16")
    source = module.compute("i32", f"or {other_row}, {chosen.name}")
    return _shuffle(module, call, "sw_bpermute", value, module.compute("i32", f"shl {source}, 2"))


def _read_lane(module: HostModule, call: Call) -> Value:
    return _shuffle(module, call, f"sw_{call.callee.split('.')[2]}", *call.arguments)


def _ballot(module: HostModule, call: Call) -> Value:
    module.meet(call.callee, "sw_ballot", module.cast("zext", call.arguments[0], "i64"))
    return module.cast("trunc", module.result_of_meeting("i64"), call.type)


def _swizzle(module: HostModule, call: Call) -> Value:
    value, pattern = call.arguments
    if int(pattern.name) & 0xFFFF >= _FIRST_UNSUPPORTED_SWIZZLE:
        raise Error(f"the rotate and FFT modes of {call.callee} cannot be simulated")
    return _shuffle(module, call, "sw_swizzle", value, pattern)


def _factor_type(call: Call) -> str:
    if "bf16" in call.callee:
        return "bf16"
    return "f16" if "half" in call.arguments[0].type else "f32"


def _factor(module: HostModule, call: Call, operand: Value) -> Value:
    """As the instruction sees it, in f32."""
    wide, name = _widen(module, call, operand), _factor_type(call)
    return subnormals.flush(module, wide, name) if subnormals.flushes(module.chip, name) else wide


def _sum(module: HostModule, call: Call, total: Value) -> Value:
    """As it enters or leaves the instruction."""
    flushes = subnormals.flushes(module.chip, _factor_type(call))
    return subnormals.flush(module, total, "f32") if flushes else total


def _widen(module: HostModule, call: Call, operand: Value) -> Value:
    floats, integers = with_element(operand.type, "float"), with_element(operand.type, "i32")
    if "bf16" in call.callee:
        halves = module.cast("bitcast", operand, with_element(operand.type, "i16"))
        bits = module.compute(integers, f"shl {module.cast('zext', halves, integers)}, {splat(integers, 16)}")
        return module.cast("bitcast", bits, floats)
    if "xf32" in call.callee:
        bits = module.cast("bitcast", operand, integers)
        return module.cast(
            "bitcast", module.compute(integers, f"and {bits}, {splat(integers, _XF32_MASK)}"), floats
        )
    return module.cast("fpext", operand, floats)


def _packed_dot(module: HostModule, call: Call) -> Value:
    a, b, total, clamp = call.arguments
    _require_unclamped(call, clamp)
    a, b, total = _factor(module, call, a), _factor(module, call, b), _sum(module, call, total)
    products = module.compute(a.type, f"fmul {a}, {b.name}")
    return _sum(
        module, call, module.compute("float", f"call float @llvm.vector.reduce.fadd({total}, {products})")
    )


def _multiply(module: HostModule, call: Call, resolver: str) -> Value:
    a, b, accumulator = call.arguments[:3]
    a, b = _factor(module, call, a), _factor(module, call, b)
    module.meet(call.callee, resolver, a, b, _sum(module, call, accumulator))
    return _sum(module, call, module.result_of_meeting(call.type))


def _widen_bytes(module: HostModule, packed: Value, *, signed: bool = True) -> Value:
    count = bit_width(packed.type) // 8
    unpacked = module.cast("bitcast", packed, f"<{count} x i8>")
    return module.cast("sext" if signed else "zext", unpacked, f"<{count} x i32>")


def _multiply_bytes(module: HostModule, call: Call, resolver: str, a: Value, b: Value, total: Value) -> Value:
    """One instruction's products sum to under 2²⁴, so f32 holds them exactly."""
    floats = with_element(call.type, "float")
    factors = (module.cast("sitofp", x, with_element(x.type, "float")) for x in (a, b))
    module.meet(call.callee, resolver, *factors, Value(floats, "zeroinitializer"))
    products = module.cast("fptosi", module.result_of_meeting(floats), call.type)
    return module.compute(call.type, f"add {total}, {products.name}")


def _widen_fp8(module: HostModule, packed: Value) -> Value:
    """CDNA3 has FNUZ, whose bias is 8 and whose NaN is 0x80. Later chips have OCP's format: 7, and 0x7F."""
    is_fnuz, code = _has_fnuz(module), _widen_bytes(module, packed, signed=False)
    integers, floats, flags = (with_element(code.type, element) for element in ("i32", "float", "i1"))
    size = module.compute(integers, f"and {code}, {splat(integers, 0x7F)}")
    sign = module.compute(integers, f"xor {code}, {size.name}")
    # As the top bits of an f16, whose bias is 15.
    shifted = (module.compute(integers, f"shl {x}, {splat(integers, n)}") for x, n in ((size, 7), (sign, 8)))
    bits = module.compute(integers, f"or {next(shifted)}, {next(shifted).name}")
    tested, nan = (code, 0x80) if is_fnuz else (size, 0x7F)
    is_nan = module.compute(flags, f"icmp eq {tested}, {splat(integers, nan)}")
    bits = module.compute(integers, f"select {is_nan}, {integers} {splat(integers, 0x7E00)}, {bits}")
    halves = module.cast(
        "bitcast", module.cast("trunc", bits, with_element(integers, "i16")), with_element(integers, "half")
    )
    scale = module.cast("sitofp", Value(integers, splat(integers, 1 << 15 - (8 if is_fnuz else 7))), floats)
    return module.compute(floats, f"fmul {module.cast('fpext', halves, floats)}, {scale.name}")


def _encode_fp8(module: HostModule, call: Call) -> Value:
    *operands, is_high = call.arguments
    flags = (Value("i32", str(int(x))) for x in (is_high.name == "true", _has_fnuz(module)))
    return module.call("i32", "sw_cvt_pk_fp8", *operands, *flags)


def _has_fnuz(module: HostModule) -> bool:
    return module.chip.startswith("gfx94")


def _multiply_fp8(module: HostModule, call: Call, resolver: str) -> Value:
    a, b, total = call.arguments[:3]
    module.meet(call.callee, resolver, _widen_fp8(module, a), _widen_fp8(module, b), total)
    return module.result_of_meeting(call.type)


def _byte_dot(module: HostModule, call: Call) -> Value:
    *factors, total, clamp = call.arguments
    _require_unclamped(call, clamp)
    a, b = (_widen_bytes(module, x) for x in factors)
    products = module.compute(a.type, f"mul {a}, {b.name}")
    dot = module.compute("i32", f"call i32 @llvm.vector.reduce.add({products})")
    return module.compute("i32", f"add {total}, {dot.name}")


def _require_unclamped(call: Call, clamp: Value) -> None:
    if clamp.name != "false":
        raise Error(f"the clamp modifier of {call.callee} cannot be simulated")


def _mfma(module: HostModule, call: Call) -> Value:
    if any(modifier.name != "0" for modifier in call.arguments[3:]):
        raise Error(f"the cbsz, abid and blgp modifiers of {call.callee} cannot be simulated")
    resolver = "sw_mfma_" + re.findall(r"\d+x\d+x\d+", call.callee)[0]
    if call.callee.endswith("fp8"):
        return _multiply_fp8(module, call, resolver)
    if not call.callee.endswith("i8"):
        return _multiply(module, call, resolver)
    a, b = (_widen_bytes(module, x) for x in call.arguments[:2])
    return _multiply_bytes(module, call, resolver, a, b, call.arguments[2])


def _scaled_mfma(module: HostModule, call: Call) -> Value:
    a, b, total, a_format, b_format, a_byte, a_scale, b_byte, b_scale = call.arguments
    if {a_format.name, b_format.name} - {"0", "1", "4"} or {a_byte.name, b_byte.name} != {"0"}:
        raise Error(f"{call.callee} can be simulated only on fp8 and fp4, with scales in the lowest byte")

    def eight_words(x: Value) -> Value:
        places = ", ".join(f"i32 {n % vector_shape(x.type)[0]}" for n in range(8))
        return module.compute("<8 x i32>", f"shufflevector {x}, {x}, <8 x i32> <{places}>")

    rest = eight_words(module.cast("bitcast", total, "<4 x i32>"))
    for place, word in enumerate((a_scale, b_scale, a_format, b_format), 4):
        rest = module.compute(rest.type, f"insertelement {rest}, {word}, i32 {place}")
    module.meet(call.callee, "sw_mfma_scaled", eight_words(a), eight_words(b), rest)
    return module.result_of_meeting(call.type)


def _wmma_of_bytes(module: HostModule, call: Call) -> Value:
    a_signed, a, b_signed, b, total, clamp = call.arguments
    _require_unclamped(call, clamp)
    resolver = "sw_wmma_gfx11" if bit_width(a.type) == 128 else "sw_wmma_gfx12_bytes"
    a, b = (_widen_bytes(module, x, signed=s.name == "true") for x, s in ((a, a_signed), (b, b_signed)))
    return _multiply_bytes(module, call, resolver, a, b, total)


def _wmma_of_fp8(module: HostModule, call: Call) -> Value:
    return _multiply_fp8(module, call, "sw_wmma_gfx12_bytes")


def _wmma(module: HostModule, call: Call) -> Value:
    holds_whole_rows = vector_shape(call.arguments[0].type)[0] == 16
    return _multiply(module, call, "sw_wmma_gfx11" if holds_whole_rows else "sw_wmma_gfx12")


_HANDLERS: dict[str, Handler] = {
    r"amdgcn\.work(item|group)\.id\.[xyz]": _coordinate,
    r"amdgcn\.wavefrontsize": lambda module, _: Value("i32", str(module.wave_size)),
    r"amdgcn\.mbcnt\.(lo|hi)": _count_lower_lanes,
    r"amdgcn\.softwqm\.i32": lambda _, call: call.arguments[0],
    r"amdgcn\.s\.barrier(\.wait)?": lambda module, call: module.meet(call.callee, None),
    r"amdgcn\.wave\.barrier": lambda module, call: module.meet(call.callee, "sw_wave_barrier"),
    r"amdgcn\.ds\.bpermute": _bpermute,
    r"amdgcn\.permlane(16|32)\.swap": _swap_rows,
    r"amdgcn\.permlanex16\.i32": _permute_across_rows,
    r"amdgcn\.ds\.swizzle": _swizzle,
    r"amdgcn\.ballot\.i(32|64)": _ballot,
    r"amdgcn\.read(first)?lane\.\w+": _read_lane,
    r"amdgcn\.mfma\.f32\.(16x16x4|32x32x2)f32": _mfma,
    r"amdgcn\.mfma\.f32\.(16x16x16|32x32x8)(f16|bf16\.1k)": _mfma,
    r"amdgcn\.mfma\.f32\.(16x16x8|32x32x4)(\.xf32|bf16)": _mfma,
    r"amdgcn\.mfma\.f32\.(16x16x32|32x32x16)\.b?f16": _mfma,
    r"amdgcn\.wmma\.f32\.16x16x16\.b?f16\.v8f32\..+": _wmma,
    r"amdgcn\.mfma\.i32\.16x16x(16|32\.|64\.)i8": _mfma,
    r"amdgcn\.wmma\.i32\.16x16x16\.iu8\.v8i32\..+": _wmma_of_bytes,
    r"amdgcn\.mfma\.f32\.16x16x32\.fp8\.fp8": _mfma,
    r"amdgcn\.wmma\.f32\.16x16x16\.fp8\.fp8\..+": _wmma_of_fp8,
    r"amdgcn\.mfma\.scale\.f32\.16x16x128\.f8f6f4\..+": _scaled_mfma,
    r"amdgcn\.cvt\.pk\.fp8\.f32": _encode_fp8,
    r"amdgcn\.fdot2": _packed_dot,
    r"amdgcn\.sdot4": _byte_dot,
    r"amdgcn\.(rcp|rsq|sqrt|exp2|log|fmed3)\.f(16|32)": _float_instruction,
    r"amdgcn\.make\.buffer\.rsrc\.p8\.p1": buffers.describe,
    r"amdgcn\.raw\.ptr\.buffer\.load\.lds": buffers.load_to_lds,
    r"amdgcn\.raw\.ptr\.buffer\.load\.(v\d+)?(i|f|bf)\d+": buffers.load,
    r"amdgcn\.s\.waitcnt": buffers.wait,
    r"amdgcn\.ds\.read\.tr16\.b64\..+": buffers.read_transposed,
    r"masked\.(load|gather)\..+": memory.masked_load,
    r"masked\.(store|scatter)\..+": memory.masked_store,
    r"mem(cpy|move)\..+": memory.copy,
    r"memset\..+": memory.fill,
    r"(debug)?trap": _trap,
    # Some hosts' back ends abort on these two.
    r"canonicalize\..+": lambda _, call: call.arguments[0],
    r"ldexp\.(v\d+)?b?f16\..+": _scale_in_f32,
}
