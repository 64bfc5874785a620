"""Decides which ops share a kernel.

A kernel has an iteration space, set by the op that starts it. A member is *placed* if each of its
elements belongs to one point of that space: it may then be stored, and may use an anchor's result. Any
other member is *inlined*: it is recomputed wherever it is read, so all its readers are in the kernel.
"""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import loops, ops, views
from stridewise.dialects import module as modules
from stridewise.dialects.layout import Layout
from stridewise.dialects.op import Compute, Map, Pointwise, View
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.passes.analysis.compile_time import compile_time_values, decoded_weights, widens_codes
from stridewise.passes.analysis.copy_cost import is_free_in_loads
from stridewise.passes.analysis.gates import Gates, gates_worth_fusing
from stridewise.passes.analysis.norm_prologues import norm_prologues
from stridewise.passes.analysis.placement import Placement
from stridewise.passes.analysis.positions import table_values
from stridewise.passes.analysis.rescaling import decoding_ops, rescaling_ops
from stridewise.passes.analysis.schedule_graph import ScheduleGraph
from stridewise.support import dtypes
from stridewise.support.graphs import reachable
from stridewise.support.sizes import known, usual
from stridewise.support.strided import moves

# Bounds a kernel's registers, arguments and compile time.
_MOST_OPS = 48
_MOST_ROW_OPS = 4
_MOST_RECOMPUTATIONS = 4
# So many roots, each taken so many times over, cost more than the launch that would store them.
_FEWEST_DEAR_ELEMENTS, _FEWEST_DEAR_REPEATS = 1 << 14, 32
# For each result. With so many results, more loads cost more than storing what they are summed to.
_MOST_REPEATED_GATHERS, _FEWEST_REGATHERED_ELEMENTS = 8, 1 << 19
# Fewer take less time to store one by one than a launch does.
_FEWEST_SCATTERED_ELEMENTS, _FILTERS_OF_A_THREAD = 1 << 20, 8
# So many biases stay in the cache, and more have enough workgroups to hide waits. The second bounds memory.
_MOST_USUAL_SCORES, _MOST_STORED_SCORES = 1 << 22, 1 << 26


@dataclass(eq=False)
class Group:
    seed: Compute
    # The placement of a value that has one element for each point of the iteration space.
    space: Placement
    placed: dict[Compute, Placement] = field(default_factory=dict)
    # For each inlined op, in how many places it is computed.
    inlined: dict[Compute, int] = field(default_factory=dict)
    feeds_contraction: set[Compute] = field(default_factory=set)
    # The one way in which the epilogue may cut up the seed's columns.
    gates: Gates | None = None
    # In ops. A mere link in a chain takes no register or argument of its own, and counts half.
    size: float = 1

    @property
    def members(self) -> list[Compute]:
        return [*self.placed, *self.inlined]

    def per_row(self) -> Placement | None:
        """The placement of a value that has one element for each row."""
        if not isinstance(self.seed, ops.RowOp):
            return None
        shape = tuple(1 if axis in self.seed.axes else size for axis, size in enumerate(self.space.shape))
        return Placement.of(Layout(shape, self.space.points.strides), per_row=True)

    def operand_placement(self, member: Compute) -> Placement | None:
        """Where a member reads its operands, if at a single point."""
        if member not in self.placed:
            return None
        if isinstance(member, ops.RowOp):
            return self.space
        return self.placed[member] if isinstance(member, Pointwise) else None


class Grouping:
    def __init__(self, graph: func.FuncOp) -> None:
        constants = compile_time_values(graph)
        self._decoded, self._tables = decoded_weights(graph), table_values(graph)
        self.norm_prologues = norm_prologues(graph)
        self._rescaling, self._decoding = rescaling_ops(graph), decoding_ops(graph, constants | self._decoded)
        self.groups: list[Group] = []
        self._position: dict[ir.OpView, int] = {}
        self._known_reads: dict[Compute, dict[ir.OpView, list[int]]] = {}
        self._schedule = ScheduleGraph[ir.OpView]()
        body = modules.body(graph)
        self._phases = loops.Phases(body)
        for op in body:
            # Each kernel gets its own copy of a size, as it does of a number.
            runs = isinstance(op, Compute) and not isinstance(op, ops.Size) and op.result not in constants
            if runs or isinstance(op, func.CallOp):
                self._schedule.add(op, self._producers(op))
                self._position[op] = len(self._position)
        self._free = dict.fromkeys(op for op in self._position if isinstance(op, Compute))

    def free_ops(self) -> list[Compute]:
        """The ops that are in no group yet, in program order."""
        return list(self._free)

    def is_free(self, op: Compute) -> bool:
        return op in self._free

    def start(self, seed: Compute) -> Group:
        layout = layout_of(seed.result)
        if isinstance(seed, ops.Reduce):
            layout = Layout.dense(shape_of(seed.input))
        group = Group(seed, Placement.of(layout))
        group.placed[seed] = (isinstance(seed, ops.Reduce) and group.per_row()) or group.space
        del self._free[seed]
        self.groups.append(group)
        return group

    def grow(self, group: Group) -> None:
        """Takes producers and consumers until no more can join."""
        size = 0
        while size != (size := len(group.members)):
            self.take_producers(group)
            self.take_consumers(group)

    def take_consumers(self, group: Group) -> None:
        self._take_twins(group)
        # In program order, so that an op is tried after the ops that feed it.
        pending = _Queue(self._position, latest_first=False)
        for member in group.placed:
            pending.extend(reader for reader, _ in views.readers(member.result))
        while (op := pending.pop()) is not None:
            if op in self._free and (placement := _as_consumer(group, op)) and self._join(group, op):
                group.placed[op] = placement
                pending.extend(reader for reader, _ in views.readers(op.result))

    def take_producers(self, group: Group) -> None:
        pending = _Queue(self._position, latest_first=True)
        for member in group.members:
            pending.extend(self._producers(member))
        while (op := pending.pop()) is not None:
            if op in self._free and self._take_producer(group, op):
                pending.extend(self._producers(op))

    def _take_twins(self, group: Group) -> None:
        """Other reductions of the same rows, such as a maximum beside a minimum, then read them once."""
        seed, per_row = group.seed, group.per_row()
        if not isinstance(seed, ops.Reduce) or per_row is None:
            return
        twins = [use.owner for use in seed.input.uses if isinstance(use.owner, ops.Reduce)]
        for op in sorted(filter(self.is_free, twins), key=self._position.__getitem__):
            if _shares_rows(group, op, group.space, as_consumer=True) and self._join(group, op):
                group.placed[op] = per_row

    def _take_producer(self, group: Group, op: Compute) -> bool:
        if op in self._rescaling and isinstance(group.seed, ops.RowOp):
            return False
        reads = self._reads(op)
        inside = [(reader, at) for reader in group.members for at in reads.get(reader, ())]
        placements = {_read_placement(group, reader, at) for reader, at in inside}
        if len(placements) == 1 and (placement := placements.pop()) and self._in_step(group, op):
            if not (isinstance(op, Map) or _shares_rows(group, op, placement)) or not self._join(group, op):
                return False
            group.placed[op] = placement
            return True
        # A pointwise op reads all its operands at one index, so it computes a repeated operand once.
        sites = {(r, r.operands[at], 0 if isinstance(r, Pointwise) else at) for r, at in inside}
        copies = sum(group.inlined.get(reader, 1) for reader, _, _ in sites)
        in_loads = any(ops.is_factor(r, at) or r in group.feeds_contraction for r, at in inside)
        is_expected = op.result in self._decoded or op.result in self.norm_prologues or op in self._decoding
        affordable = (is_expected or is_free_in_loads(op) if in_loads else isinstance(op, Map)) and (
            copies <= _MOST_RECOMPUTATIONS or isinstance(op, ops.Iota) or _widens_floats(op)
        )
        is_shared = len({reader for reader, _ in inside}) < len(reads)
        is_table = op.result in self._tables and copies > 1 and group.seed.result not in self._tables
        if is_shared or is_table or not affordable or (not in_loads and self._is_dear(group, op)):
            return False
        if self._multiplies_gathers(group, op, copies) or self._gathers_few_scores(group, op):
            return False
        if not self._join(group, op, inlined=True):
            return False
        group.inlined[op] = copies
        if in_loads:
            group.feeds_contraction.add(op)
        return True

    def _is_dear(self, group: Group, op: Compute) -> bool:
        """Whether it would repeat the roots of small inputs, such as a batchnorm's variances."""
        size, elements = usual((layout_of(op.result).size, math.prod(group.space.shape)))
        if size < 2 or elements < max(_FEWEST_DEAR_ELEMENTS, _FEWEST_DEAR_REPEATS * size):
            return False
        behind = self._behind(op)
        has_roots = any(isinstance(each, ops.Unary) and each.kind == "sqrt" for each in behind)
        return has_roots and all(isinstance(each, Pointwise) for each in behind)

    def _multiplies_gathers(self, group: Group, op: Compute, copies: int) -> bool:
        """Whether it is the first axis of a wide filter that enlarges, as in a bicubic resize."""
        size, elements = usual((layout_of(op.result).size, math.prod(group.space.shape)))
        if copies < 2 or elements < max(size, _FEWEST_REGATHERED_ELEMENTS):
            return False
        return copies * sum(isinstance(x, ops.Gather) for x in self._behind(op)) > _MOST_REPEATED_GATHERS

    def _gathers_few_scores(self, group: Group, op: Compute) -> bool:
        """Whether a small attention would wait for an index and then for a bias, for each of its scores."""
        if not isinstance(group.seed, ops.Attention):
            return False
        scores, (queries, keys) = math.prod(group.seed.scores_shape), usual(group.seed.scores_shape[-2:])
        if queries < 2 or usual(scores) > _MOST_USUAL_SCORES or not known(scores <= _MOST_STORED_SCORES):
            return False
        gathers = (x for x in self._behind(op) if isinstance(x, ops.Gather) and self.is_free(x))
        return any(usual(layout_of(x.operands[1]).span) >= queries * keys for x in gathers)

    def _behind(self, op: Compute) -> list[ir.OpView]:
        """An op, the pointwise ops that lead to it, and what those start from."""
        return list(reachable([op], lambda x: self._producers(x) if isinstance(x, Pointwise) else ()))

    def _reads(self, op: Compute) -> dict[ir.OpView, list[int]]:
        """Each reader, with its operands' positions. Remembered, since thousands of groups may ask."""
        if op not in self._known_reads:
            reads = self._known_reads[op] = {}
            for reader, at in views.readers(op.result):
                reads.setdefault(reader, []).append(at)
        return self._known_reads[op]

    def _in_step(self, group: Group, op: Compute) -> bool:
        return self._phases.of(op) == self._phases.of(group.seed)

    def _join(self, group: Group, op: Compute, *, inlined: bool = False) -> bool:
        # An op from before a loop may be inlined after it. Within it, only a weight's decoding is repeated.
        may_wait = inlined and (op.result in self._decoded or not loops.repeats(self._phases.of(group.seed)))
        if not (may_wait or self._in_step(group, op)):
            return False
        if group.size >= _MOST_OPS or not self._schedule.merge(group.seed, op):
            return False
        group.size += 0.5 if _is_a_link(op) else 1
        del self._free[op]
        return True

    def _producers(self, op: ir.OpView) -> list[ir.OpView]:
        owners = (views.storage(operand).owner for operand in op.operands)
        writers = (x.operands[1].owner if isinstance(x, ops.Update) else x for x in owners)
        return [owner for owner in writers if isinstance(owner, ir.OpView) and owner in self._position]


class _Queue:
    def __init__(self, position: dict[ir.OpView, int], *, latest_first: bool) -> None:
        self._position, self._sign = position, -1 if latest_first else 1
        self._keys: list[int] = []
        self._ops: dict[int, ir.OpView] = {}

    def extend(self, candidates: Iterable[ir.OpView]) -> None:
        for op in candidates:
            if op in self._position and (key := self._sign * self._position[op]) not in self._ops:
                self._ops[key] = op
                heapq.heappush(self._keys, key)

    def pop(self) -> ir.OpView | None:
        return self._ops[heapq.heappop(self._keys)] if self._keys else None


def _as_consumer(group: Group, op: Compute) -> Placement | None:
    """Where an op would be placed, if all that it reads from the group lines up, at any operand position."""
    if (
        widens_codes(op)
        and moves(layout_of(op.result).size)
        and _is_better_stored(views.storage(op.input), op)
    ):
        return None
    if _widens_floats(op) and _is_left_to_its_readers(group, op):
        return None
    placements: set[Placement | None] = set()
    for operand in op.operands:
        base, chain = views.trace(operand)
        if isinstance(base.owner, Compute) and base.owner in group.placed:
            placement: Placement | None = group.placed[base.owner]
            for view in chain:
                placement = placement and (
                    placement.after(view)
                    or _spread_over_rows(group, placement, view)
                    or _as_gate(group, placement, view)
                )
            placements.add(placement)
    if len(placements) != 1 or not (agreed := placements.pop()):
        return None
    if isinstance(op, ops.Reduce):
        return group.per_row() if _shares_rows(group, op, agreed, as_consumer=True) else None
    if isinstance(op, Pointwise):
        return None if _is_scattered(group, op, agreed) else agreed
    return agreed if _shares_rows(group, op, agreed) else None


def _is_scattered(group: Group, op: Compute, placement: Placement) -> bool:
    """Whether a convolution would store each result alone, as a transposed one's in a channels-first image.

    Neighbours in memory then come from filters far apart. A kernel that turns the image over is faster.
    """
    layout = layout_of(op.result)
    if not isinstance(group.seed, ops.Conv) or usual(layout.size) < _FEWEST_SCATTERED_ELEMENTS:
        return False
    points = group.space.points
    filters, rest = divmod(placement.step_in_memory(layout), usual(points.strides[1]) or 1)
    is_stored = not all(isinstance(reader, Pointwise) for reader, _ in views.readers(op.result))
    return is_stored and not rest and _FILTERS_OF_A_THREAD <= filters < usual(points.shape[1])


def _is_better_stored(codes: ir.Value, cast: Compute) -> bool:
    """Whether another kernel is going to read these codes, or else what is dequantised from them."""
    if any(reader != cast for reader, _ in views.readers(codes)):
        return True
    readers = [cast]
    for _ in ("cast", "less the zero point", "times the scale"):
        if len(readers) == 1 and isinstance(readers[0], Pointwise):
            readers = [reader for reader, _ in views.readers(readers[0].result)]
    return any(isinstance(reader, Compute) and not isinstance(reader, Pointwise) for reader in readers)


def _is_a_link(op: Compute) -> bool:
    """Whether it has one operand, apart from numbers."""
    return isinstance(op, Pointwise) and sum(views.uniform_constant(x) is None for x in op.operands) < 2


def _widens_floats(op: ir.OpView) -> bool:
    return isinstance(op, ops.Cast) and op.dtype == dtypes.F32 and dtypes.is_half(dtype_of(op.input))


def _is_left_to_its_readers(group: Group, cast: Compute) -> bool:
    """Whether other kernels would read a widened copy, though they can widen as they load."""

    def starts_other_rows(reader: ir.OpView) -> bool:
        if isinstance(reader, ops.RowOp) and shape_of(reader.input) == group.space.shape:
            return not _shares_rows(group, reader, group.space, as_consumer=True)
        return isinstance(reader, ops.RowOp | ops.Scan | ops.Pad)

    if any(starts_other_rows(reader) for reader, _ in views.readers(cast.result)):
        return True
    # The last step of a split op has a cast of its own, beside that of the first.
    twins = (op for op, _ in views.readers(views.storage(cast.input)) if op != cast and _widens_floats(op))
    return any(
        isinstance(reader, ops.Reduce | ops.Pad) for op in twins for reader, _ in views.readers(op.result)
    )


def _spread_over_rows(group: Group, placement: Placement, view: View) -> Placement | None:
    """A row's statistic, broadcast along that same row, lines up with the whole space."""
    space, per_row = group.space.shape, group.per_row()
    if not per_row or not isinstance(view, ops.Broadcast) or view.shape != space:
        return None
    aligned = placement.reshape((1,) * (len(space) - len(placement.shape)) + placement.shape)
    return group.space if aligned == per_row else None


def _as_gate(group: Group, placement: Placement, view: View) -> Placement | None:
    gates = None if placement.per_row else gates_worth_fusing(group.seed, view)
    if (
        not gates
        or group.gates not in (None, gates)
        or placement != group.space.reshape(shape_of(view.input))
        or not _depends_on_seed(group, view.input)
    ):
        return None
    group.gates = gates
    return Placement.of_gate(group.seed, gates, view)


def _depends_on_seed(group: Group, value: ir.Value) -> bool:
    """A residual that the epilogue computes lines up with the product too, but has no gates."""

    def sources(op: ir.OpView) -> list[ir.OpView]:
        owners = (views.trace(operand)[0].owner for operand in op.operands)
        return [owner for owner in owners if isinstance(owner, Compute) and owner in group.placed]

    return group.seed in reachable([views.trace(value)[0].owner], sources)


def _read_placement(group: Group, reader: Compute, position: int) -> Placement | None:
    """Where a member reads the storage behind one of its operands, if at a single point."""
    placement = group.operand_placement(reader)
    for view in reversed(views.trace(reader.operands[position])[1]):
        placement = placement and placement.before(view)
    return placement


def _shares_rows(group: Group, op: Compute, placement: Placement, *, as_consumer: bool = False) -> bool:
    if not isinstance(op, ops.RowOp) or not isinstance(group.seed, ops.RowOp):
        return False
    # A reduction's result has another shape than its operand, so `placement` must be the operand's.
    if isinstance(op, ops.Reduce) and not as_consumer:
        return False
    room = sum(isinstance(member, ops.RowOp) for member in group.placed) < _MOST_ROW_OPS
    return room and op.axes == group.seed.axes and placement == group.space
