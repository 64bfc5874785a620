"""Picks the nodes that a graph's outputs need, and orders them."""

from collections.abc import Iterable, Iterator, Sequence

from onnx import GraphProto, NodeProto, SparseTensorProto, TensorProto

from stridewise.errors import Error
from stridewise.support.graphs import postorder, reachable


def label(node: NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


def weight_names(graph: GraphProto) -> list[str]:
    """Of the initializers and the Constants, in the graph and in all those inside it."""
    nodes = list(all_nodes(graph.node))
    graphs = [graph, *(inner for node in nodes for inner in subgraphs(node))]
    constants = (name for node in nodes if node.op_type == "Constant" for name in node.output[:1])
    return list(dict.fromkeys([*(name for each in graphs for name in initializers(each)), *constants]))


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.type == attribute.GRAPH)


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """With those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def initializers(graph: GraphProto) -> dict[str, TensorProto | SparseTensorProto]:
    return {**{t.name: t for t in graph.initializer}, **{t.values.name: t for t in graph.sparse_initializer}}


def names_read(node: NodeProto) -> Iterator[str]:
    """Its inputs, and what its subgraphs take from the scope around them."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        yield from names_captured(graph)


def names_captured(graph: GraphProto) -> list[str]:
    own = {*(value.name for value in graph.input), *initializers(graph)}
    own.update(name for node in graph.node for name in node.output)
    read = [*(name for node in graph.node for name in names_read(node)), *(v.name for v in graph.output)]
    return [name for name in dict.fromkeys(read) if name not in own]


def needed_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    """Producers come before consumers. A graph that is already sorted keeps its order."""
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                raise Error(f'"{name}" is computed twice, the second time by node "{label(node)}"')
            producers[name] = index
    sources = [[producers[name] for name in names_read(node) if name in producers] for node in nodes]
    needed = reachable([producers[name] for name in outputs if name in producers], sources.__getitem__)
    ordered: dict[int, NodeProto] = {}
    for index in postorder(sorted(needed), sources.__getitem__):
        if later := [nodes[source] for source in sources[index] if source not in ordered]:
            raise Error(f'the graph has a cycle: node "{label(later[0])}" depends on its own result')
        ordered[index] = nodes[index]
    return list(ordered.values())
