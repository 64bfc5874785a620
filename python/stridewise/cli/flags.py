"""The flags that several commands share, and the `compile` keywords that they stand for."""

import argparse
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from stridewise.errors import Error
from stridewise.support import size_text
from stridewise.support.binding import axis_name
from stridewise.support.sizes import Int

# A stride that is text is an expression of dimensions.
Strides = tuple[int | str, ...]
Layout = str | Strides

COMPILE_KEYWORDS = (
    "target",
    "shapes",
    "dims",
    "input_strides",
    "output_layout",
    "precision",
    "keep_f32",
    "calibration",
    "tune",
)
_LAYOUT_WORDS = ("preserve", "dense")
# A value has no "=" but in a range's options, so a name may.
_NAME_AND_VALUE = re.compile(r"(.+)(?<!,usual)(?<!,multiple_of)=(.*)", re.DOTALL)
_BETWEEN_AXES = re.compile(r"x|,(?!usual=|multiple_of=)")


class InputFile(NamedTuple):
    # Empty if the file is to say which inputs it holds.
    name: str
    path: str


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "shapes",
        "A size is a number, or a range such as 1..512 or 32..4096,usual=640,multiple_of=32. "
        "Repeat a flag for each name.",
    )
    add_by_name(
        group,
        "--shape",
        "shapes",
        "INPUT=1x3x224x224",
        _shape,
        "an input's whole shape, such as x=1..8x3x224x224 (default: the model's)",
    )
    add_by_name(
        group,
        "--dim",
        "dims",
        "NAME=SIZE",
        _extent_or_expression,
        "the size of a symbolic dimension, such as batch_size=1, length=1..512 or total=past+length",
    )
    add_by_name(
        group,
        "--input-strides",
        "input_strides",
        "INPUT=4,1",
        lambda _, text: _strides(text),
        "an input's strides, in elements, which may name ranges, as in x=1,length (default: dense)",
    )


def add_device_flags(group: argparse._ActionsContainer, chips: str = "a chip") -> None:
    group.add_argument(
        "--target",
        metavar="CHIP",
        help=f'{chips} that "stridewise targets" lists (default: the GPU found, else gfx942)',
    )
    group.add_argument(
        "--device",
        type=_device,
        help="where to run, and whose chip is the default target: hip[:N], cuda[:N], the simulator sim, or "
        "sim:check, which also checks memory accesses (default: STRIDEWISE_DEVICE, else the GPU)",
    )


def add_compiler_flags(group: argparse._ActionsContainer, codes: tuple[str, ...] = ()) -> None:
    add_device_flags(group, "a chip, or several with commas between,")
    group.add_argument(
        "--precision",
        choices=("f16", "bf16", "tf32", *codes),
        help="narrow matmuls, convolutions and activations; inputs and outputs keep their types",
    )
    group.add_argument(
        "--keep-f32",
        action="extend",
        type=lambda names: names.split(","),
        metavar="NODE|OP,...",
        help="node names or operator types that --precision leaves alone",
    )
    group.add_argument(
        "--tune",
        action="store_true",
        default=None,
        help="time candidate kernels on the GPU, and remember the winners",
    )


def add_compile_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    group = parser.add_argument_group("compiling")
    add_compiler_flags(group, ("int8", "fp8"))
    group.add_argument(
        "--calibration",
        action="extend",
        nargs="+",
        metavar="FILE.npz",
        help="sample inputs, a file for each: int8 and fp8 need them, "
        "and f16 keeps in f32 what would overflow on them",
    )
    group.add_argument(
        "--output-layout",
        action=_OutputLayout,
        metavar="[OUTPUT=]LAYOUT",
        help="preserve (the default) keeps the strides of NumPy's views, and dense is row-major; "
        "for one output, strides also do, as in y=4,1",
    )
    group.add_argument(
        "--load",
        action="append",
        metavar="FILE.py",
        help="apply the rewrite patterns that this file defines (may be repeated)",
    )


def add_input_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        dest="inputs",
        action="append",
        type=_input_file,
        metavar="[NAME=]FILE",
        help="inputs' values, and so their shapes: a .npy, .npz or ONNX .pb file, or a folder of ONNX test "
        "data (may be repeated)",
    )
    add_by_name(
        parser,
        "--at",
        "at",
        "NAME=SIZE",
        lambda _, text: tuple(map(_size, text.split(","))),
        "the size to run at, of a dimension with a range; verify and perf take several, as in length=7,64",
    )


def add_tolerance_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tolerance",
        type=_tolerance,
        help="the largest relative L2 error to accept "
        "(default: 1e-4, 2e-2 with narrower floats than f32, or 0.1 with --precision int8 or fp8)",
    )


def add_by_name(
    parser: Any, flag: str, dest: str, form: str, parse: Callable[[str, str], Any], help: str
) -> None:
    """A repeatable flag of the form NAME=VALUE, gathered into a dict. `parse` takes both parts."""
    parser.add_argument(flag, dest=dest, action=_ByName, const=parse, metavar=form, help=help)


def compile_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `compile` whose flags were given."""
    return {key: value for key in COMPILE_KEYWORDS if (value := getattr(arguments, key, None)) is not None}


def pass_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `compile` that choose and set up the passes."""
    return {key: value for key, value in keywords.items() if key not in ("target", "shapes", "dims", "tune")}


def layout(text: str) -> Layout:
    return text if text in _LAYOUT_WORDS else _integers(text)


class _ByName(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, text: Any, option_string: str | None = None) -> None:
        try:
            if not (match := _NAME_AND_VALUE.fullmatch(text)):
                raise ValueError(text)
            name, value = match.groups()
            entry = {name: self.const(name, value)}
        except Error as error:
            raise argparse.ArgumentError(self, str(error)) from None
        except ValueError:
            raise argparse.ArgumentError(self, f'"{text}" is not of the form {self.metavar}') from None
        earlier = getattr(namespace, self.dest) or {}
        if name in earlier:
            raise argparse.ArgumentError(self, f'"{name}" is given twice')
        setattr(namespace, self.dest, earlier | entry)


class _OutputLayout(_ByName):
    def __call__(self, parser: Any, namespace: Any, text: Any, option_string: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        if isinstance(earlier, str) or (earlier and text in _LAYOUT_WORDS):
            raise argparse.ArgumentError(self, "give either one word for all outputs, or a layout for each")
        if text in _LAYOUT_WORDS:
            setattr(namespace, self.dest, text)
        else:
            self.const = lambda _, value: value if value in _LAYOUT_WORDS else _strides(value)
            self.metavar = "preserve, dense or OUTPUT=preserve|dense|4,1"
            super().__call__(parser, namespace, text)


def _input_file(text: str) -> InputFile:
    """Name and file may both hold a "=", so the split is the first that leaves a file."""
    splits = [InputFile(text[:at], text[at + 1 :]) for at, letter in enumerate(text) if letter == "="]
    splits.append(InputFile("", text))
    return next((split for split in splits if os.path.exists(split.path)), splits[0])  # noqa: PTH110


def _integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.split("[x,]", text))) if text else ()


def _strides(text: str) -> Strides:
    if not re.search(r"[^-+\d\sx,]", text):
        return _integers(text)
    return tuple(int(each) if re.fullmatch(r"-?\d*", each) else each for each in text.split(","))


def _shape(name: str, text: str) -> tuple[Int, ...]:
    axes = _BETWEEN_AXES.split(text) if text else ()
    return tuple(_extent(axis_name(name, axis), each) for axis, each in enumerate(axes))


def _extent(name: str, text: str) -> Int:
    return size_text.parse_range(name, text) if ".." in text else _size(text)


def _extent_or_expression(name: str, text: str) -> Int | str:
    return text if ".." not in text and re.search(r"[^\W\d]", text) else _extent(name, text)


def _size(text: str) -> int:
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


def _device(text: str) -> str:
    if not re.fullmatch(r"(hip|cuda)(:[0-9]{1,9})?|sim(:check)?", text):
        raise argparse.ArgumentTypeError(f'"{text}" is not one of hip[:N], cuda[:N], sim or sim:check')
    return text


def _tolerance(text: str) -> float:
    try:
        if 0 <= float(text) < float("inf"):
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f'"{text}" is not a finite number that is 0 or more')
