"""Picks apart LLVM instructions as LLVM prints them. llvmlite can read a module, but not edit one."""

import re
from dataclasses import dataclass

from stridewise.errors import Error

_FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}
_TYPE = r"<\d+ x \w+>|\w+"
_ATTRIBUTE = (
    r"align \d+|noundef|nonnull|noalias|readnone|readonly|writeonly|immarg|inreg|signext|zeroext"
    r"|(?:dereferenceable\w*|range|nofpclass|captures)\([^)]*\)"
)
_OPERAND = re.compile(rf"({_TYPE}) ((?:(?:{_ATTRIBUTE}) )*)(.+)")
_CALL = re.compile(rf"call .*?({_TYPE}|}}) @([\w.$]+)\((.*)\)")


@dataclass(frozen=True)
class Value:
    type: str
    name: str
    # What a pointer that is passed to an intrinsic declares.
    alignment: int = 1

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


@dataclass(frozen=True)
class Call:
    type: str
    callee: str
    arguments: tuple[Value, ...]


def split_operands(text: str) -> list[str]:
    """Splits at the commas that are outside all brackets."""
    pieces, depth, start = [], 0, 0
    for mark in re.finditer(r"[,()<>\[\]{}]", text):
        if mark[0] != ",":
            depth += 1 if mark[0] in "(<[{" else -1
        elif depth == 0:
            pieces.append(text[start : mark.start()].strip())
            start = mark.end()
    return [*pieces, text[start:].strip()] if text else []


def parse_value(text: str) -> Value:
    match = _OPERAND.fullmatch(text)
    if not match:
        raise Error(f"the operand `{text}` cannot be simulated")
    alignment = re.search(r"align (\d+)", match[2])
    return Value(match[1], match[3], int(alignment[1]) if alignment else 1)


def parse_call(instruction: str) -> Call:
    match = _CALL.match(instruction)
    if not match:
        raise Error(f"inline assembly and indirect calls cannot be simulated: `{instruction}`")
    return Call(match[1], match[2], tuple(map(parse_value, split_operands(match[3]))))


def vector_shape(type: str) -> tuple[int, str]:
    """The length and element type. A scalar has length 1."""
    match = re.fullmatch(r"<(\d+) x (\w+)>", type)
    return (int(match[1]), match[2]) if match else (1, type)


def with_element(type: str, element: str) -> str:
    return f"<{vector_shape(type)[0]} x {element}>" if type.startswith("<") else element


def splat(type: str, scalar: int) -> str:
    return f"splat ({vector_shape(type)[1]} {scalar})" if type.startswith("<") else str(scalar)


def bit_width(type: str) -> int:
    length, element = vector_shape(type)
    if re.fullmatch(r"i\d+", element):
        return length * int(element[1:])
    if element == "ptr":
        return length * 64
    if element not in _FLOAT_BITS:
        raise Error(f"a value of type {type} in memory cannot be simulated")
    return length * _FLOAT_BITS[element]


def stored_bytes(type: str) -> int:
    return -(-bit_width(type) // 8)


def allocated_bytes(type: str) -> int:
    if array := re.fullmatch(r"\[(\d+) x (.+)\]", type):
        return int(array[1]) * allocated_bytes(array[2])
    return 1 << (stored_bytes(type) - 1).bit_length()
