"""Writes the dialect's IRDL definition from the op classes, which are the one declaration of each op."""

import functools
import inspect

from stridewise.dialects import ops  # noqa: F401 (declares the ops)
from stridewise.dialects.op import ANY_ATTRIBUTE, OPS, SPARE_OPERANDS, Op

_TENSOR = 'irdl.base "!builtin.tensor"'
_HEAD = """\
// The `sw` dialect. Stock mlir-opt reads our IR when given --irdl-file=<this file>.
// scripts/write-irdl generates it from the classes in ops/, which also have the rules for shapes and layouts.
//
// An IRDL constraint binds a single type or attribute, so each operand has a constraint of its own,
// and a list of operands is a row of optional ones.
// IRDL has no optional attributes: those, such as `precision` on matmul, go undeclared.
irdl.dialect @sw {
  irdl.attribute @strides {
    %strides = irdl.base "#builtin.array"
    irdl.parameters(strides: %strides)
  }
"""


@functools.cache
def definition() -> str:
    return "\n".join([_HEAD, *map(_operation, OPS)]) + "}\n"


def _operation(op: type[Op]) -> str:
    """The type rule's positional parameters are the operands. Whatever has a default is optional."""
    signature = inspect.signature(op.infer).parameters.values()
    operands = [each.name for each in signature if each.kind is each.POSITIONAL_OR_KEYWORD]
    optional = {each.name for each in signature if each.default is not each.empty}
    spare = [
        f"{each.name}{n}"
        for each in signature
        if each.kind is each.VAR_POSITIONAL
        for n in range(SPARE_OPERANDS)
    ]
    operands, optional = operands + spare, optional.union(spare)
    attributes = {
        name: "irdl.any" if parameter.base == ANY_ATTRIBUTE else f'irdl.base "#builtin.{parameter.base}"'
        for name, parameter in op.PARAMETERS.items()
        if parameter.base and name not in optional
    }

    bases = dict.fromkeys([*operands, "result"], _TENSOR) | attributes
    lines = [f"%{name} = {base}" for name, base in bases.items()]
    if operands:
        slots = (f"{name}: {'optional ' if name in optional else ''}%{name}" for name in operands)
        lines.append(f"irdl.operands({', '.join(slots)})")
    lines.append("irdl.results(result: %result)")
    if attributes:
        entries = ", ".join(f'"{name}" = %{name}' for name in attributes)
        lines.append(f"irdl.attributes {{{entries}}}")
    body = "".join(f"    {line}\n" for line in lines)
    return f"  irdl.operation @{op.OPERATION_NAME.removeprefix('sw.')} {{\n{body}  }}\n"
