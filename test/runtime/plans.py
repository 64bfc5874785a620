"""Small plans built by hand, so that the runtime is tested apart from the compiler."""

import dataclasses
import functools

import llvmlite.binding as llvm
import numpy as np

from helpers import llvm_kernels
from stridewise.runtime.plan import (
    ArenaBuffer,
    Argument,
    Buffer,
    Launch,
    Output,
    Plan,
    Space,
    TensorSpec,
    Variant,
    origin_bytes,
    span_bytes,
)
from stridewise.support import dtypes, sizes
from stridewise.support.strided import dense_strides

LANES = 64
WEIGHTS = np.arange(LANES, dtype=np.float32)

_ADD = """
define {convention} void @add(ptr addrspace(1) %a, ptr addrspace(1) %b, ptr addrspace(1) %sum) {attributes} {{
  %lane = call i32 @{lane}()
  %a.at = getelementptr float, ptr addrspace(1) %a, i32 %lane
  %b.at = getelementptr float, ptr addrspace(1) %b, i32 %lane
  %sum.at = getelementptr float, ptr addrspace(1) %sum, i32 %lane
  %a.value = load float, ptr addrspace(1) %a.at
  %b.value = load float, ptr addrspace(1) %b.at
  %sum.value = fadd float %a.value, %b.value
  store float %sum.value, ptr addrspace(1) %sum.at
  ret void
}}
declare i32 @{lane}()
!llvm.module.flags = !{{!1}}
!0 = !{{i32 64, i32 1, i32 1}}
!1 = !{{i32 1, !"amdhsa_code_object_version", i32 500}}
"""
_AMD = {
    "convention": "amdgpu_kernel",
    "lane": "llvm.amdgcn.workitem.id.x",
    "attributes": '"amdgpu-no-implicitarg-ptr" !reqd_work_group_size !0',
}
_NVIDIA = {"convention": "ptx_kernel", "lane": "llvm.nvvm.read.ptx.sreg.tid.x", "attributes": ""}


@functools.cache
def add_kernel(target="gfx942"):
    """A code object whose kernel "add" sums two buffers of 64 floats into a third."""
    if target.startswith("gfx"):
        return llvm_kernels.code_object(_ADD.format(**_AMD), chip=target)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(target, codemodel="small")
    module = llvm.parse_assembly(_ADD.format(**_NVIDIA))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return machine.emit_assembly(module).encode()


def spec(shape, strides=None, dtype="f32"):
    return TensorSpec(dtypes.as_dtype(dtype), shape, dense_strides(shape) if strides is None else strides)


SQUARE = spec((8, 8))
X = Buffer(Space.INPUT, 0, 4 * LANES)
RESULT = Buffer(Space.RESULT, 0, 4 * LANES)
SCRATCH = Buffer(Space.ARENA, 256, 4 * LANES)
CONSTANT = Buffer(Space.CONSTANT, 256, 4 * LANES)


def add(a, b, total):
    arguments = (Argument(a, SQUARE, False), Argument(b, SQUARE, False), Argument(total, SQUARE, True))
    return Launch("add", (1, 1, 1), (LANES, 1, 1), arguments, nodes=("/layer/Add",))


def affine(outputs=None, target="gfx942"):
    """Computes `expected(x)` for an 8 by 8 input, through the arena and the constants."""
    return Plan(
        target=target,
        code_object=add_kernel(target),
        inputs={"x": SQUARE},
        outputs=outputs or {"y": Output(SQUARE, RESULT, 0)},
        launches=(add(X, CONSTANT, SCRATCH), add(SCRATCH, X, RESULT)),
        constants=np.concatenate([np.zeros(256, np.uint8), WEIGHTS.view(np.uint8)]),
        arena_bytes=512,
        result_bytes=(4 * LANES,),
    )


def expected(x):
    return 2 * x + WEIGHTS.reshape(8, 8)


def views(target="gfx942"):
    """The result of `affine` seen in four ways, and its input transposed."""
    outputs = {
        "left": Output(spec((8, 4), (8, 1)), RESULT, 0),
        "right": Output(spec((8, 4), (8, 1)), RESULT, 4),
        "first_row": Output(spec((3, 8), (0, 1)), RESULT, 0),
        "y": Output(SQUARE, RESULT, 0),
        "x_t": Output(spec((8, 8), (1, 8)), X, 0),
    }
    return affine(outputs, target)


def expected_views(x):
    y = expected(x)
    return {
        "left": y[:, :4],
        "right": y[:, 4:],
        "first_row": np.tile(y[0], (3, 1)),
        "y": y,
        "x_t": x.T.copy(),
    }


ROWS = sizes.Dim("the rows", 0, 64, usual=16, multiple_of=2)


def ranged(target="gfx942"):
    """`affine` of the last 8 of an input's rows. It also returns the rows before them."""
    whole = spec((ROWS, 8))
    x, scratch = Buffer(Space.INPUT, 0, span_bytes(whole)), Buffer(Space.ARENA, 1, 4 * LANES)
    last = Argument(x, SQUARE, False, 32 * (ROWS - 8))
    variants = tuple(Variant("add", (1, 1, 1), (LANES, 1, 1), conditions=(c,)) for c in (ROWS < 9, ROWS < 33))
    first, second = add(x, CONSTANT, scratch), add(x, scratch, RESULT)
    return dataclasses.replace(
        affine({"y": Output(SQUARE, RESULT, 0), "before": Output(spec((ROWS - 8, 8)), x, 0)}, target),
        inputs={"x": whole},
        launches=tuple(
            dataclasses.replace(each, arguments=(last, *each.arguments[1:]), variants=variants)
            for each in (first, second)
        ),
        dims=(ROWS,),
        requirements=(sizes.Requirement(ROWS >= 8, "there are too few rows"),),
        arena=(ArenaBuffer(32 * ROWS, ()), ArenaBuffer(4 * LANES, (0,))),
    )


def identity(layout, target="gfx942"):
    """No launch: the output is the input, in the same layout."""
    buffer = Buffer(Space.INPUT, 0, span_bytes(layout))
    output = Output(layout, buffer, origin_bytes(layout) // layout.dtype.itemsize)
    return Plan(target, add_kernel(target), {"x": layout}, {"y": output}, (), np.zeros(0, np.uint8), 0, ())


def sample(seed=0):
    return np.random.default_rng(seed).integers(-99, 99, (8, 8)).astype(np.float32)


def check_run(program, seed=0, **options):
    x = sample(seed)
    np.testing.assert_array_equal(program.run({"x": x}, **options)["y"], expected(x))
