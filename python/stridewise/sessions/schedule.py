"""Cuts a graph into steps: stages that are compiled, and between them the nodes that the host directs.

A value is static if it follows from constants and shapes. Static nodes belong to no step: each stage that
needs one imports it again, so that it is still a constant there.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Protocol

from onnx import GraphProto, NodeProto

from stridewise.errors import Error
from stridewise.frontends.onnx import ordering, support
from stridewise.sessions.engine import Engine
from stridewise.sessions.fragments import Blocked, Initializers
from stridewise.sessions.stage import Stage
from stridewise.sessions.values import Value

_READS_ONLY_SHAPES = ("Shape", "Size")


class Step(Protocol):
    @property
    def inputs(self) -> Sequence[str]: ...

    def run(self, known: Mapping[str, Value]) -> Mapping[str, Value]: ...


class Director(Protocol):
    """Knows the nodes that the host can direct."""

    def must_direct(self, node: NodeProto, is_static: Sequence[bool]) -> bool:
        """`is_static` says of each of the node's inputs whether it is."""

    def can_step_into(self, node: NodeProto) -> bool: ...

    def step(self, node: NodeProto, schedule: "Schedule") -> Step: ...


class Schedule:
    def __init__(
        self,
        engine: Engine,
        director: Director,
        graph: GraphProto,
        inputs: Collection[str],
        outer: "Schedule | None" = None,
    ) -> None:
        """`inputs` may name initializers, which are then overridden."""
        self.engine, self._director = engine, director
        self.outputs = [value.name for value in graph.output]
        nodes = ordering.needed_nodes(graph.node, self.outputs)
        stored = {t.name: t for t in graph.initializer} | {t.values.name: t for t in graph.sparse_initializer}
        own = {*inputs, *stored, *(name for node in nodes for name in node.output)}
        self._initializers: Initializers = {
            **{name: t for name, t in (outer._initializers if outer else {}).items() if name not in own},
            **{name: t for name, t in stored.items() if name not in inputs},
        }
        # The node behind each static value, and the run-time values whose shapes it depends on.
        self._static: dict[str, tuple[NodeProto, tuple[str, ...]]] = {
            name: entry
            for name, entry in (outer._static if outer else {}).items()
            if name not in own and own.isdisjoint(entry[1])
        }
        self._defined: set[str] = own | (outer._defined if outer else set())
        self._directed: set[int] = set()
        self._order: list[NodeProto] = [*(outer._order if outer else ()), *nodes]
        self._position = {id(node): position for position, node in enumerate(self._order)}
        for name in (*self.outputs, *(name for node in nodes for name in ordering.names_read(node))):
            if name not in self._defined:
                raise Error(f'"{name}" is not an input, an initializer or the output of any node')
        self._steps = self._cut([node for node in nodes if not self._note_if_static(node)], self.outputs)
        # The steps that took the place of a stage that turned out not to be one program.
        self._parts: dict[Stage, list[Step]] = {}

    def run(self, given: Mapping[str, Value]) -> list[Value]:
        known = dict(given)
        pending = self._steps[::-1]
        while pending:
            step = pending.pop()
            if step in self._parts:
                pending += reversed(self._parts[step])
                continue
            try:
                known.update(step.run(known))
            except Blocked as blocked:
                assert isinstance(step, Stage)
                with self.engine.compiling:
                    if step not in self._parts:
                        self._parts[step] = self._split(step, blocked)
                pending.append(step)
        return [known[name] for name in self.outputs]

    def nested(self, graph: GraphProto) -> "Schedule":
        """For a branch, a loop's body or a function, which may read this graph's values."""
        return Schedule(self.engine, self._director, graph, [value.name for value in graph.input], self)

    def run_time_values(self, names: Iterable[str]) -> list[str]:
        """Those that must have been computed before a stage can read `names`."""
        found = (
            source
            for name in names
            if name and name not in self._initializers
            for source in (self._static[name][1] if name in self._static else [name])
        )
        return list(dict.fromkeys(found))

    def _is_static(self, name: str) -> bool:
        return not name or name in self._static or name in self._initializers

    def _note_if_static(self, node: NodeProto) -> bool:
        if self._director.must_direct(node, list(map(self._is_static, node.input))):
            self._directed.add(id(node))
            return False
        read = list(ordering.names_read(node))
        reads_shapes = support.operator_name(node) in _READS_ONLY_SHAPES
        if self._director.can_step_into(node) or not (reads_shapes or all(map(self._is_static, read))):
            return False
        self._static.update(dict.fromkeys(node.output, (node, tuple(self.run_time_values(read)))))
        return True

    def _cut(self, nodes: list[NodeProto], outputs: Sequence[str]) -> list[Step]:
        """Each stage takes all that it can, so that what follows a count is as little as possible."""
        groups: list[list[NodeProto] | NodeProto] = []
        while True:
            waiting = self._downstream(nodes, self._directed)
            ready = [node for node in nodes if id(node) not in waiting]
            groups.append([node for node in ready if id(node) not in self._directed])
            groups += [node for node in ready if id(node) in self._directed]
            nodes = [node for node in nodes if id(node) in waiting]
            if not nodes:
                return self._steps_for(groups, outputs)

    def _split(self, stage: Stage, blocked: Blocked) -> list[Step]:
        nodes = [node for node in stage.nodes if not any(map(self._static.__contains__, node.output))]
        if blocked.within:
            self._directed.add(id(blocked.node))
            return self._cut(nodes, stage.outputs)
        later = self._downstream(nodes, {id(blocked.node)}) | {id(blocked.node)}
        before, after = ([node for node in nodes if (id(node) in later) == side] for side in (False, True))
        if not before:
            label = f'node "{ordering.label(blocked.node)}" ({blocked.node.op_type})'
            raise Error(f"{label}: a value that decides its shapes cannot be computed ahead of it")
        return self._steps_for([before, after], stage.outputs)

    def _downstream(self, nodes: Iterable[NodeProto], roots: Collection[int]) -> set[int]:
        found, unknown = set(), set[str]()
        for node in nodes:
            if not unknown.isdisjoint(self.run_time_values(ordering.names_read(node))):
                found.add(id(node))
            if id(node) in found or id(node) in roots:
                unknown.update(node.output)
        return found

    def _steps_for(self, groups: list[list[NodeProto] | NodeProto], outputs: Sequence[str]) -> list[Step]:
        """From the last step back, since a stage gives only what is read after it."""
        steps: list[Step] = []
        needed = dict.fromkeys([*outputs, *self.run_time_values(outputs)])
        static_outputs = [name for name in dict.fromkeys(outputs) if self._is_static(name)]
        if static_outputs and isinstance(groups[-1], NodeProto):
            groups = [*groups, []]
        for group in reversed(groups):
            added: list[Step] = []
            if isinstance(group, NodeProto):
                added.append(self._director.step(group, self))
                if static := [name for name in dict.fromkeys(group.input) if name and self._is_static(name)]:
                    added.append(self._stage([], static, foldable=static))
            elif (
                results := [name for node in group for name in node.output if name in needed] + static_outputs
            ):
                added.append(self._stage(group, results))
            static_outputs = []
            steps += added
            needed.update(dict.fromkeys(name for step in added for name in step.inputs))
        return steps[::-1]

    def _stage(self, own: list[NodeProto], outputs: list[str], foldable: Collection[str] = ()) -> Stage:
        nodes = {id(node): node for node in own}
        read = dict.fromkeys([*(name for node in own for name in ordering.names_read(node)), *outputs])
        pending = list(read)
        while pending:
            name = pending.pop()
            if name in self._static and id(node := self._static[name][0]) not in nodes:
                nodes[id(node)] = node
                pending += ordering.names_read(node)
                read.update(dict.fromkeys(ordering.names_read(node)))
        computed = {name for node in nodes.values() for name in node.output}
        return Stage(
            self.engine,
            sorted(nodes.values(), key=lambda node: self._position[id(node)]),
            {name: self._initializers[name] for name in read if name in self._initializers},
            [name for name in read if name not in computed and name not in self._initializers],
            outputs,
            foldable,
            self._director.can_step_into,
        )
