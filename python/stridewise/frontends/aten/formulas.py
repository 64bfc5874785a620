"""Numbers that depend on sizes but are no `Size`: floats, truth values, and integers rounded from floats."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from stridewise.dialects.building.tensor import Tensor
from stridewise.frontends.aten.descriptions import Described
from stridewise.frontends.graph import Graph
from stridewise.support import dtypes, sizes
from stridewise.support.sizes import UNBOUNDED, Dim, Int, Point, Size, Undecided

# By the name of a Python function, the same in a kernel.
_IN_KERNELS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "pow", "neg", "abs")},
    "sym_float": lambda x: x,
}
_KINDS = {"sym_max": "maximum", "sym_min": "minimum", "sym_sqrt": "sqrt", "sym_log2": "log2"}
# The dimensions that stand for formulas, by name. A name spells its formula, so it has one meaning.
_DERIVED: dict[str, "Formula"] = {}


@dataclass(frozen=True)
class Formula:
    """A call that Python makes for each set of sizes. Like a `Size`, it refuses to be one number."""

    name: str
    function: Callable[..., Any]
    operands: tuple[Any, ...]

    def as_size(self) -> Int:
        """For an integer: a dimension of its own, which has the sign that it usually has."""
        usual = self.at(Point({dim.name: dim.usual for dim in self.dims}))
        if abs(usual) > UNBOUNDED:
            self._refuse()
        if usual < 0:
            return -Formula("neg", operator.neg, (self,)).as_size()
        _DERIVED[repr(self)] = self
        return Dim(repr(self), 0, UNBOUNDED, usual=usual)

    def as_tensor(self, g: Graph) -> Tensor:
        """As an f64, which is what Python computes in."""
        name = self.name.lstrip("_")
        if name not in (*_IN_KERNELS, *_KINDS):
            self._refuse()
        values = [
            x.as_tensor(g) if isinstance(x, Formula) else g.constant(x, dtypes.F64) for x in self.operands
        ]
        return g.elementwise(_KINDS[name], *values) if name in _KINDS else _IN_KERNELS[name](*values)

    def at(self, point: Point) -> Any:
        return applied(self.name, self.function, evaluated(self.operands, point))

    @property
    def dims(self) -> tuple[Dim, ...]:
        return sizes.dims_of([x.dims if isinstance(x, Formula) else x for x in self.operands])

    def _refuse(self, *_: Any) -> Any:
        raise Undecided(f"the number {self}", self.dims)

    __bool__ = __float__ = __index__ = __lt__ = __le__ = __gt__ = __ge__ = __neg__ = _refuse

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, self.operands))})"


def applied(name: str, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    """The result itself, unless an operand changes."""
    changes = any(isinstance(x, Size | Formula) for x in operands)
    return Formula(name, function, operands) if changes else function(*operands)


def evaluated(value: Any, point: Point) -> Any:
    """A number, a description or a nest of them, where the point's dimensions have its values."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(evaluated(x, point) for x in value)
    if isinstance(value, Described):
        shape, strides, offset = point((value.shape, value.strides, value.offset))
        return replace(value, shape=shape, strides=strides, offset=offset)
    return value.at(point) if isinstance(value, Formula) else point(value)


class _Deriving(dict[str, int]):
    def get(self, name: str, default: Any = None) -> Any:
        if name not in self:
            self[name] = _DERIVED[name].at(Point(self))
        return self[name]


def whole_point(values: Mapping[str, int]) -> Point:
    """Given the dimensions of a graph's inputs, it also knows those that stand for formulas."""
    return Point(_Deriving(values))
