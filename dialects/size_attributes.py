"""Changing sizes in attributes and types: a dictionary of expressions, with the ranges that they name."""

from collections.abc import Iterable, Sequence

from mlir import ir

from stridewise.dialects.uniqued import remembered
from stridewise.errors import Error
from stridewise.support import size_text, sizes
from stridewise.support.sizes import Dim, Int


def quoted(text: str) -> str:
    """As MLIR spells a string."""
    return '"' + text.replace("\\", "\\\\").replace('"', "\\22") + '"'


def spell_dims(dims: Iterable[Dim]) -> str:
    return "{" + ", ".join(f'{quoted(dim.name)} = "{size_text.spell_range(dim)}"' for dim in dims) + "}"


def spell(**lists: Sequence[Int]) -> str:
    """Such as `{dims = {n = "1..64,usual=8"}, sizes = ["n", 4]}`."""
    dims = sizes.dims_of(list(lists.values()))
    sizes.require_one_range_each(dims)
    entries = (
        f"{name} = [{', '.join(str(x) if isinstance(x, int) else quoted(str(x)) for x in values)}]"
        for name, values in lists.items()
    )
    return f"{{dims = {spell_dims(dims)}, {', '.join(entries)}}}"


def read_dims(attribute: ir.Attribute) -> dict[str, Dim]:
    ranges = entry(attribute, "dims", ir.DictAttr)
    return {e.name: size_text.parse_range(e.name, entry(ranges, e.name, ir.StringAttr).value) for e in ranges}


@remembered
def read(attribute: ir.Attribute, name: str) -> tuple[Int, ...]:
    dims = read_dims(attribute)

    def size(each: ir.Attribute) -> Int:
        if isinstance(each, ir.StringAttr):
            return size_text.parse_size(each.value, dims)
        if not (isinstance(each, ir.IntegerAttr) and str(each.type) == "i64"):
            raise Error(f"{each} is neither an i64 nor an expression")
        return each.value

    return tuple(map(size, entry(attribute, name, ir.ArrayAttr)))


def entry(attribute: ir.Attribute, name: str, kind: type) -> ir.Attribute:
    if not (isinstance(attribute, ir.DictAttr) and name in attribute and isinstance(attribute[name], kind)):
        raise Error(f'{attribute} must be a dictionary with an entry "{name}", of kind {kind.__name__}')
    return attribute[name]
