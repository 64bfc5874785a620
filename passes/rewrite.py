"""Python rewrite patterns on MLIR's greedy driver.

A pattern returns its replacement, or None for no match, and never holds the rewriter: touching a
replaced op kills the process. It must build nothing until it is sure to match.
"""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mlir import ir, rewrite
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops
from stridewise.dialects.locations import blame
from stridewise.dialects.op import Op
from stridewise.dialects.tensor_type import type_of
from stridewise.errors import Error
from stridewise.passes import history
from stridewise.passes.cleanup import erase_dead_ops

# A pattern that fires this many times for each op of the function is taken to loop.
_REWRITES_PER_OP = 100


@dataclass(frozen=True)
class Pattern:
    root: type
    match: Callable[[Any], Any]

    @property
    def name(self) -> str:
        return self.match.__name__


def pattern(root: type) -> Callable[[Callable[[Any], Any]], Pattern]:
    """Makes a pattern for the ops of a class, or of any of its subclasses."""
    return lambda match: Pattern(root, match)


def apply_patterns(graph: func.FuncOp, patterns: Sequence[Pattern]) -> None:
    erase_dead_ops(graph)
    run = _Run(patterns, limit=_REWRITES_PER_OP * (len(modules.body(graph)) + 1))
    pattern_set = rewrite.RewritePatternSet()
    for position, each in enumerate(patterns):
        for name in sorted(op_names(each.root)):
            pattern_set.add(name, run.callback(each), benefit=len(patterns) - position)
    config = rewrite.GreedyRewriteConfig()
    # New ops do not join the worklist, so most wait for the next sweep.
    config.max_iterations = -1
    config.use_top_down_traversal = True
    config.region_simplification_level = rewrite.GreedySimplifyRegionLevel.DISABLED
    rewrite.apply_patterns_and_fold_greedily(graph, pattern_set.freeze(), config)
    if run.failure:
        raise run.failure
    erase_dead_ops(graph)


class _Run:
    def __init__(self, patterns: Sequence[Pattern], limit: int) -> None:
        self.patterns, self.limit = patterns, limit
        self._rebuilt: Op | None = None
        self.rewrites: collections.Counter[str] = collections.Counter()
        self.failure: BaseException | None = None

    def callback(self, each: Pattern) -> Callable[[ir.OpView, rewrite.PatternRewriter], bool]:
        def declines(op: ir.OpView, rewriter: rewrite.PatternRewriter) -> bool:
            try:
                if self.failure is not None or not self._rewrites(each, op, rewriter):
                    return True
                self._revisit(rewriter)
                return False
            except BaseException as failure:
                # MLIR's frames cannot be unwound, so the exception waits until the driver returns.
                self.failure = failure
                return True

        return declines

    def _revisit(self, rewriter: rewrite.PatternRewriter) -> None:
        """Tries a rebuilt op at once, or a chain of rewrites would take a sweep for each link."""
        while (op := self._rebuilt) is not None:
            self._rebuilt = None
            any(self._rewrites(each, op, rewriter) for each in self.patterns if isinstance(op, each.root))

    def _rewrites(self, each: Pattern, op: ir.OpView, rewriter: rewrite.PatternRewriter) -> bool:
        with ir.InsertionPoint(op), op.location, blame(op.location):
            replacement = each.match(op)
            if replacement is None:
                return False
            self.rewrites[each.name] += 1
            if self.rewrites[each.name] > self.limit:
                raise Error(f'pattern "{each.name}" never stops matching')
            heir = replacement if isinstance(op, Op) else None
            if heir is not None:
                history.explain(op, f'the rewrite "{each.name}" replaced it', unless_explained=True)
                history.hand_over(op, heir)
                is_rebuilt = type(heir.owner) is type(op) and next(heir.uses, None) is None
                self._rebuilt = heir.owner if is_rebuilt else None
                replacement = [_with_type_of(op.result, replacement, each)]
        producers = [operand.owner for operand in op.operands]
        rewriter.replace_op(op, replacement)
        _erase_unused(producers, rewriter, heir)
        return True


def _with_type_of(old: ir.Value, new: ir.Value, each: Pattern) -> ir.Value:
    """MLIR does not check that a replacement keeps its type, and a changed layout would be misread."""
    if not type_of(new).matches(type_of(old)):
        raise Error(f'pattern "{each.name}" replaced a {type_of(old)} with a {type_of(new)}')
    return respell(new, old.type)


def respell(value: ir.Value, spelling: ir.Type) -> ir.Value:
    """The value under a type that differs at most in the strides of axes of size 1."""
    if value.type == spelling:
        return value
    return ir.Operation.create(ops.Reshape.OPERATION_NAME, [spelling], [value]).result


def _erase_unused(candidates: list[Any], rewriter: rewrite.PatternRewriter, heir: ir.Value | None) -> None:
    """Dead ops would otherwise count as users, and hold back the patterns that ask for a single one."""
    pending = dict.fromkeys(op for op in candidates if isinstance(op, Op))
    while pending:
        op, _ = pending.popitem()
        if next(op.result.uses, None) is None:
            pending.update(dict.fromkeys(x.owner for x in op.operands if isinstance(x.owner, Op)))
            if heir is not None:
                history.hand_over(op, heir)
            rewriter.erase_op(op.operation)


def op_names(root: Any) -> set[str]:
    own = {root.OPERATION_NAME} if hasattr(root, "OPERATION_NAME") else set()
    return own.union(*map(op_names, root.__subclasses__()))
