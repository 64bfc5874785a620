"""Picks the nodes that a graph's outputs need, and orders them."""

from collections.abc import Iterable, Iterator, Sequence

from onnx import GraphProto, NodeProto

from stridewise.errors import Error


def label(node: NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """With those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def names_read(node: NodeProto) -> Iterator[str]:
    """Its inputs, and what its subgraphs take from the scope around them."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in names_read(inner)]
        yield from (name for name in (*read, *(value.name for value in graph.output)) if name not in own)


def needed_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    """Producers come before consumers. A graph that is already sorted keeps its order."""
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                raise Error(f'"{name}" is computed twice, the second time by node "{label(node)}"')
            producers[name] = index
    sources = [[producers[name] for name in names_read(node) if name in producers] for node in nodes]
    needed = _depth_first([producers[name] for name in outputs if name in producers], sources, nodes)
    return [nodes[index] for index in _depth_first(sorted(needed), sources, nodes)]


def _depth_first(roots: list[int], sources: list[list[int]], nodes: Sequence[NodeProto]) -> list[int]:
    finished: dict[int, None] = {}
    entered = set()
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        index, sources_done = pending.pop()
        if sources_done:
            finished[index] = None
        elif index not in finished:
            if index in entered:
                raise Error(f'the graph has a cycle: node "{label(nodes[index])}" depends on its own result')
            entered.add(index)
            pending += [(index, True), *((source, False) for source in reversed(sources[index]))]
    return list(finished)
