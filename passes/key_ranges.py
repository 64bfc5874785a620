"""Finds the keys that an attention's masks leave to each query, so that its kernel can skip the others.

It looks at what the masks hold, not at how they were built. Ordinary reductions do that: once for all the
heads and layers that share the masks, and when compiling if these are constant.
"""

import collections
import functools
import itertools
import math
import operator
from collections.abc import Hashable

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.dialects import folding, ops, score_functions, views
from stridewise.dialects import module as modules
from stridewise.dialects.building.attention import key_masks
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import Tensor, build, building, value_of
from stridewise.dialects.layout import Layout
from stridewise.dialects.op import SPARE_OPERANDS
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.passes import score_bounds
from stridewise.passes.analysis.compile_time import compile_time_values
from stridewise.passes.analysis.score_form import Mask, arguments_behind, score_form
from stridewise.passes.score_bounds import LEAST_F16, may_hold_least_f16
from stridewise.support import dtypes, limits, sizes

# With fewer keys there is hardly a tile to skip, and with fewer scores a launch costs more than it saves.
_FEWEST_KEYS, _FEWEST_SCORES = 256, 1 << 24
_LONG_SEQUENCE = 1024
# Few queries take as long as a tile of them.
_ROWS_IN_A_TILE = 64
# How many scores each element of a mask must serve, to be worth reading once more.
_LEAST_REUSE = 4
# Two scores that are further apart than this overflow their own softmax. It is bf16's least number.
_BEYOND_ANY_SCORE = -(2 - 2**-7) * 2.0**127


def add_key_ranges(graph: func.FuncOp) -> None:
    alike: dict[Hashable, list[ops.Attention]] = collections.defaultdict(list)
    for op in modules.body(graph):
        if isinstance(op, ops.Attention) and op.score_operands and not op.ranged_masks:
            others = list(op.operands)[op.FACTORS :]
            alike[op.score, op.window_of_keys, op.scores_shape, *others].append(op)
    constants = compile_time_values(graph) if alike else set()
    for first, *others in alike.values():
        masks = _masks_to_scan(first, constants)
        if first.result in constants or not masks or not _pays(first, masks, 1 + len(others), constants):
            continue
        g, keys = BuilderAt(first), first.scores_shape[-1]
        hidden, kept, needs_bound = _hidden_and_kept(g, first, masks)
        shared = _ranges(g, hidden, kept, keys)
        for op in (first, *others):
            g, shape, ranges = BuilderAt(op), (*shape_of(op.operands[-1])[:-1], 1), shared
            if needs_bound:
                are_close = g.reshape(score_bounds.has_close_scores(g, op), shape)
                ranges = _only_where(g, are_close, [Tensor(g, value_of(x)) for x in shared], keys)
            operands = [value_of(g.broadcast(Tensor(g, value_of(x)), shape)) for x in ranges]
            with ir.InsertionPoint(op):
                op.result.replace_all_uses_with(
                    op.rebuild([*op.operands, *operands], ranged_masks=tuple(masks))
                )
            op.erase()


def _masks_to_scan(op: ops.Attention, constants: set[ir.Value]) -> dict[int, Mask]:
    """By their numbers. The others are biases, or as large as the scores."""
    function, scores = op.score_function, sizes.usual(math.prod(op.scores_shape))
    shapes = {shape_of(x)[:-2] for x in list(op.operands)[op.FACTORS :]}
    if len(shapes) > 1 or len(op.operands) + 3 > op.FACTORS + SPARE_OPERANDS:
        return {}

    def is_wanted(mask: Mask) -> bool:
        operands = _operands_behind(op, mask.value)
        if not operands or sizes.usual(math.prod(_joint_shape(operands))) * _LEAST_REUSE > scores:
            return False
        if dtype_of(mask.value) == dtypes.BOOL:
            return True
        if _joint_shape(operands)[-3:-2] not in ((), (1,)) and len(op.scores_shape) > 3:
            # Numbers that differ between heads are a bias.
            return False
        arrays = [folding.cheap_value(x) if x in constants else None for x in operands]
        return any(x is None or x.dtype.kind != "f" or np.any(x == 0) for x in arrays)

    masks = {n: mask for n, mask in enumerate(score_form(function).masks) if is_wanted(mask)}
    scanned = {x for mask in masks.values() for x in mask.arguments}
    return (
        masks if all(set() < arguments_behind(x) <= scanned for x in modules.returned(function)[1:]) else {}
    )


def _pays(op: ops.Attention, masks: dict[int, Mask], layers: int, constants: set[ir.Value]) -> bool:
    operands = [x for mask in masks.values() for x in _operands_behind(op, mask.value)]
    if sizes.usual(op.scores_shape[-1]) > limits.POSITIONS.most:
        return False
    # A mask for each query is most likely causal, and saves long sequences far more than it costs short ones.
    may_be_long = _joint_shape(operands)[-2] != 1 and sizes.greatest(op.scores_shape[-1]) > _LONG_SEQUENCE
    *batch, queries, keys = map(sizes.greatest if may_be_long else sizes.usual, op.scores_shape)
    heads = ops.group_size(shape_of(op.input), shape_of(op.operands[1]))
    scores = layers * math.prod(batch) // heads * max(queries * heads, _ROWS_IN_A_TILE) * keys
    return keys >= _FEWEST_KEYS and (scores >= _FEWEST_SCORES or constants.issuperset(operands))


def _ranges(g: BuilderAt, hidden: Tensor, kept: Tensor, keys: int) -> list[Tensor]:
    key = build(g, ops.Iota, shape=(keys,), axis=0, dtype=dtypes.I32)
    first = g.min(g.where(hidden, keys, key), -1, keepdims=True)
    kept_end = g.min(g.where(kept | (key < first), keys, key), -1, keepdims=True)
    end = g.max(g.where(hidden, first, key), -1, keepdims=True) + 1
    # Hidden keys are of no account only beside one that is kept.
    return _only_where(g, kept_end > first, [first, kept_end, end], keys)


def _only_where(g: BuilderAt, condition: Tensor, ranges: list[Tensor], keys: int) -> list[Tensor]:
    """The other rows are left as they are."""
    return [g.where(condition, x, whole) for x, whole in zip(ranges, (0, 0, keys))]


def _hidden_and_kept(g: BuilderAt, op: ops.Attention, masks: dict[int, Mask]) -> tuple[Tensor, Tensor, bool]:
    """Where a mask leaves a score no weight, and where all of them leave it as it is.

    The third result says whether the first holds only of scores that lie close together.
    """
    function, (*_, queries, keys) = op.score_function, op.scores_shape
    all_masks, scanned = score_form(function).masks, {x for mask in masks.values() for x in mask.arguments}
    # What is not scanned might push the kept keys as far down as a finite mask does the hidden.
    may_be_finite = len(masks) == len(all_masks) and scanned == set(function.arguments[1:])

    def compact(x: ir.Value) -> Tensor:
        shape, base = _joint_shape([x]), views.storage(x)
        in_order = (layout_of(base), Layout(shape, layout_of(x).strides))
        if layout_of(base).size == math.prod(shape) and all(
            y.matches(Layout.dense(y.shape)) for y in in_order
        ):
            # What computes it can then join the reductions' kernel.
            return g.reshape(Tensor(g, base), shape)
        with building(g):
            return Tensor(g, views.without_repeats(x, layout_of(x).repeated_axes))

    def tensor(value: ir.Value) -> Tensor:
        shape, behind = _joint_shape(_operands_behind(op, value)), arguments_behind(value)
        given = zip(function.arguments[1:], op.score_operands)
        arguments = {x: value_of(g.broadcast(compact(y), shape)) for x, y in given if x in behind}
        with building(g):
            return Tensor(g, score_functions.apply_to(value, arguments, shape))

    hidden, kept = [], list(map(tensor, modules.returned(function)[1:]))
    # From the last mask back. One that puts another number in a score's place undoes the hiding before it.
    is_undone = needs_bound = False
    for number, mask in enumerate(all_masks):
        x = tensor(mask.value) if number in masks else None
        limit = -math.inf
        if x is not None and may_be_finite and mask.later_scale >= 1:
            is_f16 = mask.fill == LEAST_F16 or (mask.fill is None and may_hold_least_f16(value_of(x)))
            if is_f16 and score_bounds.is_worth_bounding(op):
                limit, needs_bound = LEAST_F16, True
            elif dtype_of(mask.result) != dtypes.F16:
                limit = _BEYOND_ANY_SCORE
        is_undone |= mask.fill is not None and not mask.fill <= limit
        if x is not None:
            kept.append(g.equal(x, mask.keeping))
            hidden += [] if is_undone else [x <= limit if mask.fill is None else ~kept[-1]]
    lengths = None if op.lengths is None else compact(op.lengths)
    for shown in itertools.chain(*key_masks(g, queries, keys, lengths, op.window_of_keys)):
        hidden, kept = [*hidden, ~shown], [*kept, shown]
    all_kept = functools.reduce(operator.and_, kept)
    any_hidden = functools.reduce(operator.or_, hidden) if hidden else g.constant(False, "bool")
    return g.broadcast(any_hidden, all_kept.shape), all_kept, needs_bound


def _operands_behind(op: ops.Attention, value: ir.Value) -> list[ir.Value]:
    behind = arguments_behind(value)
    return [
        x for x, argument in zip(op.score_operands, op.score_function.arguments[1:]) if argument in behind
    ]


def _joint_shape(operands: list[ir.Value]) -> tuple[int, ...]:
    """Their shape, with 1 along the axes where all of them repeat."""
    repeated = set.intersection(*(set(layout_of(x).repeated_axes) for x in operands))
    return tuple(1 if axis in repeated else size for axis, size in enumerate(shape_of(operands[0])))
