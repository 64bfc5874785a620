"""What `stridewise report` says, against the program that `compile` makes."""

import base64
import gzip

import numpy as np
import pytest

import stridewise as sw
from stridewise.cli import main
from stridewise.runtime.plan import Space
from stridewise.support import code_object


@pytest.fixture(scope="module")
def data(layers, write_report):
    return write_report(layers())[1]


@pytest.fixture(scope="module")
def program(layers):
    return sw.compile(layers(), target="gfx942")


def launches(data):
    return [op for op in data["after"]["ops"] if op["kind"] == "launch"]


def assembly(kernel):
    return gzip.decompress(base64.b64decode(kernel["assembly"])).decode()


def test_the_kernels_are_those_of_the_program(data, program):
    reported = [data["kernels"][op["kernel"]] for op in launches(data)]
    assert [(k["name"], k["blocks"], k["threads"]) for k in reported] == [
        (launch.kernel, launch.grid[0], launch.block[0]) for launch in program.launches
    ]
    built = code_object.read_metadata(program.code_object).kernels
    for kernel in reported:
        assert kernel["scratch"] == built[kernel["name"]].scratch_bytes
        assert f"{kernel['name']}:" in assembly(kernel) and "s_endpgm" in assembly(kernel)


def test_the_memory_plan_is_that_of_the_program(data, program):
    touched = {
        (n, argument.buffer.position)
        for n, launch in enumerate(program.launches)
        for argument in launch.arguments
        if argument.buffer.space is Space.ARENA
    }
    assert touched and data["arena"] == program._plan.arena_bytes
    assert touched == {(b[end], b["offset"]) for b in data["buffers"] for end in ("first", "last")}


def test_each_copy_has_its_fate_and_reason(data):
    copies = {data["nodes"][copy["nodes"][0]]["name"]: copy for copy in data["copies"]}
    assert {name: (copy["fate"], copy["madeBy"], copy["removedBy"]) for name, copy in copies.items()} == {
        "flatten": ("removed", None, "eliminate-contiguous"),
        "flatten_input": ("launched", None, None),
        "flatten_flipped": ("fused", None, None),
        "project": ("compile time", "choose-layouts", None),
        "again": ("removed", "choose-layouts", "choose-layouts"),
    }
    assert copies["flatten"]["reason"] == "the matmul before it stores in this layout instead"
    assert "an output needs strides" in copies["flatten_input"]["reason"]
    assert "would not be a view" in copies["flatten_flipped"]["reason"]


def test_the_other_ways_in_which_a_copy_goes(write_report):
    g = sw.Graph()
    x = g.input("x", (4, 6))
    turned = g.transpose(x)
    g.output("a", g.exp(g.contiguous(turned)))
    g.output("b", g.contiguous(x))
    g.output("c", g.contiguous(turned))
    g.output("d", g.contiguous(turned))
    g.output("e", g.constant(np.ones(3, np.float32)))
    assert [(copy["removedBy"], copy["reason"]) for copy in write_report(g)[1]["copies"]] == [
        ("simplify", "the exp that follows reads its operand directly"),
        ("simplify", "its operand already has these strides"),
        (None, "an output needs strides (4, 1), not (1, 6)"),
        ("simplify", "an earlier copy makes the same value"),
        (None, "the caller may write to an output, so it cannot be a view of the weights"),
    ]


def test_the_pieces_of_a_norm_lead_to_its_kernel(data):
    nodes = {node["name"]: node for node in data["nodes"]}
    (norm,) = nodes["normalise"]["launches"]
    assert "layernorm" in data["kernels"][launches(data)[norm]["kernel"]]["name"]
    pieces = {"mean", "centre", "square", "variance", "steady", "deviation"}
    assert {name for name, node in nodes.items() if norm in node["launches"]} == {*pieces, "normalise"}
    assert {(nodes[name]["fate"], nodes[name]["erasedBy"]) for name in pieces} == {
        ("merged", "raise-layernorm")
    }
    assert nodes["flatten"]["fate"] == nodes["turn"]["fate"] == "view"


def test_the_flags_apply_and_nvidia_gets_ptx(layers, write_report):
    flags = ("--target", "sm_80", "--precision", "f16", "--input-strides", "z=1,4")
    _, data = write_report(layers(), *flags)
    assert all(".target sm_80" in assembly(kernel) for kernel in data["kernels"])
    assert any(".f32.f16.f16.f32" in assembly(kernel) and kernel["shared"] for kernel in data["kernels"])
    z = data["types"][data["before"]["values"][1]["type"]]
    assert (z["strides"], z["layout"]) == ([1, 4], "permuted")


def test_a_refused_model_leaves_no_page(tmp_path, capsys):
    assert main.main(["report", str(tmp_path / "absent.onnx"), "-o", str(tmp_path / "report.html")]) == 1
    assert "absent.onnx" in capsys.readouterr().err and not list(tmp_path.iterdir())
