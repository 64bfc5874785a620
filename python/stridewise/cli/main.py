"""The `stridewise` command.

Each subcommand imports the compiler itself if it needs it, so that running a saved program loads no MLIR.
"""

import argparse
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from typing import Any

from stridewise.cli import (
    applications,
    arrays,
    console,
    flags,
    generate,
    hardware,
    input_files,
    manual,
    operators,
    overwriting,
    perf,
    reporting,
    run_sizes,
    running,
    self_test,
)
from stridewise.errors import Error, needs_session
from stridewise.runtime import file_format
from stridewise.runtime.program import Program, saved_form
from stridewise.tools import sample_sizes

_STAGES = ("graph", "fused", "gpu", "rocdl", "llvm", "asm", "hsaco")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)

    def work() -> int | None:
        overwriting.check_command(arguments)
        return arguments.work(arguments)

    return console.exit_status("stridewise", work)


def opt(argv: Sequence[str] | None = None) -> int:
    """The `stridewise-opt` command, whose module a slim install cannot import."""

    def work() -> int:
        from stridewise.cli import opt

        return opt.main(argv)

    return console.exit_status("stridewise-opt", work)


def _read(arguments: argparse.Namespace) -> None:
    """Print the imported graph as MLIR text."""
    from stridewise.cli import stages

    keywords = running.compile_keywords(arguments, {})
    console.show(stages.text_at(stages.IMPORTED, arguments.model, **keywords), arguments.output)


def _compile(arguments: argparse.Namespace) -> None:
    """Compile a model, and save or list the program."""
    from stridewise.api import choose_target
    from stridewise.cli import stages

    keywords = running.compile_keywords(arguments, {})
    if arguments.report or arguments.count_accesses:
        reporting.show_report(arguments, **keywords)
        if arguments.output is None:
            return
    if arguments.emit not in (None, "hsaco"):
        console.show(stages.text_at(arguments.emit, arguments.model, **keywords), arguments.output)
    elif not arguments.emit and arguments.output is None:
        console.show(str(running.compile_model(arguments.model, keywords)))
    else:
        _refuse_binary_to_terminal(arguments.output)
        if arguments.emit:
            keywords["target"] = choose_target(keywords.get("target")).name
        program = running.compile_model(arguments.model, keywords)
        pieces = [program.code_object] if arguments.emit else file_format.to_pieces(saved_form(program))
        with console.output(arguments.output) as file:
            file.writelines(pieces)


def _run(arguments: argparse.Namespace) -> None:
    """Run a model or a saved program, and print or save its outputs."""
    if arguments.output is not None:
        _refuse_binary_to_terminal(arguments.output)
    given = input_files.read(arguments)
    runner = _runner(lambda: running.load_or_compile(arguments, given), arguments, given)
    values = run_sizes.only_point(runner.samplers(arguments, given))
    if values:
        console.report(f"running at {sample_sizes.spell(values)}")
    _, outputs = runner.execute(given, values)
    if arguments.output is not None:
        arrays.write_outputs(outputs, arguments.output)
    if arguments.output != console.STANDARD_STREAM:
        declared = {name: output.spec for name, output in runner.plan.outputs.items()} if runner.plan else {}
        specs = sample_sizes.sized(declared, values)
        for name, array in outputs.items():
            console.show(arrays.describe(name, specs.get(name), array))


def _verify(arguments: argparse.Namespace) -> int:
    """Run a model, and check its outputs against ONNX Runtime's."""
    from stridewise.cli import checking, stepwise

    given = input_files.read(arguments)
    keywords = running.compile_keywords(arguments, given)
    if (arguments.each_pass or arguments.each_kernel) and not stepwise.all_steps_agree(
        arguments, keywords, given
    ):
        return console.FAILURE
    runner = _runner(lambda: running.compile_model(arguments.model, keywords), arguments, given)
    return checking.check(runner, arguments, keywords, given)


def _runner(
    compile: Callable[[], Program], arguments: argparse.Namespace, given: Mapping[str, Any]
) -> running.Runner:
    """A session, if the model is not one program."""
    try:
        program = compile()
    except Error as error:
        if not needs_session(error):
            raise
    else:
        return running.runner_for(program, arguments.device)
    from stridewise.cli import in_session

    return in_session.runner_for(arguments, given)


def _refuse_binary_to_terminal(path: str | None) -> None:
    if path in (None, console.STANDARD_STREAM) and sys.stdout and sys.stdout.isatty():
        raise console.UsageError("the output is binary; name a file for it with -o")


def _version() -> str:
    try:
        return metadata.version("stridewise")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stridewise",
        description=manual.SUMMARY,
        epilog=manual.EPILOG,
        formatter_class=manual.Formatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"stridewise {_version()}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(work: Callable[[argparse.Namespace], int | None], model: str = "") -> argparse.ArgumentParser:
        name = work.__name__.lstrip("_")
        added = commands.add_parser(
            name,
            help=work.__doc__,
            description=work.__doc__,
            epilog=manual.COMMANDS[name],
            formatter_class=manual.Formatter,
            allow_abbrev=False,
        )
        added.set_defaults(work=work)
        if model:
            added.add_argument("model", metavar="MODEL", help=model)
        return added

    def add_output(to: argparse.ArgumentParser, help: str) -> None:
        to.add_argument("-o", "--output", metavar="FILE", help=help)

    source = "an ONNX file, or a .mlir file in the sw dialect"
    read = command(_read, source)
    add_output(read, "where to write the text (default: stdout)")
    flags.add_model_flags(read)

    compile = command(_compile, source)
    add_output(compile, "where to write the program (.swx), or what --emit asks for (default: stdout)")
    compile.add_argument("--emit", choices=_STAGES, help="stop at this stage, and write what it has made")
    flags.add_compile_flags(compile)
    reporting.add_flags(compile)

    run = command(_run, f"{source}, or a saved program or session (.swx)")
    add_output(run, "an .npz file to save the outputs in")
    flags.add_input_flag(run)
    flags.add_compile_flags(run)

    verify = command(_verify, source)
    flags.add_input_flag(verify)
    flags.add_tolerance_flag(verify)
    verify.add_argument(
        "--each-pass", action="store_true", help="name the first pass or pattern that changes a result"
    )
    verify.add_argument(
        "--each-kernel", action="store_true", help="name the first kernel that departs from the interpreter"
    )
    flags.add_compile_flags(verify)

    timing = command(perf.perf, f"{source}, or a saved program (.swx)")
    timing.add_argument("--json", action="store_true", help="print the figures as JSON")
    timing.add_argument("--sweep", action="store_true", help="time five sets of sizes, across the ranges")
    flags.add_input_flag(timing)
    flags.add_compile_flags(timing)

    report = command(reporting.report, source)
    add_output(report, f"where to write the page, or - for stdout (default: {reporting.DEFAULT_PAGE})")
    report.set_defaults(output=reporting.DEFAULT_PAGE)
    flags.add_compile_flags(report)

    decoder = "a folder of onnxruntime-genai's or Optimum's, an ONNX file, or a saved generator (.swx)"
    generate.add_flags(command(generate.generate, decoder))

    applications.add_flags(command(applications.exec))

    command(operators.ops).add_argument("model", metavar="MODEL", nargs="?", help="an ONNX file")
    command(hardware.targets)
    command(hardware.devices)

    check = command(self_test.check)
    check.add_argument("names", metavar="NAME", nargs="*", help="the checks to run (default: all)")
    add_output(check, "a file to write the report to, as well as stdout")
    flags.add_device_flags(check)
    return parser
