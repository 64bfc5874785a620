"""Pins the first promise. `python test/test_public_api.py` adds what is new to public_api.txt."""

import argparse
import dataclasses
import importlib
import inspect
from pathlib import Path

import stridewise as sw
from stridewise.cli import main, opt, pipeline_text
from stridewise.runtime.bound import BoundProgram
from stridewise.runtime.gpu_array import GpuArray
from stridewise.runtime.plan import TensorSpec
from stridewise.sessions.signature import NodeArg
from stridewise.targets.chips import TARGETS

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = ["stridewise", "stridewise.backend", "stridewise.migraphx", "stridewise.ort"]
# Users are handed these, but do not make them.
HANDED_OUT = {"Op", "Pattern", "Program", "Tensor", "instruction_ref", "module", "target"}
RESULTS = [BoundProgram, GpuArray, NodeArg, TensorSpec]


def signature_of(function):
    try:
        signature = inspect.signature(function)
    except ValueError:
        return ""
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return str(inspect.Signature(parameters))


def members(path, owner):
    """Without those that it inherits."""
    fields = [field.name for field in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
    for name in {*vars(owner), *fields}:
        if not name.startswith("_"):
            member = getattr(owner, name, None)
            yield f"{path}.{name}{signature_of(member) if inspect.isroutine(member) else ''}"


def python_surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            member, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path + ("" if name in HANDED_OUT else signature_of(member))
            yield from members(path, member) if inspect.isclass(member) else ()
    for result in RESULTS:
        yield from members(result.__name__, result)
    kinds = set(dir(sw.Graph())) - set(dir(sw.Graph))
    yield from (f"stridewise.Builder.{kind}" for kind in kinds if not kind.startswith("_"))


def flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags(command)
            continue
        for flag in action.option_strings or [action.metavar]:
            yield from (f"{parser.prog} {flag} {choice}".strip() for choice in action.choices or [""])


def command_surface():
    passes = opt.PASSES | opt.LOWERING_PASSES
    yield from flags(main._parser())
    yield from flags(opt._parser(passes))
    for name, each in passes.items():
        yield f"stridewise-opt --{name}"
        yield from (f"stridewise-opt --{name}={option}" for option in pipeline_text.option_spellings(each))
    yield from (f"target {name}" for name in TARGETS)


def surface():
    return {*python_surface(), *command_surface()}


def test_all_that_was_released_is_still_there():
    """Edit a line of the file only to add a parameter with a default, after the others."""
    assert set(PINNED.read_text().splitlines()) - surface() == set()


def test_nothing_becomes_public_by_accident():
    assert surface() - set(PINNED.read_text().splitlines()) == set()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*surface(), *PINNED.read_text().splitlines()})))
