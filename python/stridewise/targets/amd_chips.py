"""AMD's chips. A generation is a record, and a chip is a generation with a name and a size."""

from dataclasses import replace
from functools import partial

from stridewise.targets.amd_encoders import FNUZ_ENCODERS, OCP_ENCODERS
from stridewise.targets.amd_instructions import (
    byte_dot,
    flushing_f16_mfma,
    fp8_mfma,
    fp8_wmma,
    mfma,
    mixed_multiply_add,
    multiply_add_24,
    ocp_on_fnuz,
    packed_dot,
    rdna3_wmma,
    rdna4_wmma,
    scaled_mfma,
    wide_fp8_mfma,
)
from stridewise.targets.amd_memory import LOADS_TO_LDS, buffer_loads, with_transposing_reads
from stridewise.targets.amdgpu import AmdGpu
from stridewise.targets.target import Capacity, Rates, Target

_MFMA = {"f32": mfma("f32", 4), "f16": mfma("f16", 16), "bf16": mfma("bf16", 16), "i8": mfma("i8", 16)}
_FNUZ_MFMA = fp8_mfma("f8e4m3fnuz")

_GCN = Capacity(waves=10, vector_registers=256, granule=4, scalar_registers=800, shared_bytes=64 << 10)
_CDNA = Capacity(waves=8, vector_registers=512, granule=8, scalar_registers=800, shared_bytes=64 << 10)
_RDNA = Capacity(waves=16, vector_registers=1024, granule=16, scalar_registers=2048, shared_bytes=128 << 10)
_LARGE_RDNA = replace(_RDNA, vector_registers=1536, granule=24)

# docs/targets.md gives the sources. RDNA's rates are for a pair of compute units.
_gcn_rates = partial(Rates, lanes=64, shared_reads=128, shared_writes=128)
_rdna_rates = partial(Rates, lanes=128, shared_reads=256, shared_writes=256)

_amd = partial(
    Target,
    backend=AmdGpu(),
    shared_bytes=64 << 10,
    rates=_gcn_rates(1.6, 16, {}),
    buffer_loads=buffer_loads(is_rdna=False),
    widens_in_fma=True,
)
# v_mad_mix_f32 flushes subnormals, and is no faster than widening f16 once, on its way into LDS.
# Of the 256 registers, LLVM needs some more for itself where sums are not updated in place.
_vega = partial(
    _amd, wave_size=64, matrix_instructions={"i8": multiply_add_24(64)}, registers=240, capacity=_GCN
)
_vega10 = partial(_vega, widens_in_fma=False)
_vega20 = partial(_vega, matrix_instructions={"f16": packed_dot(64), "i8": byte_dot(64)})
_cdna = partial(_amd, wave_size=64, registers=512, capacity=_CDNA)
_cdna1 = partial(
    _vega,
    matrix_instructions=_MFMA | {"bf16": mfma("bf16", 8)},
    registers=256,
    capacity=replace(_GCN, sum_registers=256),
    rates=_gcn_rates(1.5, 17, {"f32": 256, "f16": 1024, "bf16": 512, "i8": 1024}),
)
_cdna2 = partial(
    _cdna,
    matrix_instructions=_MFMA | {"f16": flushing_f16_mfma()},
    rates=_gcn_rates(1.7, 39, {"f32": 256, "f16": 1024, "bf16": 1024, "i8": 1024}),
)
_cdna3 = partial(
    _cdna,
    matrix_instructions=_MFMA
    | {
        "tf32": mfma("f32", 8, reduced_precision=True),
        "i8": mfma("i8", 32),
        "f8e4m3fnuz": _FNUZ_MFMA,
        "f8e4m3fn": ocp_on_fnuz(_FNUZ_MFMA),
    },
    rates=_gcn_rates(
        2.1,
        54,
        {
            "f32": 256,
            "tf32": 1024,
            "f16": 2048,
            "bf16": 2048,
            "i8": 4096,
            "f8e4m3fn": 4096,
            "f8e4m3fnuz": 4096,
        },
    ),
    encoders=FNUZ_ENCODERS,
    chiplets=8,
)
_cdna4 = partial(
    _cdna,
    matrix_instructions=_MFMA
    | {
        "f16": with_transposing_reads(mfma("f16", 32)),
        "bf16": with_transposing_reads(mfma("bf16", 32)),
        "i8": mfma("i8", 64),
        "f8e4m3fn": wide_fp8_mfma(),
    },
    rates=_gcn_rates(
        2.4, 64, {"f32": 256, "f16": 4096, "bf16": 4096, "i8": 8192, "f8e4m3fn": 8192}, shared_reads=256
    ),
    encoders=OCP_ENCODERS,
    scaled_multiply=scaled_mfma,
    async_copy=LOADS_TO_LDS,
    shared_bytes=160 << 10,
    rounds_to_bf16=True,
    chiplets=8,
    capacity=replace(_CDNA, shared_bytes=160 << 10),
)
_rdna2 = partial(
    _amd,
    wave_size=32,
    matrix_instructions={"f16": packed_dot(32), "i8": byte_dot(32)},
    registers=256,
    capacity=_RDNA,
    rates=_rdna_rates(2.2, 51, {}),
    buffer_loads=buffer_loads(is_rdna=True),
)
_rdna1 = partial(_rdna2, capacity=replace(_RDNA, waves=20, granule=8))
_navi10 = partial(_rdna1, matrix_instructions={"f16": mixed_multiply_add(32), "i8": multiply_add_24(32)})
_rdna3 = partial(
    _rdna2,
    matrix_instructions={"f16": rdna3_wmma("f16"), "bf16": rdna3_wmma("bf16"), "i8": rdna3_wmma("i8")},
    rates=_rdna_rates(2.5, 64, {"f16": 1024, "bf16": 1024, "i8": 1024}),
)
_rdna4 = partial(
    _rdna2,
    matrix_instructions={
        "f16": rdna4_wmma("f16"),
        "bf16": rdna4_wmma("bf16"),
        "i8": rdna4_wmma("i8"),
        "f8e4m3fn": fp8_wmma(),
    },
    rates=_rdna_rates(2.9, 64, {"f16": 2048, "bf16": 2048, "i8": 4096, "f8e4m3fn": 4096}),
    encoders=OCP_ENCODERS,
    capacity=_LARGE_RDNA,
)

# RDNA gives a workgroup to a pair of compute units, and HIP counts those pairs.
CHIPS = [
    _vega10("gfx900", compute_units=64, bandwidth=484),  # RX Vega 64, MI25
    _vega10("gfx90c", compute_units=8, bandwidth=51),  # Ryzen 4000's and 5000's own graphics
    _vega20("gfx906", compute_units=60, bandwidth=1024),  # Radeon VII, MI50
    _cdna1("gfx908", compute_units=120, bandwidth=1229),  # MI100
    _cdna2("gfx90a", compute_units=104, bandwidth=1638),  # MI210, or half an MI250
    _cdna3("gfx942", compute_units=304, bandwidth=5300),  # MI300X
    _cdna4("gfx950", compute_units=256, bandwidth=8000),  # MI355X
    _navi10("gfx1010", compute_units=40 // 2, bandwidth=448),  # RX 5700 XT
    _rdna1("gfx1011", compute_units=36 // 2, bandwidth=512),  # Pro V520
    _rdna1("gfx1012", compute_units=22 // 2, bandwidth=224),  # RX 5500 XT
    _rdna2("gfx1030", compute_units=80 // 2, bandwidth=512),  # RX 6900 XT
    _rdna2("gfx1031", compute_units=40 // 2, bandwidth=384),  # RX 6700 XT
    _rdna2("gfx1032", compute_units=32 // 2, bandwidth=256),  # RX 6600 XT
    _rdna2("gfx1033", compute_units=8 // 2, bandwidth=88),  # Steam Deck
    _rdna2("gfx1034", compute_units=16 // 2, bandwidth=144),  # RX 6500 XT
    _rdna2("gfx1035", compute_units=12 // 2, bandwidth=77),  # 680M
    _rdna2("gfx1036", compute_units=2 // 2, bandwidth=83),  # Ryzen 7000's own graphics
    _rdna3("gfx1100", compute_units=96 // 2, bandwidth=960, capacity=_LARGE_RDNA),  # RX 7900 XTX
    _rdna3("gfx1101", compute_units=60 // 2, bandwidth=624, capacity=_LARGE_RDNA),  # RX 7800 XT
    _rdna3("gfx1102", compute_units=32 // 2, bandwidth=288),  # RX 7600
    _rdna3("gfx1103", compute_units=12 // 2, bandwidth=90),  # 780M
    _rdna3("gfx1150", compute_units=16 // 2, bandwidth=120),  # 890M
    _rdna3("gfx1151", compute_units=40 // 2, bandwidth=256, capacity=_LARGE_RDNA),  # 8060S
    _rdna3("gfx1152", compute_units=8 // 2, bandwidth=90),  # 860M
    _rdna3("gfx1153", compute_units=2 // 2, bandwidth=90),  # 820M
    _rdna4("gfx1200", compute_units=32 // 2, bandwidth=320),  # RX 9060 XT
    _rdna4("gfx1201", compute_units=64 // 2, bandwidth=640),  # RX 9070 XT
]
