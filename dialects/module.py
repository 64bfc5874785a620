"""Modules in the `sw` dialect: contexts, parsing, printing and function signatures."""

import contextlib
import functools
import io
from collections.abc import Iterable, Iterator, Sequence

from mlir import ir
from mlir.dialects import func, irdl

from stridewise.dialects import ops, views
from stridewise.dialects.irdl import definition
from stridewise.dialects.locations import LocatedError
from stridewise.dialects.op import Op
from stridewise.errors import Error

# On a function's arguments and results: the name of the input or output.
NAME = "sw.name"
# On a kernel: the positions of the arguments that every call fills with constants.
CONSTANTS = "sw.constants"
# On a kernel: the positions of the arguments that some call stores its result over.
OVERWRITTEN = "sw.overwritten"
# On a kernel: the positions of the results on whose way every op must round, since they lead to a jump.
ROUNDED = "sw.rounded"
# On a kernel: "rare" if its program launches it so seldom that it gets fewer variants, "frequent" for more.
FREQUENCY = "sw.frequency"
# On a fused function whose code has been generated: the `gpu.func` that took the place of its body.
KERNEL = "sw.kernel"


def new_context() -> ir.Context:
    """Load any other dialect before running a pass that uses it: MLIR aborts if the pass itself does."""
    # Loading them all would take ten times as long. The parser loads those that it meets.
    context = ir.Context(load_on_create_dialects=["func"])
    # Our passes are Python, so MLIR's threads would only wait for the interpreter lock.
    context.enable_multithreading(False)
    irdl.load_dialects(ir.Module.parse(definition(), context))
    return context


@contextlib.contextmanager
def working_on(module: ir.Module) -> Iterator[None]:
    with module.context, ir.Location.unknown():
        yield


def parse(text: str | bytes, context: ir.Context | None = None) -> ir.Module:
    """By default, into a context of its own."""
    try:
        return ir.Module.parse(text, context or new_context())
    except ir.MLIRError as error:
        raise from_diagnostics(error) from None


def clone(module: ir.Module | ir.Operation) -> ir.Module:
    """A copy in a context of its own, which leaves nothing behind in the original's."""
    bytecode = io.BytesIO()
    module.operation.write_bytecode(bytecode)
    return parse(bytecode.getvalue())


def from_diagnostics(error: ir.MLIRError) -> Error:
    if not error.error_diagnostics:
        return Error(error.message)
    return LocatedError(error.error_diagnostics[0].location, error.error_diagnostics[0].message)


def functions(module: ir.Module | ir.Operation) -> list[func.FuncOp]:
    return [op for op in module.operation.regions[0].blocks[0].operations if isinstance(op, func.FuncOp)]


def graphs(module: ir.Module | ir.Operation) -> list[func.FuncOp]:
    """The public functions. The private ones are their kernels and score functions."""
    return [function for function in functions(module) if _is_public(function)]


def _is_public(function: func.FuncOp) -> bool:
    attributes = function.attributes
    return "sym_visibility" not in attributes or attributes["sym_visibility"].value == "public"


def main_graph(module: ir.Module) -> func.FuncOp:
    found = graphs(module)
    if len(found) != 1:
        raise Error(f"a model must have exactly one public function, but this module has {len(found)}")
    return found[0]


def kernels(graph: func.FuncOp) -> dict[str, func.FuncOp]:
    """What the calls in a graph can refer to, by name."""
    found = {function.sym_name.value: function for function in functions(graph.operation.parent)}
    if any(KERNEL in function.attributes for function in found.values()):
        raise Error("the kernels of this module are already generated; start from an earlier stage")
    return found


def body(function: func.FuncOp) -> list[ir.OpView]:
    """A function's ops, without its return."""
    return list(function.entry_block.operations)[:-1]


def in_program_order(found: Iterable[ir.OpView]) -> list[ir.OpView]:
    def compare(a: ir.OpView, b: ir.OpView) -> int:
        return -1 if a.is_before_in_block(b) else 1

    return sorted(found, key=functools.cmp_to_key(compare))


def calls(graph: func.FuncOp) -> list[func.CallOp]:
    return [op for op in body(graph) if isinstance(op, func.CallOp)]


def checks(function: func.FuncOp) -> list[ops.Check]:
    return [op for op in body(function) if isinstance(op, ops.Check)]


def input_free_values(graph: func.FuncOp) -> set[ir.Value]:
    """After fusion these are the constants, whatever they cost: no kernel is left to compute them."""
    found: set[ir.Value] = set()
    for op in body(graph):
        if isinstance(op, Op) and all(x in found for x in op.operands) and not views.depends_on_sizes(op):
            found.add(op.result)
    return found


def constant_arguments(kernel: func.FuncOp) -> list[int]:
    return list(kernel.attributes.get(CONSTANTS, ()))


def overwritten_arguments(kernel: func.FuncOp) -> list[int]:
    return list(kernel.attributes.get(OVERWRITTEN, ()))


def rounded_results(kernel: func.FuncOp) -> list[int]:
    return list(kernel.attributes.get(ROUNDED, ()))


def terminator(function: func.FuncOp) -> func.ReturnOp:
    # Indexing the block's operations would walk all of them.
    return ir.InsertionPoint.at_block_terminator(function.entry_block).ref_operation.opview


def returned(function: func.FuncOp) -> list[ir.Value]:
    return list(terminator(function).operands)


def set_returned(function: func.FuncOp, values: Sequence[ir.Value]) -> None:
    stale = terminator(function)
    func.ReturnOp(list(values), ip=ir.InsertionPoint(stale))
    stale.erase()
    update_signature(function)


def update_signature(function: func.FuncOp) -> None:
    """Makes the function's type agree with its arguments and with what it returns."""
    inputs, results = (
        [value.type for value in values] for values in (function.arguments, returned(function))
    )
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, results))


def set_names(function: func.FuncOp, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    for key, names in (("arg_attrs", inputs), ("res_attrs", outputs)):
        entries = [ir.DictAttr.get({NAME: ir.StringAttr.get(name)}) for name in names]
        function.attributes[key] = ir.ArrayAttr.get(entries)


def input_names(function: func.FuncOp) -> list[str]:
    return _names(function, "arg_attrs", "input", len(function.arguments))


def output_names(function: func.FuncOp) -> list[str]:
    return _names(function, "res_attrs", "output", len(function.type.results))


def _names(function: func.FuncOp, key: str, prefix: str, count: int) -> list[str]:
    entries = function.attributes[key] if key in function.attributes else [{}] * count
    return [entry[NAME].value if NAME in entry else f"{prefix}{n}" for n, entry in enumerate(entries)]
