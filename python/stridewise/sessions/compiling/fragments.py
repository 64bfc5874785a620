"""Imports some of a model's nodes, and finds out which run-time values they must know to be compiled."""

import collections
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from mlir import ir

from stridewise.dialects.building.tensor import Tensor, value_of
from stridewise.errors import Error
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx import importer
from stridewise.frontends.onnx import values as imported
from stridewise.frontends.onnx.constants import Constants
from stridewise.frontends.onnx.operators import noise
from stridewise.frontends.onnx.scopes import Initializers, ResolvedNode
from stridewise.runtime.plan import TensorSpec
from stridewise.sessions.compiling.model import HeldModel
from stridewise.sessions.directed import COUNTING
from stridewise.sessions.random_keys import Draw
from stridewise.sessions.values import TENSOR, Kind, SequenceType, item_name
from stridewise.support import dtypes, sizes
from stridewise.support.graphs import reachable

# An input that is larger is data, whatever an operator's definition computes from it.
_LARGEST_ATTRIBUTE = 1024


class Blocked(Exception):
    """A node needs a value that kernels must compute first: in an earlier node, or `within` itself.

    If it follows from sizes alone, but by no expression of them, `source` is the node that gives it.
    """

    def __init__(self, node: ResolvedNode, *, within: bool, source: ResolvedNode | None = None) -> None:
        self.node, self.within, self.source = node, within, source


class Subgraph(NamedTuple):
    nodes: Sequence[ResolvedNode]
    initializers: Initializers
    inputs: Sequence[str]
    outputs: Sequence[str]
    # The outputs to give without a kernel, if they follow from shapes alone.
    foldable: Collection[str]
    # Whether a branch or a loop that cannot be unrolled is an error, and is not left to the host.
    unrolls: bool


@dataclass(frozen=True)
class Fragment:
    graph: Graph
    outputs: dict[str, Kind]
    # The outputs that are small and follow from shapes alone, if they were asked for. The graph lacks them.
    folded: dict[str, np.ndarray]
    # The inputs that take a random key.
    draws: dict[str, Draw]
    # Those whose elements were needed, and by which node.
    deciding: Mapping[str, ResolvedNode | None]


def import_fragment(
    model: HeldModel,
    subgraph: Subgraph,
    inputs: Mapping[str, Kind],
    specs: Mapping[str, TensorSpec],
    read: Callable[[str], np.ndarray],
) -> Fragment:
    """`specs` has each tensor in `inputs`, and `read` gives the elements of one that decides a shape."""
    nodes, initializers, _, outputs, foldable, unrolls = subgraph
    graph = Graph()
    flat = {name: graph.input(name, spec.shape, spec.dtype, spec.strides) for name, spec in specs.items()}
    constants = _Specialising(graph, flat, read, unrolls)
    builder, frame = importer.Importer(graph, model.files, constants), importer.Frame()
    builder.add_initializers(initializers, frame)
    frame.values.update({name: _assembled(name, kind, flat) for name, kind in inputs.items()})

    used = {*outputs, *(name for node in nodes for name in node.reads)}
    for node in nodes:
        constants.node, constants.unexpressed = node, None
        try:
            results = builder.inline([node], [name for name in node.output if name in used], frame)
        except Error:
            # What cannot be unrolled, or holds a loop that cannot, may still be stepped through.
            if not unrolls and _can_step_into(node):
                raise Blocked(node, within=True) from None
            if not unrolls and (needed := constants.unexpressed) is not None:
                _block_for(needed, node, nodes, frame)
            raise
        constants.earlier.update(
            value_of(tensor) for value in results for tensor in imported.tensors_in(value)
        )

    fragment = Fragment(graph, {}, {}, constants.draws, constants.deciding)
    for name in outputs:
        value = frame[name]
        known = constants.cheap_value(value) if name in foldable and isinstance(value, Tensor) else None
        if known is not None:
            fragment.folded[name] = np.array(known)
        else:
            try:
                fragment.outputs[name] = _returned(graph, name, value)
            except sizes.Undecided as error:
                raise next(node for node in nodes if name in node.output).refusal(error) from error
    importer.erase_dead_ops(graph)
    return fragment


def _block_for(
    needed: Tensor, node: ResolvedNode, nodes: Sequence[ResolvedNode], frame: importer.Frame
) -> None:
    """Kernels can compute what no expression gives, and the host reads that back as it would a count."""
    if node.operator in COUNTING:
        raise Blocked(node, within=True, source=node)
    names = {name for name in node.input if name and frame[name] is needed}
    for source in nodes if dtypes.is_integer(needed.dtype) else ():
        if not names.isdisjoint(source.output):
            raise Blocked(node, within=False, source=source)


def _can_step_into(node: ResolvedNode) -> bool:
    # Scan had an axis for the batch before opset 9.
    is_batched = node.operator == "Scan" and node.opsets.get("", 0) < 9
    return node.operator in ("If", "Loop", "Scan", "SequenceMap") and not is_batched


def _draw(node: ResolvedNode) -> Draw:
    given, seed = node.attributes.get("seed"), None
    if given is not None:
        seed = given.i % (1 << 64) if given.type == given.INT else int(np.float32(given.f).view(np.uint32))
    return Draw(next(filter(None, node.output)), seed)


def _assembled(name: str, kind: Kind, flat: Mapping[str, Tensor]) -> imported.Value:
    if isinstance(kind, SequenceType):
        items = tuple(flat[item_name(name, index)] for index in range(kind.length))
        return imported.TensorSequence(kind.dtype, items)
    return imported.EmptyOptional() if kind is None else flat[name]


def _returned(graph: Graph, name: str, value: imported.Value) -> Kind:
    if isinstance(value, imported.TensorSequence):
        for index, item in enumerate(value.items):
            graph.output(item_name(name, index), item)
        return SequenceType(value.dtype, len(value.items))
    if isinstance(value, Tensor):
        graph.output(name, value)
        return TENSOR
    return None


class _Specialising(Constants):
    """Gives an operator the value of an input that it cannot do without.

    The input stays an input of the graph, so no other use of it is folded.
    """

    def __init__(
        self, graph: Graph, inputs: Mapping[str, Tensor], read: Callable[[str], np.ndarray], unrolls: bool
    ) -> None:
        super().__init__(inputs)
        self._inputs = {value_of(tensor): (name, tensor.shape) for name, tensor in inputs.items()}
        self._read, self._unrolls = read, unrolls
        # The node being imported, and the results of those before it.
        self.node: ResolvedNode
        self.earlier: set[ir.Value] = set()
        self._graph = graph
        self.draws: dict[str, Draw] = {}
        self.deciding: dict[str, ResolvedNode] = {}
        # What the node needed, if that follows from sizes but by no expression of them.
        self.unexpressed: Tensor | None = None
        self._key_of: dict[ResolvedNode, Tensor] = {}
        self._uses: collections.Counter[ResolvedNode] = collections.Counter()

    def random_key(self, node: ResolvedNode) -> Tensor:
        """One more input of the graph. The steps of an unrolled loop share it, but not their numbers."""
        if node not in self._key_of:
            name = f"(key {len(self.draws)})"
            key = self._key_of[node] = self._graph.input(name, (), "u64")
            self.draws[name] = _draw(node)
            self.add_input(name, key)
        self._uses[node] += 1
        return noise.later_key(self._key_of[node], self._uses[node] - 1)

    def required_sizes(self, tensor: Tensor, name: str) -> np.ndarray:
        try:
            return super().required_sizes(tensor, name)
        except sizes.Undecided:
            self.unexpressed = None if self.depends_on_data(tensor) else tensor
            raise

    def read_inputs(self, tensor: Tensor, name: str) -> Mapping[ir.Value, np.ndarray]:
        # Floats cannot be sizes, but the length of their range is a count like any other.
        gives_count = self.node.operator == "Range" and dtypes.is_float(tensor.dtype)
        if not self._unrolls and (gives_count or _can_step_into(self.node)):
            raise Blocked(self.node, within=True)
        sources = self._sources(value_of(tensor))
        if not sources.isdisjoint(value_of(key) for key in self._key_of.values()):
            raise Error(
                f'"{name}" is drawn at random inside {self.node.op_type}, where it cannot be read back'
            )
        if any(source not in self._inputs for source in sources):
            raise Blocked(self.node, within=False)
        if changing := sizes.dims_of([self._inputs[source][1] for source in sources]):
            raise sizes.Undecided(f'the length of "{name}"', changing)
        # ONNX's definition of an operator may do arithmetic on its shape inputs. A model's subgraph has data.
        is_large = any(math.prod(self._inputs[source][1]) > _LARGEST_ATTRIBUTE for source in sources)
        if sources != {value_of(tensor)} and (is_large or self.node.graphs):
            raise Error(
                f'"{name}" is computed from data inside {self.node.op_type}, where it cannot be read back; '
                "compute it in nodes of their own, or use a Loop"
            )
        needed = {source: each for source, (each, _) in self._inputs.items() if source in sources}
        self.deciding.update(dict.fromkeys(needed.values(), self.node))
        return {source: self._read(each) for source, each in needed.items()}

    def _sources(self, value: ir.Value) -> set[ir.Value]:
        """The run-time values from outside the node that a value is computed from."""

        def is_outside(each: ir.Value) -> bool:
            return isinstance(each.owner, ir.Block) or each in self.earlier

        found = reachable([value], lambda each: () if is_outside(each) else each.owner.operands)
        return {each for each in found if is_outside(each) and self._origin(each).input is not None}
