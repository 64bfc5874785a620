"""Sends every memory access through the runtime, which turns its pointer into a host address."""

import math
import re
from collections.abc import Iterator

from stridewise.simulator.host_module import LANE, HostModule, Mode, Space
from stridewise.simulator.ir_text import Call, Value, parse_value, split_operands, stored_bytes, vector_shape

_ACCESS = re.compile(
    r"(?P<opcode>(?:load|store)(?: atomic)?|cmpxchg(?: weak)?|atomicrmw)(?: volatile)?"
    r"(?P<operation>(?<=atomicrmw) \w+|(?<=atomicrmw volatile) \w+)? (?P<operands>.*?)"
    r"(?P<orderings>(?: (?:unordered|monotonic|acquire|release|acq_rel|seq_cst))*), align (?P<alignment>\d+)"
)


def translate_access(module: HostModule, instruction: str) -> str | None:
    """Rewrites a load, store, atomicrmw or cmpxchg, and returns the instruction that yields its result."""
    access = _ACCESS.fullmatch(instruction)
    assert access, instruction
    opcode, alignment = access["opcode"], int(access["alignment"])
    operands = split_operands(access["operands"])
    if opcode == "load":
        return load(module, operands[0], parse_value(operands[1]), alignment)
    if opcode == "store":
        _store(module, parse_value(operands[0]), parse_value(operands[1]), alignment)
        return None

    pointer_position = 1 if opcode.endswith("atomic") else 0
    type = operands[0] if opcode == "load atomic" else parse_value(operands[1 - pointer_position]).type
    size = stored_bytes(type)
    pointer = parse_value(operands[pointer_position])
    operands[pointer_position] = str(module.call("ptr", "sw_address_of_atomic", LANE, pointer, size))
    return f"{opcode}{access['operation'] or ''} {', '.join(operands)}{access['orderings']}, align {size}"


def masked_load(module: HostModule, call: Call) -> Value:
    pointers, mask, result = call.arguments
    element = vector_shape(call.type)[1]
    for index, enabled, pointer, alignment in _masked_elements(module, pointers, mask, call.type):
        loaded = module.compute(element, load(module, element, pointer, alignment))
        inserted = module.compute(call.type, f"insertelement {result}, {loaded}, i32 {index}")
        result = module.compute(call.type, f"select {enabled}, {inserted}, {result}")
    return result


def masked_store(module: HostModule, call: Call) -> None:
    values, pointers, mask = call.arguments
    for index, _, pointer, alignment in _masked_elements(module, pointers, mask, values.type):
        value = module.compute(vector_shape(values.type)[1], f"extractelement {values}, i32 {index}")
        _store(module, value, pointer, alignment)


def copy(module: HostModule, call: Call) -> None:
    target, source, size, _ = call.arguments
    size = module.cast("zext", size, "i64")
    module.call("void", "sw_copy", LANE, target, target.alignment, source, source.alignment, size)


def fill(module: HostModule, call: Call) -> None:
    target, byte, size, _ = call.arguments
    byte, size = module.cast("zext", byte, "i64"), module.cast("zext", size, "i64")
    module.call("void", "sw_fill", LANE, target, target.alignment, byte, size)


def load(module: HostModule, type: str, pointer: Value, alignment: int) -> str:
    module.note_access(pointer, stored_bytes(type), writes=False)
    if module.mode is Mode.CHECKED:
        address = module.call(
            "ptr", "sw_checked_address_to_load", LANE, pointer, stored_bytes(type), alignment
        )
    else:
        address = module.call("ptr", "sw_address_to_load", LANE, pointer, stored_bytes(type))
    return f"load {type}, {address}, align 1"


def _store(module: HostModule, value: Value, pointer: Value, alignment: int) -> None:
    size = stored_bytes(value.type)
    module.note_access(pointer, size, writes=True)
    if module.mode is Mode.CHECKED:
        staged = module.temporary(value.type)
        module.append(f"store {value}, {staged}")
        module.call("void", "sw_checked_store", LANE, pointer, size, alignment, staged)
    else:
        module.append(
            f"store {value}, {module.call('ptr', 'sw_address_to_store', LANE, pointer, size)}, align 1"
        )


def _masked_elements(
    module: HostModule, pointers: Value, mask: Value, type: str
) -> Iterator[tuple[int, Value, Value, int]]:
    """Each element's index, mask bit, pointer and alignment. A disabled one points to a private sink."""
    length, element = vector_shape(type)
    size = stored_bytes(element)
    sink = module.add_region(Space.PRIVATE, size, "a disabled element")
    for index in range(length):
        if pointers.type == "ptr":
            pointer = module.compute("ptr", f"getelementptr {element}, {pointers}, i64 {index}")
            alignment = math.gcd(pointers.alignment, index * size)
        else:
            pointer = module.compute("ptr", f"extractelement {pointers}, i32 {index}")
            alignment = pointers.alignment
        enabled = module.compute("i1", f"extractelement {mask}, i32 {index}")
        yield index, enabled, module.compute("ptr", f"select {enabled}, {pointer}, ptr {sink}"), alignment
