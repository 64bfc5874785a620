"""Prints a module for people: each tensor type, schedule and location once, under an alias.

MLIR asks a dialect for its aliases through a C++ interface, so ours are substituted into the printed text.
"""

import collections
import re

from mlir import ir

from stridewise.dialects.op import SCHEDULE
from stridewise.dialects.tensor_type import from_mlir
from stridewise.errors import Error
from stridewise.support import dtypes
from stridewise.support.sizes import is_fixed

# MLIR prints a quotation mark inside a string by its number.
_STRING = r'"[^"]*+"'
# Strings come first, so that a user's name stays as it is whatever it looks like.
_TOKEN = re.compile(
    rf"{_STRING}"
    rf'|(?P<type>tensor<[\w?]+, (?:#sw\.strides<[^<>]*>|\{{(?:{_STRING}|[^"<>])*+)>)'
    rf"|(?<={SCHEDULE} = )(?P<schedule>\{{[^{{}}]*\}})"
    rf'| (?P<location>loc\((?:{_STRING}|[^"()]|\((?:{_STRING}|[^"()])*+\))*+\))'
)
# A line of text that was parsed says nothing about the text that is being printed.
_NOWHERE = re.compile(r'loc\((unknown|"-":[\d:]+)\)')
# Nearly every line has a location, so its name is short.
_STEMS = {"location": "#n", "schedule": "#schedule_"}
_SUFFIXES = {"dense": "", "broadcast": "_b", "permuted": "_t", "channels-last": "_cl"}


def to_text(module: ir.Module | ir.Operation, *, locations: bool = False, aliases: bool = True) -> str:
    text = module.operation.get_asm(enable_debug_info=locations, use_local_scope=True)
    names: dict[str, str] = {}
    taken: collections.Counter[str] = collections.Counter()
    head, tail = list[str](), list[str]()

    def shorten(token: re.Match[str]) -> str:
        kind = token.lastgroup
        if kind == "location" and _NOWHERE.fullmatch(token[kind]):
            return ""
        if not (kind and aliases):
            return token[0]
        if (spelled := token[kind]) not in names:
            stem = _STEMS.get(kind) or f"{_type_name(spelled, module.context)}_"
            taken[stem] += 1
            names[spelled] = stem[:-1] if kind == "type" and taken[stem] == 1 else f"{stem}{taken[stem]}"
            (tail if kind == "location" else head).append(f"{names[spelled]} = {spelled}")
        return f" loc({names[spelled]})" if kind == "location" else names[spelled]

    body = _TOKEN.sub(shorten, text).rstrip("\n")
    return "\n".join([*head, body, *tail, ""])


def _type_name(spelled: str, context: ir.Context) -> str:
    """Such as `!f16_8x64` for a dense tensor and `!f16_8x64_t` for a transposed one."""
    try:
        tensor = from_mlir(ir.Type.parse(spelled, context))
    except Error:
        # Only the types of values are verified, and this one is in an attribute.
        return "!tensor"
    words = (word if re.fullmatch(r"\w+", word, re.ASCII) else "N" for word in map(str, tensor.shape))
    sizes = ("x" if is_fixed(tensor.shape) else "_").join(words) or "scalar"
    return f"!{dtypes.NAMES[tensor.dtype]}_{sizes}{_SUFFIXES.get(tensor.layout.kind, '_s')}"
