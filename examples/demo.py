"""Compiles a model, shows what was fused and eliminated, runs it, and checks it against ONNX Runtime."""

import argparse
import collections
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import small_detr
from mlir import ir

from stridewise import Error, Program
from stridewise.cli import checking, console, flags, input_files, running, stages
from stridewise.dialects import module as modules
from stridewise.dialects import ops
from stridewise.dialects.locations import nodes_of
from stridewise.dialects.op import Compute
from stridewise.runtime import devices
from stridewise.targets import chips

FOLDER = Path(__file__).resolve().parent.parent / "build" / "demo"
MOST_ROWS = 30


def demonstrate(arguments: argparse.Namespace) -> int:
    try:
        FOLDER.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f'cannot make "{FOLDER}": {error.strerror}') from None
    if arguments.model is None:
        arguments.model = str(FOLDER / "small_detr.onnx")
        write(Path(arguments.model), small_detr.build().SerializeToString())
    given = input_files.read(arguments)
    keywords = {"target": chips.DEFAULT} | running.compile_keywords(arguments, given)

    start = time.perf_counter()
    program = running.compile_model(arguments.model, keywords)
    console.show(f"Compiled for {program.target} in {time.perf_counter() - start:.1f} s.")
    show_fusion_and_copies(arguments.model, keywords, program)

    for_amd = program.target.startswith("gfx")
    code_object = FOLDER / f"{Path(arguments.model).stem}.{'hsaco' if for_amd else 'ptx'}"
    write(code_object, program.code_object)
    console.show(f"\nWrote the code object, {len(program.code_object):,} bytes, to {code_object}.")

    # A server must never simulate by accident, but a demo should run on a machine with any GPU or none.
    unspecified = devices.requested_name(arguments.device) is None
    if for_amd and unspecified and devices.find_gpu(program.target) is None:
        arguments.device = "sim"
        console.show(f"This machine has no {program.target}, so its kernels are simulated on the CPU.")
    return checking.check(running.runner_for(program, arguments.device), arguments, keywords, given)


def show_fusion_and_copies(model: str, keywords: Mapping[str, Any], program: Program) -> None:
    # An op does not keep its module alive, so the modules need a name.
    before_and_after = [stages.module_at(stage, model, **keywords) for stage in (stages.IMPORTED, "fused")]
    imported, fused = map(modules.main_graph, before_and_after)
    callees = modules.kernels(fused)
    kernels = [computed(callees[call.callee.value]) for call in modules.calls(fused)]

    console.show(f"\nFusion: {len(computed(imported))} ops became {len(program.launches)} launches.")
    show_rows([summarize(call, kernel) for call, kernel in zip(modules.calls(fused), kernels)])

    fates = {
        nodes_of(op.location)[0].name: "kept" if len(kernel) == 1 else "folded into a kernel that computes"
        for kernel in kernels
        for op in kernel
        if isinstance(op, ops.Contiguous) and nodes_of(op.location)
    }
    copies = [op for op in computed(imported) if isinstance(op, ops.Contiguous)]
    only_copy = sum(all(isinstance(op, ops.Contiguous) for op in kernel) for kernel in kernels)
    console.show(f"\nCopies: the graph had {len(copies)}, and {only_copy} launches only copy.")
    names = [node.name for op in copies for node in nodes_of(op.location)[:1]]
    show_rows([f"{name}: {fates.get(name, 'eliminated')}" for name in names])


def computed(function: ir.OpView) -> list[Compute]:
    return [op for op in modules.body(function) if isinstance(op, Compute)]


def summarize(call: ir.OpView, kernel: Sequence[Compute]) -> str:
    """A launch's ops, after the node that its last one came from."""
    words = collections.Counter(
        op.kind if isinstance(op, ops.Elementwise) else op.OPERATION_NAME.removeprefix("sw.") for op in kernel
    )
    nodes = nodes_of(call.location)
    ops_text = ", ".join(word if count == 1 else f"{word} ×{count}" for word, count in words.items())
    return f"{nodes[-1].name if nodes else call.callee.value:<32} {ops_text}"


def show_rows(rows: Sequence[str]) -> None:
    for row in rows[:MOST_ROWS]:
        console.show(f"  {row}")
    if len(rows) > MOST_ROWS:
        console.show(f"  ... and {len(rows) - MOST_ROWS} more")


def write(path: Path, content: bytes) -> None:
    with console.output(str(path)) as file:
        file.write(content)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL", nargs="?", help="an ONNX file (default: a small DETR)")
    flags.add_input_flag(parser)
    flags.add_tolerance_flag(parser)
    flags.add_compile_flags(parser)
    arguments = parser.parse_args()
    return console.exit_status("demo", lambda: demonstrate(arguments))


if __name__ == "__main__":
    raise SystemExit(main())
