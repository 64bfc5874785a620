"""Finds the pass or the kernel at which a model's results go wrong, with the interpreter as the oracle."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.codegen.compilation.assemble import assemble
from stridewise.dialects import interpreter, loops, ops
from stridewise.dialects import module as modules
from stridewise.dialects.locations import nodes_of
from stridewise.dialects.op import Looping
from stridewise.dialects.tensor_type import dtype_of
from stridewise.errors import Error
from stridewise.passes.cleanup import erase_dead_ops
from stridewise.passes.pipeline import Pass, run_passes
from stridewise.passes.plan_memory import plan_memory
from stridewise.patterns.driver import PatternPass
from stridewise.runtime.program import Program
from stridewise.support import dtypes
from stridewise.targets.target import Target
from stridewise.tools.verification import relative_error

Arrays = Mapping[str, np.ndarray]

# By the coarsest float that is rounded to. A pass may move every rounding of a model, a kernel only its own.
_PASS_TOLERANCES = {"f32": 1e-4, "tf32": 1e-4, "f16": 2e-2, "bf16": 5e-2}
_KERNEL_TOLERANCES = {"f32": 1e-4, "tf32": 5e-3, "f16": 5e-3, "bf16": 2e-2}


@dataclass(frozen=True)
class Step:
    """A pass or a kernel, with the relative error of its worst result."""

    subject: str
    error: float
    tolerance: float
    # Which output of the model, or which of its nodes.
    detail: str = ""

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance


def check_each_pass(
    module: ir.Module, passes: Sequence[Pass], feeds: Arrays, tolerance: float | None = None
) -> Iterator[Step]:
    """Runs the passes on the module, and compares its results after each with those before."""
    before = interpret(module, feeds)
    for each in passes:
        # Patterns feed each other, so the one to blame is the first whose joining changes a result.
        earlier = each.prefixes() if isinstance(each, PatternPass) else []
        untouched = modules.clone(module) if earlier else module
        step, after = _check_pass(module, each, feeds, before, tolerance)
        if not step.agrees:
            trials = (_check_pass(modules.clone(untouched), p, feeds, before, tolerance)[0] for p in earlier)
            step = next((trial for trial in trials if not trial.agrees), step)
        yield step
        before = after


def _check_pass(
    module: ir.Module, each: Pass, feeds: Arrays, before: Arrays, tolerance: float | None
) -> tuple[Step, Arrays]:
    subject = f'pass "{each.name}"'
    floats = floats_in(modules.functions(module))
    try:
        run_passes(module, [each])
    except Error as failure:
        raise Error(f"{subject}: {failure}") from failure
    if tolerance is None:
        tolerance = max(_PASS_TOLERANCES[name] for name in floats | floats_in(modules.functions(module)))
    after = interpret(module, feeds)
    errors = {name: relative_error(after[name], before[name]) for name in before}
    worst = max(errors, key=errors.__getitem__, default="")
    error = errors.get(worst, 0.0)
    if isinstance(each, PatternPass) and error > tolerance:
        subject = f'pattern "{each.patterns[-1].name}"'
    return Step(subject, error, tolerance, f'output "{worst}"'), after


def interpret(module: ir.Module, feeds: Arrays) -> Arrays:
    graph = modules.main_graph(module)
    results = interpreter.interpret(graph, [feeds[name] for name in modules.input_names(graph)])
    return dict(zip(modules.output_names(graph), results))


def check_each_kernel(
    fused: ir.Module, target: Target, feeds: Arrays, device: str | None, tolerance: float | None = None
) -> Iterator[Step]:
    """Runs each kernel on the interpreter's values of its operands, so that no error reaches the next."""
    module = modules.clone(fused)
    graph = modules.main_graph(module)
    callees, calls = modules.kernels(graph), modules.calls(graph)
    with modules.working_on(module):
        inputs, expected = _disconnect_kernels(graph, feeds)
        plan_memory(graph)
    program = Program(assemble(graph, target))
    computed = iter(zip(program.run(inputs, device=device).values(), expected, strict=True))
    for position, (call, launch) in enumerate(zip(calls, program.launches, strict=True)):
        pairs = [next(computed) for _ in call.results]
        errors = [relative_error(got, want) for got, want in pairs if want is not None]
        if len(errors) < len(pairs):
            continue
        error = max(errors, default=0.0)
        default = max(_KERNEL_TOLERANCES[name] for name in floats_in([callees[call.callee.value]]))
        nodes = dict.fromkeys(f'"{node.name}" ({node.op_type})' for node in nodes_of(call.location))
        yield Step(
            f'kernel "{launch.kernel}" (launch {position})',
            error,
            default if tolerance is None else tolerance,
            f"{'nodes' if len(nodes) > 1 else 'node'} {', '.join(nodes)}" if nodes else "",
        )


def _disconnect_kernels(graph: func.FuncOp, feeds: Arrays) -> tuple[Arrays, list[np.ndarray | None]]:
    """Makes an output of all that kernels write, and an input of all of that which they read.

    Gives the interpreter's values for the new inputs and outputs. Weights stay, to be packed as usual.
    A loop's kernels get those of its last step, and their outputs are None if it has no steps.
    """
    calls = modules.calls(graph)
    written = [result for call in calls for result in call.results]
    derived = set(written)
    for op in modules.body(graph):
        if isinstance(op, Looping) or any(operand in derived for operand in op.operands):
            derived.update(op.results)
    passed = list(dict.fromkeys(x for call in calls for x in call.operands if x in derived))

    arguments = [feeds[name] for name in modules.input_names(graph)]
    values = list(_last_values(graph, [*passed, *written], arguments))
    for value in passed:
        value.replace_all_uses_with(graph.entry_block.add_argument(value.type, ir.Location.unknown()))
    modules.set_returned(graph, written)
    erase_dead_ops(graph)
    arguments += [array for array, _ in values[: len(passed)]]
    inputs = {f"input{n}": array for n, array in enumerate(arguments)}
    modules.set_names(graph, list(inputs), [f"output{n}" for n in range(len(written))])
    return inputs, [array if was_computed else None for array, was_computed in values[len(passed) :]]


def _last_values(
    graph: func.FuncOp, values: Sequence[ir.Value], arguments: Sequence[np.ndarray]
) -> Iterator[tuple[np.ndarray, bool]]:
    """Each one as the interpreter last computed it, or zeros, and whether it ever did."""
    phases = loops.Phases(modules.body(graph))
    found = [(value, phases.of_value(value)) for value in values]
    with ir.InsertionPoint(modules.terminator(graph)):
        stacks = [
            ops.Stack.build(x, loop=phase // 2, steps=phases.steps[phase]) if loops.repeats(phase) else x
            for x, phase in found
        ]
    modules.set_returned(graph, stacks)
    modules.set_names(graph, modules.input_names(graph), [f"value{n}" for n in range(len(values))])
    for array, (_, phase) in zip(interpreter.interpret(graph, arguments), found):
        if not loops.repeats(phase):
            yield array, True
        else:
            yield (array[-1, ...], True) if len(array) else (np.zeros(array.shape[1:], array.dtype), False)


def floats_in(functions: Sequence[func.FuncOp]) -> set[str]:
    """The floats that these functions round to, among those that have a tolerance."""
    body = [op for function in functions for op in modules.body(function)]
    names = {dtypes.NAMES[dtype_of(value)] for op in body for value in (*op.operands, *op.results)}
    names |= {op.attributes["precision"].value for op in body if "precision" in op.attributes}
    return names.intersection(_KERNEL_TOLERANCES) | {"f32"}
