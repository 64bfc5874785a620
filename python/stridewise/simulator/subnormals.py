"""Which chips' matrix and dot instructions take subnormal numbers for zero.

docs/simulator.md gives the source of each rule. The kernel generator keeps its own record of them.
"""

import numpy as np

from stridewise.simulator.host_module import HostModule
from stridewise.simulator.ir_text import Value, splat, with_element
from stridewise.support import dtypes

# An instruction with factors of these types flushes them, and the f32 sums that it takes and gives.
_FLUSHED_FACTORS = {"gfx90a": ("f16", "bf16")}


def flushes(chip: str, factor_type: str) -> bool:
    return factor_type in _FLUSHED_FACTORS.get(chip, ())


def flush(module: HostModule, value: Value, type_name: str) -> Value:
    """Zeroes the elements of an f32 value that would be subnormal in the named type."""
    integers = with_element(value.type, "i32")
    smallest_normal = np.float32(dtypes.float_info(dtypes.BY_NAME[type_name]).smallest_normal).view(np.int32)
    bits = module.cast("bitcast", value, integers)
    magnitude = module.compute(integers, f"and {bits}, {splat(integers, 0x7FFFFFFF)}")
    is_tiny = module.compute(
        with_element(value.type, "i1"), f"icmp ult {magnitude}, {splat(integers, int(smallest_normal))}"
    )
    return module.compute(value.type, f"select {is_tiny}, {value.type} zeroinitializer, {value}")
