"""Translates PyTorch's symbolic numbers. It reads only their expressions, and so adds no guard."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils import _pytree as pytree

from stridewise.dialects.op import require
from stridewise.frontends.aten.descriptions import Described, describe
from stridewise.frontends.aten.formulas import Formula, applied
from stridewise.support import sizes
from stridewise.support.sizes import Int, Size, Truth, Undecided

_SYMBOLIC = torch.types.py_sym_types
# By the name of a class of SymPy's or of PyTorch's. Each takes any number of operands, two at a time.
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": sizes.maximum,
    "Min": sizes.minimum,
}
_DIVISIONS = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
}
_RELATIONS: dict[str, Callable[..., Truth]] = {
    "==": sizes.equal,
    "!=": lambda a, b: abs(a - b) >= 1,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_HIGHEST_POWER = 8


class Translation:
    """Of the numbers of one graph. It is right only for the sizes that meet its `conditions`."""

    def __init__(self, symbols: Mapping[sympy.Expr, Int], *, offsets: bool = True) -> None:
        """Without `offsets`, a tensor's storage offset is not looked at."""
        self._offsets = offsets
        self._known: dict[Any, Any] = dict(symbols)
        self.conditions: list[Truth] = []

    def of_node(self, node: fx.Node, facts: Mapping[fx.Node, Any]) -> Any:
        """What is known of its value. `facts` has that of its operands."""
        value = node.meta.get("val")
        if node.op != "call_function" or not isinstance(value, _SYMBOLIC):
            return pytree.tree_map(self.of_value, value)
        expression, operands = value.node.expr, fx.node.map_arg(node.args, facts.__getitem__)
        is_integer = isinstance(value, torch.SymInt)
        if (is_integer and _is_size(expression)) or not all(map(_is_number, operands)):
            return self.of_value(value)
        # SymPy regroups products of floats, so the graph's own calls are what rounds as eager does.
        number = applied(node.target.__name__, node.target, tuple(operands))
        return self._known.setdefault(expression, _as_size(number)) if is_integer else number

    def of_value(self, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return self._of(x.node.expr) if isinstance(x, _SYMBOLIC) else x
        found: Described = describe(x)
        shape, strides = tuple(map(self.of_value, found.shape)), tuple(map(self._stride, found.strides))
        offset = self.of_value(found.offset) if self._offsets else 0
        return replace(found, shape=shape, strides=strides, offset=offset)

    def pin(self, size: torch.SymInt, value: int) -> None:
        """From now on, the size is this fixed one."""
        self.conditions.append(sizes.equal(self.of_value(size), value))
        self._known[size.node.expr] = value

    def follow(self, guard: sympy.Basic) -> None:
        """Adds the condition under which PyTorch took some branch."""
        if not (isinstance(guard, sympy.Rel) and _is_size(guard.lhs) and _is_size(guard.rhs)):
            self.conditions.append(_as_size(applied("int", int, (self._of(guard),))) >= 1)
            return
        condition = _RELATIONS[guard.rel_op](self._of(guard.lhs), self._of(guard.rhs))
        is_one_size = guard.rel_op == "==" and guard.lhs.is_Symbol and guard.rhs.is_Integer
        if is_one_size and not sizes.known(condition):
            raise Undecided(f"the size {self._of(guard.lhs)}", sizes.dims_of(condition))
        self.conditions.append(condition)

    def _stride(self, stride: Any) -> Int:
        """PyTorch's max(1, size) tells only in an empty tensor, and would hide that a layout is dense."""
        if not isinstance(stride, torch.SymInt):
            return stride
        expression = stride.node.expr
        if (key := ("stride", expression)) not in self._known:
            self._known[key] = self._of(sympy.sympify(expression).replace(_is_at_least_one, self._not_empty))
        return self._known[key]

    def _not_empty(self, at_least_one: sympy.Basic) -> sympy.Basic:
        if not sizes.usual(condition := self._of(at_least_one.args[1]) >= 1):
            return at_least_one
        self.conditions.append(condition)
        return at_least_one.args[1]

    def _of(self, expression: Any) -> Any:
        if expression not in self._known:
            self._known[expression] = self._translated(sympy.sympify(expression))
        return self._known[expression]

    def _translated(self, expression: sympy.Basic) -> Any:
        require(not expression.is_Symbol, f"no input gives the size {expression}")
        if not expression.args:
            return _in_python(expression)
        name, operands = type(expression).__name__, tuple(map(self._of, expression.args))
        if all(isinstance(x, int | Size) for x in operands):
            if name in _ARITHMETIC:
                return functools.reduce(_ARITHMETIC[name], operands)
            if name == "Abs":
                return abs(operands[0])
            if name in _DIVISIONS and sizes.usual(operands[1] > 0):
                self.conditions.append(operands[1] > 0)
                return _DIVISIONS[name](*operands)
            if _is_small_power(expression):
                return math.prod([operands[0]] * operands[1])
        number = applied(name, functools.partial(_evaluate, expression.func), operands)
        return _as_size(number) if expression.is_integer else number


def _as_size(number: Any) -> Int:
    return number.as_size() if isinstance(number, Formula) else number


def _is_number(x: Any) -> bool:
    return isinstance(x, int | float | Size | Formula)


def _is_size(expression: Any) -> bool:
    """Whether it is made only of what a `Size` has."""
    if isinstance(expression, int | sympy.Integer | sympy.Symbol):
        return isinstance(expression, int) or bool(expression.is_integer)
    is_known = type(expression).__name__ in (*_ARITHMETIC, *_DIVISIONS, "Abs") or _is_small_power(expression)
    return is_known and all(map(_is_size, expression.args))


def _is_small_power(x: sympy.Basic) -> bool:
    is_power = type(x).__name__ in ("Pow", "PowByNatural")
    return is_power and x.args[1].is_Integer and 0 <= x.args[1] <= _HIGHEST_POWER


def _is_at_least_one(x: sympy.Basic) -> bool:
    return type(x).__name__ == "Max" and len(x.args) == 2 and x.args[0] == 1


def _evaluate(function: Callable[..., sympy.Basic], *operands: Any) -> Any:
    return _in_python(function(*map(sympy.sympify, operands)))


def _in_python(number: sympy.Basic) -> Any:
    return bool(number) if number.is_Boolean else int(number) if number.is_Integer else float(number)
