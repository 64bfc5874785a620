"""Pieces are few, can run in some order, and hand over only what they may."""

import graphlib
import itertools

from hypothesis import given
from hypothesis import strategies as st

from stridewise.ort.partition import Node, partition


def nodes_of(text):
    """ "x>a ab>y" is two nodes, whose values have one letter each."""
    return [Node(*word.split(">")) for word in text.split()]


def test_a_declined_node_cuts_only_what_depends_on_it():
    nodes = nodes_of("x>a a>b x>c b>d cd>y")
    assert partition(nodes, {1}, "y", "", "").pieces == [[0, 2], [3, 4]]


def test_branches_that_each_leave_share_their_pieces():
    nodes = nodes_of("x>a a>b b>c x>d d>e e>f cf>y")
    assert partition(nodes, {1, 4}, "y", "", "").pieces == [[0, 3], [2, 5, 6]]


def test_a_weight_is_prepared_in_the_piece_that_reads_it():
    nodes = nodes_of("w>v x>a a>b bv>y")
    assert partition(nodes, {2}, "y", "w", "").pieces == [[1], [0, 3]]


def test_a_confined_value_gives_up_its_nodes_only_if_it_would_cross():
    nodes = nodes_of("x>a a>s s>b b>y")
    assert partition(nodes, (), "y", "", "s") == ([[0, 1, 2, 3]], {})
    assert partition(nodes, {2}, "y", "", "s") == ([[0], [3]], {1: "s"})


@st.composite
def graphs(draw):
    names, nodes = ["x", "w"], []
    for n in range(draw(st.integers(1, 7))):
        nodes.append(Node(draw(st.lists(st.sampled_from(names), min_size=1, max_size=2)), [str(n)]))
        names.append(str(n))
    unread = set(names[2:]) - {name for node in nodes for name in node.reads}
    return nodes, draw(st.sets(st.integers(0, len(nodes) - 1), max_size=3)), unread


def can_run(nodes, piece_of):
    needs = {}
    for n, node in enumerate(nodes):
        own = piece_of.get(n, str(n))
        sources = {piece_of.get(int(name), name) for name in node.reads if name.isdigit()}
        needs.setdefault(own, set()).update(sources - {own})
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError:
        return False
    return True


@given(graphs())
def test_no_fewer_pieces_could_run(graph):
    nodes, declined, outputs = graph
    pieces = partition(nodes, declined, outputs, ["w"], []).pieces
    ours = [n for n in range(len(nodes)) if n not in declined]
    assert sorted(itertools.chain(*pieces)) == ours
    assert can_run(nodes, {n: number for number, piece in enumerate(pieces) for n in piece})
    fewer = itertools.product(range(len(pieces) - 1), repeat=len(ours)) if ours else ()
    assert not any(can_run(nodes, dict(zip(ours, each))) for each in fewer)
