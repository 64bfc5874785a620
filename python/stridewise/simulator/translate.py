"""Rewrites a kernel's AMDGPU IR, instruction by instruction, into a host function that runs one lane."""

import re

import llvmlite.binding as llvm

from stridewise.errors import Error
from stridewise.simulator import buffers, intrinsics, memory
from stridewise.simulator.host_module import LANE, HostModule, Mode, Space
from stridewise.simulator.ir_text import (
    allocated_bytes,
    bit_width,
    parse_call,
    parse_value,
    splat,
    split_operands,
    vector_shape,
    with_element,
)
from stridewise.support import llvm_modules

# Metadata, attribute groups, scopes and address spaces: true of the GPU, but not of the host's function.
_ANNOTATION = re.compile(
    r', ![\w.]+ !\d+| #\d+| syncscope\("[^"]*"\)|,? addrspace\(\d+\)|\b(?:no)?tail (?=call )'
)
# Lanes of one workgroup share a host thread, so they need no fence.
_LOCAL_FENCE = re.compile(r'fence syncscope\("(workgroup|wavefront|singlethread)')
_ASSIGNMENT = re.compile(r'(?:(%[-\w.$]+|%"[^"]*") = )?(.*)')
_RENAMED = re.compile(r"[%@]sw\.(?:argument|global)\d+")


def translate(bitcode: bytes, kernel: str, chip: str, wave_size: int, mode: Mode) -> str:
    try:
        source = llvm_modules.parse(bitcode)
        function = source.get_function(kernel)
    except (RuntimeError, NameError) as error:
        raise Error(f"its bitcode is unreadable or does not define it ({error})") from error

    module = HostModule(chip, wave_size, mode)
    pointers = _place_arguments(module, function) | _place_globals(module, source)
    next(iter(function.blocks)).name = "sw.entry"
    for definition in re.findall(r"^%\S+ = type .*", str(source), re.MULTILINE):
        module.add_global(_ANNOTATION.sub("", definition))

    lines = str(function).splitlines()
    for line in lines[lines.index("sw.entry:") : lines.index("}")]:
        if _LOCAL_FENCE.search(line) or any(f"@{name}" in line for name in intrinsics.IGNORED):
            continue
        line = line.replace("ptr addrspace(8)", buffers.DESCRIPTOR)
        line = _ANNOTATION.sub("", line).replace("addrspacecast ", "bitcast ")
        _translate_line(module, _RENAMED.sub(lambda name: pointers[name[0]], line).strip())
    return str(module)


def _place_arguments(module: HostModule, function: llvm.ValueRef) -> dict[str, str]:
    pointers = {}
    for index, argument in enumerate(function.arguments):
        argument.name = f"sw.argument{index}"
        pointer = module.add_region(Space.ARGUMENT, 0, f"argument {index}")
        pointers[f"%{argument.name}"] = pointer if argument.type.is_pointer else module.scalar_argument(index)
    return pointers


def _place_globals(module: HostModule, source: llvm.ModuleRef) -> dict[str, str]:
    layout = llvm.create_target_data(source.data_layout)
    pointers = {}
    for index, variable in enumerate(source.global_variables):
        name, size = variable.name, layout.get_abi_size(variable.global_value_type)
        if name.startswith("llvm."):
            continue
        variable.name = f"sw.global{index}"
        symbol = f"@{variable.name}"
        if "addrspace(3)" in str(variable.type):
            pointers[symbol] = module.add_region(Space.LDS, size, f"LDS @{name}")
        elif " constant " in str(variable) and not variable.is_declaration:
            content = split_operands(str(variable).partition(" constant ")[2])[0]
            module.add_global(f"{symbol} = private global {content}, align 256")
            pointers[symbol] = module.add_region(Space.CONSTANT, size, f"constant @{name}", symbol)
        else:
            raise Error(f"the global variable @{name} cannot be simulated; only LDS and constants can")
    return pointers


def _translate_line(module: HostModule, line: str) -> None:
    assignment = _ASSIGNMENT.fullmatch(line)
    assert assignment
    result, instruction = assignment.groups()
    replacement = _translate_instruction(module, instruction)
    if replacement:
        module.append(f"{result} = {replacement}" if result else replacement)


def _translate_instruction(module: HostModule, instruction: str) -> str | None:
    """Emits what must come first, and returns what takes the instruction's place."""
    opcode, _, operands = instruction.partition(" ")
    match opcode:
        case "load" | "store" | "atomicrmw" | "cmpxchg":
            return memory.translate_access(module, instruction)
        case "call":
            call = parse_call(instruction)
            handler = intrinsics.find_handler(call)
            if handler is None:
                return instruction
            value = handler(module, call)
            return f"select i1 true, {value}, {value}" if value else None
        case "alloca":
            return _place_private(module, operands)
        case "sdiv" | "srem" | "udiv" | "urem":
            return _divide_without_trapping(module, opcode, operands.removeprefix("exact "))
        case "unreachable":
            module.call("void", "sw_trap", LANE)
    return instruction


def _place_private(module: HostModule, operands: str) -> str:
    type, *counts = (operand for operand in split_operands(operands) if not operand.startswith("align "))
    count = parse_value(counts[0]).name if counts else "1"
    if not count.isdigit():
        raise Error("a private array whose size is not constant cannot be simulated")
    size = allocated_bytes(type) * int(count)
    return f"bitcast ptr {module.add_region(Space.PRIVATE, size, 'a private array')} to ptr"


def _divide_without_trapping(module: HostModule, opcode: str, operands: str) -> str:
    """x86 traps on a zero divisor and on overflow, where the GPU returns some value."""
    first, divisor = split_operands(operands)
    dividend = parse_value(first)
    type, flags = dividend.type, with_element(dividend.type, "i1")
    traps = module.compute(flags, f"icmp eq {type} {divisor}, zeroinitializer")
    if opcode.startswith("s"):
        lowest = -1 << (bit_width(vector_shape(type)[1]) - 1)
        is_lowest = module.compute(flags, f"icmp eq {dividend}, {splat(type, lowest)}")
        negates = module.compute(flags, f"icmp eq {type} {divisor}, {splat(type, -1)}")
        overflows = module.compute(flags, f"and {is_lowest}, {negates.name}")
        traps = module.compute(flags, f"or {traps}, {overflows.name}")
    safe = module.compute(type, f"select {traps}, {type} {splat(type, 1)}, {type} {divisor}")
    return f"{opcode} {dividend}, {safe.name}"
