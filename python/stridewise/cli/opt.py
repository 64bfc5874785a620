"""The `stridewise-opt` command: runs passes over MLIR text, as mlir-opt does."""

import argparse
import contextlib
import re
import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from mlir import ir

from stridewise.cli import console, diagnostics, manual, overwriting, pipeline_text
from stridewise.cli.diagnostics import Diagnostic
from stridewise.cli.pipeline_text import PassTable
from stridewise.codegen.compilation.lowering_passes import LOWERING_PASSES
from stridewise.dialects import module as modules
from stridewise.dialects.printing import to_text
from stridewise.dialects.screening import screen
from stridewise.dialects.upgrade import upgrade
from stridewise.errors import Error
from stridewise.frontends.sources import weight_files
from stridewise.passes.pipeline import PASSES, STATE_PASSES, Pass, run_passes
from stridewise.patterns.loading import load_pass
from stridewise.support import lookalikes

_SPLIT_MARKER = "// -----"
_PIPELINE_FLAG = "pass-pipeline"
_LOAD_FLAG = "load"
_SWITCHES = {
    "split-input-file": f'process each part between "{_SPLIT_MARKER}" lines on its own',
    "verify-diagnostics": 'check diagnostics against the "expected-error" comments',
    "mlir-print-ir-before-all": "print the IR to stderr before each pass",
    "mlir-print-ir-after-all": "print the IR to stderr after each pass",
    "mlir-print-debuginfo": "print locations, which hold the names of the model's nodes",
    "mlir-print-local-scope": "spell out each type and location in place, with no aliases",
    "mlir-timing": "print each pass's time to stderr",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    return console.exit_status(
        "stridewise-opt", lambda: _optimize(words, PASSES | STATE_PASSES | LOWERING_PASSES)
    )


def _optimize(words: Sequence[str], table: PassTable) -> int:
    driver_words, pass_flags = _separate(words)
    loaded = [value for name, value in pass_flags if name == _LOAD_FLAG]
    table = _with_loaded(table, loaded)
    arguments = _parser(table).parse_args(driver_words)
    passes: list[Pass | str] = []
    for name, value in pass_flags:
        if name == _PIPELINE_FLAG:
            passes += pipeline_text.from_pipeline(value, table)
        elif name != _LOAD_FLAG:
            passes.append(pipeline_text.from_flag(name, value, table))

    name, source = _read(arguments.file)
    parts = _parts(source) if arguments.split_input_file else [source]
    overwriting.check(arguments.output, _files_read(arguments.file, loaded, parts))
    results, failed = [], False
    for part in parts:
        text, produced = _process(part, passes, arguments)
        if arguments.verify_diagnostics:
            produced = diagnostics.mismatches(part, produced)
        for diagnostic in produced:
            console.report(diagnostic.render(name, source.split("\n")))
            failed |= diagnostic.severity == "error"
        results.append(text)
    # A failure leaves an earlier output file as it was.
    if any(results) and not (failed and arguments.output != console.STANDARD_STREAM):
        console.show(f"\n{_SPLIT_MARKER}\n".join(results), arguments.output)
    return console.FAILURE if failed else console.SUCCESS


def _files_read(file: str, loaded: Sequence[str], parts: Sequence[str]) -> Iterator[Path]:
    yield Path("/dev/stdin" if file == console.STANDARD_STREAM else file)
    yield from map(Path, loaded)
    for part in parts:
        # Its errors are reported when it is processed.
        with contextlib.suppress(Error):
            yield from weight_files(part)


def _with_loaded(table: PassTable, files: Sequence[str]) -> PassTable:
    for file in dict.fromkeys(files):
        if not file:
            raise console.UsageError(f"--{_LOAD_FLAG} needs the name of a Python file")
        loaded = load_pass(file)
        if loaded.name in (*table, *_SWITCHES, _PIPELINE_FLAG, _LOAD_FLAG, "", "o", "h", "help"):
            raise console.UsageError(f'"{file}" cannot become the flag --{loaded.name}; rename the file')
        table = {**table, loaded.name: loaded}
    return table


def _process(
    source: str, passes: Sequence[Pass | str], arguments: argparse.Namespace
) -> tuple[str, list[Diagnostic]]:
    """The resulting text, which is empty after an error, and the diagnostics."""
    produced: list[Diagnostic] = []

    def record(diagnostic: ir.Diagnostic) -> bool:
        produced.extend(diagnostics.from_mlir(diagnostic))
        return True

    def text_of(module: ir.Module | ir.Operation) -> str:
        aliases = not arguments.mlir_print_local_scope
        return to_text(module, locations=arguments.mlir_print_debuginfo, aliases=aliases)

    dumps = {"Before": arguments.mlir_print_ir_before_all, "After": arguments.mlir_print_ir_after_all}

    def dump(when: str, name: str, module: ir.Operation) -> None:
        if dumps[when]:
            console.report(f"// -----// IR Dump {when} {name} //----- //\n{text_of(module)}")

    context = modules.new_context()
    # MLIR aborts if a pass loads a dialect, and these passes may be anyone's.
    context.load_all_available_dialects()
    # Errors arrive as exceptions, so the handler sees only warnings and remarks.
    with context.attach_diagnostic_handler(record):
        try:
            module = ir.Module.parse(source, context)
            upgrade(module)
            observe = dump if any(dumps.values()) else None
            run_passes(module, passes, verify_each=True, observe=observe, timing=arguments.mlir_timing)
            if PASSES["eliminate-contiguous"] in passes:
                produced += diagnostics.kept_copies(module)
            return text_of(module), produced
        except ir.MLIRError as error:
            produced += [each for raised in error.error_diagnostics for each in diagnostics.from_mlir(raised)]
        except Error as error:
            produced.append(diagnostics.from_error(error))
    return "", produced


def _read(path: str) -> tuple[str, str]:
    """The name for diagnostics, and the text."""
    name = "<stdin>" if path == console.STANDARD_STREAM else path
    try:
        content = sys.stdin.buffer.read() if path == console.STANDARD_STREAM else Path(path).read_bytes()
        if content and (diagnosis := lookalikes.diagnosis(content[: lookalikes.HEAD_BYTES], "MLIR text")):
            raise Error(f"it {diagnosis}")
        text = content.decode("utf-8-sig")
        screen(text)
        return name, text
    except Error as error:
        raise Error(f"{name}: {error}") from None
    except OSError as error:
        raise Error(f'cannot read "{name}": {error.strerror}') from None
    except UnicodeError:
        raise Error(f'"{name}" is not MLIR text; "stridewise read" turns an ONNX model into that') from None


def _parts(source: str) -> list[str]:
    """Each part after blank lines, so that its line numbers are those of the whole file."""
    parts, lines_before = [], 0
    for part in re.split(rf"^{_SPLIT_MARKER}[ \t\r]*$", source, flags=re.MULTILINE):
        parts.append("\n" * lines_before + part)
        lines_before += part.count("\n")
    return parts


def _separate(words: Sequence[str]) -> tuple[list[str], list[tuple[str, str]]]:
    """The driver's own arguments, and each pass's flag and value in order. One dash is as good as two."""
    driver, passes = [], []
    remaining = iter(words)
    for word in remaining:
        name, equals, value = word.lstrip("-").partition("=")
        if not word.startswith("-") or not name:
            driver.append(word)
        elif name in ("o", "h"):
            driver.append(f"-{name}{equals}{value}")
        elif name == "help" or name in _SWITCHES:
            driver.append(f"--{name}{equals}{value}")
        else:
            value_follows = name in (_PIPELINE_FLAG, _LOAD_FLAG) and not equals
            passes.append((name, next(remaining, "") if value_follows else value))
    return driver, passes


def _parser(table: PassTable) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stridewise-opt",
        usage="%(prog)s [FILE] [-o FILE] [--PASS[='OPTION=VALUE ...']]... [flags]",
        description="Runs passes over IR in the sw dialect, in the order given, and verifies it after each.",
        epilog=f"{_describe_passes(table)}\n\n{manual.OPT}",
        formatter_class=manual.Formatter,
        allow_abbrev=False,
    )
    stream = console.STANDARD_STREAM
    parser.add_argument("file", metavar="FILE", nargs="?", default=stream, help="the input (default: stdin)")
    parser.add_argument(
        "-o", dest="output", metavar="FILE", default=stream, help="the output (default: stdout)"
    )
    parser.add_argument(
        f"--{_PIPELINE_FLAG}",
        metavar="PIPELINE",
        help="passes as text: builtin.module(PASS{OPTION=VALUE},...)",
    )
    parser.add_argument(
        f"--{_LOAD_FLAG}",
        metavar="FILE.py",
        help="make a pass of the file's patterns: my_pass.py gives --my-pass",
    )
    for name, help in _SWITCHES.items():
        parser.add_argument(f"--{name}", action="store_true", help=help)
    return parser


def _describe_passes(table: PassTable) -> str:
    lines = ["passes:"]
    for name, each in table.items():
        options = " ".join(f"{option}=..." for option in pipeline_text.option_spellings(each))
        lines.append(f"  --{name}[='{options}']" if options else f"  --{name}")
        lines += textwrap.wrap(each.summary, 78, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join([*lines, "", "Every upstream pass is a flag too, such as --canonicalize and --cse."])
