"""Offsets past 2³¹ and 2³² elements, on the simulator, in mappings of which only a few pages are touched."""

import math
import mmap

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.large_tensors import CASES, ONLY_ON_NVIDIA
from helpers.reports import assemblies
from stridewise.runtime import host_arrays, sizing
from stridewise.runtime.plan import Space, span_bytes
from stridewise.runtime.simulated import SimulatedDevice
from stridewise.runtime.workspace import LoadedPlan, Workspace
from stridewise.simulator import Simulator

_MAP_NORESERVE = 0x4000
_STRIDE = (1 << 31) + (1 << 20)


def sparse(spec):
    try:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        image = np.frombuffer(mmap.mmap(-1, span_bytes(spec), flags), np.uint8)
    except OSError as error:
        pytest.skip(f"cannot reserve the addresses: {error}")
    return host_arrays.view(image, spec, 0)


def far_apart(array):
    return (_STRIDE, *checks.element_strides(np.ascontiguousarray(array))[1:])


def run_in_place(plan, items):
    """`run` would copy the gaps too."""
    x, y = sparse(plan.inputs["x"]), sparse(plan.outputs["y"].spec)
    x[...] = items
    workspace = Workspace(LoadedPlan(plan, SimulatedDevice(checked=True), {}))
    workspace.arena.reserve(plan.arena_bytes)
    addresses = {(Space.INPUT, 0): x.ctypes.data, (Space.RESULT, 0): y.ctypes.data}
    workspace.launcher.enqueue(workspace.in_order(addresses), workspace.own_stream)
    return y


@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if case.schedule not in ONLY_ON_NVIDIA]
)
def test_items_that_lie_far_apart(name):
    case = CASES[name]
    items = case.items(3)
    want = case.expected(items)
    program = case.compile(3, "gfx942", far_apart(items), far_apart(want))
    checks.assert_close(run_in_place(program._plan, items), want, case.tolerance)


@pytest.mark.parametrize("is_ranged", [False, True], ids=["fixed", "ranged"])
@pytest.mark.parametrize(("chip", "stager"), [("gfx942", "registers"), ("gfx950", "async")])
def test_a_factor_on_either_side_of_the_2_gib_that_a_buffer_may_have(chip, stager, is_ranged):
    case, strides = CASES[f"matmul-{stager}"], ((1 << 29) - 32 * 256 - 8, 256, 1)
    for count in (3, 4):
        items = case.items(count)
        program = case.compile(sw.Dim("n", 1, 4) if is_ranged else count, chip, strides)
        plan = sizing.for_shapes(program._plan, [items.shape])
        assert (span_bytes(plan.inputs["x"]) < 1 << 31) == (count == 3)
        checks.assert_close(run_in_place(plan, items), case.expected(items), 0)


@pytest.mark.parametrize("is_ranged", [False, True], ids=["fixed", "ranged"])
@pytest.mark.parametrize("name", ["pointwise", "transposing", "rows", "matmul-registers", "attention"])
def test_the_last_workgroup_of_a_dense_tensor(name, is_ranged):
    """On a chip of one chiplet, where the last workgroup has the last tile."""
    case = CASES[name]
    items = case.items(32)
    count = (1 << 32) // math.prod(case.item) + len(items)
    program = case.compile(sw.Dim("n", 1, count) if is_ranged else count, "gfx90a")
    plan = sizing.for_shapes(program._plan, [(count, *case.item)])
    x, y = sparse(plan.inputs["x"]), sparse(plan.outputs["y"].spec)
    x[-len(items) :], last = items, y[-len(items) :]
    last[...] = np.nan
    (launch,) = plan.launches
    memory = {Space.INPUT: x, Space.RESULT: y, Space.CONSTANT: program._plan.constants}
    buffers = [(memory[a.buffer.space].ctypes.data, a.buffer.nbytes) for a in launch.arguments]
    Simulator(program.code_object).count_accesses(
        launch.kernel, launch.grid, launch.block, buffers, launch.scalars
    )
    written = ~np.isnan(last)
    assert written.flat[-1]
    checks.assert_close(last[written], case.expected(items)[written], case.tolerance)


@pytest.mark.parametrize("step", [1, -1])
def test_a_buffer_load_has_an_immediate_only_if_its_register_cannot_be_negative(step):
    """The hardware checks the register as unsigned, but the simulator sees only the sum."""
    g = sw.Graph()
    a, b = (g.input(x, (8, 32), "f16")[::step] for x in "ab")
    g.output("y", g.transpose(a) @ b)
    (assembly,) = assemblies(g)
    assert "buffer_load" in assembly and ("offen offset" in assembly) == (step > 0)
