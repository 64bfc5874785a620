"""Compiles a model while watching the passes, and gathers all that the report's page shows."""

import base64
import collections
import dataclasses
import gzip
import itertools
import re
from collections.abc import Sequence

from mlir import ir
from mlir.dialects import func

from stridewise.codegen.compilation.assemble import compile_calls, constant_bytes
from stridewise.codegen.compilation.tuning import tune_kernels
from stridewise.codegen.kernel import CompiledKernel
from stridewise.dialects import memory_plan, ranges, views
from stridewise.dialects import module as modules
from stridewise.dialects.locations import Node
from stridewise.passes.analysis.compile_time import compile_time_values
from stridewise.passes.history import RECORDING, History
from stridewise.passes.outline import inline_kernels
from stridewise.passes.pipeline import Pass, run_passes
from stridewise.passes.set_input_strides import set_input_strides
from stridewise.support.graphs import reachable
from stridewise.support.size_text import spell_range
from stridewise.support.sizes import usual
from stridewise.targets.target import Target
from stridewise.tools.report.assembly import main_loop, read_resources
from stridewise.tools.report.listing import Listing, Record, Tables, plain
from stridewise.tools.report.text import instruction_mix
from stridewise.tools.report.variants import variants_by_call
from stridewise.tools.roofline import flops_of, usual_bytes


def gather(module: ir.Module, passes: Sequence[Pass], target: Target, *, tune: bool = False) -> Record:
    """Runs the passes on the module, which is as it was read."""
    reading = list(itertools.takewhile(lambda each: each.run in (inline_kernels, set_input_strides), passes))
    run_passes(module, reading)
    graph, history = modules.main_graph(module), History()
    tables = Tables(history)
    with modules.working_on(module):
        history.take_census(graph)
        before = Listing(graph, tables)
    run_passes(module, [_watched(each, history) for each in passes[len(reading) :]])
    if tune:
        tune_kernels(graph, target)
    with modules.working_on(module):
        after = Listing(graph, tables)
    kernels, copies = _kernels(graph, after, target), _copies(after, tables)
    return {
        "target": target.name,
        "dims": [[dim.name, spell_range(dim)] for dim in ranges.dims_in(graph)],
        "requirements": [[str(condition), reason] for condition, reason in ranges.requirements(graph)],
        "passes": [dataclasses.asdict(census) for census in history.censuses],
        "before": before.record(),
        "after": after.record(),
        "kernels": kernels,
        "copies": copies,
        "arena": graph.attributes[memory_plan.ARENA_BYTES].value,
        "weights": _weight_bytes(graph),
        "buffers": _buffers(graph, after),
        "nodes": _nodes(before, after, tables),
        "types": tables.type_records(),
    }


def _watched(each: Pass, history: History) -> Pass:
    def watch(graph: func.FuncOp) -> None:
        history.begin(each.name)
        token = RECORDING.set(history)
        try:
            each.run(graph, **each.options)
        finally:
            RECORDING.reset(token)
        history.take_census(graph)

    return Pass(watch)


def _kernels(graph: func.FuncOp, after: Listing, target: Target) -> list[Record]:
    """The distinct kernels. Each launch learns which can serve it, and which does at the usual sizes."""
    sources, compiled = compile_calls(graph, target, "asm")
    functions, numbers = modules.kernels(graph), {name: n for n, name in enumerate(compiled)}
    variants, records = variants_by_call(graph, sources, compiled), {}
    for launch, call in zip(after.launches, sources, strict=True):
        launch["kernel"] = numbers[variants[call].usual.kernel]
        launch["variants"] = [numbers[each.kernel] for each in variants[call].every]
        function = functions[call.callee.value]
        reads, writes = usual_bytes(function)
        work = {"flops": usual(sum(map(flops_of, modules.body(function)))), "reads": reads, "writes": writes}
        for each in variants[call].every:
            records[each.kernel] = {
                "blocks": plain(each.grid[0]),
                "serves": variants[call].serves(each),
                **work,
            }
    return [
        {
            "name": name,
            "threads": kernel.threads,
            **records[name],
            # Unpacked only when it is looked at. As text, it would be most of the page.
            "assembly": base64.b64encode(gzip.compress(kernel.code, 6, mtime=0)).decode(),
            **(_amd_resources(kernel, target) if target.capacity else _nvidia_resources(kernel)),
        }
        for name, kernel in compiled.items()
    ]


def _amd_resources(kernel: CompiledKernel, target: Target) -> Record:
    assembly = kernel.code.decode()
    used = read_resources(assembly)
    return {
        "shared": used.lds_bytes,
        "registers": used.vector_registers,
        "scalarRegisters": used.scalar_registers,
        "scratch": used.scratch_bytes,
        "spills": used.spills,
        "occupancy": used.occupancy(target),
        "mainLoop": instruction_mix(main_loop(assembly)),
    }


def _nvidia_resources(kernel: CompiledKernel) -> Record:
    """PTX says nothing of registers, which the driver assigns."""
    sizes = re.findall(rb"\.shared \.align \d+ \.b8 \S+\[(\d+)\]", kernel.code)
    return {"shared": sum(map(int, sizes)) + kernel.dynamic_shared_bytes}


def _copies(after: Listing, tables: Tables) -> list[Record]:
    kept: dict[int, Record] = {}
    for op in after.ops:
        if "copy" in op:
            reason = "its operand is constant, so it is made once and stored with the weights"
            kept[op["copy"]] = {"fate": "compile time", "reason": reason}
        body = op.get("body", [])
        computes = any(x["kind"] in ("map", "anchor") and x["word"] != "cast" for x in body)
        for copy in (inner for inner in body if "copy" in inner):
            made_by = tables.history.copies[copy["copy"]].made_by
            reason = copy["remark"] or f"{made_by} needs this layout"
            kept[copy["copy"]] = {"fate": "fused" if computes else "launched", "reason": reason}
    return [
        {
            "nodes": tables.node_numbers(copy.nodes),
            "source": tables.type(copy.source),
            "result": tables.type(copy.result),
            "madeBy": copy.made_by,
            "removedBy": copy.removed_by,
            **({"fate": "removed", "reason": copy.reason} if copy.removed_by else kept[copy.number]),
        }
        for copy in tables.history.copies
    ]


def _weight_bytes(graph: func.FuncOp) -> int:
    read = {views.storage(operand) for call in modules.calls(graph) for operand in call.operands}
    return sum(map(constant_bytes, read.intersection(compile_time_values(graph))))


def _buffers(graph: func.FuncOp, after: Listing) -> list[Record]:
    return [
        {
            "offset": each.offset,
            "bytes": each.nbytes,
            "first": each.first,
            "last": each.last,
            "values": [after.numbers[result] for result in each.results],
        }
        for each in memory_plan.read(graph)
    ]


def _nodes(before: Listing, after: Listing, tables: Tables) -> list[Record]:
    """Each node, with the launches that do its work."""
    history, nodes = tables.history, list(tables.nodes)
    kinds: dict[Node, set[str]] = {node: set() for node in nodes}
    computing: dict[Node, set[int]] = collections.defaultdict(set)
    viewing: dict[Node, set[int]] = collections.defaultdict(set)
    for op in before.ops:
        for number in op["nodes"]:
            kinds[nodes[number]].add(op["kind"])
    for position, launch in enumerate(after.launches):
        for op in (op for op in launch["body"] if op["kind"] != "constant"):
            for number in op["nodes"]:
                (viewing if op["kind"] == "view" else computing)[nodes[number]].add(position)

    def inherited(node: Node) -> set[int]:
        heirs = reachable([node], lambda each: () if computing[each] else history.heirs[each])
        return {position for heir in heirs for position in computing[heir]}

    def fate(node: Node) -> tuple[str, set[int]]:
        work = kinds[node] - {"constant"}
        if computing[node]:
            return "computed", computing[node]
        if not work:
            return "constant", set()
        if work <= {"view", "copy"}:
            return "view", viewing[node]
        if launches := inherited(node):
            return "merged", launches
        # What computes nothing and was not erased is a concatenation in place.
        return ("removed" if node in history.erased_by else "view"), set()

    return [
        {
            "name": node.name,
            "op": node.op_type,
            "fate": word,
            "erasedBy": history.erased_by.get(node),
            "launches": sorted(launches),
        }
        for node, (word, launches) in zip(nodes, map(fate, nodes))
    ]
