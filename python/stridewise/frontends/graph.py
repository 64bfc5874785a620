"""`sw.Graph`: a function in the dialect, built op by op."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import locations
from stridewise.dialects import module as modules
from stridewise.dialects.building import arguments, checks
from stridewise.dialects.building.assumptions import assume
from stridewise.dialects.building.builder import Builder, Operand, strided_layout
from stridewise.dialects.building.tensor import Tensor, value_of
from stridewise.dialects.op import Op
from stridewise.dialects.printing import to_text
from stridewise.dialects.tensor_type import TensorType, shape_of
from stridewise.errors import Error
from stridewise.support import dtypes, limits
from stridewise.support.sizes import Dim, Int, dims_of, doubtful_divisors


class Graph(Builder):
    """A model to compile: named inputs, the ops that `Builder`'s methods add, and named outputs."""

    def __init__(self) -> None:
        self._location = ir.Location.unknown(modules.new_context())
        self._budgets = limits.Budgets()
        self._inputs: dict[str, None] = {}
        self._outputs: dict[str, Tensor] = {}
        self._is_told_sizes = False
        with self._location.context, self._location:
            self._module = ir.Module.create()
            self._function = func.FuncOp("main", ([], []), ip=ir.InsertionPoint(self._module.body))
            func.ReturnOp([], ip=ir.InsertionPoint(self._function.add_entry_block()))

    def input(
        self, name: str, shape: Sequence[Int], dtype: Any = "f32", strides: Sequence[Int] | None = None
    ) -> Tensor:
        if arguments.text(name, "an input's name") in self._inputs:
            raise Error(f'the graph already has an input named "{name}"')
        tensor_type = TensorType(dtypes.as_dtype(dtype), strided_layout(arguments.shape(shape), strides))
        with self._building():
            value = self._function.entry_block.add_argument(tensor_type.to_mlir(), self._location)
        self._inputs[name] = None
        self._require_divisors([tensor_type.shape, tensor_type.layout.strides])
        return Tensor(self, value)

    def output(self, name: str, value: Operand) -> None:
        if arguments.text(name, "an output's name") in self._outputs:
            raise Error(f'the graph already has an output named "{name}"')
        self._outputs[name] = self._tensor(value)

    def __str__(self) -> str:
        """The graph as MLIR text."""
        return to_text(module_of(self))

    def _build(self, op: type[Op], *operands: Tensor, **parameters: Any) -> Tensor:
        self._budgets.ops.spend(1)
        self._require_divisors(list(parameters.values()))
        return super()._build(op, *operands, **parameters)

    def _require_divisors(self, expressions: list[Any]) -> None:
        """An importer knows for itself which of its divisions an empty tensor excuses."""
        for divisor in doubtful_divisors(expressions):
            if not locations.nodes_of(self._location):
                assume(self, divisor >= 1, "a size is divided by zero")

    def _next_op(self) -> ir.OpView:
        return modules.terminator(self._function)

    def _is_output(self, tensor: Tensor) -> bool:
        return tensor in self._outputs.values()

    def _require_open(self) -> None:
        """Passes work on a copy, so a graph's tensors never expire."""


# The compiler's own way in. These are no methods, since a method would be part of the public API.


def budgets_of(g: Graph) -> limits.Budgets:
    return g._budgets


def input_dims(g: Graph) -> tuple[Dim, ...]:
    return dims_of(list(map(shape_of, g._function.arguments)))


def outputs_of(g: Graph) -> dict[str, Tensor]:
    """The graph's own table, which may be changed."""
    return g._outputs


def promise_sizes(g: Graph) -> None:
    """Whoever runs its program will pass the dimensions that no input's axis shows."""
    g._is_told_sizes = True


def is_told_sizes(model: object) -> bool:
    return isinstance(model, Graph) and model._is_told_sizes


@contextlib.contextmanager
def at_node(g: Graph, name: str, op_type: str) -> Iterator[None]:
    """Attributes the ops built inside, and the errors raised there, to one node of a model."""
    outer = g._location
    with outer.context:
        g._location = locations.node_location(
            locations.Node(name, op_type), speculated=checks.is_speculating(g)
        )
    try:
        with locations.blame(g._location):
            yield
    finally:
        g._location = outer


def module_of(g: Graph) -> ir.Module:
    """The graph's own module, with its signature brought up to date."""
    with modules.working_on(g._module):
        modules.set_returned(g._function, list(map(value_of, g._outputs.values())))
        modules.set_names(g._function, list(g._inputs), list(g._outputs))
    return g._module
