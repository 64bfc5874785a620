"""Knows which values are constant, or follow from the sizes alone, and folds the small ones."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from mlir import ir

from stridewise.dialects import folding, interpreter, views
from stridewise.dialects.building.assumptions import assume
from stridewise.dialects.building.tensor import Tensor, builder_of, value_of
from stridewise.dialects.op import Literal
from stridewise.dialects.tensor_type import layout_of, type_of
from stridewise.errors import NeedsSession
from stridewise.frontends.onnx.float_sizes import Ratio
from stridewise.frontends.onnx.model_file import INLINE_BYTES
from stridewise.frontends.onnx.scopes import ResolvedNode
from stridewise.frontends.onnx.size_arithmetic import Progression, SizeArithmetic
from stridewise.support import dtypes, sizes
from stridewise.support.sizes import Dim, Size, Undecided

# Folding leaves anything that is computed from larger tensors until the weights are packed.
_CHEAP_ELEMENTS = 1 << 16
# Each element that depends on sizes is followed on its own, in Python.
_CHEAP_EXPRESSIONS, _MOST_EXPRESSIONS = 32, 1024


class _Origin(NamedTuple):
    """What a value is computed from: one of the run-time inputs, if any, the largest tensor, and sizes."""

    input: str | None
    elements: int
    dims: tuple[Dim, ...]


class Constants:
    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        self._origins: dict[ir.Value, _Origin] = {}
        self._known: interpreter.Known = {}
        self._work = folding.work_budget()
        self._arithmetic = SizeArithmetic(self._plain_value)
        for name, tensor in inputs.items():
            self.add_input(name, tensor)

    def add_input(self, name: str, tensor: Tensor) -> None:
        self._origins[value_of(tensor)] = _Origin(name, 0, sizes.dims_of(tensor.shape))

    def depends_on_data(self, tensor: Tensor) -> bool:
        return self._origin(value_of(tensor)).input is not None

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether it is the same in every run, at any sizes."""
        origin = self._origin(value_of(tensor))
        return origin.input is None and (not origin.dims or self.cheap_value(tensor) is not None)

    def cheap_value(self, tensor: Tensor) -> np.ndarray | None:
        """None for a value that may differ between runs, and for a constant that would take long."""
        if not self._origin(value_of(tensor)).dims:
            return self._plain_value(value_of(tensor))
        array = self._cheap_expressions(tensor)
        return None if array is None or _dims_in(array) else _typed(array, tensor.dtype)

    def cheap_sizes(self, tensor: Tensor) -> np.ndarray | None:
        """As `cheap_value`, but integers or bools that follow from the sizes come as objects: `Size`s."""
        if (known := self.cheap_value(tensor)) is not None or dtypes.is_float(tensor.dtype):
            return known
        return self._cheap_expressions(tensor)

    def uniform_size(self, tensor: Tensor) -> sizes.Int | None:
        """The integer that all of a small tensor's elements are, if the sizes alone decide it."""
        array = self.cheap_sizes(tensor) if dtypes.is_integer(tensor.dtype) else None
        found = set() if array is None else set(array.ravel().tolist())
        return found.pop() if len(found) == 1 else None

    def progression(self, tensor: Tensor) -> Progression | None:
        """For integers that follow from the sizes, and are evenly spaced."""
        origin = self._origin(value_of(tensor))
        is_worth_trying = origin.input is None and origin.dims and dtypes.is_integer(tensor.dtype)
        return self._arithmetic.progression(value_of(tensor)) if is_worth_trying else None

    def required_value(self, tensor: Tensor, name: str) -> np.ndarray:
        """Raises `Undecided` if it changes with the sizes."""
        array = self.required_sizes(tensor, name)
        if array.dtype == object:
            raise Undecided(f'"{name}"', _dims_in(array))
        return array

    def required_sizes(self, tensor: Tensor, name: str) -> np.ndarray:
        """An array of objects if any element changes: a `Size`, or for a float a `Ratio`."""
        value, origin = value_of(tensor), self._origin(value_of(tensor))
        given = {} if origin.input is None else self.read_inputs(tensor, name)
        symbolic = {source: array for source, array in given.items() if array.dtype == object}
        known = {source: given[source] for source in given.keys() - symbolic}
        # The interpreter would remember a changing view of a constant as it is at the usual sizes.
        memory = dict(known) if given or origin.dims else self._known
        if (plain := folding.required_value(value, f'"{name}"', self._work, memory)) is not None:
            return plain

        def table(each: ir.Value) -> np.ndarray | None:
            return given[each] if each in given else folding.cheap_value(each, dict(known))

        found = None
        if sizes.is_fixed(tensor.shape) and math.prod(tensor.shape) <= _MOST_EXPRESSIONS:
            found = (SizeArithmetic(table) if given else self._arithmetic).elements(value)
        if found is None:
            read = (dim for array in symbolic.values() for dim in _dims_in(array))
            raise Undecided(f'"{name}"', dict.fromkeys([*origin.dims, *read]))
        array, conditions = found
        for condition in conditions:
            assume(builder_of(tensor), condition, f'"{name}" cannot be computed exactly at these sizes')
        return array if _dims_in(array) else _typed(array, tensor.dtype)

    def read_inputs(self, tensor: Tensor, name: str) -> Mapping[ir.Value, np.ndarray]:
        """The run-time values that a required one is computed from, if a subclass can tell them.

        An array of objects may hold sizes, for a program that is to serve other values too.
        """
        raise NeedsSession(
            f'"{name}" depends on the run-time values of input "{self._origin(value_of(tensor)).input}"; '
            "only a constant can be compiled here, so run the model with sw.InferenceSession"
        )

    def random_key(self, node: ResolvedNode) -> Tensor:
        raise NeedsSession(
            "it needs new random numbers in each run, so run the model with sw.InferenceSession"
        )

    def folded(self, tensor: Tensor) -> Tensor:
        # A constant is dense, so folding any other view would change a layout that must be preserved.
        stored, g = type_of(value_of(tensor)), builder_of(tensor)
        is_small = sizes.is_fixed(tensor.shape) and stored.layout.is_dense and stored.nbytes <= INLINE_BYTES
        if not is_small or isinstance(value_of(tensor).owner, Literal):
            return tensor
        array = self.cheap_sizes(tensor)
        if array is not None and array.dtype != object:
            return g.constant(array)
        if array is not None and array.size == 1 and dtypes.is_integer(tensor.dtype):
            return g.reshape(g.constant(array.item(), tensor.dtype), tensor.shape)
        return tensor

    def _plain_value(self, value: ir.Value) -> np.ndarray | None:
        origin = self._origin(value)
        is_cheap = origin.input is None and not origin.dims and origin.elements <= _CHEAP_ELEMENTS
        return folding.cheap_value(value, self._known) if is_cheap else None

    def _cheap_expressions(self, tensor: Tensor) -> np.ndarray | None:
        """Only those that hold at all sizes."""
        origin = self._origin(value_of(tensor))
        is_small = sizes.is_fixed(tensor.shape) and math.prod(tensor.shape) <= _CHEAP_EXPRESSIONS
        is_worth_trying = is_small and origin.input is None and origin.dims
        found = self._arithmetic.elements(value_of(tensor)) if is_worth_trying else None
        return None if found is None or found[1] else found[0]

    def _origin(self, value: ir.Value) -> _Origin:
        for current in views.unknown_behind(value, self._origins):
            op, layout = current.owner, layout_of(current)
            origins = [self._origins[operand] for operand in op.operands]
            own = layout.shape, *op.changing_parameters.values()
            self._origins[current] = _Origin(
                next((origin.input for origin in origins if origin.input is not None), None),
                max([sizes.usual(layout.size), *(origin.elements for origin in origins)]),
                sizes.dims_of([*own, *(origin.dims for origin in origins)]),
            )
        return self._origins[value]


def _dims_in(array: np.ndarray) -> tuple[Dim, ...]:
    changing = (x for x in array.flat if isinstance(x, Size | Ratio))
    return sizes.dims_of([(x.top, x.bottom) if isinstance(x, Ratio) else x for x in changing])


def _typed(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.array(array.tolist(), dtype).reshape(array.shape)
