"""Measures how the cost of compiling grows, on generated ONNX models at two sizes. It needs no GPU.

Each figure is for a whole `stridewise compile` for gfx942 with an empty cache, its workers included.
"""

import argparse
import os
import resource
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from compile_time import CHIP, cost
from onnx import helper, numpy_helper

ROW = "{:<12} {:>7} {:>7} {:>7} {:>8}"


class Model:
    """Builds an ONNX model of f32 tensors, and names its values."""

    def __init__(self) -> None:
        self.graph = onnx.GraphProto(name="generated")
        self._random = np.random.default_rng(0)

    def input(self, *shape: int) -> str:
        name = f"x{len(self.graph.input)}"
        self.graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        return name

    def constant(self, value: Any) -> str:
        name = f"c{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def weight(self, *shape: int) -> str:
        return self.constant(self._random.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5))

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"v{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def finished(self, outputs: Sequence[str]) -> onnx.ModelProto:
        self.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        return helper.make_model(self.graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def transformer(m: Model, layers: int) -> list[str]:
    length, heads, head = 128, 4, 64
    width = heads * head
    x, mask = m.input(1, length, width), m.input(1, 1, 1, length)
    apart, together = m.constant([1, length, heads, head]), m.constant([1, length, width])

    def linear(x: str, rows: int = width, columns: int = width) -> str:
        return m.node("Add", m.node("MatMul", x, m.weight(rows, columns)), m.weight(columns))

    def project(x: str, *order: int) -> str:
        return m.node("Transpose", m.node("Reshape", linear(x), apart), perm=order)

    def add_and_norm(x: str, y: str) -> str:
        return m.node("LayerNormalization", m.node("Add", x, y), m.weight(width), m.weight(width))

    for _ in range(layers):
        scores = m.node("MatMul", project(x, 0, 2, 1, 3), project(x, 0, 2, 3, 1))
        scores = m.node("Add", m.node("Mul", scores, m.constant(np.float32(head**-0.5))), mask)
        mixed = m.node("MatMul", m.node("Softmax", scores), project(x, 0, 2, 1, 3))
        x = add_and_norm(
            x, linear(m.node("Reshape", m.node("Transpose", mixed, perm=(0, 2, 1, 3)), together))
        )
        x = add_and_norm(x, linear(m.node("Gelu", linear(x, width, 4 * width)), 4 * width, width))
    return [x]


def _chain(x: str, steps: Sequence[Callable[[str], str]], count: int) -> str:
    for number in range(count):
        x = steps[number % len(steps)](x)
    return x


def elementwise(m: Model, count: int) -> list[str]:
    x, half = m.input(64, 64), m.constant(np.float32(0.5))
    steps = [lambda y: m.node("Add", y, x), lambda y: m.node("Mul", y, half), lambda y: m.node("Abs", y)]
    return [_chain(x, steps, count)]


def views(m: Model, count: int) -> list[str]:
    cube, matrix = m.constant([8, 8, 64]), m.constant([64, 64])
    backwards = [m.constant([number]) for number in (-1, -65, 0, -1)]
    steps = [
        lambda y: m.node("Transpose", y),
        lambda y: m.node("Reshape", y, cube),
        lambda y: m.node("Slice", y, *backwards),
        lambda y: m.node("Slice", y, *backwards),
        lambda y: m.node("Reshape", y, matrix),
    ]
    return [m.node("Abs", _chain(m.input(64, 64), steps, count))]


def mixed(m: Model, count: int) -> list[str]:
    x, weight, scale = m.input(64, 64), m.weight(64, 64), m.weight(64)
    steps = [
        lambda y: m.node("MatMul", y, weight),
        lambda y: m.node("Relu", y),
        lambda y: m.node("Transpose", y),
        lambda y: m.node("Add", y, x),
        lambda y: m.node("LayerNormalization", y, scale),
        lambda y: m.node("Neg", y),
        lambda y: m.node("Softmax", y),
        lambda y: m.node("Mul", y, x),
    ]
    return [_chain(x, steps, count)]


def broadcast(m: Model, count: int) -> list[str]:
    x = m.node("Expand", m.input(1, 64), m.constant([64, 64]))
    return [_chain(x, [lambda y: m.node("Neg", y), lambda y: m.node("Abs", y)], count)]


def peeling(m: Model, count: int) -> list[str]:
    """Takes the first row off a tensor again and again, as a loop over a queue does."""
    rest, total = m.input(count + 1, 64), m.input(1, 64)
    zero, one, end = (m.constant([number]) for number in (0, 1, count + 1))
    for _ in range(count):
        total = m.node("Softmax", m.node("Add", total, m.node("Slice", rest, zero, one)))
        rest = m.node("Slice", rest, one, end)
    return [total]


def appending(m: Model, count: int) -> list[str]:
    """Grows a cache by one row at a time."""
    row = cache = m.input(1, 64)
    for _ in range(count):
        row = m.node("Softmax", row)
        cache = m.node("Concat", cache, row, axis=0)
    return [cache]


def inputs(m: Model, count: int) -> list[str]:
    return [m.node("Sum", *(m.input(64) for _ in range(count)))]


def outputs(m: Model, count: int) -> list[str]:
    x = m.input(64)
    return [m.node("Add", x, m.weight(64)) for _ in range(count)]


def concat(m: Model, count: int) -> list[str]:
    return [m.node("Concat", *(m.node("Softmax", m.input(1, 64)) for _ in range(count)), axis=0)]


# Each with its smaller size.
FAMILIES: dict[str, tuple[Callable[[Model, int], list[str]], int]] = {
    "transformer": (transformer, 12),
    "elementwise": (elementwise, 5000),
    "views": (views, 5000),
    "mixed": (mixed, 5000),
    "broadcast": (broadcast, 500),
    "peeling": (peeling, 500),
    "appending": (appending, 500),
    "inputs": (inputs, 500),
    "outputs": (outputs, 500),
    "concat": (concat, 500),
}


def generate(name: str, size: int) -> onnx.ModelProto:
    model = Model()
    return model.finished(FAMILIES[name][0](model, size))


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def row(name: str, size: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        scratch, model = Path(folder), generate(name, size)
        onnx.save(model, scratch / "m.onnx")
        command = [sys.executable, "-m", "stridewise", "compile", "--target", CHIP]
        before = _cpu_seconds_of_children()
        peak = cost(
            [*command, scratch / "m.onnx", "-o", scratch / "m.swx"], cache=scratch / "cache"
        ).peak_bytes
        seconds = _cpu_seconds_of_children() - before
    return ROW.format(name, size, len(model.graph.node), f"{seconds:.1f}", f"{peak / 1e6:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="FAMILY", help=f"of {', '.join(FAMILIES)}; by default all"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(FAMILIES):
        parser.error(f"there is no family {unknown.pop()}")
    print(f"{CHIP}, {len(os.sched_getaffinity(0))} cores")
    print(ROW.format("family", "size", "nodes", "CPU s", "peak MB"))
    for name in options.names or FAMILIES:
        for factor in (1, 10):
            print(row(name, FAMILIES[name][1] * factor), flush=True)


if __name__ == "__main__":
    main()
