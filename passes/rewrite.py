"""Python rewrite patterns on MLIR's greedy driver, for our passes and for users' alike.

A pattern returns its replacement, or None for no match, and never holds the rewriter: touching a
replaced op kills the process. It must build nothing until it is sure to match.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any

from mlir import ir, rewrite
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops, views
from stridewise.dialects.locations import blame
from stridewise.dialects.op import OPS, Op
from stridewise.dialects.tensor_type import type_of
from stridewise.errors import Error
from stridewise.passes import history
from stridewise.passes.cleanup import erase_dead_ops

# A rewrite may move an op past every other one, so both limits also grow with the graph.
_SPARE_GENERATIONS = 1000
_SPARE_REWRITES, _REWRITES_PER_OP = 20_000, 100
# The patterns that fired in this many of the last rewrites are the ones that loop.
_REMEMBERED_REWRITES = 100


class Pattern:
    """A rewrite of the ops of some classes. Users make one with `sw.pattern`."""

    def __init__(self, root: type | tuple[type, ...], match: Callable[[Any], Any]) -> None:
        self._root, self._match = root, match

    @property
    def name(self) -> str:
        """The function's name, which errors quote."""
        return self._match.__name__

    def __repr__(self) -> str:
        return f"<Pattern {self.name}>"


def pattern(*roots: type) -> Callable[[Callable[[Any], Any]], Pattern]:
    """Makes a pattern for the ops of some classes, and of their subclasses."""
    return lambda match: Pattern(roots, match)


def apply_patterns(graph: func.FuncOp, patterns: Sequence[Pattern]) -> None:
    """Visits the ops in order until nothing matches. At each, the first pattern that matches wins."""
    erase_dead_ops(graph)
    run, pattern_set = _Run(graph, patterns), rewrite.RewritePatternSet()
    for op_class in run.patterns:
        pattern_set.add(op_class.OPERATION_NAME, run.declines)
    config = rewrite.GreedyRewriteConfig()
    # A pattern may look any distance away, so only a sweep that changes nothing proves the end.
    config.max_iterations = -1
    config.use_top_down_traversal = True
    config.region_simplification_level = rewrite.GreedySimplifyRegionLevel.DISABLED
    rewrite.apply_patterns_and_fold_greedily(graph, pattern_set.freeze(), config)
    if run.failure:
        raise run.failure
    erase_dead_ops(graph)


class _Run:
    """Ops that Python builds do not join MLIR's worklist, so this visits them before it returns to MLIR.

    A chain of rewrites then takes one sweep, and patterns that loop are caught as fast in any size of graph.
    """

    def __init__(self, graph: func.FuncOp, patterns: Sequence[Pattern]) -> None:
        self.patterns: dict[Any, list[Pattern]] = {
            op_class: matching
            for op_class in (*OPS, func.ReturnOp)
            if (matching := [each for each in patterns if issubclass(op_class, each._root)])
        }
        self.failure: BaseException | None = None
        # How many rewrites in a row, each of an op that the one before had built, led to each op.
        # An op's hash changes with its operands, so its result stands for it.
        self._generation = {result: 0 for op in modules.body(graph) for result in op.results}
        self._unvisited: dict[ir.Value, None] = {}
        self._last_generation = _SPARE_GENERATIONS + len(self._generation)
        self._rewrites_left = _SPARE_REWRITES + _REWRITES_PER_OP * len(self._generation)
        self._recent = collections.deque[str](maxlen=_REMEMBERED_REWRITES)

    def declines(self, op: ir.OpView, rewriter: rewrite.PatternRewriter) -> bool:
        try:
            if self.failure is not None or not self._rewrites(op, rewriter):
                return True
            while self._unvisited:
                self._rewrites(self._unvisited.popitem()[0].owner, rewriter)
        except BaseException as failure:
            # MLIR's frames cannot be unwound, so the exception waits until the driver returns.
            self.failure = failure
        return False

    def _rewrites(self, op: ir.OpView, rewriter: rewrite.PatternRewriter) -> bool:
        with ir.InsertionPoint(op), op.location, blame(op.location):
            for each in self.patterns.get(type(op), ()):
                if (replacement := each._match(op)) is not None:
                    break
            else:
                return False
            if not isinstance(op, Op):
                rewriter.replace_op(op, replacement)
                return True
            generation = self._generation.get(op.result, 0) + 1
            self._count(each, generation)
            history.explain(op, f'the rewrite "{each.name}" replaced it', unless_explained=True)
            history.hand_over(op, replacement)
            respelled = _with_type_of(op.result, replacement, each)
        self._visit_next(respelled, generation)
        operands = list(op.operands)
        self._forget(op.result)
        rewriter.replace_op(op, [respelled])
        self._erase_dead(operands, rewriter, replacement)
        return True

    def _count(self, fired: Pattern, generation: int) -> None:
        self._rewrites_left -= 1
        self._recent.append(fired.name)
        if self._rewrites_left < 0 or generation > self._last_generation:
            names = " and ".join(f'"{name}"' for name in sorted(set(self._recent)))
            subject = "patterns {} never stop" if len(set(self._recent)) > 1 else "pattern {} never stops"
            raise Error(f"{subject.format(names)} matching; return None for an op that is already rewritten")

    def _visit_next(self, replacement: ir.Value, generation: int) -> None:
        """Finds the new ops behind a replacement, and queues them so that operands come first."""
        built = [x for x in views.unknown_behind(replacement, self._generation) if isinstance(x.owner, Op)]
        self._generation.update(dict.fromkeys(built, generation))
        self._unvisited.update(dict.fromkeys(reversed(built)))

    def _erase_dead(self, values: list[ir.Value], rewriter: rewrite.PatternRewriter, heir: ir.Value) -> None:
        """Dead ops would otherwise count as users, and hold back the patterns that ask for a single one."""
        pending = dict.fromkeys(values)
        while pending:
            op = pending.popitem()[0].owner
            # A carry also serves the next step.
            is_plain = isinstance(op, Op) and not isinstance(op, ops.Carry)
            if is_plain and op.result != heir and next(op.result.uses, None) is None:
                pending.update(dict.fromkeys(op.operands))
                history.hand_over(op, heir)
                self._forget(op.result)
                rewriter.erase_op(op.operation)

    def _forget(self, value: ir.Value) -> None:
        """A later op may get the same address."""
        self._generation.pop(value, None)
        self._unvisited.pop(value, None)


def _with_type_of(old: ir.Value, new: ir.Value, each: Pattern) -> ir.Value:
    """MLIR does not check that a replacement keeps its type, and a changed layout would be misread."""
    wanted, given = type_of(old), type_of(new)
    if not given.matches(wanted):
        only_strides = (given.dtype, given.shape) == (wanted.dtype, wanted.shape)
        advice = "return g.layout_like(value, op.result)" if only_strides else "the type must stay the same"
        raise Error(f'pattern "{each.name}" replaced a {wanted} with a {given}; {advice}')
    return respell(new, old.type)


def respell(value: ir.Value, spelling: ir.Type) -> ir.Value:
    """The value under a type that differs at most in the strides of axes of size 1."""
    if value.type == spelling:
        return value
    return ir.Operation.create(ops.Reshape.OPERATION_NAME, [spelling], [value]).result
