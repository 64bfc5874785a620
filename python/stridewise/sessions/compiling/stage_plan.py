"""Cuts a graph into steps: stages that are compiled, and between them the nodes that the host directs.

A value is static if it follows from constants and shapes. Static nodes belong to no step: each stage that
needs one imports it again, so that it is still a constant there.
"""

import copy
import dataclasses
import functools
from collections.abc import Collection, Iterable, Sequence

from stridewise.frontends.onnx import support
from stridewise.frontends.onnx.scopes import Initializers, ResolvedGraph, ResolvedNode
from stridewise.sessions.compiling import directed_nodes
from stridewise.sessions.compiling.compiler import Compiler
from stridewise.sessions.compiling.fragments import Blocked, Subgraph
from stridewise.sessions.compiling.sources import NodesSource
from stridewise.sessions.directed import COUNTING, DirectedStep
from stridewise.sessions.functions import Functions
from stridewise.sessions.stage import Stage, Step
from stridewise.sessions.steps import NO_STEPS, Body, Node, Steps
from stridewise.support.graphs import reachable

# The nodes of a stage, or one that the host directs.
Group = list[ResolvedNode] | ResolvedNode
_READS_ONLY_SHAPES = ("Shape", "Size", "SequenceLength")
# If these inputs of an operator are static, it can be part of a stage.
_DECIDING = {
    "Compress": slice(1, 2),
    "If": slice(1),
    "Loop": slice(2),
    "NonZero": slice(1),
    "Unique": slice(1),
}


class StagePlan:
    def __init__(
        self,
        compiler: Compiler,
        functions: Functions,
        graph: ResolvedGraph,
        path: str,
        overridden: Collection[str] = (),
        outer: "StagePlan | None" = None,
    ) -> None:
        """`path` tells the graph from the model's others. `overridden` has initializers that a run gives."""
        self._compiler, self._functions, self._path = compiler, functions, path
        self._initializers: Initializers = {
            **(outer._initializers if outer else {}),
            **{name: tensor for name, tensor in graph.initializers.items() if name not in overridden},
        }
        # The node behind each static value, and the run-time values whose shapes it depends on.
        self._static: dict[str, tuple[ResolvedNode, tuple[str, ...]]] = dict(outer._static if outer else {})
        self._directed: set[ResolvedNode] = set()
        self._position: dict[ResolvedNode, int] = {
            node: position
            for position, node in enumerate([*(outer._position if outer else ()), *graph.nodes])
        }
        self._computed = [node for node in graph.nodes if not self._note_if_static(node)]
        self._outputs = graph.outputs
        self._nested: dict[ResolvedGraph, Steps] = {}

    def steps(self) -> Steps:
        """They refer to the plan. If it kept them too, a session's memory would outlast the session."""
        return Steps(self._steps_for(self._groups(self._computed), self._outputs), self._outputs)

    def _directed_step(self, node: ResolvedNode) -> Step:
        check = directed_nodes.type_check(node, self._compiler.engine)
        if node.op_type in COUNTING:
            directed_nodes.note_counts(node, self._compiler.origins)
        bodies = {
            name: Body(
                graph.proto.name,
                list(graph.inputs),
                [bool(value.type.tensor_type.shape.dim) for value in graph.inputs.values()],
                plan=functools.partial(self._enter, node, name),
            )
            for name, graph in node.graphs.items()
        }
        idle = None
        if "body" in bodies:
            stepless = dataclasses.replace(node, input=[NO_STEPS, "", *node.input[2:]])
            own = [stepless if node.op_type == "Loop" else node]
            idle = self._stage(own, list(filter(None, node.output)), unrolls=True)
        names = node.label, node.op_type, node.input, node.output, self._run_time_values(node.reads)
        return DirectedStep(
            Node(*names, directed_nodes.attributes_of(node), bodies, idle, check), self._functions
        )

    def _enter(self, node: ResolvedNode, attribute: str) -> Steps:
        """A branch or a body may read this graph's values."""
        graph, path = node.graphs[attribute], f"{self._path} {self._position[node]} {attribute}"
        with self._compiler.engine.compiling:
            if graph not in self._nested:
                plan = StagePlan(self._compiler, self._functions, graph, path, outer=self)
                self._nested[graph] = plan.steps()
                entered = [each for each in node.graphs.values() if each in self._nested]
                directed_nodes.note_body(node, graph, entered, self._compiler.origins)
            return self._nested[graph]

    def _run_time_values(self, names: Iterable[str]) -> list[str]:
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

    def _note_if_static(self, node: ResolvedNode) -> bool:
        deciding = node.input[_DECIDING[node.operator]] if node.operator in _DECIDING else ()
        if node.operator == "NonMaxSuppression" or not all(map(self._is_static, deciding)):
            self._directed.add(node)
            return False
        is_fixed = node.operator in _READS_ONLY_SHAPES or all(map(self._is_static, node.reads))
        # A random node that two stages imported would give each of them other numbers.
        if node.graphs or support.is_random(node) or not is_fixed:
            return False
        entry = node, tuple(self._run_time_values(node.reads))
        self._static.update(dict.fromkeys(filter(None, node.output), entry))
        return True

    def _groups(self, nodes: list[ResolvedNode]) -> list[Group]:
        """Each stage takes all that it can, so that what follows a count is as little as possible."""
        groups: list[Group] = []
        while True:
            waiting = self._downstream(nodes, self._directed)
            ready = [node for node in nodes if node not in waiting]
            groups.append([node for node in ready if node not in self._directed])
            groups += [node for node in ready if node in self._directed]
            nodes = [node for node in nodes if node in waiting]
            if not nodes:
                return groups

    def _split(self, subgraph: Subgraph, blocked: Blocked) -> list[Step]:
        plan = self._computing(blocked.source, subgraph) if blocked.source else self
        return plan._cut_at(subgraph, blocked.node, blocked.within)

    def _computing(self, source: ResolvedNode, subgraph: Subgraph) -> "StagePlan":
        """A plan for the parts of one stage, in which neither a node nor what follows it is static."""
        plan = copy.copy(self)
        plan._static, plan._directed = dict(self._static), set(self._directed)
        for node in subgraph.nodes:
            was_static = [plan._static.pop(name) for name in node.output if name in plan._static]
            if was_static and node is not source:
                plan._note_if_static(node)
        return plan

    def _cut_at(self, subgraph: Subgraph, blocked: ResolvedNode, within: bool) -> list[Step]:
        nodes = [node for node in subgraph.nodes if not any(map(self._static.__contains__, node.output))]
        if within:
            self._directed.add(blocked)
            return self._steps_for(self._groups(nodes), subgraph.outputs)
        later = self._downstream(nodes, {blocked}) | {blocked}
        before, after = ([node for node in nodes if (node in later) == side] for side in (False, True))
        if not before:
            raise blocked.refusal("a value that decides its shapes cannot be computed ahead of it")
        return self._steps_for(self._groups(before) + self._groups(after), subgraph.outputs)

    def _downstream(
        self, nodes: Iterable[ResolvedNode], roots: Collection[ResolvedNode]
    ) -> set[ResolvedNode]:
        found, unknown = set(), set[str]()
        for node in nodes:
            if not unknown.isdisjoint(self._run_time_values(node.reads)):
                found.add(node)
            if node in found or node in roots:
                unknown.update(node.output)
        return found

    def _steps_for(self, groups: list[Group], outputs: Sequence[str]) -> list[Step]:
        """From the last step back, since a stage gives only what is read after it."""
        steps: list[Step] = []
        needed = dict.fromkeys([*outputs, *self._run_time_values(outputs)])
        static_outputs = [name for name in dict.fromkeys(outputs) if self._is_static(name)]
        if static_outputs and isinstance(groups[-1], ResolvedNode):
            groups = [*groups, []]
        for group in reversed(groups):
            added: list[Step] = []
            if isinstance(group, ResolvedNode):
                added.append(self._directed_step(group))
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

    def _stage(
        self,
        own: list[ResolvedNode],
        outputs: list[str],
        foldable: Collection[str] = (),
        unrolls: bool = False,
    ) -> Stage:
        roots = [*(name for node in own for name in node.reads), *outputs]
        read = reachable(roots, lambda name: self._static[name][0].reads if name in self._static else ())
        nodes = {*own, *(self._static[name][0] for name in read if name in self._static)}
        computed = {name for node in nodes for name in node.output}
        ordered = sorted(nodes, key=lambda node: self._position.get(node, len(self._position)))
        initializers = {name: self._initializers[name] for name in read if name in self._initializers}
        inputs = [name for name in read if name not in computed and name not in initializers]
        subgraph = Subgraph(ordered, initializers, inputs, outputs, foldable, unrolls)
        key = repr((self._path, list(map(self._position.get, ordered)), inputs, outputs, foldable, unrolls))
        return Stage(self._compiler.engine, inputs, NodesSource(self._compiler, key, subgraph, self._split))
