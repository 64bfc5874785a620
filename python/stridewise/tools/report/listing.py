"""Graphs as plain data, in which ops refer to values, types and nodes by number."""

from pathlib import Path
from typing import Any

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops
from stridewise.dialects.locations import Node, nodes_of
from stridewise.dialects.op import Anchor, Looping, Op, View
from stridewise.dialects.tensor_type import TensorType, layout_of, type_of
from stridewise.passes.analysis.compile_time import compile_time_values
from stridewise.passes.history import History
from stridewise.support import dtypes, sizes

Record = dict[str, Any]

_MOST_ELEMENTS_SHOWN = 8
# The op's word and its result's type show these already.
_IMPLIED_PARAMETERS = ("shape", "dtype", "remark")


def plain(size: sizes.Int) -> int | str:
    """A changing size is shown as its expression."""
    if sizes.is_fixed(size):
        return size
    return f"({size})" if " " in str(size) else str(size)


class Tables:
    """Numbers what the graphs share."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.types: dict[TensorType, int] = {}
        self.nodes: dict[Node, int] = {}

    def type(self, tensor: TensorType) -> int:
        return self.types.setdefault(tensor, len(self.types))

    def node_numbers(self, nodes: list[Node]) -> list[int]:
        return [self.nodes.setdefault(node, len(self.nodes)) for node in dict.fromkeys(nodes)]

    def type_records(self) -> list[Record]:
        return [
            {
                "dtype": dtypes.NAMES[tensor.dtype],
                "shape": list(map(plain, tensor.shape)),
                "strides": list(map(plain, tensor.layout.strides)),
                "layout": tensor.layout.kind,
                "bytes": max(sizes.usual(tensor.layout.distinct_size), 0) * tensor.dtype.itemsize,
            }
            for tensor in self.types
        ]


class Listing:
    """A graph's inputs, ops and outputs, in order. A launch holds its kernel's ops as its body."""

    def __init__(self, graph: func.FuncOp, tables: Tables) -> None:
        self._tables, self._callees = tables, modules.kernels(graph)
        self._constants = compile_time_values(graph)
        self.values: list[Record] = []
        self.numbers: dict[ir.Value, int] = {}
        self._count = 0
        self.ops = [
            *map(self._input, modules.input_names(graph), graph.arguments),
            *map(self._outer, modules.body(graph)),
            *map(self._output, modules.output_names(graph), modules.returned(graph)),
        ]
        self.launches = [op for op in self.ops if op["kind"] == "launch"]

    def record(self) -> Record:
        return {"ops": self.ops, "values": self.values}

    def _new_value(self, value: ir.Value, name: str = "") -> int:
        self.numbers[value] = len(self.values)
        self.values.append({"name": name or f"%{self._count}", "type": self._tables.type(type_of(value))})
        self._count += not name
        return self.numbers[value]

    def _input(self, name: str, value: ir.Value) -> Record:
        return _record("input", "input", name, [], [self._new_value(value)], [])

    def _output(self, name: str, value: ir.Value) -> Record:
        return _record("output", "output", name, [self.numbers[value]], [], [])

    def _outer(self, op: ir.OpView) -> Record:
        for result in op.results:
            self._new_value(result)
        return self._launch(op) if isinstance(op, func.CallOp) else self._op(op)

    def _launch(self, call: func.CallOp) -> Record:
        kernel = self._callees[call.callee.value]
        operands, results = ([self.numbers[x] for x in values] for values in (call.operands, call.results))
        self.numbers.update(zip(kernel.arguments, operands))
        stored = dict(zip(modules.returned(kernel), results))
        body = []
        for position, op in enumerate(modules.body(kernel)):
            if op.result in stored:
                self.numbers[op.result] = stored[op.result]
            else:
                self._new_value(op.result, f"t{position}")
            body.append(self._op(op))
        nodes = self._tables.node_numbers(nodes_of(call.location))
        return _record("launch", call.callee.value, "", operands, results, nodes) | {"body": body}

    def _op(self, op: Op) -> Record:
        operands = [self.numbers[operand] for operand in op.operands]
        nodes = self._tables.node_numbers(nodes_of(op.location))
        kind = "constant" if op.result in self._constants else _kind(op)
        record = _record(kind, op.word, _parameters(op), operands, [self.numbers[op.result]], nodes)
        if isinstance(op, ops.Contiguous):
            record |= {"copy": self._tables.history.copy_of(op).number, "remark": op.remark}
        return record


def _record(
    kind: str, word: str, text: str, operands: list[int], results: list[int], nodes: list[int]
) -> Record:
    return {
        "kind": kind,
        "word": word,
        "text": text,
        "operands": operands,
        "results": results,
        "nodes": nodes,
    }


def _kind(op: Op) -> str:
    if isinstance(op, View | Looping | ops.Update) or (isinstance(op, ops.Concat) and op.in_place):
        return "view"
    if isinstance(op, ops.Constant):
        return "constant"
    return "copy" if isinstance(op, ops.Contiguous) else "anchor" if isinstance(op, Anchor) else "map"


def _parameters(op: Op) -> str:
    if isinstance(op, ops.Constant):
        return (
            ", ".join(map(str, op.value.flat))
            if sizes.usual(layout_of(op.result).size) <= _MOST_ELEMENTS_SHOWN
            else ""
        )
    if isinstance(op, ops.Weight):
        # Reports get passed round, and the folder is nobody's business.
        return f"{Path(op.file).name} at byte {op.offset:,}"
    return " ".join(
        f"{name}={list(value) if isinstance(value, tuple) else value}"
        for name, value in op.parameters.items()
        if name not in _IMPLIED_PARAMETERS and value is not None and value != op.word
    )
