"""Groups the nodes that we can compile into as few pieces as the others allow."""

from collections.abc import Collection, Sequence
from typing import NamedTuple


class Node(NamedTuple):
    reads: Sequence[str]
    writes: Sequence[str]


class Partition(NamedTuple):
    # Nodes by position.
    pieces: list[list[int]]
    # Those that are given up after all, each with the value that could not enter or leave its piece.
    blocked: dict[int, str]


def partition(
    nodes: Sequence[Node],
    declined: Collection[int],
    outputs: Collection[str],
    constants: Collection[str],
    confined: Collection[str],
) -> Partition:
    """The nodes are in order. A `confined` value, unless it is constant, must stay within one piece."""
    producers = {name: n for n, node in enumerate(nodes) for name in node.writes}
    readers: dict[str, list[int]] = {}
    for n, node in enumerate(nodes):
        for name in node.reads:
            readers.setdefault(name, []).append(n)
    blocked: dict[int, str] = {}
    while True:
        piece_of = _pieces(nodes, {*declined, *blocked}, producers, readers, outputs, constants)
        crossing: dict[int, str] = {}
        for name in confined:
            # A graph's input or output has an end that is in no piece.
            ends = [producers.get(name, -1), *readers.get(name, ()), *[-1] * (name in outputs)]
            if name not in constants and len({piece_of.get(n) for n in ends}) > 1:
                crossing |= {n: name for n in ends if n in piece_of}
        if not crossing:
            break
        blocked |= crossing
    pieces: dict[int, list[int]] = {}
    for n, piece in sorted(piece_of.items()):
        pieces.setdefault(piece, []).append(n)
    return Partition([pieces[piece] for piece in sorted(pieces)], blocked)


def _pieces(
    nodes: Sequence[Node],
    declined: Collection[int],
    producers: dict[str, int],
    readers: dict[str, list[int]],
    outputs: Collection[str],
    constants: Collection[str],
) -> dict[int, int]:
    """A node's piece is the most times that any path to it leaves our nodes for another's."""
    turns: list[int] = []
    static = set(constants)
    for n, node in enumerate(nodes):
        sources = [producers[name] for name in node.reads if name in producers]
        turns.append(max((turns[m] + (n in declined and m not in declined) for m in sources), default=0))
        if n not in declined and static.issuperset(node.reads):
            static.update(node.writes)
    piece_of, unread = {}, set()
    for n, node in reversed(list(enumerate(nodes))):
        later = [m for name in node.writes for m in readers.get(name, ()) if m not in unread]
        if n in declined:
            continue
        if not later and not any(name in outputs for name in node.writes):
            # A piece of only such nodes would have no result. They cost nothing inside one that has.
            unread.add(n)
            continue
        if later and static.issuperset(node.writes):
            # What prepares a weight goes with its first reader, so that the weight is a constant there.
            turns[n] = min(turns[m] - (m in declined) for m in later)
        piece_of[n] = turns[n]
    return piece_of | {n: turns[n] for n in unread if turns[n] in piece_of.values()}
