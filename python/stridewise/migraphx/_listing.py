"""A compiled program as a module, whose instructions are its launches and the views that it returns."""

import math
from collections.abc import Sequence

from stridewise.migraphx._modules import PARAMETER, RETURN, instruction_ref, listed_op, module
from stridewise.migraphx._running import has_output_parameters, results_of
from stridewise.migraphx._shapes import shape_of
from stridewise.runtime.plan import Plan, Space
from stridewise.support.sizes import usual


def list_plan(into: module, plan: Plan, returned: Sequence[instruction_ref]) -> None:
    """`returned` holds the instructions that the outputs were compiled from, if they are known."""
    into._instructions, into._parameters = [], {}
    # The instruction that last wrote each buffer.
    writers = {
        (Space.INPUT, position): into._parameter(name, shape_of(spec), None)
        for position, (name, spec) in enumerate(plan.inputs.items())
    }
    for parameter, output in results_of(plan).items() if has_output_parameters(plan) else ():
        into._parameter(parameter, shape_of(output.spec), None)
    for launch in plan.launches:
        read = [(a.buffer.space, a.buffer.position) for a in launch.arguments if not a.written]
        written = [a for a in launch.arguments if a.written and a.buffer.space is not Space.STATUS]
        threads = math.prod(launch.block)
        sizes = {"global": usual(math.prod(launch.grid)) * threads, "local": threads}
        added = into._append(
            listed_op("gpu::code_object", symbol_name=launch.kernel, **sizes),
            [writers[place] for place in read if place in writers],
            [shape_of(a.spec) for a in written],
            None,
        )
        writers |= {(a.buffer.space, a.buffer.position): added for a in written}
    results = []
    for number, output in enumerate(results_of(plan).values()):
        source, shapes = writers.get((output.buffer.space, output.buffer.position)), [shape_of(output.spec)]
        if source is None or source._shapes != shapes:
            operands = returned[number].inputs() if returned else []
            is_direct = output.buffer.space is Space.INPUT and [x.name() for x in operands] == [PARAMETER]
            view = returned[number].op() if is_direct else listed_op("view", offset=output.offset)
            source = into._append(view, [source] if source else [], shapes, None)
        results.append(source)
    into._append(listed_op(RETURN), results, [], None)
