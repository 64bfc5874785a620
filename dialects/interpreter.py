"""The dialect's meaning in NumPy. It folds constants and is the oracle for passes; it never runs a model.

Each op computes in float64 and rounds its result to the declared type.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.dialects import elementwise, loops, ops, ranges, verifier, views
from stridewise.dialects import module as modules
from stridewise.dialects.op import Op
from stridewise.dialects.tensor_type import dtype_of, shape_of
from stridewise.dialects.weight_files import Reader
from stridewise.errors import CheckFailed, check_failure
from stridewise.support import dtypes, forking, limits, packing, parts, sizes
from stridewise.support.binding import bind

Known = dict[ir.Value, np.ndarray]
# Is shown each value as it is computed.
Observer = Callable[[ir.Value, np.ndarray], None]
_LARGEST_REMEMBERED = 1 << 16
_MOST_REMEMBERED = 256
# A convolution multiplies as many taps at once as copy so many elements.
_UNROLLED = 1 << 22


def interpret(
    function: func.FuncOp, arguments: Sequence[np.ndarray], observer: Observer | None = None
) -> list[np.ndarray]:
    if dims := ranges.dims_in(function):
        inputs = zip(modules.input_names(function), function.arguments, arguments, strict=True)
        shapes = [(f'input "{name}"', shape_of(value), array.shape) for name, value, array in inputs]
        fixed = modules.clone(function.operation.parent)
        ranges.substitute(fixed, bind(dims, shapes))
        with modules.working_on(fixed):
            same = ir.SymbolTable(fixed.operation)[function.sym_name.value]
            verifier.verify(fixed)
            return interpret(same, arguments, observer and _of_originals(observer, function, fixed))
    known = dict(zip(function.arguments, arguments, strict=True))
    callees, body = modules.kernels(function), modules.body(function)

    def show(values: Iterable[ir.Value]) -> None:
        if observer:
            for value in values:
                observer(value, known[value])

    def run(op: ir.OpView) -> None:
        operands = [known[operand] for operand in op.operands]
        if isinstance(op, func.CallOp):
            known.update(zip(op.results, interpret(callees[op.callee.value], operands, observer)))
        else:
            known[op.result] = evaluate(op, operands)
        show(op.results)

    show(function.arguments)
    phases = loops.Phases(body)
    # Those in a loop are never counted off, so what a loop reads stays.
    reads_left = collections.Counter(x for op in function.entry_block for x in op.operands)
    for phase, members in phases.in_order(body):
        if loops.repeats(phase):
            _run_loop(members, phases.steps[phase], known, run)
        else:
            for op in members:
                run(op)
                reads_left.subtract(op.operands)
                for value in {x for x in op.operands if not reads_left[x]}:
                    del known[value]
    return [known[value] for value in modules.returned(function)]


def _of_originals(observer: Observer, function: func.FuncOp, copy: ir.Module) -> Observer:
    def values(module: ir.Module | ir.Operation) -> Iterator[ir.Value]:
        for each in modules.functions(module):
            yield from (*each.arguments, *(result for op in modules.body(each) for result in op.results))

    originals = dict(zip(values(copy), values(function.operation.parent), strict=True))
    return lambda value, array: observer(originals[value], array)


def _run_loop(body: Sequence[ir.OpView], steps: int, known: Known, run: Callable[[Any], None]) -> None:
    limits.ROLLED_STEPS.check(steps, "a loop has {} steps")
    carries = {op.input: op.result for op in body if isinstance(op, ops.Carry)}
    known.update({last: known[state.owner.input] for state, last in carries.items()})
    stacks = (op.result for op in body if isinstance(op, ops.Stack))
    known.update({stack: np.empty(shape_of(stack), dtype_of(stack)) for stack in stacks})
    for step in range(steps):
        known.update({state: known[last] for state, last in carries.items()})
        for op in body:
            if isinstance(op, ops.Row):
                known[op.result] = known[op.input][step, ...]
            elif isinstance(op, ops.Stack):
                known[op.result][step] = known[op.input]
            elif isinstance(op, ops.Carry):
                known[op.result] = known[op.operands[1]]
            elif not isinstance(op, ops.State):
                run(op)


def constant_value(value: ir.Value, known: Known | None = None) -> np.ndarray | None:
    """Evaluates a value, or gives None if it depends on an input or a changing size.

    `known` carries results between calls: it keeps the small ones that were used last.
    """
    known = {} if known is None else known
    needed = ops_behind(value, known)
    if needed is None:
        return None
    reads_left = collections.Counter([value, *(operand for op in needed for operand in op.operands)])
    live = {each: known.pop(each) for each in reads_left if each in known}
    known.update(live)
    most = max(len(known), _MOST_REMEMBERED)
    for op in needed:
        result = live[op.result] = evaluate(op, [live[operand] for operand in op.operands])
        if result.size <= _LARGEST_REMEMBERED:
            # A small view would keep the whole of a large weight in memory.
            is_part = any(live[operand].size > _LARGEST_REMEMBERED for operand in op.operands)
            known[op.result] = result.copy() if is_part else result
            if len(known) > most:
                del known[next(iter(known))]
        for operand in op.operands:
            reads_left[operand] -= 1
            if not reads_left[operand]:
                del live[operand]
    return live[value]


def ops_behind(value: ir.Value, known: Known) -> list[Op] | None:
    """The ops still to be evaluated for a value, operands first."""
    ordered: dict[Op, None] = {}
    pending = [(value, False)]
    if value not in known and not views.is_fixed(value):
        return None
    while pending:
        current, operands_done = pending.pop()
        op = current.owner
        if current in known:
            continue
        if not isinstance(op, Op):
            return None
        if operands_done:
            ordered[op] = None
        elif op not in ordered:
            if views.depends_on_sizes(op):
                return None
            pending += [(current, True), *((operand, False) for operand in op.operands)]
    return list(ordered)


# A fork during one of OpenBLAS's products hangs.
@forking.postponed()
def evaluate(op: Op, operands: Sequence[np.ndarray]) -> np.ndarray:
    def whole(*arrays: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.asarray(_meaning(op, *arrays)).astype(dtype_of(op.result), copy=False)

    if isinstance(op, ops.Elementwise | ops.Cast | ops.Where | ops.RowOp):
        combined = op.axes if isinstance(op, ops.RowOp) else ()
        # A score function's constants are single elements.
        alike = np.broadcast_arrays(*operands)
        result = parts.in_parts(whole, alike, [axis for axis in range(alike[0].ndim) if axis not in combined])
    else:
        result = whole(*operands)
    # A batch of copies, as calibration makes of a single sample, stays as cheap as one.
    has_copies = any(x.shape[:1] == result.shape[:1] and x.strides[:1] == (0,) for x in operands)
    return parts.as_repeating(result) if has_copies and len(result) > 1 and result.strides[0] else result


def _widen(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float64) if dtypes.is_float(x.dtype) else x


def _factor(op: ops.Contraction, x: np.ndarray) -> np.ndarray:
    """Codes become floats, which BLAS sums exactly. What a batch repeats is widened once."""
    once = parts.without_repeats(x, x.ndim - 2)
    is_code = dtypes.is_code(x.dtype) and x.dtype != op.dtype
    return np.broadcast_to(once.astype(np.float64) if is_code else _widen(once), x.shape)


def _combiner(kind: str) -> Any:
    return elementwise.KINDS[elementwise.COMBINERS[kind]].numpy


@functools.singledispatch
def _meaning(op: Op, *operands: np.ndarray) -> Any:
    raise NotImplementedError(op.OPERATION_NAME)


_FORMULAS: dict[type[Op], Callable[..., Any]] = {
    ops.Constant: lambda op: op.value,
    ops.Transpose: lambda op, x: x.transpose(op.permutation),
    # A constant may be reached through views that change. It is the same at any sizes, so at the usual ones.
    ops.Broadcast: lambda op, x: np.broadcast_to(x, sizes.usual(op.shape)),
    ops.Reshape: lambda op, x: x.reshape(sizes.usual(op.shape)),
    ops.Size: lambda op: op.value,
    ops.Elementwise: lambda op, *operands: elementwise.KINDS[op.kind].numpy(*map(_widen, operands)),
    ops.Where: lambda op, condition, x, y: np.where(condition, x, y),
    ops.Bitcast: lambda op, x: x.view(op.dtype),
    ops.Contiguous: lambda op, x: x,
    ops.Iota: lambda op: np.broadcast_to(np.indices(op.shape, sparse=True)[op.axis], op.shape),
    ops.Pad: lambda op, x, fill: _padded(x, op.low, op.high, fill),
    ops.Concat: lambda op, x, y: np.concatenate([x, y], op.axis),
    ops.Matmul: lambda op, *factors: parts.once(
        lambda a, b: _as_result(op, product(op, a, b, ())), factors, range(factors[0].ndim - 2)
    ),
}
for _op, _formula in _FORMULAS.items():
    _meaning.register(_op, _formula)


@_meaning.register
def _weight(op: ops.Weight) -> np.ndarray:
    data = Reader.of(op.context).read(op.span, op.digest)
    return packing.unpack(data, math.prod(op.shape), op.dtype).reshape(op.shape)


@_meaning.register
def _slice(op: ops.Slice, x: np.ndarray) -> np.ndarray:
    onwards = x[tuple(slice(start, None, step) for start, step in zip(sizes.usual(op.starts), op.steps))]
    return onwards[tuple(slice(count) for count in sizes.usual(op.shape))]


@_meaning.register
def _update(op: ops.Update, buffer: np.ndarray, rows: np.ndarray) -> np.ndarray:
    before, _, after = np.split(buffer, [op.position, op.position + rows.shape[op.axis]], op.axis)
    return np.concatenate([before, rows, after], op.axis)


@_meaning.register
def _cast(op: ops.Cast, x: np.ndarray) -> np.ndarray:
    x = x.astype(dtypes.wider(x.dtype), copy=False)
    if op.saturate:
        limit = dtypes.largest_finite(op.dtype)
        if x.size and not max(x.max(), -x.min()) <= limit:
            return np.where(np.isinf(x), x, np.clip(_widen(x), -limit, limit))
    if x.dtype == dtypes.F64 and op.dtype in dtypes.NARROW_FLOATS.values():
        # Rounded once, and not through f32.
        return x
    if dtypes.is_float(x.dtype) and dtypes.is_integer(dtypes.wider(op.dtype)):
        # Like the kernels: truncate and saturate to an integer of 32 bits or more, then wrap.
        wide = np.iinfo(op.dtype if op.dtype.itemsize >= 4 else np.int32)
        x = np.nan_to_num(_widen(x))
        x = np.where(x >= wide.max, wide.max, np.maximum(x, wide.min).astype(wide.dtype))
    # Like the kernels, PyTorch and ONNX Runtime: a 16-bit float is reached through f32.
    return x.astype(dtypes.computed_in(dtypes.wider(op.dtype)), copy=False)


@_meaning.register
def _check(op: ops.Check, condition: np.ndarray, value: np.ndarray, limit: np.ndarray) -> np.ndarray:
    if not condition.all():
        first = np.unravel_index(condition.argmin(), condition.shape)
        raise CheckFailed(check_failure(op.message, int(value[first]), int(limit[first])))
    return condition


@_meaning.register
def _gather(op: ops.Gather, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    size = x.shape[op.axis]
    if size == 0:
        return np.zeros(shape_of(op.result), x.dtype)
    inside = (indices >= -size) & (indices < size)
    taken = np.take(x, np.where(inside, indices, 0).astype(np.int64), op.axis)
    trailing = (1,) * (x.ndim - op.axis - 1)
    return np.where(np.reshape(inside, indices.shape + trailing), taken, np.zeros((), x.dtype))


@_meaning.register
def _reduce(op: ops.Reduce, x: np.ndarray) -> np.ndarray:
    x = _widen(x)
    initial = elementwise.identity(op.kind, x.dtype)
    return _combiner(op.kind).reduce(x, op.axes, x.dtype, keepdims=True, initial=initial)


@_meaning.register
def _layernorm(op: ops.Layernorm, x: np.ndarray) -> np.ndarray:
    x, count = _widen(x), math.prod(x.shape[axis] for axis in op.axes)
    if op.centered:
        x = x - x.sum(op.axes, keepdims=True) / count
    return x / np.sqrt((x * x).sum(op.axes, keepdims=True) / count + op.epsilon)


@_meaning.register
def _softmax(op: ops.Softmax, x: np.ndarray, visible: np.ndarray | None = None) -> np.ndarray:
    return _weights_and_log_sum(op, _widen(x), np.True_ if visible is None else visible, op.axes)[0]


@_meaning.register
def _log_softmax(op: ops.LogSoftmax, x: np.ndarray) -> np.ndarray:
    x = _widen(x)
    shifted = x - x.max(op.axes, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(op.axes, keepdims=True))


def _weights_and_log_sum(op: Op, x: np.ndarray, visible: Any, axes: Any) -> tuple[np.ndarray, np.ndarray]:
    peak = x.max(axes, keepdims=True, initial=-np.inf)
    shift = np.where(peak == -np.inf, 0, peak)
    powers = np.exp(x - shift)
    total = powers.sum(axes, keepdims=True)
    counts = np.broadcast_to(visible, x.shape).any(axes, keepdims=True)
    counts &= total > 0 if op.nan_to_zero else total != 0 if op.masked_to_zero else True
    return np.where(counts, powers / total, 0), np.where(counts, np.log(total) + shift, -np.inf)


@_meaning.register
def _attention(op: ops.Attention, q: np.ndarray, k: np.ndarray, v: np.ndarray, *others: np.ndarray) -> Any:
    batch = op.scores_shape[:-2]

    def for_each_head(x: np.ndarray) -> np.ndarray:
        group = ops.group_size(q.shape, x.shape)
        return (x if group == 1 else np.repeat(x[..., None, :, :], group, -3)).reshape(*batch, *x.shape[-2:])

    heads = [for_each_head(x) for x in (k, v, *others[: len(others) - len(op.key_ranges)])]
    return parts.in_parts(functools.partial(_heads, op), [q, *heads], range(len(batch)))


def _heads(op: ops.Attention, q: np.ndarray, k: np.ndarray, v: np.ndarray, *others: np.ndarray) -> np.ndarray:
    function, operands, queries, keys = op.score_function, list(others), q.shape[-2], k.shape[-2]
    length = operands.pop(0).astype(np.int64) if op.key_lengths else keys
    product = _widen(q) @ _widen(k).swapaxes(-1, -2)
    scores, *visible = interpret(function, [product.astype(dtype_of(function.arguments[0])), *operands])
    key, (first, end) = (
        np.arange(keys),
        op.window_of_keys.around(np.arange(queries)[:, None], queries, length),
    )
    in_window = (key >= (0 if first is None else first)) & (key < (keys if end is None else end))
    scores = _widen(np.broadcast_to(scores, product.shape))
    scores = np.where(in_window, scores, scores - np.inf if op.additive else -np.inf)
    seen = functools.reduce(np.logical_and, visible, in_window & (key < length))
    scores = np.where(key < length, scores, -np.inf)
    if op.pieces:
        return _attention_in_pieces(op, scores, np.broadcast_to(seen, scores.shape), _widen(v))
    weights, log_sum = _weights_and_log_sum(op, scores, seen, -1)
    weights = interpret(op.weight_function, [weights])[0] if op.weigh else weights
    mixed = weights @ _widen(v)
    return np.concatenate([mixed, log_sum], -1) if op.log_sum_exp else mixed


def _attention_in_pieces(
    op: ops.Attention, scores: np.ndarray, seen: np.ndarray, v: np.ndarray
) -> np.ndarray:
    found = []
    for piece in range(op.pieces):
        own = np.arange(scores.shape[-1]) // op.keys_in_a_run % op.pieces == piece
        peak = np.fmax.reduce(scores[..., own], -1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores[..., own] - np.where(peak == -np.inf, 0, peak))
        total, sees = weights.sum(-1, keepdims=True), seen.any(-1, keepdims=True)
        found.append((weights @ v[..., own, :], peak, total, sees))
    return np.concatenate([x for kind in zip(*found) for x in kind], -1)


@_meaning.register
def _recurrence(op: ops.Recurrence, initial: np.ndarray, weight: np.ndarray, *others: np.ndarray) -> Any:
    limits.ROLLED_STEPS.check(op.steps, "a recurrence has {} steps")
    history, function, weight = [initial], op.cell_function, _widen(weight)
    for step in range(op.steps):
        wide = [(_widen(history[-1][0]) @ weight).astype(initial.dtype), *(x[step] for x in others)]
        sums, *elements = (np.split(x, x.shape[-1] // op.units, -1) for x in wide)
        states = interpret(function, [*sums, *history[-1], *itertools.chain(*elements)])
        history.append(np.stack([np.broadcast_to(state, initial.shape[1:]) for state in states]))
        history = history[-1:] if op.last_only else history
    return np.stack(history)


@_meaning.register
def _scan(op: ops.Scan, x: np.ndarray) -> np.ndarray:
    x = _widen(x)
    return _combiner(op.kind).accumulate(x, op.axis, x.dtype)


@_meaning.register
def _sort(op: ops.Sort, keys: np.ndarray, order: np.ndarray, level: Any = None) -> np.ndarray:
    bits = 63 if level is None else np.clip(level, *ops.MERGE_LEVELS)
    # Ranks can be negated, which unsigned keys and NaN cannot.
    ranks = np.unique(_widen(keys), return_inverse=True)[1].reshape(keys.shape)
    positions = order.astype(np.uint32)
    stray = positions >= keys.shape[1]
    taken = np.where(stray, 0, np.take_along_axis(ranks[:, None], np.where(stray, 0, positions), 2))
    stretch = np.broadcast_to(np.arange(order.shape[2]) >> bits, order.shape)
    sorting = np.lexsort((positions, -taken if op.descending else taken, stray, stretch))
    return np.take_along_axis(order, sorting[..., : op.count], 2)


@_meaning.register
def _search(op: ops.Search, x: np.ndarray) -> np.ndarray:
    return np.reshape([np.searchsorted(row, np.arange(op.count)) for row in x], shape_of(op.result))


@_meaning.register
def _segment_reduce(op: ops.SegmentReduce, x: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    x = _widen(x)
    total = np.full(shape_of(op.result), elementwise.identity(op.kind, x.dtype), x.dtype)
    starts, ends = (np.clip(bound, 0, x.shape[1]) for bound in (starts, ends))
    for step in range((ends - starts).max(initial=0)):
        rows, _ = unfinished = np.nonzero(starts + step < ends)
        total[unfinished] = _combiner(op.kind)(total[unfinished], x[rows, starts[unfinished] + step])
    return total


@_meaning.register
def _conv(op: ops.Conv, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    shape = shape_of(op.result)[1:]
    return parts.in_parts(
        lambda images: _as_result(op, product(op, images, weight, (len(images), *shape))), [x], [0]
    )


def _as_result(op: ops.Contraction, sums: np.ndarray) -> np.ndarray:
    """Integers wrap."""
    is_integer = dtypes.is_integer(op.dtype) and sums.dtype == np.float64
    return (sums.astype(np.int64) if is_integer else sums).astype(op.dtype, copy=False)


def product(
    op: ops.Matmul | ops.Conv,
    x: np.ndarray,
    weight: np.ndarray,
    shape: Sequence[int],
    at: Callable[[Any], Any] = sizes.usual,
) -> np.ndarray:
    """The op on factors of any type. A convolution's result has this shape, and `at` fixes its pads."""
    x, weight = _factor(op, x), _factor(op, weight)
    if isinstance(op, ops.Matmul):
        return x @ weight
    channels, taps = weight.shape[1], [taken for _, taken in _taps(op, x, weight.shape[2:], 0, shape, at)]
    # BLAS takes no strided matrix, and NumPy's own loop is a hundred times slower.
    by_tap = weight.reshape(op.groups, shape[1] // op.groups, channels, len(taps)).swapaxes(2, 3).copy()
    grouped, together = (shape[0], op.groups, channels, math.prod(shape[2:])), _UNROLLED // (x.size + 1) + 1

    def multiply(some: slice) -> np.ndarray:
        pixels = np.concatenate([taken.reshape(grouped) for taken in taps[some]], 2)
        return by_tap[:, :, some].reshape(*by_tap.shape[:2], pixels.shape[2]) @ pixels

    products = (multiply(slice(first, first + together)) for first in range(0, len(taps), together))
    return functools.reduce(np.add, products).reshape(shape)


@_meaning.register
def _pool(op: ops.Pool, x: np.ndarray) -> np.ndarray:
    taps = _taps(op, _widen(x), op.window, elementwise.identity(op.kind, x.dtype), shape_of(op.result))
    return functools.reduce(_combiner(op.kind), (taken for _, taken in taps))


def _taps(
    op: Op,
    x: np.ndarray,
    window: Sequence[int],
    fill: Any,
    shape: Sequence[int],
    at: Callable[[Any], Any] = sizes.usual,
) -> Iterator[tuple[Any, np.ndarray]]:
    """Each position in a sliding window, with the input element that it sees at every output position."""
    kept = (0,) * (x.ndim - len(window))
    x = _padded(x, kept + at(op.low), kept + at(op.high), fill)
    counts = shape[len(kept) :]
    for tap in itertools.product(*map(range, window)):
        seen = (
            slice(t * dilation, t * dilation + count * stride, stride)
            for t, dilation, count, stride in zip(tap, op.dilations, counts, op.strides)
        )
        yield tap, x[(slice(None),) * len(kept) + tuple(seen)]


def _padded(x: np.ndarray, low: Sequence[int], high: Sequence[int], fill: Any) -> np.ndarray:
    padded = np.full([sum(sizes) for sizes in zip(low, x.shape, high)], fill, x.dtype)
    padded[tuple(slice(start, start + size) for start, size in zip(low, x.shape))] = x
    return padded
