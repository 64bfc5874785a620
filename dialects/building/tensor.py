"""`sw.Tensor` and `sw.Op`: what users hold in place of MLIR's values and operations."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
from mlir import ir

from stridewise.dialects import folding, views
from stridewise.dialects import op as dialect
from stridewise.dialects.layout import Shape
from stridewise.dialects.locations import nodes_of
from stridewise.dialects.tensor_type import type_of
from stridewise.errors import Error
from stridewise.support import dtypes

if TYPE_CHECKING:
    from stridewise.dialects.building.builder import Builder


def _operator(method: str, *, reflected: bool = False) -> Any:
    def apply(self: "Tensor", *others: Any) -> "Tensor":
        operands = (*others, self) if reflected else (self, *others)
        return getattr(self._graph, method)(*operands)

    return apply


class Tensor:
    """Compare elements with `Graph.equal`: `==` asks whether two tensors are one value of the graph."""

    # Makes `array + tensor` reach our reflected operators.
    __array_ufunc__ = None

    def __init__(self, graph: "Builder", value: ir.Value) -> None:
        self._graph, self._handle, self._type = graph, value, type_of(value)

    @property
    def dtype(self) -> np.dtype:
        return self._type.dtype

    @property
    def shape(self) -> Shape:
        return self._type.shape

    @property
    def strides(self) -> Shape:
        """In elements."""
        return self._type.layout.strides

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def producer(self) -> "Op | None":
        """None for an input."""
        owner = self._value.owner
        return Op(self._graph, owner) if isinstance(owner, dialect.Op) else None

    @property
    def users(self) -> tuple["Op", ...]:
        """The ops that have this tensor as an operand, each once, in no particular order."""
        owners = dict.fromkeys(use.owner for use in self._value.uses)
        return tuple(Op(self._graph, owner) for owner in owners if isinstance(owner, dialect.Op))

    @property
    def is_output(self) -> bool:
        return self._graph._is_output(self)

    @property
    def constant(self) -> np.ndarray | None:
        """The elements, read-only, or None if they depend on an input or a changing size."""
        array = folding.required_value(self._value, "the constant", folding.work_budget())
        return None if array is None else np.broadcast_to(array, self.shape)

    @property
    def scalar(self) -> bool | int | float | None:
        """The number that every element equals, if this is such a constant."""
        array = self.constant
        if array is None or not array.size:
            return views.uniform_constant(self._value) if array is None else None
        stored = np.ravel(array[tuple(slice(None if stride else 1) for stride in array.strides)])
        return stored[0].item() if np.all(stored == stored[0]) else None

    @property
    def _value(self) -> ir.Value:
        self._graph._require_open()
        return self._handle

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor) and self._graph is other._graph and self._handle == other._handle

    def __hash__(self) -> int:
        return hash(self._handle)

    def __repr__(self) -> str:
        return str(self._type)

    def __bool__(self) -> bool:
        raise Error("a tensor has no truth value while the graph is being built; use Graph.where")

    def __iter__(self) -> Any:
        return (self[row] for row in range(self.shape[0]))

    def __getitem__(self, key: Any) -> "Tensor":
        return self._graph.slice(self, key)

    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("invert")
    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)
    __and__, __or__, __xor__ = _operator("bitwise_and"), _operator("bitwise_or"), _operator("bitwise_xor")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")


class Op:
    """A read-only view of one op."""

    def __init__(self, graph: "Builder", op: dialect.Op) -> None:
        self._name, self._result = op.word, Tensor(graph, op.result)

    @property
    def name(self) -> str:
        """An elementwise op's kind, such as "divide", and otherwise the op's name without "sw."."""
        return self._name

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return tuple(Tensor(self._result._graph, operand) for operand in self._op.operands)

    @property
    def result(self) -> Tensor:
        return self._result

    @property
    def attributes(self) -> Mapping[str, Any]:
        """As Python values. An optional one that is absent is None."""
        op = self._op
        return MappingProxyType({name: getattr(op, name) for name, p in op.PARAMETERS.items() if p.encode})

    @property
    def node(self) -> str | None:
        """The name of the ONNX node that the op came from."""
        return next((node.name for node in nodes_of(self._op.location)), None)

    @property
    def _op(self) -> dialect.Op:
        return self._result._value.owner

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and self._result == other._result

    def __hash__(self) -> int:
        return hash(self._result)

    def __repr__(self) -> str:
        return f"<Op {self.name} -> {self.result}>"


# The compiler's own way in. These are no methods, since a method would be part of the public API.


def value_of(x: Tensor) -> ir.Value:
    return x._value


def builder_of(x: Tensor) -> "Builder":
    return x._graph


def building(g: "Builder") -> AbstractContextManager[None]:
    """Inside, an op's own `build` puts it where the builder would."""
    return g._building()


def build(g: "Builder", op: type[dialect.Op], *operands: Tensor, **parameters: Any) -> Tensor:
    """An op exactly as given, with no promotion, broadcasting or check."""
    return g._build(op, *operands, **parameters)


def matrix_transpose(x: Tensor) -> Tensor:
    return x._graph.transpose(x, (*range(x.ndim - 2), -1, -2))


def widened(x: Any) -> Any:
    """A 16-bit float tensor as f32, and anything else as it is."""
    return x._graph.cast(x, dtypes.computed_in(x.dtype)) if isinstance(x, Tensor) else x
