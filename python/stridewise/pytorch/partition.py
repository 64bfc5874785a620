"""Decides which nodes become kernels, and groups them into as few programs as the other nodes allow."""

import enum
import itertools
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from stridewise.dialects.layout import Layout
from stridewise.dialects.op import require
from stridewise.errors import Error
from stridewise.frontends.aten.descriptions import Described, tensors_in
from stridewise.frontends.aten.importer import import_node, is_about_sizes
from stridewise.frontends.graph import Graph
from stridewise.pytorch.rehearsal import Rehearsal
from stridewise.pytorch.settings import Settings

aten = torch.ops.aten
_SYMBOLIC = (torch.Tensor, *torch.types.py_sym_types)


class Role(enum.Enum):
    # A size, or arithmetic on sizes: known before anything runs.
    NUMBER = enum.auto()
    # A view or a literal. Each program that reads it imports it, and PyTorch makes it if it needs it.
    FREE = enum.auto()
    COMPILED = enum.auto()
    PYTORCH = enum.auto()


@dataclass(frozen=True)
class Partition:
    rehearsal: Rehearsal
    roles: dict[fx.Node, Role]
    # In the order to run them: a node for PyTorch, or the nodes of one program.
    steps: list[fx.Node | list[fx.Node]]


def partition(rehearsal: Rehearsal, settings: Settings) -> Partition:
    roles = _RoleFinder(rehearsal, settings).roles
    steps: list[fx.Node | list[fx.Node]] = []
    program: list[fx.Node] = []
    # The values that do not exist until that program has run.
    pending: set[fx.Node] = set()
    for node, role in roles.items():
        waits = not pending.isdisjoint(node.all_input_nodes)
        if role is Role.COMPILED:
            program.append(node)
        if role is Role.COMPILED or (role is Role.FREE and waits):
            pending.add(node)
        elif role is Role.PYTORCH:
            if waits:
                steps.append(program)
                program, pending = [], set()
            steps.append(node)
    return Partition(rehearsal, roles, steps)


class _RoleFinder:
    """Gives each node its role, by trying to import it."""

    def __init__(self, rehearsal: Rehearsal, settings: Settings) -> None:
        self._rehearsal, self._facts, self._settings = rehearsal, rehearsal.facts, settings
        self._scratch, self._numbers = Graph(), itertools.count()
        # Numbers and sizes that depend on the values in a tensor.
        self._varying: set[fx.Node] = set()
        # Dynamo may have no value for these, but a specialisation does.
        self._given_symbols: set[Any] = set()
        # Tensors that depend on no input, and that a program can compute wherever PyTorch would put them.
        self._literals: set[fx.Node] = set()
        self.roles: dict[fx.Node, Role] = {}
        for node in rehearsal.graph.nodes:
            self.roles[node] = self._role(node)

    def _role(self, node: fx.Node) -> Role:
        if node.op == "get_attr" and all(user.target is aten.lift_fresh_copy.default for user in node.users):
            self._literals.add(node)
            return Role.FREE
        if self._varies(node):
            self._varying.add(node)
        if node.op == "placeholder" and isinstance(self._facts[node], int | float):
            return Role.NUMBER
        if node.op != "call_function":
            return Role.PYTORCH
        if node.target is operator.getitem and not isinstance(self._facts[node], Described):
            return Role.PYTORCH if self.roles[node.args[0]] is Role.PYTORCH else Role.NUMBER
        if node.target is operator.getitem:
            return self.roles[node.args[0]]
        results = tensors_in(self._facts[node])
        if not results and is_about_sizes(node, self._facts):
            return Role.PYTORCH if self._varying.intersection([node, *node.all_input_nodes]) else Role.NUMBER
        is_view = node in self._rehearsal.views
        try:
            self._try(node)
        except Error as error:
            if not is_view and not self._is_housekeeping(node):
                self._settings.warn_once(operator_name(node), f"runs in PyTorch, because {error}")
            return Role.PYTORCH
        if self._reads_only_literals(node):
            self._literals.add(node)
        return Role.FREE if is_view or results[0].device != self._rehearsal.device else Role.COMPILED

    def _varies(self, node: fx.Node) -> bool:
        examples = [x for x in pytree.tree_leaves(node.meta.get("val")) if isinstance(x, _SYMBOLIC)]
        symbols = {symbol for x in examples for symbol in free_unbacked_symbols(x)}
        if node.op == "placeholder":
            self._given_symbols |= symbols
        if symbols - self._given_symbols:
            return True
        if node.op != "call_function" or not isinstance(self._facts[node], int | float | complex):
            return False
        return not is_about_sizes(node, self._facts) or not self._varying.isdisjoint(node.all_input_nodes)

    def _reads_only_literals(self, node: fx.Node) -> bool:
        return all(each in self._literals or self.roles[each] is Role.NUMBER for each in node.all_input_nodes)

    def _try(self, node: fx.Node) -> None:
        device, results = self._rehearsal.device, tensors_in(self._facts[node])
        require(device.type in ("cpu", "cuda"), f"it is in a graph for {device}")
        require(
            self._varying.isdisjoint([node, *node.all_input_nodes]), "it depends on a run-time size or number"
        )
        with_results = [] if self._reads_only_literals(node) else results[:1]
        operands = tensors_in(
            [self._facts[each] for each in node.all_input_nodes if each not in self._literals]
        )
        for x in (*with_results, *(x for x in operands if x.shape or x.device.type != "cpu")):
            require(x.device == device, f"it is on {x.device} in a graph for {device}")
        import_node(self._scratch, node, self._stand_in, self._facts)
        if node not in self._rehearsal.views:
            for x in results:
                layout = Layout(x.shape, x.strides)
                require(not layout.may_overlap, "its result overlaps itself")
                # Such a result is a copy of a whole storage, of which we would compute only a part.
                is_part = x.offset or layout.span > layout.size
                require(not (is_part and self._is_restrided(node)), "as_strided reads around its result")

    def _is_restrided(self, node: fx.Node) -> bool:
        return any(
            "as_strided" in str(user.target) or (user in self._rehearsal.views and self._is_restrided(user))
            for user in node.users
        )

    def _stand_in(self, node: fx.Node) -> Any:
        def stand_in(x: Described) -> Any:
            return self._scratch.input(str(next(self._numbers)), x.shape, x.dtype, x.strides)

        return pytree.tree_map_only(Described, stand_in, self._facts[node])

    def _is_housekeeping(self, node: fx.Node) -> bool:
        """A check, a move between devices, or work on single numbers on the host beside a GPU."""
        if "assert" in operator_name(node):
            return True
        tensors = tensors_in([self._facts[each] for each in (node, *node.all_input_nodes)])
        if node.target is aten._to_copy.default and len({x.device for x in tensors}) > 1:
            return True
        return all(not x.shape and x.device != self._rehearsal.device for x in tensors)


def operator_name(node: fx.Node) -> str:
    # A custom operator that writes in place is wrapped in one that does not.
    wrapped = node.args[0] if "auto_functionalized" in str(node.target) else node.target
    return str(getattr(wrapped, "overloadpacket", wrapped))
