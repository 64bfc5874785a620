"""What each command's --help says besides its flags. Lines that start with "  stridewise" are tested."""

import argparse


class Formatter(argparse.HelpFormatter):
    """Wraps prose to the terminal, and leaves paragraphs with indented lines as they are."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        fill = super()._fill_text
        return "\n\n".join(
            part if "\n  " in part else fill(part, width, indent) for part in text.split("\n\n")
        )


SUMMARY = """\
An MLIR inference compiler for AMD GPUs. It turns an ONNX model into a program (.swx) for some chips, and
for input shapes that are fixed or have ranges. With no AMD GPU, programs run on a simulator."""

EPILOG = """\
examples:
  stridewise verify model.onnx --dim batch_size=1
  stridewise compile model.onnx --dim batch_size=1 --precision f16 -o model.swx
  stridewise run model.swx --input x=x.npy -o outputs.npz

"stridewise COMMAND --help" has a command's flags and examples.

environment:
  STRIDEWISE_DEVICE     the default for --device
  STRIDEWISE_GRAPHS     0 launches kernels one by one, for a driver whose graph replay is at fault
  STRIDEWISE_CACHE_DIR  where compiled kernels are kept (default: the user's cache folder)

Results go to stdout, and progress and warnings to stderr. The exit status is 0 for success, 1 for a refused
model or a failed check, and 2 for wrong usage."""

_SEEDED = """\
--input FILE takes the inputs' names from the file, and --input NAME=FILE gives one its values. An input
without --input gets the same seeded values on every run: normal floats, or integers 0 and 1."""

COMMANDS = {
    "read": """\
The text is a model itself: the other commands and stridewise-opt read it. Large weights stay in the ONNX
files, so keep those.

examples:
  stridewise read model.onnx --dim batch_size=1 -o model.mlir
  stridewise read model.onnx --shape x=1x3x224x224 | stridewise-opt --fuse-layernorm""",
    "compile": """\
No GPU is needed. Without -o, it lists the program's inputs, launches and outputs.

stages of --emit:
  graph  MLIR, after simplification, layout choice and copy elimination
  fused  MLIR, with a function for each kernel and the memory plan
  gpu    MLIR, with a gpu.module for each kernel
  rocdl  those modules in ROCDL, or NVVM for NVIDIA
  llvm   optimised LLVM IR
  asm    AMDGPU assembly, or PTX
  hsaco  the linked code object, or PTX

examples:
  stridewise compile model.onnx --dim batch_size=1 --target gfx942 --precision f16 -o model.swx
  stridewise compile model.onnx --dim batch_size=1..64 --target gfx942,gfx1100 -o ranged.swx
  stridewise compile model.onnx --shape x=1x3x224x224 --emit asm""",
    "run": f"""\
{_SEEDED}
A dimension with a range has the size that an input or --at gives it, or else its usual one. A saved program
or session takes no compiling flag but --device, and --dim and --shape choose among its sizes.

examples:
  stridewise run model.swx --input x=x.npy -o outputs.npz
  stridewise run ranged.swx --dim batch_size=3
  stridewise run model.onnx --dim batch_size=1 --device sim""",
    "verify": f"""\
An output's error is |result - reference| / |reference| in the L2 norm; integers must agree exactly. The exit
status is 1 on a mismatch. For a .mlir model, the reference is the dialect's interpreter.
A program with ranges is checked at its least, usual, prime and large sizes, or at those of --at.
{_SEEDED}

examples:
  stridewise verify model.onnx --input x=x.npy --precision f16
  stridewise verify model.onnx --dim batch_size=1..4
  stridewise verify model.onnx --dim batch_size=1 --each-pass --each-kernel""",
    "perf": f"""\
Inputs and outputs stay on the GPU, and the runs take about a second. The simulator times nothing: there, it
lists each kernel's launches, bytes and FLOPs. A program with ranges is timed at its usual sizes, at those of
--at, or with --sweep across them. A saved program takes no compiling flag but --device, --dim and --shape.
{_SEEDED}

examples:
  stridewise perf model.onnx --dim batch_size=1 --precision f16
  stridewise perf model.swx --json
  stridewise perf ranged.swx --at batch_size=1,8,64""",
    "report": """\
No GPU is needed. The page is one file, which opens in a browser with no network.

examples:
  stridewise report model.onnx --dim batch_size=1 -o report.html""",
    "generate": """\
The text goes to stdout as it is made, and its speed to stderr. A prompt goes into the chat template, if the
model has one. It needs the extra "generate".

examples:
  stridewise generate decoder --prompt "Why is the sky blue?" --max-new-tokens 8
  stridewise generate decoder --target gfx942 --save decoder.swx
  stridewise generate decoder.swx --tokenizer decoder --prompt Why --temperature 0.7 --max-new-tokens 8""",
    "exec": """\
The application and its child processes see MIGraphX's and ROCm's providers as available, and get ours when
they ask for either. It runs in this Python, which needs onnxruntime 1.25 or later.

examples:
  stridewise exec app.py --port 8080
  stridewise exec --replace CPU -m app
  stridewise exec --print-env""",
    "ops": """\
No shapes are needed. The exit status is 1 if the model needs something that is lacking.

examples:
  stridewise ops model.onnx
  stridewise ops""",
    "targets": """\
The first column is what --target takes. The last four are the instruction that multiplies matrices of each
type.

examples:
  stridewise targets""",
    "devices": """\
The first column is what --device and STRIDEWISE_DEVICE take. Why a driver finds no GPU goes to stderr. Set
ROCM_PATH if ROCm is not in /opt/rocm.

examples:
  stridewise devices""",
    "check": """\
It takes about a minute. Small layers that use every kernel template are compared with the interpreter, and a
long graph is replayed with changing inputs. The report is Markdown; please send it to us, whatever it says.
The simulator is tested only if it is named.

examples:
  stridewise check -o report.md
  stridewise check softmax replay-bind""",
}

OPT = """\
options of passes:
  layout     preserve, dense, or one for each output: layout={y=dense z=4,1}
  precision  f16, bf16 or tf32
  keep-f32   names of nodes or operator types, with commas between
  target     a chip that "stridewise targets" lists

examples:
  stridewise read model.onnx --dim batch_size=1 | stridewise-opt --eliminate-contiguous --fuse-layernorm
  stridewise-opt model.mlir --preserve-output-layout=layout=dense -o dense.mlir
  stridewise-opt model.mlir --pass-pipeline='builtin.module(simplify,cse,fuse-kernels)'"""
