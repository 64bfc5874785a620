"""Compiles a stage for as many sizes as it can, and fixes those that something in it must know."""

import abc
import importlib
import logging
from collections.abc import Callable, Mapping, Sequence

from stridewise.dialects import module as modules
from stridewise.dialects import ranges
from stridewise.errors import Error
from stridewise.frontends.graph import Graph, module_of
from stridewise.frontends.onnx.scopes import ResolvedNode
from stridewise.sessions import functions, values
from stridewise.sessions.compiling import calibration, origins
from stridewise.sessions.compiling.compiler import Compiler
from stridewise.sessions.compiling.fragments import Blocked, Fragment, Subgraph, import_fragment
from stridewise.sessions.compiling.origins import Axes, Axis
from stridewise.sessions.compiling.store import Record
from stridewise.sessions.compiling.symbols import Example, Symbols
from stridewise.sessions.engine import is_rehearsing
from stridewise.sessions.stage import Stage, Step
from stridewise.sessions.versions import Inputs, Version
from stridewise.support import sizes
from stridewise.support.sizes import Dim, Undecided, undecided_in

_log = logging.getLogger("stridewise")
_MOST_EXAMPLES = 16


class _Source(abc.ABC):
    # Precision and patterns are for the model's nodes, not for graphs that are compiled as written.
    _AS_WRITTEN = False

    def __init__(self, compiler: Compiler, key: str) -> None:
        """The key tells the stage from the model's others, in any process."""
        self._compiler, self._key = compiler, key
        self._is_restored = False
        self._examples: list[Example] = []
        self._samples: list[calibration.Sample] = []
        self._reported: set[str] = set()

    @abc.abstractmethod
    def _build(self, inputs: Inputs, symbols: Symbols) -> Fragment: ...

    @abc.abstractmethod
    def _axes(self, name: str, rank: int) -> Axes: ...

    @abc.abstractmethod
    def _count(self, name: str) -> Axis | None: ...

    def restore(self, stage: Stage) -> None:
        if not self._is_restored:
            self._is_restored = True
            if record := self._compiler.store.read(self._key):
                self._resume(stage, record)

    def compile(self, stage: Stage, inputs: Inputs) -> Version | None:
        symbols = Symbols(inputs, self._examples, self._axes, self._count)
        version = self._most_general(inputs, symbols)
        self._examples = [*self._examples[:1], *self._examples[1:][2 - _MOST_EXAMPLES :], symbols.example]
        stage.add(version)
        self._compiler.store.write(self._key, Record(self._examples, stage.versions))
        return version

    def _resume(self, stage: Stage, record: Record) -> None:
        self._examples, stage.versions = list(record.examples), record.versions[: self._compiler.cache_size]

    def _most_general(self, inputs: Inputs, symbols: Symbols) -> Version:
        """Each turn leaves fewer symbols. With none left, an error is the model's own."""
        forced: list[tuple[tuple[Dim, ...], str]] = []
        while True:
            try:
                fragment = self._build(inputs, symbols)
                required = ranges.requirements(modules.main_graph(module_of(fragment.graph)))
                if broken := None if is_rehearsing() else symbols.broken(required):
                    # It may have been taken for granted of a size that is 1 here, and so broadcasts.
                    dims = sizes.dims_of(broken.condition)
                    dims = tuple(dim for dim in dims if symbols.here[dim.name] <= 1) or dims
                    raise Error(broken.reason) from Undecided("", dims)
                if not symbols.solve(required):
                    version = self._version(inputs, symbols, fragment)
                    break
            except Error as error:
                dims = tuple(dim for dim in symbols.free if dim in undecided_in(error)) or tuple(symbols.free)
                if not dims:
                    raise
                dims = tuple(dim for dim in dims if dim.name not in symbols.changing) or dims
                symbols.fix(dims)
                forced.append((dims, str(error)))
        for dims, reason in forced:
            names = " and ".join(f'"{dim.name}"' for dim in dims)
            recurs = any(dim.name in symbols.changing and symbols.here[dim.name] > 1 for dim in dims)
            self._report(f"compiling for each size of {names}", reason, recurs)
        return version

    def _version(self, inputs: Inputs, symbols: Symbols, fragment: Fragment) -> Version:
        deciding = {name: symbols.elements(name) for name in fragment.deciding}
        program = self._compiler.compile(fragment.graph, self._samples, as_written=self._AS_WRITTEN)
        dims = sizes.dims_of([program.plan.dims, *deciding.values()])
        version = Version(
            inputs.kinds, dims, deciding, fragment.outputs, fragment.folded, fragment.draws, program
        )
        if not is_rehearsing():
            version.sizes_for(inputs, self._compiler.engine.chip)
        return version

    def _report(self, what: str, reason: str, recurs: bool) -> None:
        """A warning is for what is going to slow further runs."""
        if not recurs or what not in self._reported:
            _log.log(logging.WARNING if recurs else logging.INFO, "%s, because of %s", what, reason)
        if recurs:
            self._reported.add(what)


class NodesSource(_Source):
    """For some of the model's nodes."""

    def __init__(
        self,
        compiler: Compiler,
        key: str,
        subgraph: Subgraph,
        split: Callable[[Subgraph, Blocked], Sequence[Step]],
    ) -> None:
        super().__init__(compiler, key)
        self._subgraph, self._split, self._origins = subgraph, split, compiler.origins
        # The node that needed each deciding input, when it was last imported.
        self._readers: Mapping[str, ResolvedNode | None] = {}

    def compile(self, stage: Stage, inputs: Inputs) -> Version | None:
        shapes = _shapes(inputs.tensors)
        self._samples = calibration.for_stage(self._compiler.samples, inputs.tensors)
        if not self._examples:
            # Its program must serve the samples too, so their sizes count as having been seen.
            self._examples = list({repr(x): x for x in map(_shapes, self._samples)}.values())
        self._notice_changes([*self._examples, shapes])
        earlier = stage.versions
        if is_rehearsing() and earlier and shapes == self._examples[-1]:
            # It was compiled for these very sizes, which need not go together.
            return earlier[0]
        try:
            version = super().compile(stage, inputs)
        except Blocked as blocked:
            stage.parts = self._split(self._subgraph, blocked)
            position = self._subgraph.nodes.index
            cut = position(blocked.node), blocked.within, position(blocked.source) if blocked.source else None
            self._compiler.store.write(self._key, Record([*self._examples, shapes], stage.versions, cut))
            return None
        assert version
        self._origins.learn(version.program.plan.outputs)
        for name, data in version.deciding.items():
            is_new = isinstance(data, bytes) and any(x.deciding.get(name, data) != data for x in earlier)
            if is_new and (node := self._readers.get(name)):
                reason = node.refusal("only a few integers can be sizes that change")
                self._report(f'compiling for each value of "{name}"', str(reason), True)
        return version

    def _resume(self, stage: Stage, record: Record) -> None:
        super()._resume(stage, record)
        self._notice_changes(record.examples)
        for version in reversed(stage.versions):
            self._origins.learn(version.program.plan.outputs)
        if record.cut:
            (node, within, source), nodes = record.cut, self._subgraph.nodes
            blocked = Blocked(nodes[node], within=within, source=None if source is None else nodes[source])
            stage.parts = self._split(self._subgraph, blocked)

    def _notice_changes(self, examples: Sequence[Example]) -> None:
        for key, shape in examples[-1].items() if examples else ():
            role, _, name = key.partition(" ")
            for n, axis in enumerate(self._origins.of(name, len(shape)) if role == "shape" else ()):
                if axis and axis.waits and any(x.get(key, shape)[n : n + 1] != [shape[n]] for x in examples):
                    self._origins.inputs_have_changed = True

    def _axes(self, name: str, rank: int) -> Axes:
        waiting = not self._origins.inputs_have_changed
        return [None if axis and axis.waits and waiting else axis for axis in self._origins.of(name, rank)]

    def _count(self, name: str) -> Axis | None:
        return origins.count(name) if self._origins.is_computed(name) else None

    def _build(self, inputs: Inputs, symbols: Symbols) -> Fragment:
        fragment = import_fragment(
            self._compiler.model, self._subgraph, inputs.kinds, symbols.specs(), symbols.read
        )
        self._readers = fragment.deciding
        return fragment


def _shapes(tensors: Mapping[str, values.Array]) -> Example:
    return {f"shape {name}": list(array.shape) for name, array in tensors.items()}


class HelperSource(_Source):
    """For a function that `Functions` runs."""

    _AS_WRITTEN = True

    def __init__(
        self,
        compiler: Compiler,
        key: str,
        function: str,
        axes: functions.Axes,
        counts: Sequence[str],
        options: Mapping[str, functions.Option],
    ) -> None:
        super().__init__(compiler, key)
        module, _, name = function.partition(".")
        self._function = getattr(importlib.import_module(f"{__package__}.helpers.{module}"), name)
        self._labels, self._counts, self._options = axes, counts, options

    def _count(self, name: str) -> Axis:
        return origins.count(name)

    def _axes(self, name: str, rank: int) -> Axes:
        labels = [*self._labels.get(name, [f"{name} {n}" for n in range(rank)]), *[None] * rank]
        return [Axis(label, least=0) if label else None for label in labels[:rank]]

    def _build(self, inputs: Inputs, symbols: Symbols) -> Fragment:
        graph = Graph()
        tensors = {
            name: graph.input(name, x.shape, x.dtype, x.strides) for name, x in symbols.specs().items()
        }
        counts = {name: symbols.read(name).item() for name in self._counts}
        results = self._function(graph, **tensors, **counts, **self._options)
        for name, tensor in results.items():
            graph.output(name, tensor)
        return Fragment(graph, dict.fromkeys(results, values.TENSOR), {}, {}, dict.fromkeys(counts))
