"""MIGraphX's Python API, for scripts that change only their import. See docs/migraphx.md.

Only building and compiling import the compiler, so a saved program loads and runs on a slim install.
"""

from stridewise.migraphx._arguments import (
    argument,
    argument_from_pointer,
    create_argument,
    fill_argument,
    generate_argument,
)
from stridewise.migraphx._files import load, load_buffer, save, save_buffer
from stridewise.migraphx._gpu import allocate_gpu, from_gpu, gpu_sync, to_gpu
from stridewise.migraphx._modules import instruction_ref, module, op
from stridewise.migraphx._parsing import get_onnx_operators, parse_onnx, parse_onnx_buffer
from stridewise.migraphx._programs import (
    get_target,
    program,
    quantize_bf16,
    quantize_fp8,
    quantize_fp16,
    quantize_int8,
    target,
)
from stridewise.migraphx._refusals import left_out as _left_out
from stridewise.migraphx._shapes import shape

__all__ = [
    "allocate_gpu",
    "argument",
    "argument_from_pointer",
    "create_argument",
    "fill_argument",
    "from_gpu",
    "generate_argument",
    "get_onnx_operators",
    "get_target",
    "gpu_sync",
    "instruction_ref",
    "load",
    "load_buffer",
    "module",
    "op",
    "parse_onnx",
    "parse_onnx_buffer",
    "program",
    "quantize_bf16",
    "quantize_fp8",
    "quantize_fp16",
    "quantize_int8",
    "save",
    "save_buffer",
    "shape",
    "target",
    "to_gpu",
]

# The release whose API this follows.
__version__ = "2.16.0+stridewise"

parse_tf = _left_out("parse_tf", "convert the model to ONNX")
autocast_fp8 = _left_out("autocast_fp8", "add Cast nodes to the model")
macro = _left_out("macro", "add its operators with add_instruction")
