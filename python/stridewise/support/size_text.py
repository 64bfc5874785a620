"""Sizes, conditions and ranges from the text of IR, files and commands. None is evaluated as Python."""

import ast
import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from stridewise.errors import Error
from stridewise.support import sizes
from stridewise.support.sizes import Dim, Int, Truth

_LONGEST = 1 << 16
_RANGE = re.compile(r"([0-9]{1,20})\.\.([0-9]{1,20})((?:,(?:usual|multiple_of)=[0-9]{1,20})*)")
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Truth]] = {
    ast.Eq: sizes.equal,
    ast.GtE: operator.ge,
    ast.LtE: operator.le,
}


def spell_range(dim: Dim) -> str:
    step = f",multiple_of={dim.multiple_of}" if dim.multiple_of > 1 else ""
    return f"{dim.least}..{dim.greatest},usual={dim.usual}{step}"


@functools.lru_cache
def parse_range(name: str, text: str) -> Dim:
    """Such as "1..512", or "32..4096,usual=640,multiple_of=32"."""
    if not (match := _RANGE.fullmatch(text)):
        raise Error(f'dimension "{name}": {text!r:.80} is not a range such as 1..512')
    options = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", match[3])}
    return Dim(name, int(match[1]), int(match[2]), **options)


def parse_size(text: str, dims: Mapping[str, Dim]) -> Int:
    """The inverse of `str`. A name that is no identifier is in quotes."""
    return _parse(text, lambda node: _size(node, dims))


def parse_condition(text: str, dims: Mapping[str, Dim]) -> Truth:
    def condition(node: ast.expr) -> Truth:
        match node:
            case ast.Compare(left, [comparison], [right]) if type(comparison) in _COMPARISONS:
                return _COMPARISONS[type(comparison)](_size(left, dims), _size(right, dims))
        raise ValueError("it must compare two sizes with ==, <= or >=")

    return _parse(text, condition)


def _parse(text: str, read: Callable[[ast.expr], Any]) -> Any:
    try:
        if len(text) > _LONGEST:
            raise ValueError("it is too long")
        return read(ast.parse(text, mode="eval").body)
    except (MemoryError, RecursionError, SyntaxError, ValueError, ZeroDivisionError) as error:
        raise Error(f"cannot read the expression {text!r:.80}: {error}") from None


def _size(node: ast.expr, dims: Mapping[str, Dim]) -> Int:
    match node:
        case ast.Constant(number) if type(number) is int and not number >> 128:
            return number
        case ast.Name(name) | ast.Constant(str(name)):
            if name not in dims:
                raise ValueError(f'dimension "{name}" has no range')
            return dims[name].least if dims[name].least == dims[name].greatest else dims[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -_size(operand, dims)
        case ast.BinOp(left, kind, right) if type(kind) in _OPERATORS:
            return _OPERATORS[type(kind)](_size(left, dims), _size(right, dims))
        case ast.Call(ast.Name("bit_length"), [operand], []):
            return sizes.bit_length(_size(operand, dims))
        case ast.Call(ast.Name("min" | "max" as name), [a, b], []):
            return (sizes.minimum if name == "min" else sizes.maximum)(_size(a, dims), _size(b, dims))
    raise ValueError("a size has only integers, dimensions, +, -, *, //, %, min, max and bit_length")
